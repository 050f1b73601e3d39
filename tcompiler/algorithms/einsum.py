"""`einsum`, with NumPy's options, result types and kinds of error."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from tcompiler.algorithms.targets import admitted, collective
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import Error, InvalidType, InvalidValue, UnknownName
from tcompiler.frontends import einsum as frontend
from tcompiler.frontends.einsum import RESULT, Contraction, Subscripts
from tcompiler.ir.expr import Program
from tcompiler.ir.limits import MAX_FACTORS
from tcompiler.kernel.devices import Device
from tcompiler.kernel.door import admit_each
from tcompiler.kernel.kernel import Kernel, run_admitted
from tcompiler.kernel.ranks import MPI, Target
from tcompiler.kernel.shortcuts import Shortcut, joined, kinds_of, passed_as_given
from tcompiler.kernel.targets import kernel_target
from tcompiler.native.memory import Array, DType
from tcompiler.planner.program import Request
from tcompiler.records import record, replace
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.elements import named_type
from tcompiler.storage.symmetric import SymmetricTensor, from_packed, packed_of

_KEPT_CALLS = 1024
_NAMES = tuple(map(frontend.operand_name, range(MAX_FACTORS)))
_NUMBERS = tuple(map(str, range(MAX_FACTORS)))
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_LISTS, _LABELS = {list, tuple}, {int, type(...)}
_TRUNCATED_KINDS = {"f": "c", "i": "fc", "u": "fc"}


@record
class _Call:
    """All that follows from the subscripts, the options and the operands' shapes and types."""

    shape: tuple[int, ...]
    element: DType
    # The operands that lose their fractions or imaginary parts, under casting="unsafe".
    truncated: tuple[int, ...]
    # None if the result is a view of the only operand.
    kernel: Kernel | None = None
    view_strides: tuple[int, ...] = ()
    # Whether the kernel computes the result's transpose, which is the result in Fortran order.
    transposes: bool = False
    fortran: bool = False
    writes_out: bool = False


T = TypeVar("T")

# By the kinds of operands past the door, and by the kinds of those that it lets through unchanged.
_calls: dict[Hashable, _Call] = {}
_repeats: dict[Hashable, tuple[_Call, Shortcut | None]] = {}


@collective
def einsum(
    *operands: Any,
    out: Array | None = None,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = False,
    target: Target | Device | None = None,
) -> Any:
    """`numpy.einsum`, for sparse operands too.

    Call it as `einsum("ij,jk->ik", A, B)` or `einsum(A, [0, 1], B, [1, 2], [0, 2])`. `optimize`
    is checked as NumPy checks it, but the planner always chooses the order of contraction.
    """
    spelling: Any
    if operands and type(operands[0]) is str:
        spelling, given = operands[0], operands[1:]
    else:
        spelling, given = _spelling(operands)
    path = None if optimize is False else _path_name(optimize)
    # NumPy holds that a dtype equals None if it is float64.
    asked = (spelling, dtype, dtype is None, order, casting, path, target)
    key: Any = (*asked, out is None, *kinds_of(given if out is None else (*given, out)))
    try:
        known = _repeats.get(key)
    except TypeError:  # An option cannot be hashed, and so is about to be refused.
        known = key = None
    if known is not None:
        call, shortcut = known
        if shortcut is None:
            return _view(given[0], call)
        if out is None or out.flags.writeable:
            result = shortcut.run(given, out if call.writes_out else None)
            if result is not None:
                return _finished(result, call, out)

    subscripts, given = _split(operands) if type(spelling) is tuple else (spelling, given)
    frontend.check_count(len(given))
    values: list[Any] = admit_each(functools.partial(admitted, target=target), _NUMBERS, given)
    if out is not None and not isinstance(out, np.ndarray):
        raise InvalidType(f"out must be a NumPy array, not {type(out).__name__}")
    options = (dtype, order, casting, path, target)
    kind = key and (asked, _kind(out), *map(_kind, values))
    if (found := _calls.get(kind)) is None:
        found = _keep(_calls, kind, _prepare(subscripts, values, out, *options))
    call, shortcut = found, None
    if call.kernel is None:
        result = _view(values[0], call)
    else:
        if out is not None and not out.flags.writeable:
            raise InvalidValue("out is read-only")
        for number in call.truncated:
            if isinstance(values[number], DistributedTensor):
                raise InvalidType(
                    f"operand {number} is distributed, and einsum cannot truncate it from "
                    f"{values[number].dtype} to {call.element}; convert it before it is scattered"
                )
            values[number] = _truncated(values[number], call.element)
        named = dict(zip(_NAMES, values, strict=False))
        try:
            result, shortcut = run_admitted(call.kernel, named, out if call.writes_out else None)
        except Error as error:
            error.args = (frontend.with_operand_numbers(str(error)),)
            raise
        result = _finished(result, call, out)
    plain = out is None or type(out) is np.ndarray
    if (shortcut or call.kernel is None) and plain and passed_as_given(given, values):
        _keep(_repeats, key, (call, shortcut and joined(known and known[1], shortcut)))
    return result


