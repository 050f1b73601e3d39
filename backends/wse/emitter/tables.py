"""A plan as the tables by which the host packs and assembles."""

import math

import numpy as np

from tcompiler.backends.wse.emitter import host
from tcompiler.backends.wse.emitter.program import copy_starts, stage_names
from tcompiler.ir.expr import Access
from tcompiler.ir.operators import identity
from tcompiler.native.memory import Array, require
from tcompiler.planner.mesh.entries import ABSENT, block_size, strides_of
from tcompiler.planner.mesh.layout import ENTRIES, Kind, Layout, Piece
from tcompiler.planner.mesh.partition import Parts
from tcompiler.planner.mesh.plan import MeshPlan, Step
from tcompiler.planner.mesh.stage import Stage
from tcompiler.planner.mesh.staging import F32
from tcompiler.planner.tensors import written_name

# The positions of a round, their flags and the words.
_BYTES_A_WORD = 24


def host_stages(plan: MeshPlan) -> list[host.Stage]:
    """The plan must have been made from real operands."""
    names = dict(zip(plan.steps, stage_names(plan), strict=True))
    require(_BYTES_A_WORD * plan.words * math.prod(plan.rectangle), "packing a round for the mesh")
    return [_stage(plan, stage, names.get(stage)) for stage in plan.staged.stages]


def _stage(plan: MeshPlan, stage: Stage, function: str | None) -> host.Stage:
    name = stage.target.name
    rows = 1 if stage.result_modes is None else plan.patterns[name].count
    size, start = rows * block_size(stage, stage.target), identity(stage.fold or "sum", F32)
    require(12 * size, f"{written_name(name)}, of shape {stage.shape},")
    made = host.Stage(name, size, float(start), stage.fold, function, [], [], [], stays=False)
    if function:
        step = plan.steps[stage]
        made.rounds = [parts.rounds for parts in step.layout.grid.parts.values()]
        *made.inputs, output = _copies(step, function)
        made.outputs, made.stays = [output], step.stays
    return made


def _copies(step: Step, function: str) -> list[host.Copy]:
    """Those that bring each region, and last the one that takes the result."""
    layout, pointers = step.layout, copy_starts(step, function)
    copies = {axes: host.Copy(*layout.block(axes), []) for axes in layout.regions}
    output = host.Copy(*layout.block(layout.result.shared), [])
    for number, piece in enumerate((*layout.pieces, layout.result)):
        if piece.kind is Kind.VALUES:
            assert isinstance(piece.of, Access)
            tensor, terms = piece.of.name, _terms(layout, piece, piece.of)
        else:
            tensor, terms = None, [_words(layout, piece)]
        copy = copies[piece.shared] if number < len(layout.pieces) else output
        copy.pieces.append(host.Piece(tensor, terms, piece.level, pointers.get(number)))
    return [*copies.values(), output]


def _term(layout: Layout, dim: str, table: Array, shared: int = 0) -> host.Term:
    """`table` has a row for each part of a dimension, or for each group of them along `shared`."""
    parts: Parts = layout.grid.parts[dim].merged(shared)
    table = table.reshape(parts.rounds, parts.height, parts.width, -1)
    return host.Term(list(layout.grid.parts).index(dim), table)


def _terms(layout: Layout, piece: Piece, access: Access) -> list[host.Term]:
    grid, stage = layout.grid, layout.grid.stage
    strides = [(access.subscripts[m], stride) for m, stride in strides_of(stage, access).items()]
    terms = []
    if ENTRIES in piece.dims:
        terms.append(_rows(layout, access, piece.shape[0]))
    elif first := sum(at * stride for at, stride in strides if isinstance(at, int)):
        terms.append(host.Term(None, np.full((1, 1, 1, 1), first)))
    for dim in (dim for dim in piece.dims if dim != ENTRIES):
        step = sum(stride for index, stride in strides if index == dim)
        coordinates = np.arange(grid.parts[dim].count * grid.tiles[dim])
        table = np.where(coordinates < stage.extents[dim], coordinates * step, host.PADDING)
        terms.append(_term(layout, dim, table))
    return terms


