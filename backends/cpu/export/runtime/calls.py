"""The beginning and the end of a call: options, the workspace, and what a caller is handed."""

from tcompiler.backends.cpu.export.interface import (
    BAD_ARGUMENT,
    COMPRESSED,
    SHARE_INDICES,
    SIZE_BITS,
    SMALL_WORKSPACE,
    WRONG_CPU,
)
from tcompiler.backends.cpu.export.runtime.arrays import transfer
from tcompiler.backends.cpu.export.runtime.entries import converted, copy_in
from tcompiler.backends.cpu.export.runtime.memory import (
    fail,
    free_blocks,
    hand_over,
    obtain,
    owner_of,
    whole_lines,
)
from tcompiler.backends.cpu.export.runtime.primitives import (
    atomic_load,
    atomic_store,
    cpuid,
    move,
    needed_features,
    saved_state,
    stack,
    statics,
    store,
    usable_cores,
    zero,
)
from tcompiler.backends.cpu.export.runtime.records import (
    MOST_LEVELS,
    OPTIONS,
    RUN,
    TENSOR,
    VAST,
    WORD,
    At,
    record,
)
from tcompiler.backends.cpu.export.runtime.trees import (
    POSITION,
    count_values,
    is_dense,
    level_at,
    level_width,
)
from tcompiler.backends.cpu.export.runtime.visits import NOTES, forget_orders, notes_of
from tcompiler.native.memory import CACHE_LINE

_FEATURE = record("called", "leaf", "subleaf", "register", "bit", "state")
_EXTENDED_LEAVES, _OSXSAVE = 1 << 31, 27
_WAS_A_RESULT = 8


def lacked_feature() -> At:
    """The name of one that the kernels need, or zero. The answer is kept, as asking is slow."""
    slot = statics() + 2 * WORD
    if not atomic_load(slot):
        atomic_store(slot, _first_lacked(needed_features()) + 1)
    return atomic_load(slot) - 1


def _first_lacked(feature: At) -> At:
    while feature.called:
        leaf, state = feature.leaf, feature.state
        if (
            cpuid(leaf & _EXTENDED_LEAVES, 0, 0) < leaf
            or not cpuid(leaf, feature.subleaf, feature.register) >> feature.bit & 1
            or (state and not cpuid(1, 0, 2) >> _OSXSAVE & 1)
            or (state and saved_state() & state != state)
        ):
            return feature.called
        feature += _FEATURE * WORD
    return 0


def begin(run: At, job: int, options: At, report: At, spans: At, most_threads: int) -> None:
    """Until `use_workspace`, taking memory only measures it."""
    zero(run, RUN * WORD)
    if options:
        move(run, options, OPTIONS * WORD)
    run.job, run.report, run.subject, run.taken = job, report, "", spans
    if report:
        report[0], report[1] = 0, 0
    if lacked_feature():
        run.subject = lacked_feature()
        fail(run, WRONG_CPU, "this kernel needs %s, which this processor lacks", 0, 0)
    if run.threads < 0 or not 0 <= run.choices <= SHARE_INDICES:
        fail(run, BAD_ARGUMENT, "%sthe options' threads or choices are out of range", 0, 0)
    run.threads = min(run.threads or usable_cores(), most_threads)
    run.workspace, run.workspace_bytes = CACHE_LINE, VAST - 1


def end(state: At) -> At:
    free_blocks(state.heap)
    return state.status


def report_workspace(run: At) -> At:
    """With room to align it."""
    size = run.needed + CACHE_LINE
    if run.report:
        run.report[0] = size
    return size


def use_workspace(run: At, options: At) -> None:
    size, given = report_workspace(run), options and options.workspace
    if given and options.workspace_bytes < size:
        message = "%.0sthe workspace has %lld bytes, and %lld are needed"
        fail(run, SMALL_WORKSPACE, message, options.workspace_bytes, size)
    run.workspace = whole_lines(given or obtain(run, run, size))
    run.workspace_bytes, run.held = (options.workspace_bytes if given else size) - CACHE_LINE, 0


def _strides_of(tensor: At, strides: At) -> At:
    return tensor.strides or _row_major(tensor, strides)


def _row_major(tensor: At, strides: At) -> At:
    step = 1
    for back in range(tensor.order):
        mode = tensor.order - 1 - back
        strides[mode], step = step, step * tensor.shape[mode]
    return strides


def has_strides(tensor: At, wanted: At) -> bool:
    strides, alike = _strides_of(tensor, stack(MOST_LEVELS)), True
    for mode in range(tensor.order):
        if not tensor.shape[mode]:
            return True
        alike = alike and (tensor.shape[mode] == 1 or strides[mode] == wanted[mode])
    return alike


