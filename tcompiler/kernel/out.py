"""The arrays that `out=` puts results in."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.ir.checks import normal_name
from tcompiler.kernel.operands import borrowed_arrays
from tcompiler.native.memory import Array, address
from tcompiler.planner.overwriting import may_overwrite
from tcompiler.planner.plan import Native, Nest, Plan, written_by
from tcompiler.planner.tensors import Tensor, row_major

# The strides of results, in elements, by name.
Strides = tuple[tuple[str, tuple[int, ...]], ...]

_CHEAP_COPY = 1 << 20


def checked_out(
    out: Any, results: Mapping[str, Tensor], symmetric: Collection[str]
) -> dict[str, Array]:
    """The caller's arrays, by result name."""
    names = ", ".join(results)
    if isinstance(out, Mapping):
        arrays = {normal_name(str(name)): array for name, array in out.items()}
    elif len(results) == 1:
        arrays = {names: out}
    else:
        raise InvalidType(f"the results are {names}, so out is a dict of arrays by name")
    for name, array in arrays.items():
        if name not in results:
            raise InvalidValue(f"out names {name}, which is not a result; they are {names}")
        result = results[name]
        if not isinstance(array, np.ndarray):
            raise InvalidType(f"out for {name} must be a NumPy array, not {type(array).__name__}")
        if result.format or name in symmetric:
            kind = "sparse" if result.format else "symmetric"
            raise InvalidType(
                f"{name} is {kind}, so it cannot go into out; "
                f"compile with formats={{{name!r}: 'dense'}} for an array"
            )
        if array.shape != result.shape:
            raise InvalidValue(
                f"out for {name} has shape {array.shape}, and {name} has {result.shape}"
            )
        if array.dtype.kind not in "biufc" or not np.can_cast(result.dtype, array.dtype):
            raise InvalidType(f"out for {name} is {array.dtype}, which cannot hold {result.dtype}")
        if not array.flags.writeable:
            raise InvalidValue(f"out for {name} is read-only")
        low, high = np.lib.array_utils.byte_bounds(array)
        if high - low < array.nbytes:
            raise InvalidValue(f"out for {name} overlaps itself, with strides {array.strides}")
        for other, earlier in arrays.items():
            if other == name:
                break
            if np.shares_memory(array, earlier):
                raise InvalidValue(f"out for {other} and out for {name} overlap")
    return arrays


def written_in_place(
    arrays: Mapping[str, Array], plan: Plan, operands: Collection[Any]
) -> dict[str, Array]:
    """Those of the caller's arrays that a kernel can write straight to, by the plan's names.

    `operands` are in the plan's order.
    """
    found = {}
    for name, array in _writable(arrays, plan, operands).items():
        result = plan.tensors[plan.results[name]]
        is_compact = array.flags.c_contiguous and result.strides == row_major(result.shape)
        if is_compact or _strides(array) == result.strides:
            found[plan.results[name]] = array
    return found


def strides_to_plan_for(
    arrays: Mapping[str, Array], plan: Plan, operands: Collection[Any]
) -> Strides:
    """Those of the arrays that are not in C order, and are large enough to be worth a plan."""
    large = {n: a for n, a in arrays.items() if a.nbytes > _CHEAP_COPY and not a.flags.c_contiguous}
    found = ((name, _strides(array)) for name, array in _writable(large, plan, operands).items())
    return tuple((name, strides) for name, strides in found if strides)


def follows(plan: Plan, strides: Strides) -> bool:
    """Whether each of these results is written with its strides, by one nest and in one piece."""
    nests = {step.target.name: step for step in plan.steps if isinstance(step, Nest)}
    return all(
        (nest := nests.get(plan.results[name]))
        and plan.tensors[nest.target.name].strides == wanted
        and (nest.split.threads == 1 or nest.split.owned == len(nest.split.loops))
        for name, wanted in strides
    )


def _strides(array: Array) -> tuple[int, ...]:
    """In elements, if they are positive and each clears all the smaller ones; otherwise none."""
    reach = array.itemsize
    for stride, extent in sorted(zip(array.strides, array.shape, strict=True)):
        if stride % array.itemsize or stride < (reach if extent > 1 else 0):
            return ()
        reach += stride * (extent - 1)
    return tuple(stride // array.itemsize for stride in array.strides)


def _writable(
    arrays: Mapping[str, Array], plan: Plan, operands: Collection[Any]
) -> dict[str, Array]:
    # A step that can still refuse the call must find the caller's arrays untouched.
    checks = [n for n, step in enumerate(plan.steps) if not isinstance(step, Native)]
    early = {name for step in plan.steps[: max(checks, default=0)] for name in written_by(step)}
    named = zip(plan.operands, operands, strict=False)
    dense = {name: operand for name, operand in named if isinstance(operand, np.ndarray)}
    return {
        name: array
        for name, array in arrays.items()
        if plan.results[name] not in early
        and type(array) is np.ndarray
        and array.flags.aligned
        and array.dtype == plan.tensors[plan.results[name]].dtype
        and not any(np.may_share_memory(array, other) for other in borrowed_arrays(operands))
        and all(
            address(array) == address(operand) and can_replace(array, name, operand, read, plan)
            for read, operand in dense.items()
            if np.may_share_memory(array, operand)
        )
    }


def can_replace(array: Array, result: str, operand: Array, name: str, plan: Plan) -> bool:
    """Whether `array` could be written directly if it started where operand `name` does."""
    alike = (array.dtype, array.shape, array.strides) == (
        operand.dtype,
        operand.shape,
        operand.strides,
    )
    packed = plan.tensors[name].packed
    return alike and not packed and may_overwrite(plan, plan.results[result], name)
