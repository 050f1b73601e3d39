"""Sparse formats as lists of levels, and their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.lazy import lazy

_NAMES = (
    '"dense", "coo", "csr", "csc", "dcsr", "csf", "csf(2,0,1)" or "compressed,compressed,dense"'
)


@dataclass(frozen=True)
class Level:
    """One level of a tree of coordinates.

    A dense level has a child for every coordinate of its one mode. A compressed level lists the
    coordinates that occur, for one mode or, like COO, for several together.
    """

    modes: tuple[int, ...]
    dense: bool = False


@dataclass(frozen=True)
class Tiling:
    """Entries are grouped first by `coordinate >> shift` of one mode, so that roots repeat."""

    mode: int
    shift: int


@dataclass(frozen=True)
class Format:
    """The levels of a sparse tensor, from the root down. Entries are sorted in that order."""

    levels: tuple[Level, ...]
    tiling: Tiling | None = None

    @lazy
    def order(self) -> tuple[int, ...]:
        return tuple(mode for level in self.levels for mode in level.modes)

    @lazy
    def spine(self) -> tuple[Level, ...]:
        """The levels down to the last compressed one. Its nodes are the leaves."""
        last = max(depth for depth, level in enumerate(self.levels) if not level.dense)
        return self.levels[: last + 1]

    @lazy
    def block(self) -> tuple[int, ...]:
        """The modes below the spine: each leaf holds a dense block over them."""
        return tuple(level.modes[0] for level in self.levels[len(self.spine) :])

    def depth_of(self, mode: int) -> int:
        return next(depth for depth, level in enumerate(self.levels) if mode in level.modes)

    def __str__(self) -> str:
        kinds = []
        for level in self.levels:
            kinds += ["dense" if level.dense else "compressed"]
            kinds += ["singleton"] * (len(level.modes) - 1)
        natural = self.order == tuple(sorted(self.order))
        name = ",".join(kinds)
        if name == "dense,compressed":
            name, natural = ("csr" if natural else "csc"), True
        elif len(self.levels) == 1:
            name = "coo"
        elif set(kinds) == {"compressed"}:
            name = "dcsr" if natural and len(kinds) == 2 else "csf"
        name += "" if natural else f"({','.join(map(str, self.order))})"
        if self.tiling:
            name += f" in tiles of {1 << self.tiling.shift} along mode {self.tiling.mode}"
        return name


def coo(order: Iterable[int]) -> Format:
    return Format((Level(tuple(order)),))


def csf(order: Iterable[int], block: Iterable[int] = ()) -> Format:
    """A compressed level for each mode of `order`, then a dense one for each of `block`."""
    spine = [Level((mode,)) for mode in order]
    return Format((*spine, *(Level((mode,), dense=True) for mode in block)))


def parse_format(text: object, ndim: int) -> Format | None:
    """The format that `text` names for a tensor of `ndim` modes; None is a dense array."""
    if not isinstance(text, str):
        raise InvalidType(f"a format is a string such as {_NAMES}, not {type(text).__name__}")
    match = re.fullmatch(
        r"([a-z,]+)(?:\(([0-9]{1,9}(?:,[0-9]{1,9})*)\))?", "".join(text.lower().split())
    )
    name, modes = match.groups() if match else ("", None)
    if name == "dense" and not modes:
        return None
    kinds = {
        "coo": ["compressed", *["singleton"] * (ndim - 1)],
        "csf": ["compressed"] * max(ndim, 1),
        "csr": ["dense", "compressed"],
        "csc": ["dense", "compressed"],
        "dcsr": ["compressed", "compressed"],
        "dcsc": ["compressed", "compressed"],
    }.get(name, name.split(","))
    if not set(kinds) <= {"dense", "compressed", "singleton"}:
        raise InvalidValue(f"unknown format {text!r}; use one such as {_NAMES}")
    if len(kinds) != ndim:
        raise InvalidValue(f"format {text!r} has {len(kinds)} modes, and the tensor has {ndim}")
    order = [int(mode) for mode in modes.split(",")] if modes else list(range(ndim))
    if sorted(order) != list(range(ndim)):
        raise InvalidValue(f"format {text!r} must list each of the modes 0 to {ndim - 1} once")
    if name.endswith("csc"):
        order.reverse()
    levels: list[Level] = []
    for kind, mode in zip(kinds, order, strict=True):
        if kind != "singleton":
            levels.append(Level((mode,), dense=kind == "dense"))
        elif levels and not levels[-1].dense:
            levels[-1] = Level((*levels[-1].modes, mode))
        else:
            raise InvalidValue(f"format {text!r}: a singleton level must follow a compressed one")
    return None if all(level.dense for level in levels) else Format(tuple(levels))
