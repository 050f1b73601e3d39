"""`load`, and the kernels that it gives."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tcompiler.backends.cpu.export.calling import Call, Prepared, Shape
from tcompiler.backends.cpu.export.loading import Loaded, load_folder
from tcompiler.backends.cpu.export.signature import DENSE, NUMBER, SPARSE, SYMMETRIC, Argument
from tcompiler.backends.cpu.target import CPU
from tcompiler.backends.folders import FolderName, folder_name
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.forking import no_fork
from tcompiler.kernel.door import admit_tensor, by_name
from tcompiler.kernel.results import returned
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array
from tcompiler.storage.copies import Copies
from tcompiler.storage.symmetric import SymmetricTensor, from_packed, packed_of
from tcompiler.storage.tensor import SparseTensor

_KEPT_CALLS = 256
_CURES = {
    DENSE: "pass {}.to_dense()",
    SPARSE: "pass tcompiler.asarray({}, 'coo')",
    SYMMETRIC: "pass tcompiler.asarray({}, 'symmetric')",
}


class LoadedKernel:
    """An exported kernel, from `load`. Call it as the original; any thread may, at any time."""

    def __init__(self, loaded: Loaded, folder: str, target: CPU) -> None:
        if not isinstance(loaded, Loaded):
            raise InvalidType("make a LoadedKernel with tcompiler.load")
        self._loaded, self._folder, self._target = loaded, folder, target
        self._operands, self._results = loaded.signature.operands, loaded.signature.results
        self._names = tuple(operand.name for operand in self._operands)
        self._expected = frozenset(self._names)
        self._prepared = [
            (place, Prepared(loaded, place))
            for place, operand in enumerate(self._operands)
            if operand.kind == SPARSE
        ]
        # With each, the element type of the arrays that need no more than a glance.
        self._doors = [
            (o.name, o, o.dtype if o.kind == DENSE and o.dtype.kind != "c" else None)
            for o in self._operands
        ]
        self._has_twins = any(operand.same_as for operand in self._operands)
        self._gives_one_array = [result.kind for result in self._results] == [DENSE]
        self._calls: dict[Hashable, Call] = {}

    @property
    def source(self) -> str:
        """The program, in the tensor language."""
        return self._loaded.signature.program

    @property
    def cpu(self) -> str:
        """The one that was picked, of those that were exported."""
        return self._loaded.cpu

    def __call__(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> Any:
        """Run. `out` is an array, or a dict of arrays by result name, and may overlap operands."""
        if operands or named.keys() != self._expected:
            named = by_name(operands, named, self._names)
        key: list[Any] = [self._target.threads or usable_cores()]
        values = []
        for name, argument, plain in self._doors:
            value = named[name]
            if type(value) is ndarray and value.dtype is plain and value.flags.aligned:
                key += value.shape, value.strides
            else:
                value = _admitted(argument, value)
                key += value.shape, value.strides if type(value) is ndarray else type(value)
                value = packed_of(value) if type(value) is SymmetricTensor else value
            values.append(value)
        if self._has_twins:
            self._join_twins(named, values)
        if (call := self._calls.get(kinds := (*key,))) is None:
            shapes = key[1::2] + self._result_shapes(key[1::2])
            if len(self._calls) >= _KEPT_CALLS:
                self._calls.clear()
            call = self._calls[kinds] = Call(self._loaded, self._prepared, values, shapes, key[0])
        if out is not None:
            return self._run_into(call, values, out)
        if self._gives_one_array and (allocate := call.allocators[0]):
            call.run(values, [result := allocate()])
            return result
        call.run(values, results := [allocate and allocate() for allocate in call.allocators])
        return self._returned(call, results)

    def _join_twins(self, named: Mapping[str, Any], values: list[Any]) -> None:
        """The kernel reads one of two operands that it was exported with as one."""
        for place, operand in enumerate(self._operands):
            if operand.same_as and named[operand.name] is not named[operand.same_as]:
                raise InvalidValue(
                    f"{operand.name} must be the same tensor as {operand.same_as}, as it was "
                    "when this kernel was exported: the symmetry of a result rests on that"
                )
            if operand.same_as:
                values[place] = values[self._names.index(operand.same_as)]

    def _result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The operands' are checked on the way."""
        found: dict[int | str, tuple[int, str]] = {}
        for operand, shape in zip(self._operands, shapes, strict=True):
            if len(shape) != len(operand.shape):
                raise InvalidValue(
                    f"{operand.written} has {counted(len(operand.shape), 'index')}, "
                    f"and {operand.name} has {counted(len(shape), 'mode')}, with shape {shape}"
                )
            for wanted, extent in zip(operand.shape, shape, strict=True):
                if isinstance(wanted, int) and extent != wanted:
                    exported = ", ".join(map(str, operand.shape)) + "," * (len(shape) == 1)
                    raise InvalidValue(
                        f"{operand.written} has shape {shape}, and this kernel was exported for "
                        f"({exported}); in a Spec, an extent of None takes any size"
                    )
                first, witness = found.setdefault(wanted, (extent, operand.written))
                if extent != first:
                    raise InvalidValue(
                        f"index {wanted} has extent {first} in {witness} "
                        f"and extent {extent} in {operand.written}"
                    )
        for index, (least, most) in self._loaded.signature.extents.items():
            if not least <= found[index][0] <= most:
                raise InvalidValue(
                    f"index {index} has extent {found[index][0]} in {found[index][1]}, "
                    f"and this kernel takes from {least} to {most}"
                )
        return [
            tuple(n if isinstance(n, int) else found[n][0] for n in result.shape)
            for result in self._results
        ]

    def _run_into(self, call: Call, values: list[Any], out: Any) -> Any:
        with no_fork():
            from tcompiler.kernel.out import checked_out
            from tcompiler.planner.tensors import Tensor
            from tcompiler.storage.formats import coo

        expected = {
            r.name: Tensor(
                shape, r.dtype, format=coo(range(len(shape))) if r.kind == SPARSE else None
            )
            for r, shape in zip(self._results, call.shapes, strict=True)
        }
        arrays = checked_out(out, expected, [r.name for r in self._results if r.kind == SYMMETRIC])
        read = [a for v in values for a in (v.primary.arrays() if isinstance(v, Copies) else [v])]

        def is_direct(array: Array, result: Argument) -> bool:
            plain = type(array) is ndarray and array.flags.c_contiguous and array.flags.aligned
            apart = not any(np.may_share_memory(array, other) for other in read)
            return self._loaded.checks_first and plain and apart and array.dtype == result.dtype

        results = [
            arrays[r.name] if r.name in arrays and is_direct(arrays[r.name], r) else new and new()
            for r, new in zip(self._results, call.allocators, strict=True)
        ]
        call.run(values, results)
        for place, result in enumerate(self._results):
            if result.name in arrays and results[place] is not arrays[result.name]:
                arrays[result.name][...], results[place] = results[place], arrays[result.name]
        return self._returned(call, results)

    def _returned(self, call: Call, results: Sequence[Any]) -> Any:
        named = {}
        for result, shape, value in zip(self._results, call.shapes, results, strict=True):
            if result.kind == SYMMETRIC:
                value = from_packed(value, len(shape), shape[0])
            named[result.name] = SparseTensor(value) if result.kind == SPARSE else value
        return returned(named)

    def __repr__(self) -> str:
        return f"LoadedKernel({self.source.strip()!r}, cpu={self.cpu!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self._folder, self._loaded.digest, self._target)

    def __deepcopy__(self, _: object = None) -> "LoadedKernel":
        return self

    __copy__ = __deepcopy__


