"""Sparse formats as lists of levels, and their names."""

import re
from collections.abc import Callable, Iterable

from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.lazy import lazy
from tcompiler.records import record

_NAMES = (
    '"dense", "coo", "csr", "csc", "dcsr", "csf", "csf(2,0,1)", "bsr(4,4)" '
    'or "compressed,compressed,dense"'
)
MAX_BLOCK_SIZE = 4096
SYMMETRIC = "symmetric"


@record
class Level:
    """One level of a tree of coordinates.

    A dense level has a child for every coordinate of its one mode. A compressed level lists the
    coordinates that occur, for one mode or, like COO, for several together.
    """

    modes: tuple[int, ...]
    dense: bool = False


@record
class Tiling:
    """Entries are grouped first by `coordinate >> shift` of one mode, so that roots repeat."""

    mode: int
    shift: int


@record
class Named:
    """A name for the `kinds` of level that a tensor of so many modes has.

    The levels take the modes in the order that is listed after the name, or `backwards` from that.
    """

    kinds: Callable[[int], list[str]]
    backwards: bool = False
    # It is printed for any order of modes, and not only for its own.
    any_order: bool = False


# A new name is one row. A format is printed as the first that fits it.
NAMED_FORMATS = {
    "csr": Named(lambda _: ["dense", "compressed"]),
    "csc": Named(lambda _: ["dense", "compressed"], backwards=True),
    "coo": Named(lambda ndim: ["compressed", *["singleton"] * (ndim - 1)], any_order=True),
    "dcsr": Named(lambda _: ["compressed", "compressed"]),
    "csf": Named(lambda ndim: ["compressed"] * max(ndim, 1), any_order=True),
    "dcsc": Named(lambda _: ["compressed", "compressed"], backwards=True),
}


@record
class Format:
    """The levels of a sparse tensor, from the root down. Entries are sorted in that order.

    With `blocks`, a matrix's two levels list blocks, and it gives their size along each level.
    A block's elements follow the order of the levels, or if `crosswise` the other.
    """

    levels: tuple[Level, ...]
    tiling: Tiling | None = None
    blocks: tuple[int, ...] = ()
    crosswise: bool = False

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        # Of integers alone, so that it holds in any process that unpickles it.
        return hash((self.levels, self.tiling or (), self.blocks, self.crosswise))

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

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The size of `blocks` along each mode."""
        return tuple(self.blocks[self.order.index(mode)] for mode in range(len(self.blocks)))

    def depth_of(self, mode: int) -> int:
        return next(depth for depth, level in enumerate(self.levels) if mode in level.modes)

    def __str__(self) -> str:
        if self.blocks:
            name = f"{'bsc' if self.order[0] else 'bsr'}({','.join(map(str, self.block_sizes))})"
            return name + " with transposed blocks" * self.crosswise
        kinds = []
        for level in self.levels:
            kinds += ["dense" if level.dense else "compressed"]
            kinds += ["singleton"] * (len(level.modes) - 1)
        name, order, natural = ",".join(kinds), self.order, tuple(sorted(self.order))
        for known, named in NAMED_FORMATS.items():
            listed = order[::-1] if named.backwards else order
            if named.kinds(len(kinds)) == kinds and (named.any_order or listed == natural):
                name, order = known, listed
                break
        name += "" if order == natural else f"({','.join(map(str, order))})"
        if self.tiling:
            name += f" in tiles of {1 << self.tiling.shift} along mode {self.tiling.mode}"
        return name


def coo(order: Iterable[int]) -> Format:
    return Format((Level(tuple(order)),))


def csf(order: Iterable[int], block: Iterable[int] = ()) -> Format:
    """A compressed level for each mode of `order`, then a dense one for each of `block`."""
    spine = [Level((mode,)) for mode in order]
    return Format((*spine, *(Level((mode,), dense=True) for mode in block)))


def blocked(order: tuple[int, ...], blocks: tuple[int, ...], crosswise: bool = False) -> Format:
    return Format((Level(order[:1], dense=True), Level(order[1:])), None, blocks, crosswise)


def _parse_blocked(text: str, by_rows: bool, numbers: str | None, ndim: int) -> Format:
    sizes = tuple(map(int, numbers.split(","))) if numbers else ()
    if len(sizes) != 2 or not all(1 <= size <= MAX_BLOCK_SIZE for size in sizes):
        raise InvalidValue(
            f"format {text!r} needs the rows and columns of a block, each from 1 to "
            f'{MAX_BLOCK_SIZE}, as in "bsr(4,4)"'
        )
    if ndim != 2:
        raise InvalidValue(f"format {text!r} has 2 modes, and the tensor has {ndim}")
    return blocked((0, 1), sizes) if by_rows else blocked((1, 0), sizes[::-1])


def is_symmetric(text: object, ndim: int = 1) -> bool:
    """Whether `text` names the format of a `SymmetricTensor`, which has no levels."""
    found = isinstance(text, str) and "".join(text.lower().split()) == SYMMETRIC
    if found and not ndim:
        raise InvalidValue(f"format {text!r} needs one or more modes, and the tensor has none")
    return found


def parse_format(text: object, ndim: int) -> Format | None:
    """The format that `text` names for a tensor of `ndim` modes; None is a dense array."""
    if not isinstance(text, str):
        raise InvalidType(f"a format is a string such as {_NAMES}, not {type(text).__name__}")
    if is_symmetric(text):
        raise InvalidValue(f"format {text!r} cannot be used here; use one such as {_NAMES}")
    match = re.fullmatch(
        r"([a-z][a-z0-9,]*)(?:\(([0-9]{1,9}(?:,[0-9]{1,9})*)\))?", "".join(text.lower().split())
    )
    name, modes = match.groups() if match else ("", None)
    if name == "dense" and not modes:
        return None
    if name in ("bsr", "bsc"):
        return _parse_blocked(text, name == "bsr", modes, ndim)
    named = NAMED_FORMATS.get(name)
    kinds = named.kinds(ndim) if named else name.split(",")
    if not set(kinds) <= {"dense", "compressed", "singleton"}:
        raise InvalidValue(f"unknown format {text!r}; use one such as {_NAMES}")
    if len(kinds) != ndim:
        raise InvalidValue(
            f"format {text!r} has {counted(len(kinds), 'mode')}, and the tensor has {ndim}"
        )
    order = [int(mode) for mode in modes.split(",")] if modes else list(range(ndim))
    if sorted(order) != list(range(ndim)):
        raise InvalidValue(f"format {text!r} must list each of the modes 0 to {ndim - 1} once")
    if named and named.backwards:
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
