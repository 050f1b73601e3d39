"""Calling a loaded kernel through its C interface, on operands that have been checked."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcompiler.backends.cpu.export import interface
from tcompiler.backends.cpu.export.loading import Loaded
from tcompiler.backends.cpu.export.signature import SPARSE, SYMMETRIC, Argument
from tcompiler.backends.cpu.export.tensors import FIELD, TENSOR, Held, held, layout_of, record
from tcompiler.errors import InvalidValue, OutOfMemory
from tcompiler.native import blas
from tcompiler.native.memory import Array, address, allocator
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.packing import packed_size

Shape = tuple[int, ...]

_VALUES, _OPTIONS = FIELD["values"], len(interface.OPTIONS)
_WORKSPACE, _REPORT = interface.OPTIONS.index("workspace"), interface.REPORT_BYTES // 8
# The C library reuses so little by itself.
_SMALL_WORKSPACE = 128 << 10
_GEMM_TYPES = ("float32", "float64", "complex64", "complex128")
# By these words all loaded kernels share their threads and their idle memory. They are never freed,
# as a result may outlive this module.
_calloc = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(
    ("calloc", ctypes.CDLL(None))
)
_SHARED = _calloc(1 + interface.SPARE_BLOCKS, 8)


def _refusal(status: int, report: int) -> Exception:
    kind = OutOfMemory if status == interface.NO_MEMORY else InvalidValue
    return kind(ctypes.string_at(report + 8).decode(errors="replace"))


def _options(**fields: int) -> list[int]:
    fields |= {"pool": _SHARED, "spare": _SHARED + 8}
    return [fields.get(name, 0) for name in interface.OPTIONS]


class Prepared:
    """One kernel's copies of the sparse tensors that it has met, for as long as those live."""

    def __init__(self, loaded: Loaded, place: int) -> None:
        self._entries, self._place = loaded.entries, place
        self._kept = weakref.WeakKeyDictionary[Copies, Held]()

    def of(self, operand: Copies, threads: int) -> Held:
        if found := self._kept.get(operand):
            return found
        made = held(operand.primary, self._entries.release)
        if isinstance(operand, Borrowed):
            return made
        words = np.array(_options(threads=threads) + [0] * _REPORT, np.int64)
        report = address(words) + 8 * _OPTIONS
        if status := self._entries.prepare(self._place, made.address, address(words), report):
            raise _refusal(status, report)
        made.note_copies()
        return self._kept.setdefault(operand, made)


