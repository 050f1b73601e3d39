"""<math> and <random>. Each result is the double-precision one, rounded to its type."""

import functools
import math
from typing import Any

from tcompiler.backends.wse.emulator.csl.builtins.registry import library
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import NUMBERS, coerce, common_type
from tcompiler.backends.wse.emulator.csl.numerics import round_f16, round_f32
from tcompiler.backends.wse.emulator.csl.types import F16, F32, FLOAT, INTEGER, U16, U32, VOID, Type
from tcompiler.backends.wse.emulator.csl.values import Computed, Known, Value

# These take integers too, and cost one scalar operation. `min` and `max` pass a NaN on.
_SIMPLE = {
    "abs": "abs({0})",
    "min": "{0} if {0} <= {1} or {0} != {0} else {1}",
    "max": "{0} if {0} >= {1} or {0} != {0} else {1}",
    "sign": "{0}.__class__(({0} > 0) - ({0} < 0)) if {0} == {0} else {0}",
}
_TEMPLATES = {
    **_SIMPLE,
    **{name: f"{name}({{0}})" for name in ("floor", "ceil", "sqrt", "exp", "log")},
    **{name: f"{name}({{0}})" for name in ("sin", "cos", "tanh")},
    "inv": "divide(1.0, {0})",
    "invsqrt": "divide(1.0, sqrt({0}))",
    "pow": "power({0}, {1})",
}


def _apply(name: str, fixed: Type | None, cx: Context, *given: Value) -> Value:
    type = fixed or common_type(cx, given[0].type, given[-1].type, f"the arguments of {name}")
    if type is INTEGER and name not in _SIMPLE:
        type = FLOAT
    if type.kind not in (NUMBERS if name in _SIMPLE else ("float",)):
        raise cx.error(f"{name} does not take a {type}")
    arguments = [coerce(cx, each, type, f"the argument of {name}") for each in given]
    result = cx.rounded(type, _TEMPLATES[name], *arguments, cost=name in _SIMPLE)
    if isinstance(result, Computed) and name not in _SIMPLE:
        cx.writer.pending += cx.layout.costs.math_function
    return result


@functools.cache
def mathematics() -> Value:
    members: dict[str, Any] = {}
    for suffix, type in {"": None, "_f32": F32, "_f16": F16}.items():
        for name, template in _TEMPLATES.items():
            function = functools.partial(_apply, name, type)
            members[name + suffix] = (1 + ("{1}" in template), function)
    for name, exact in {"PI": math.pi, "E": math.e}.items():
        members[name] = Known(FLOAT, exact)
        members[f"{name}_f32"] = Known(F32, round_f32(exact))
        members[f"{name}_f16"] = Known(F16, round_f16(exact))
    return library(**members)


def _draw(
    template: str, result: Type, taken: tuple[Type, ...], cx: Context, *given: Value
) -> Value:
    cx.writer.pending += cx.layout.costs.math_function
    codes = (cx.code(coerce(cx, x, t, "an argument")) for x, t in zip(given, taken, strict=True))
    return cx.result_of(result, template.format(*codes))


@functools.cache
def randomness() -> Value:
    forms: dict[str, tuple[str, Type, tuple[Type, ...]]] = {
        "set_global_prng_seed": ("dice.seed({0})", VOID, (U32,)),
        "random_f16": ("dice.uniform({0}, {1}, round_f16)", F16, (F16, F16)),
        "random_f32": ("dice.uniform({0}, {1}, round_f32)", F32, (F32, F32)),
        "random_pow_u32": ("dice.bits({0})", U32, (U16,)),
        "random_normal_f32": ("round_f32(dice.normal())", F32, ()),
    }
    return library(
        **{name: (len(form[2]), functools.partial(_draw, *form)) for name, form in forms.items()}
    )
