"""Specs with extents of None: which of those are one extent, and what is planned for each."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

from tcompiler.errors import InvalidValue
from tcompiler.ir.checks import indices_of, operands_of, reads
from tcompiler.ir.expr import Program, Reduce, walk
from tcompiler.ir.open_extents import Open, Symbol, extent_of
from tcompiler.ir.rewrites import fresh_name
from tcompiler.kernel.spec import Spec, with_shape
from tcompiler.planner.plan import Plan
from tcompiler.planner.program import Request
from tcompiler.records import replace
from tcompiler.storage.formats import is_symmetric, parse_format

# What is planned for: the elements of the largest dense operand, and a sparse one's extents and
# entries. A typical row fills several registers.
_DENSE_CELLS, _SHORTEST, _SPARSE_EXTENT, _ENTRIES = 1 << 22, 67, 20_000, 500_000
_VAST_EXTENT = 1 << 30


def is_open(operand: object) -> bool:
    return isinstance(operand, Spec) and None in operand.shape


def refuse_open(operands: Mapping[str, Any], why: str) -> None:
    for name, operand in operands.items():
        if is_open(operand):
            raise InvalidValue(f"operand {name} has an extent of None, {why}")


class _Extents:
    """The modes and indices that have one extent. A mode is a name and a number, and an index its
    statement's number and its name."""

    def __init__(self, program: Program, operands: Mapping[str, Any]) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        # Those that a literal subscripts, or that an extreme is taken over, cannot be short.
        self._least: list[tuple[Hashable, int]] = []
        subscripting: dict[str, list[Hashable]] = {}
        loose = []
        for number, statement in enumerate(program.statements):
            for access in (*reads(statement), statement.target):
                for mode, subscript in enumerate(access.subscripts):
                    if isinstance(subscript, str):
                        self._join((access.name, mode), (number, subscript))
                    elif isinstance(subscript, int):
                        self._least.append(((access.name, mode), subscript + 1))
            for mode in range(len(statement.target.subscripts) if statement.like else 0):
                self._join(
                    (statement.target.name, mode), (statement.like and statement.like.name, mode)
                )
            used = {s for access in reads(statement) for s in access.subscripts}
            for index in indices_of(statement):
                if index in used:
                    subscripting.setdefault(index, []).append((number, index))
                else:
                    loose.append((number, index))
            for node in walk(statement.expr):
                if isinstance(node, Reduce) and node.op in ("max", "min"):
                    self._least += [((number, index), 1) for index in node.indices]
        for number, index in loose:
            for other in subscripting.get(index, ()):
                self._join((number, index), other)
        for name, operand in operands.items():
            if isinstance(operand, Spec) and is_symmetric(operand.format):
                for mode in range(len(operand.shape)):
                    self._join((name, 0), (name, mode))

    def root(self, member: Hashable) -> Hashable:
        while member in self._parents:
            member = self._parents[member]
        return member

    def _join(self, a: Hashable, b: Hashable) -> None:
        if (a := self.root(a)) != (b := self.root(b)):
            self._parents[b] = a

    def least(self, root: Hashable) -> int:
        return max((n for member, n in self._least if self.root(member) == root), default=0)


def extent_classes(program: Program) -> Callable[[tuple[str, int]], Hashable]:
    """What a tensor's name and mode have in common with all others that must have their extent."""
    return _Extents(program, {}).root


def _is_sparse(operand: Any) -> bool:
    if not isinstance(operand, Spec):
        return hasattr(operand, "primary")
    return not is_symmetric(operand.format) and bool(
        parse_format(operand.format, len(operand.shape))
    )