def _keep(kept: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(kept) >= _KEPT_CALLS:
        kept.clear()
    if key is not None:
        kept[key] = value
    return value


def _finished(result: Any, call: _Call, out: Array | None) -> Any:
    if out is not None:
        if result is not out:
            whole = result.gather() if isinstance(result, DistributedTensor) else result
            np.copyto(out, whole, casting="unsafe")
        return out
    if not isinstance(result, np.ndarray):
        return result
    if not result.ndim:
        return result[()]
    return result.T if call.transposes else np.asfortranarray(result) if call.fortran else result


def _spelling(arguments: tuple[Any, ...]) -> tuple[Hashable, tuple[Any, ...]]:
    """As `_split`, but plain lists of labels are left unparsed, as tuples."""
    paired = len(arguments) // 2 * 2
    lists = arguments[1:paired:2] + arguments[paired:]
    if paired and _LISTS.issuperset(map(type, lists)) and not isinstance(arguments[0], str | bytes):
        labels = (*map(tuple, lists),)
        if _LABELS.issuperset(map(type, itertools.chain(*labels))):
            return labels, arguments[:paired:2]
    return _split(arguments)


def _split(arguments: tuple[Any, ...]) -> tuple[str | Subscripts, tuple[Any, ...]]:
    if arguments and isinstance(text := arguments[0], str | bytes):
        return text if isinstance(text, str) else text.decode(errors="replace"), arguments[1:]
    paired = len(arguments) // 2 * 2
    frontend.check_count(paired // 2)
    return frontend.from_sublists(arguments[1:paired:2], arguments[paired:]), arguments[:paired:2]


def _kind(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides
    return None if value is None else (value.dtype, value.shape)


def _path_name(optimize: Any) -> str | None:
    """The search that `optimize` asks NumPy for; None if it asks for none."""
    if optimize is False:
        return None
    match optimize:
        case str():
            return optimize
        case True | None | ["einsum_path", *_]:
            return "optimal"
        case [str(name), int() | float()]:
            return name
    raise InvalidType(
        "optimize is True, False, 'greedy', 'optimal', one of those names and a memory limit, "
        f"or a path from numpy.einsum_path, not {optimize!r}"
    )


def _prepare(
    subscripts: str | Subscripts,
    values: Sequence[Any],
    out: Array | None,
    dtype: DTypeLike | None,
    order: str | None,
    casting: str,
    path: str | None,
    target: Target | Device | None,
) -> _Call:
    target, fortran = kernel_target(target), _is_fortran(order, values)
    if isinstance(subscripts, str):
        subscripts = frontend.parse_subscripts(subscripts)
    contraction = frontend.bind(subscripts, [value.shape for value in values], path is not None)
    # NumPy looks the name up only if there is an order to choose.
    if path not in (None, "greedy", "optimal") and len(values) > 2 and contraction.summed:
        raise UnknownName(f"optimize names {path!r}; the searches are 'greedy' and 'optimal'")
    element = _element_type(values, out, dtype, casting)
    if isinstance(target, Device) and dtype is not None:
        only = target._element
        if only is not None and element != only:
            raise InvalidType(f"dtype is {element}, and {target._called} computes in {only}")
    lost = _TRUNCATED_KINDS.get(element.kind, "")
    truncated = tuple(number for number, value in enumerate(values) if value.dtype.kind in lost)
    call = _Call(contraction.shape, element, truncated)
    if out is not None:
        _check_out(out, contraction)
        call = replace(call, writes_out=(out.dtype, out.shape) == (element, contraction.shape))
    elif isinstance(target, MPI) or not all(isinstance(value, np.ndarray) for value in values):
        call = replace(call, fortran=fortran)
    elif order in (None, "K", "k") and _only_rearranges(contraction) and element == values[0].dtype:
        return replace(call, view_strides=_view_strides(values[0], contraction))
    elif fortran:
        call = replace(call, transposes=True)
        contraction = replace(contraction, output=contraction.output[::-1])
    return replace(call, kernel=_kernel(contraction.program(element), out is not None, target))


def _only_rearranges(contraction: Contraction) -> bool:
    return len(contraction.inputs) == 1 and not contraction.summed


def _truncated(value: Array | Copies | SymmetricTensor, element: DType) -> Any:
    """NumPy converts, since machine code has no defined answer for a float out of range."""
    if isinstance(value, np.ndarray):
        return value.real.astype(element)
    if isinstance(value, SymmetricTensor):
        return from_packed(packed_of(value).real.astype(element), value.ndim, len(value))
    return Borrowed(replace(value.primary, values=value.primary.values.real.astype(element)))


@functools.lru_cache(maxsize=256)
def _kernel(program: Program, dense: bool, target: Target | Device) -> Kernel:
    request = Request(program, (RESULT,), {RESULT: None} if dense else {})
    return Kernel(request, target, reproducible=False)


def _is_fortran(order: str | None, values: Sequence[Any]) -> bool:
    if not isinstance(order, str | None):
        raise InvalidType(f"order is a string, not {type(order).__name__}")
    letter = "K" if order is None else order.upper()
    if letter not in ("C", "F", "A", "K"):
        raise InvalidValue(f"order is 'C', 'F', 'A' or 'K', not {order!r}")
    if letter in "CF":
        return letter == "F"
    if not all(isinstance(value, np.ndarray) and value.flags.f_contiguous for value in values):
        return False
    return letter == "A" or not all(value.flags.c_contiguous for value in values)


def _element_type(
    values: Sequence[Any], out: Array | None, dtype: DTypeLike | None, casting: Any
) -> DType:
    """The type that all the arithmetic is done in. As in NumPy, that of `out` has a say."""
    if not isinstance(casting, str):
        raise InvalidType(f"casting is a string, not {type(casting).__name__}")
    if casting not in _CASTINGS:
        raise InvalidValue(f"casting is one of {', '.join(map(repr, _CASTINGS))}, not {casting!r}")
    types = {f"operand {number}": value.dtype for number, value in enumerate(values)}
    if out is not None:
        types["out"] = named_type(out.dtype, "out")
    element = np.result_type(*{*types.values()}) if dtype is None else named_type(dtype, "einsum")
    casts = [(what, kind, element) for what, kind in types.items()]
    if out is not None:
        casts.append(("the result", element, out.dtype))
    rule: Any = casting
    for what, source, wanted in casts:
        if not np.can_cast(source, wanted, rule):
            raise InvalidType(f"{what} cannot go from {source} to {wanted} with casting={rule!r}")
    return element


def _check_out(out: Array, contraction: Contraction) -> None:
    shape = contraction.shape
    if out.ndim != len(shape) or any(
        n not in (1, m) for n, m in zip(shape, out.shape, strict=True)
    ):
        raise InvalidValue(f"out has shape {out.shape}, and the result has {shape}")


def _view_strides(array: Array, contraction: Contraction) -> tuple[int, ...]:
    strides = dict.fromkeys(contraction.output, 0)
    for index, stride in zip(contraction.inputs[0], array.strides, strict=True):
        strides[index] += stride
    return tuple(strides.values())


def _view(array: Array, call: _Call) -> Any:
    """A transpose or diagonal, which can be written through as NumPy's can."""
    shape, strides = call.shape, call.view_strides
    if array.flags.forc and array.size:
        view = np.ndarray(shape, array.dtype, array, 0, strides)
    else:
        view = as_strided(array, shape, strides)
    return view if shape else view[()]