def _load_again(folder: str, digest: str, target: CPU) -> LoadedKernel:
    if (loaded := load_folder(folder)).digest != digest:
        raise InvalidValue(f"{folder} now holds another kernel than the one that was pickled")
    return LoadedKernel(loaded, folder, target)


def _admitted(argument: Argument, value: Any) -> Any:
    """A tensor of the kind and the element type that were exported for."""
    name, wanted = argument.name, argument.dtype
    if not argument.shape and type(value) in (bool, int, float, complex):
        return _number(argument, value)
    value = admit_tensor(name, value)
    kind = DENSE if type(value) is ndarray else SPARSE if isinstance(value, Copies) else SYMMETRIC
    if argument.kind == NUMBER:
        if value.shape:
            raise InvalidValue(f"{name} has shape {value.shape}, and must be a number")
        return _number(argument, value.item())
    if kind != argument.kind:
        raise InvalidType(
            f"operand {name} is {kind}, and this kernel was exported for a {argument.kind} one; "
            + _CURES[argument.kind].format(name)
        )
    if value.dtype != wanted:
        raise InvalidType(
            f"operand {name} has element type {value.dtype}, "
            f"and this kernel was exported for {wanted}"
        )
    return value


def _number(argument: Argument, number: complex) -> Array:
    name, wanted = argument.name, argument.dtype
    if np.result_type(wanted, number) != wanted:
        raise InvalidType(
            f"operand {name} is {number!r}, and this kernel was exported for {wanted}"
        )
    try:
        with np.errstate(all="ignore"):
            return np.array(number, wanted)
    except OverflowError:
        raise InvalidValue(f"operand {name} does not fit in {wanted}") from None


def load(folder: FolderName, *, target: CPU | None = None) -> LoadedKernel:
    """The kernel that `Plan.export` wrote to a folder. `target` can limit its threads.

    This runs the folder's native code, so load only what you would trust as a program.
    """
    if not isinstance(target, CPU | None):
        raise InvalidType(
            f"the target of a loaded kernel is a tcompiler.CPU or None, not {target!r}"
        )
    if os.path.isfile(path := folder_name(folder)):
        raise InvalidValue(
            f"{path} is a file, and load takes the folder of an exported kernel; "
            "for a tensor or a model, use tcompiler.read"
        )
    return LoadedKernel(load_folder(path), os.path.abspath(path), target or CPU())
