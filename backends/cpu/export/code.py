"""The text of a driver, in the language of `words`.

A plan becomes two functions. One runs it. The other only takes and gives back the same workspace,
to measure it. Both find the open extents in the array `n`.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from typing import TypeAlias

from tcompiler.backends.cpu.export import levels
from tcompiler.backends.cpu.export.interface import type_code
from tcompiler.backends.cpu.export.runtime.records import VAST
from tcompiler.backends.cpu.needs import stored_bytes
from tcompiler.ir.open_extents import formula
from tcompiler.planner.plan import Plan
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.elements import MAX_EXTENT
from tcompiler.storage.formats import Format

# A size, or the text of an expression.
Word: TypeAlias = int | str


def message(text: str, unsigned: bool = False) -> str:
    """A format for `fail`, in which each NUL stands for one of its numbers."""
    return repr("%.0s" + text.replace("%", "%%").replace("\0", "%llu" if unsigned else "%lld"))


def format_words(format: Format | None) -> list[int]:
    assert format is not None
    described = levels.described(format)
    return [len(described), *itertools.chain(*described)]


@record(frozen=False)
class Code:
    """`kernels` has the name of each generated module, and is shared by a driver's plans."""

    extents: Sequence[str]
    kernels: dict[str, str]
    running: list[str] = field(default_factory=list)
    measuring: list[str] = field(default_factory=list)
    # The formats that each sparse operand is read in, by its place.
    formats: dict[int, dict[Format, None]] = field(default_factory=dict)
    takes: int = 0
    _depth: int = 1
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def spelled(self, word: Word | Iterable[Word]) -> str:
        """Several words are an array of them."""
        if isinstance(word, str):
            return word
        if not isinstance(word, int):
            return f"[{', '.join(map(self.spelled, word))}]"
        if type(word) in (int, bool):
            # Only a size can outgrow a word, and it is then refused.
            return str(int(word) if word <= MAX_EXTENT else VAST << 6)
        return formula(word, lambda symbol: f"n[{self.extents.index(symbol.name)}]")

    def call(self, function: str, *arguments: Word | Iterable[Word]) -> str:
        return f"{function}({', '.join(map(self.spelled, arguments))})"

    def line(self, text: str) -> None:
        self.running.append(" " * self._depth + text)

    def do(self, function: str, *arguments: Word | Iterable[Word]) -> None:
        self.line(self.call(function, *arguments))

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def let(self, stem: str, value: Word | Iterable[Word], measured: Word | None = None) -> str:
        """A new variable. With `measured`, it has that value while the workspace is measured."""
        self.line(f"{(name := self.name(stem))} = {self.spelled(value)}")
        if measured is not None:
            self.measuring.append(f" {name} = {self.spelled(measured)}")
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        self.line("pass")
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def each(self, stem: str, *bounds: Word) -> Iterator[str]:
        with self.block(f"for {(name := self.name(stem))} in {self.call('range', *bounds)}"):
            yield name

    def take(self, size: Word, zeroed: bool = False, measured: Word | None = None) -> str:
        """So many bytes of the workspace; `measured` stands for a size that the data decide."""
        self.takes += 1
        estimate = self.call("take", "run", size if measured is None else measured)
        room = self.let("room", self.call("take", "run", size), estimate)
        if zeroed:
            self.do("clear", "run", room, size)
        return room

    def give_back(self, *rooms: str) -> None:
        for room in rooms:
            self.line(text := f"give_back(run, {room})")
            self.measuring.append(f" {text}")

    def transfer(
        self,
        tensor: Tensor,
        shape: Sequence[Word],
        target: tuple[str, Sequence[int]],
        source: tuple[str, Sequence[int]],
        adds: bool = False,
    ) -> None:
        """Copy or add elements of `tensor`'s type. Each end is an address and strides."""
        kind = type_code(tensor.dtype)
        self.do("transfer", "run", kind, len(shape), shape, *target, *source, adds)

    def new_sparse(self, tensor: Tensor, format: Format | None) -> str:
        """With no format, it is a list of entries."""
        arguments = type_code(tensor.dtype), len(tensor.shape), tensor.shape
        words = format_words(format) if format else 0
        return self.let("sparse", self.call("new_tensor", "run", *arguments, words))


@record(frozen=False)
class Scope:
    """The variables that hold the tensors of one plan: elements, or a sparse tensor's record."""

    code: Code
    plan: Plan
    values: dict[str, str] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)
    # Where some results are to be computed.
    into: dict[str, str] = field(default_factory=dict)
    # The place and the record of each sparse operand of the kernel, which may be in any format.
    given: dict[str, tuple[int, str]] = field(default_factory=dict)
    # For a converted operand, the operand's record.
    origins: dict[str, str] = field(default_factory=dict)
    # Copies of an operand that is only ever read when it is needed are not prepared.
    is_likely: bool = True
    _rooms: dict[str, list[str]] = field(default_factory=dict)
    _made: dict[str, str] = field(default_factory=dict)

    def value(self, name: str) -> str:
        if name not in self.values:
            self.convert(name, name)
        return self.values[name]

    def convert(self, name: str, source: str) -> None:
        """Make `name` of a sparse tensor, unless that has been done."""
        format = self.plan.tensors[name].format
        assert format is not None
        if source in self.given:
            place, record = self.given[source]
            self.origins[name] = record
            if self.is_likely:
                self.code.formats.setdefault(place, {})[format] = None
        else:
            record = self.values[source]
        self.hold(name, self.code.call("in_format", "run", record, format_words(format)))

    def hold(self, name: str, sparse: str) -> str:
        self.values[name] = self._made[name] = self.code.let("sparse", sparse)
        return self.values[name]

    def reserve(self, name: str, size: Word, zeroed: bool = False) -> str:
        self._rooms.setdefault(name, []).append(room := self.code.take(size, zeroed))
        return room

    def allocate(self, name: str, zeroed: bool) -> str:
        """Room for a dense tensor and its flags."""
        tensor = self.plan.tensors[name]
        if tensor.mask is not None:
            self.masks[name] = self.reserve(name, math.prod(tensor.mask_shape), zeroed=True)
        self.values[name] = self.into.get(name) or self.reserve(name, stored_bytes(tensor))
        if zeroed:
            self.code.do("clear", "run", self.values[name], stored_bytes(tensor))
        return self.values[name]

    def drop(self, name: str) -> None:
        self.code.give_back(*self._rooms.pop(name, ()))
        if name in self._made:
            self.code.do("discard", "run", self._made.pop(name))

    def close(self) -> None:
        for name in [*self._rooms, *self._made]:
            self.drop(name)