def check_row_major(run: At, result: At) -> None:
    if not has_strides(result, _row_major(result, stack(MOST_LEVELS))):
        fail(run, BAD_ARGUMENT, "%s is a result, so it must be row-major", 0, 0)


def check_apart(run: At, result: At, count: int, other: At, other_count: int) -> None:
    """Refuse a result of `count` elements that shares memory with another dense tensor."""
    low, high, size = other.values, other.values, other.type & SIZE_BITS
    if not other.strides:
        high += (other_count - 1) * size
    for mode in range(other.order if other.strides else 0):
        span = other.strides[mode] * (other.shape[mode] - 1) * size
        low, high = low + min(span, 0), high + max(span, 0)
    _check_outside(run, result, count, low, other_count and high + size - low)


def check_apart_from_sparse(run: At, result: At, count: int, other: At) -> None:
    size, parents = count_values(other) * (other.type & SIZE_BITS), 0
    _check_outside(run, result, count, other.values, size)
    _check_outside(run, result, count, other.stored, other.stored and count_values(other))
    for position in range(other.depth):
        level = level_at(other, position)
        if level.kind == COMPRESSED and position:
            _check_outside(run, result, count, level.starts, (parents + 1) * POSITION)
        if not is_dense(level):
            size = level.count * level_width(other, level)
            _check_outside(run, result, count, level.coordinates, size)
        parents = level.count


def _check_outside(run: At, result: At, count: int, low: At, size: int) -> None:
    stop = result.values + count * (result.type & SIZE_BITS)
    if count and size and result.values < low + size and low < stop:
        fail(run, BAD_ARGUMENT, "%s is a result, and overlaps another tensor", 0, 0)


def laid_out(run: At, tensor: At, count: int, wanted: At) -> At:
    """A dense operand's elements with the strides that were planned for, which leave no gaps."""
    if has_strides(tensor, wanted):
        return tensor.values
    copy = obtain(run, 0, count * (tensor.type & SIZE_BITS))
    strides = _strides_of(tensor, stack(MOST_LEVELS))
    transfer(run, tensor.type, tensor.order, tensor.shape, copy, wanted, tensor.values, strides, 0)
    return copy


def _own(run: At, tensor: At, array: At, size: int) -> At:
    owner = owner_of(run, array)
    if owner == tensor or (not owner and run.choices & SHARE_INDICES):
        return array
    copy = obtain(run, tensor, size)
    move(copy, array, size)
    return copy


def own_levels(run: At, tensor: At) -> None:
    """Copy the arrays that a result shares, but for an operand's if the caller allows that."""
    for position in range(tensor.depth):
        level = level_at(tensor, position)
        if level.kind == COMPRESSED and position:
            size = (level_at(tensor, position - 1).count + 1) * POSITION
            level.starts = _own(run, tensor, level.starts, size)
        elif level.kind == COMPRESSED:
            level.starts = obtain(run, tensor, 2 * POSITION)
            store(level.starts, 0, WORD, level.count << 32)
        if not is_dense(level):
            size = level.count * level_width(tensor, level)
            level.coordinates = _own(run, tensor, level.coordinates, size)


def deliver(run: At, tensor: At, result: At) -> None:
    move(result, tensor, TENSOR * WORD)
    result.memory = hand_over(run, tensor, 0, 0)


def _attach(run: At, operand: At, checked: At, copy: At) -> None:
    copy.copies, checked.copies, operand.copies = operand.copies, copy, copy
    operand.memory = hand_over(run, copy, 0, operand.memory)


def mark_prepared(run: At, operand: At, checked: At) -> None:
    """`checked` is our copy of the record `operand`."""
    operand.flags = checked.flags
    if not operand.copies:
        notes = obtain(run, 0, NOTES * WORD)
        zero(notes, NOTES * WORD)
        notes.flags = operand.memory and _WAS_A_RESULT
        _attach(run, operand, checked, notes)


def keep_copy(run: At, operand: At, checked: At, format: At) -> None:
    if not copy_in(checked, format):
        _attach(run, operand, checked, converted(run, checked, format))


def release(tensor: At) -> None:
    if not tensor or not tensor.memory:
        return
    notes = notes_of(tensor)
    is_callers = notes and notes.flags != _WAS_A_RESULT
    forget_orders(notes)
    free_blocks(tensor.memory)
    if is_callers:
        tensor.copies, tensor.memory = 0, 0
    else:
        zero(tensor, TENSOR * WORD)
