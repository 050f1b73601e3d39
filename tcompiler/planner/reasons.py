"""Why the planner chose as it did, in words."""

import math

from tcompiler.errors import counted
from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.cursors import level_counts
from tcompiler.planner.dense.notation import for_mapping
from tcompiler.planner.loop import Loop, Write
from tcompiler.planner.nest import Draft
from tcompiler.planner.parts import stored_cells
from tcompiler.planner.plan import Nest
from tcompiler.planner.search import Found
from tcompiler.planner.symmetries import in_words
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.formats import Format
from tcompiler.storage.statistics import count_cells

_RIVALS_SHOWN = 3
FOR_BLAS = "BLAS cannot take its strides, and the copy costs less than any mapping that can"


def format_seconds(seconds: float) -> str:
    for scale, unit in ((1e6, "us"), (1e3, "ms")):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def for_conversion(source: Tensor, format: Format) -> str:
    if format in source.copies:
        return "that copy exists already, so it costs nothing"
    if format.blocks or (source.format and source.format.blocks):
        return "this regroups every entry" + ", and the tensor keeps the copy" * (source.calls > 1)
    passes = traffic.passes_needed(source, format)
    if not passes:
        return "the entries are in that order already, so nothing is sorted"
    sorting = f"this sorts the entries, in {counted(passes, 'pass')}"
    return (
        f"{sorting}; the tensor is being reused, so it keeps the copy"
        if source.calls > 1
        else sorting
    )


def for_packing(name: str, source: Tensor, mode: int) -> str:
    fault = (
        "are strided" if source.strides[mode] != 1 else f"straddle {CACHE_LINE}-byte cache lines"
    )
    return f"the rows of {name} {fault} and are read many times, so an aligned copy pays"


def for_nest(found: Found) -> tuple[str, ...]:
    draft = found.best.draft
    nest, lead = draft.nest, draft.choice.lead
    if nest.contraction:
        return tuple(
            filter(None, [*_for_symmetry(draft), *for_mapping(draft), _for_threads(draft)])
        )
    notes = _for_symmetry(draft) + (_for_walk(draft, lead) if lead else [])
    notes += [_for_lanes(loop, draft) for loop in nest.loops if loop.widths]
    notes += [
        f"along {_names(loop.indices)}, {show(level.access)} is {level.find.value}"
        for loop in nest.loops
        for level in loop.intersected
    ]
    notes += [_for_result(nest, draft.result), _for_threads(draft)]
    if lead:
        notes += _for_rivals(found, lead)
    return tuple(filter(None, notes))


def _names(indices: tuple[object, ...]) -> str:
    return ",".join(map(str, indices))


def _for_symmetry(draft: Draft) -> list[str]:
    problem, notes = draft.problem, []
    destination, target = problem.destination, problem.destination.target
    if destination.packed:
        unique, cells = stored_cells(destination), count_cells(destination.shape)
        notes.append(
            f"the result is symmetric in {in_words(target, destination.packed)}, so only sorted "
            f"tuples are computed: {unique:,.0f} of {cells:,.0f} elements"
        )
    elif (
        any(destination.shape[g[0]] > 1 for g in destination.symmetry) and draft.nest.body.children
    ):
        notes.append("the result is symmetric, but expanding its unique part would cost more")
    notes += [
        f"the terms are symmetric in {_names(chain)}, so each sorted tuple is taken once, times "
        "its number of orderings"
        for chain in problem.folds
    ]
    if problem.flat:
        notes.append(
            f"indices that are end to end in memory run as one: {_names((*sorted(problem.flat),))}"
        )
    return notes


def _for_walk(draft: Draft, lead: Access) -> list[str]:
    format, tensor = draft.formats[lead], draft.problem.tensor(lead)
    assert tensor.statistics is not None
    if not lead.is_plain:
        return [f"{lead.name} is searched for the coordinates that are fixed"]
    order = _names(tuple(lead.subscripts[mode] for mode in format.order))
    notes = [f"{lead.name} is walked in the order {order}"]
    if format.order == (tensor.format or format).order:
        notes[0] += ", which is how it is stored"
    last = format.spine[-1]
    indices = tuple(lead.subscripts[mode] for mode in last.modes)
    leaves = level_counts(tensor, format)[-1]
    fibres = tensor.statistics.distinct(format.order[: -len(format.block) - 1])
    length = f"fibres along {indices[-1]} hold {leaves / max(fibres, 1):,.1f} entries on average"
    if len(indices) > 1:
        notes.append(
            f"{length}; one flat loop over {_names(indices)} has no inner exit to mispredict"
        )
    elif len(format.spine) > 1:
        notes.append(f"{length}; each has its own loop, and what they share is done once a fibre")
    if draft.nest.split.by_length:
        notes.append("neighbouring slices are visited by length, so their exits can be predicted")
    if names := [access.name for access in draft.nest.prefetched]:
        notes.append(f"rows of {' and '.join(names)} often miss the cache, so they are prefetched")
    if draft.nest.prefetches_result:
        notes.append("the result outgrows the cache, so its rows are prefetched")
    if format.tiling:
        notes.append(
            f"{lead.subscripts[format.tiling.mode]} is cut into tiles of "
            f"{1 << format.tiling.shift:,}, so that the rows gathered along it stay in cache"
        )
    return notes


def _for_lanes(loop: Loop, draft: Draft) -> str:
    processor = draft.problem.setting.machine.processor
    registers = math.ceil(loop.widths[0] * draft.result.dtype.itemsize / processor.vector_bytes)
    held = counted(registers, f"{processor.vectors} register")
    if loop.whole:
        return f"{loop.indices[0]} runs in vector lanes: all {loop.widths[0]} at once, in {held}"
    return f"{loop.indices[0]} runs in vector lanes: panels of {loop.widths[0]}, in {held}"


def _for_result(nest: Nest, result: Tensor) -> str:
    if nest.pattern:
        return f"the result shares the pattern of {nest.pattern.name}, so no coordinate is written"
    if nest.write.lists:
        return f"the result's pattern is new: {nest.write.value}, as {result.format}"
    if nest.write is Write.ADD:
        return "several iterations reach one element of the result, so each adds to it"
    return ""


def _for_threads(draft: Draft) -> str:
    split = draft.nest.split
    if split.threads == 1:
        idle = draft.problem.setting.machine.threads > 1
        return "one thread: sharing this work would cost more than it saves" * idle
    cut = _names(split.loops[0].indices)
    balance = f"by the entries of {split.access.name}" if split.access else "evenly"
    if not split.owned:
        return f"{split.threads} threads share {cut} {balance}; each sums into its own copy"
    heavy = "; a heavy slice is shared too" * (len(split.loops) > split.owned)
    return f"{split.threads} threads share {cut} {balance}, and own what they write{heavy}"


def _for_rivals(found: Found, lead: Access) -> list[str]:
    chosen = found.best.draft.formats[lead]
    tensor = found.best.draft.problem.tensor(lead)
    rivals = sorted((priced.total, str(f)) for f, priced in found.rivals.items() if f != chosen)
    notes = []
    if rivals:
        listed = "; ".join(f"{name} {format_seconds(t)}" for t, name in rivals[:_RIVALS_SHOWN])
        total = format_seconds(found.best.total)
        notes.append(f"with its copies this costs {total}; other formats: {listed}")
    if tensor.fixed:
        notes.append(f"formats fixes how {lead.name} is stored")
    elif found.best.draft.problem.setting.calls == 1:
        notes.append(
            "this is a first call, so it converts only what pays at once; "
            "a repeated call is planned again, and may keep a faster copy"
        )
    return notes