def _primes(start: int) -> Iterator[int]:
    """No block or panel divides these, so that none is planned to."""
    return (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _typical(users: list[Any], beside_sparse: bool, order: int) -> int:
    """`order` is the highest among the results that have this extent."""
    wanted = [round(_DENSE_CELLS ** (1 / order))]
    for spec in users:
        unknown, known = spec.shape.count(None), max(math.prod(filter(None, spec.shape)), 1)
        if _is_sparse(spec):
            return max(_SPARSE_EXTENT, math.ceil((2 * (spec.nnz or 0) // known) ** (1 / unknown)))
        wanted.append(round((_DENSE_CELLS // known) ** (1 / unknown)))
    # Beside a sparse operand, an index that only dense matrices have is most often a rank.
    is_rank = beside_sparse and all(len(spec.shape) > 1 for spec in users)
    return _SHORTEST if is_rank else max(min(wanted), _SHORTEST)


def _without_offsets(spec: Spec) -> Spec:
    """A kernel takes any format but one that ends in dense levels, so it may plan for COO."""
    format = parse_format(spec.format, len(spec.shape))
    return spec if not format or format.block else Spec(spec.shape, spec.dtype, "coo", spec.nnz)


def opened(
    request: Request,
    operands: Mapping[str, Any],
    may_be_zero: bool = False,
    vast: Collection[str] = (),
) -> tuple[dict[str, Any], dict[Symbol, int]]:
    """The operands with an extent for each None, and the least value of each one that is open.

    The extents that `vast` names are planned for as far larger than the number of entries.
    """
    if not any(map(is_open, operands.values())):
        return dict(operands), {}
    extents, uses = _Extents(request.program, operands), operands_of(request.program)
    known: dict[Hashable, int] = {}
    unknown: dict[Hashable, list[tuple[str, int]]] = {}
    for name, operand in operands.items():
        for mode, extent in enumerate(getattr(operand, "shape", ())):
            if extent is None:
                unknown.setdefault(extents.root((name, mode)), []).append((name, mode))
            else:
                known.setdefault(extents.root((name, mode)), extent)
    symbols, beside_sparse = dict[Symbol, int](), any(map(_is_sparse, operands.values()))
    targets = (s.target for s in request.program.statements if s.target.name in request.results)
    orders = {
        extents.root((target.name, mode)): len(target.subscripts)
        for target in sorted(targets, key=lambda target: len(target.subscripts))
        for mode in range(len(target.subscripts))
    }
    for root, modes in ((root, modes) for root, modes in unknown.items() if root not in known):
        written = (s for name, mode in modes for s in uses[name].subscripts[mode : mode + 1])
        index = next((s for s in written if isinstance(s, str)), f"{modes[0][0]}{modes[0][1]}")
        names, least = [symbol.name for symbol in symbols], extents.least(root)
        users, order = [operands[name] for name, _ in modes], orders.get(root, 1)
        name = fresh_name(index, names) if index in names else index
        start = _VAST_EXTENT if name in vast else _typical(users, beside_sparse, order)
        primes = _primes(max(start, min(least, 1 << 31)))
        typical = next(n for n in primes if all(n != s.typical for s in symbols))
        symbols[symbol := Symbol(name, typical, may_be_zero and not least)] = least
        known[root] = extent_of(symbol)
    if symbols and request.memory_limit is not None:
        refuse_open(operands, "and no plan can keep to a memory_limit at every size")

    def closed(name: str, spec: Spec) -> Spec:
        modes = enumerate(spec.shape)
        shape = tuple(known[extents.root((name, m))] if n is None else n for m, n in modes)
        if any(isinstance(n, Open) and repr(n) in vast for n in shape):
            spec = _without_offsets(spec)
        if spec.nnz is None and _is_sparse(spec) and any(isinstance(n, Open) for n in shape):
            return with_shape(spec, shape, min(_ENTRIES, int(math.prod(shape)) // 4))
        return with_shape(spec, shape, spec.nnz)

    return {n: closed(n, o) if is_open(o) else o for n, o in operands.items()}, symbols


def with_note(plan: Plan, symbols: Collection[Symbol]) -> Plan:
    typical = ", ".join(f"{symbol.name} = {symbol.typical:,}" for symbol in symbols)
    note = f"Extents of None may have any size once exported. The costs are for {typical}."
    return replace(plan, notes=(*plan.notes, note)) if symbols else plan