class Call:
    """The records for operands of one set of shapes and strides, but for their addresses.

    They are followed by those of the results, the options and the report.
    """

    def __init__(
        self,
        loaded: Loaded,
        prepared: Sequence[tuple[int, Prepared]],
        operands: Sequence[Any],
        shapes: Sequence[Shape],
        threads: int,
    ) -> None:
        """`shapes` has those of the operands, and then those of the results."""
        signature, self._entries, self._threads = loaded.signature, loaded.entries, threads
        self._prepared, self._tables = prepared, list[Array]()
        arguments = enumerate(signature.operands + signature.results)
        self._dense = [(n, n * TENSOR + _VALUES) for n, a in arguments if a.kind != SPARSE]
        self._library = blas.library_for(threads) if loaded.calls_blas else None
        self.shapes, words = shapes[len(operands) :], []
        for argument, shape, operand in zip(signature.operands, shapes, operands, strict=False):
            words += self._record(argument, shape, operand)
        self._results = len(words)
        self._sparse = []
        # For each dense result, what makes an array for it.
        self.allocators: list[Callable[[], Array] | None] = []
        for place, (result, shape) in enumerate(zip(signature.results, self.shapes, strict=True)):
            if result.kind == SPARSE:
                self._sparse.append((place, len(words), shape, result.dtype))
            stored = (packed_size(len(shape), shape[0]),) if result.kind == SYMMETRIC else shape
            what = f"{result.name}, of shape {shape},"
            self.allocators.append(
                None if result.kind == SPARSE else allocator(stored, result.dtype, what)
            )
            words += self._record(result, shape)
        self._options = len(words)
        shares = not any(isinstance(operand, Borrowed) for operand in operands)
        options = {"threads": threads, "choices": interface.SHARE_INDICES * shares}
        for name, kind in zip(interface.OPTIONS[-4:], _GEMM_TYPES, strict=True):
            options[name] = self._library.gemm(np.dtype(kind)) if self._library else 0
        words += _options(**options) + [0] * _REPORT
        self._words = (ctypes.c_int64 * len(words))(*words)
        # Copies of the words that no call is using, each with the arguments that point into it.
        self._idle: list[tuple[Any, list[ctypes.c_int64]]] = []
        size = self._measured(operands)
        is_large = size > _SMALL_WORKSPACE
        self._workspace = is_large and allocator((size,), np.dtype(np.uint8), "the workspace")
        self._words[self._options + _WORKSPACE + 1] = size

    def _record(self, argument: Argument, shape: Shape, array: Any = None) -> list[int]:
        if argument.kind == SPARSE:
            return record()
        is_plain = array is not None and argument.kind != SYMMETRIC
        strides = [stride // array.itemsize for stride in array.strides] if is_plain else []
        self._tables.append(table := np.array([*shape, *strides], np.int64))
        return record(
            type=interface.type_code(argument.dtype),
            order=len(shape),
            shape=address(table),
            strides=address(table) + 8 * len(shape) if strides else 0,
            flags=interface.SYMMETRIC * (argument.kind == SYMMETRIC),
        )

    def _copy(self) -> tuple[Any, list[ctypes.c_int64]]:
        words = type(self._words).from_buffer_copy(self._words)
        places = 0, self._results, self._options, self._options + _OPTIONS
        return words, [ctypes.c_int64(ctypes.addressof(words) + 8 * place) for place in places]

    def _measured(self, operands: Sequence[Any]) -> int:
        words, (first, _, options, report) = self._copy()
        _sparse = self._enter_sparse(words, operands)
        if status := self._entries.workspace(first, options, report):
            raise _refusal(status, report.value)
        return int(words[self._options + _OPTIONS])

    def _enter_sparse(self, words: Any, operands: Sequence[Any]) -> list[Held]:
        found = []
        for place, prepared in self._prepared:
            found.append(kept := prepared.of(operands[place], self._threads))
            ctypes.memmove(ctypes.addressof(words) + 8 * TENSOR * place, kept.address, 8 * TENSOR)
        return found

    def run(self, operands: list[Any], results: list[Any]) -> None:
        """Compute into the arrays of `results`, and put a layout in place of each sparse one."""
        try:
            words, given = copy = self._idle.pop()
        except IndexError:
            words, given = copy = self._copy()
        tensors = operands + results
        sparse = self._prepared and self._enter_sparse(words, operands)
        for place, at in self._dense:
            words[at] = address(tensors[place])
        if self._workspace:
            words[self._options + _WORKSPACE] = address(_workspace := self._workspace())
        run, library = self._entries.run, self._library
        while status := library.serially(run, *given) if library else run(*given):
            if status != interface.SMALL_WORKSPACE:
                raise _refusal(status, given[-1].value)
            # It was measured for another number of entries, which chose another plan.
            words[self._options + _WORKSPACE] = 0
        if self._sparse:
            lent = self._lent(operands, sparse or [])
            for place, at, shape, dtype in self._sparse:
                made = Held(words[at : at + TENSOR], None, self._entries.release)
                results[place] = layout_of(made, shape, dtype, lent)
        self._idle.append(copy)

    def _lent(self, operands: Sequence[Any], records: Sequence[Held]) -> dict[int, Array | Held]:
        """A result keeps alive only what it shares, so that an iteration keeps no history."""
        lent: dict[int, Array | Held] = {at: own for own in records for at in own.copied}
        for place, _ in self._prepared:
            layout = operands[place].primary
            arrays = zip(layout.addresses, layout.arrays(), strict=True)
            lent |= {at: array for at, array in arrays if array.size}
        return lent
