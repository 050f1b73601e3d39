"""Generated kernels that check each load and store, for `pytest --check-bounds`.

An access must lie within one of the arrays that its step was given. One that does not is counted,
and goes to a spare buffer.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tcompiler.backends.cpu import compile, launch, recording, source
from tcompiler.loops.ir import Prefetch
from tcompiler.storage.layout import Layout

# The count of stray accesses, the spare buffer's address, the count of arrays, and their bounds.
_TABLE = np.zeros(4096, np.int64)
_SPARE = np.zeros(1 << 16, np.uint8)


@functools.cache
def _checker():
    """A C function. Written into each kernel, it would take minutes to compile."""
    import numba

    @numba.cfunc(numba.int64(numba.types.CPointer(numba.int64), *[numba.int64] * 5))
    def check(table, buffer, offset, lanes, step, size):
        last = offset + (lanes - 1) * step
        low, high = buffer + min(offset, last) * size, buffer + (max(offset, last) + 1) * size
        for n in range(table[2]):
            if table[3 + 2 * n] <= low and high <= table[4 + 2 * n]:
                return offset
        table[0] += 1
        return (table[1] - buffer) // size

    return check


@functools.cache
def _checked():
    """`checked(buffer, offset, lanes, step, size)`, for generated source: the offset to use."""
    from llvmlite import ir
    from numba import int64

    from tcompiler.native.compiler import intrinsic

    word = ir.IntType(64)
    kind = ir.FunctionType(word, [word] * 6).as_pointer()

    def emit(context, builder, signature, args):
        given = word(_TABLE.ctypes.data), builder.ptrtoint(args[0], word), *args[1:]
        return builder.call(builder.inttoptr(word(_checker().address), kind), given)

    @intrinsic
    def checked(typing, buffer, offset, lanes, step, size):
        return int64(buffer, int64, int64, int64, int64), emit

    return checked


class _Printer(source._Printer):
    hints = False

    def heading(self, statement):
        self.hints = isinstance(statement, Prefetch)
        return super().heading(statement)

    def _offset(self, place):
        if self.hints:
            return self.text(place.offset)
        step = "1" if place.step is None else self.text(place.step)
        given = place.buffer.name, self.text(place.offset), max(place.type.lanes, 1), step
        return f"checked({', '.join(map(str, given))}, {place.type.dtype.itemsize})"

    def element(self, place):
        return f"{place.buffer.name}[{self._offset(place)}]"

    def location(self, place):
        step = [] if place.step is None else [self.text(place.step)]
        return ", ".join([place.buffer.name, self._offset(place), *step])


def _bounds(array):
    """With the padding of its last row, which a plan may read and write."""
    low, high = byte_bounds(array)
    rows = (extent * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    owner = array.base if isinstance(array.base, np.ndarray) else array
    padded = owner.dtype == np.uint8 and array.size
    return low, max(high, low + max(rows, default=0)) if padded else high


def _arrays(step, memory, own):
    for name in step.read:
        value = memory.values[name]
        yield from value.arrays() if isinstance(value, Layout) else [value]
        if name in memory.masks:
            yield memory.masks[name]
    yield from own.values()
    yield from (memory.masks[o.name] for o in step.outputs if o.name in memory.masks)


@contextlib.contextmanager
def checked_bounds():
    """Plans run step by step, and a step that strays raises an AssertionError."""
    checker, call = _checker(), launch.Launch._call

    def printed(function, vector_bytes):
        with mock.patch.object(source, "_Printer", _Printer):
            text = source.print_module(function, vector_bytes)
        # These addresses are compiled in, so they must be part of the cache's key.
        return f"{text}# {_TABLE.ctypes.data} {checker.address}\n"

    def run(text, namespace):
        exec(text, namespace)
        namespace["checked"] = _checked()

    def checked_call(self, number, tasks, frames, memory, own, given=0):
        # The scratch arrays enter `own` within the call, before its first task.
        def run_tasks(*arguments, run=launch.pool.run):
            bounds = [end for array in _arrays(self.needs, memory, own) for end in _bounds(array)]
            _TABLE[: 3 + len(bounds)] = 0, _SPARE.ctypes.data, len(bounds) // 2, *bounds
            run(*arguments)
            assert not _TABLE[0], f"out of bounds: {self.needs.functions[number].loops.summary}"

        with mock.patch.object(launch.pool, "run", run_tasks):
            return call(self, number, tasks, frames, memory, own, given)

    with (
        mock.patch.object(compile, "print_module", printed),
        mock.patch.object(compile, "exec", run, create=True),
        mock.patch.object(launch.Launch, "_call", checked_call),
        mock.patch.object(recording, "_check_recordable", side_effect=recording.Unrecordable),
    ):
        yield