def _rows(layout: Layout, access: Access, length: int) -> host.Term:
    """Where the rows that each PE holds start in the host's array."""
    grid, partition = layout.grid, layout.partition
    assert grid.entries.listing is not None
    assert partition.tables is not None
    starts = grid.entries.listing.rows[access].starts
    starts = np.where(starts == ABSENT, host.PADDING, starts)
    if grid.whole and access == grid.stage.target:
        table = np.full((1, 1, 1, length), host.PADDING)
        table[..., _cells(layout)] = starts
        return host.Term(None, table)
    if found := partition.tables.get(access):
        rows = found.rows
        if layout.jagged and access == grid.stage.target:
            rows = rows[layout.jagged.rows]
        table = _padded(starts[rows], found.lengths, length, host.PADDING)
        return _term(layout, ENTRIES, table, grid.tables[access])
    return _term(layout, ENTRIES, _by_entry(layout, starts, length, host.PADDING))


def _words(layout: Layout, piece: Piece) -> host.Term:
    """16-bit integers, two to a word."""
    grid, (dim,), length = layout.grid, piece.dims, 2 * piece.words
    if dim != ENTRIES:
        tile, parts = grid.tiles[dim], grid.parts[dim].count
        counts = np.clip(grid.stage.extents[dim] - np.arange(parts) * tile, 0, tile)
        return _term(layout, dim, counts)
    counts = _counts(layout)
    if piece.kind is Kind.COUNT:
        return _term(layout, dim, layout.partition.loads[1] if grid.in_runs else counts)
    if piece.kind is Kind.STARTS:
        assert layout.partition.tables is not None
        places = layout.partition.tables[grid.stage.target].places
        table = _tallies(layout, places + 1, length).cumsum(axis=1)
    elif piece.kind is Kind.LENGTHS:
        assert layout.jagged is not None
        table = _tallies(layout, layout.jagged.diagonal, length)
    else:
        table = _by_entry(layout, _column(layout, piece), length, 0)
    return _term(layout, dim, table.astype("<u2").view("<u4"))


def _column(layout: Layout, piece: Piece) -> Array:
    """A number for each entry."""
    grid, listing, tables = layout.grid, layout.grid.entries.listing, layout.partition.tables
    assert listing is not None
    assert tables is not None
    if isinstance(piece.of, frozenset):
        return listing.flags[piece.of]
    access = piece.of
    assert isinstance(access, Access)
    places = tables[access].places
    if grid.whole and access == grid.stage.target:
        places = _cells(layout)[listing.rows[access].of_entry]
    return places * math.prod(grid.tiles[dim] for dim in grid.dims_of(access)[1:])


def _tallies(layout: Layout, numbers: Array, length: int) -> Array:
    """For each part, how many of its entries have each number."""
    counts = _counts(layout)
    parts = np.repeat(np.arange(len(counts)), counts)
    return np.bincount(parts * length + numbers, minlength=len(counts) * length).reshape(-1, length)


def _by_entry(layout: Layout, column: Array, length: int, padding: int) -> Array:
    """For each part, its entries' numbers in the order in which its PE holds them."""
    ordered = column[layout.jagged.entries] if layout.jagged else column
    return _padded(ordered, _counts(layout), length, padding)


def _cells(layout: Layout) -> Array:
    """The number of each row of the result among all that it could have."""
    stage, listing = layout.grid.stage, layout.grid.entries.listing
    assert listing is not None
    shape = [stage.shape[mode] for mode in listing.keys.columns]
    return np.asarray(np.ravel_multi_index(tuple(listing.keys.columns.values()), shape))


def _counts(layout: Layout) -> Array:
    return layout.partition.loads[0].reshape(-1)


def _padded(items: Array, lengths: Array, length: int, padding: int) -> Array:
    """Runs of these lengths, as rows of one length."""
    table = np.full((len(lengths), length), padding, np.int64)
    table[np.arange(length) < lengths[:, None]] = items
    return table
