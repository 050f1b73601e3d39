"""Arithmetic on Python numbers in a driver, by kernels of no loops.

Integers are 64-bit ones where the result is an integer, and otherwise reals, which cannot wrap.
"""

import functools
from collections.abc import Sequence

import numpy as np

from tcompiler.backends.cpu.export.code import Scope, message
from tcompiler.backends.cpu.export.launches import Launching
from tcompiler.ir.expr import Access, Apply, Cast, Const, Expr, Number
from tcompiler.ir.numbers import apply_to_numbers, as_element
from tcompiler.ir.open_extents import Open, Symbol, extent_of
from tcompiler.ir.printing import show
from tcompiler.ir.promotion import Promotion, default_type
from tcompiler.native.memory import DType
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Nest, Plan, Scalar
from tcompiler.planner.tensors import Tensor

_FLAG, _INTEGER, _REAL = map(np.dtype, ("bool", "int64", "float64"))


class Numbers:
    def __init__(self, scope: Scope, operands: dict[str, DType]) -> None:
        self._scope, self._types = scope, dict(operands)
        self._places = {name: scope.values[name] for name in operands}
        self._known: dict[str, Expr] = {}

    def compute(self, step: Scalar) -> None:
        scope, wraps = self._scope, isinstance(step.expr, Cast)
        expr = self._known[step.name] = self._folded(step.expr)
        if (tensor := scope.plan.tensors.get(step.name)) is None:
            return
        dtype = tensor.dtype
        if isinstance(expr, Const):
            element = as_element(expr.value, dtype, show(step.expr)).tobytes().ljust(16, b"\0")
            words = map(str, np.frombuffer(element, _INTEGER))
            scope.values[step.name] = scope.code.let("number", words)
        elif isinstance(expr, Access) and self._types[expr.name] == dtype:
            scope.values[step.name] = self._places[expr.name]
        else:
            is_integer = dtype.kind in "iu"
            if is_integer and not wraps:
                self._check_fit(expr, dtype, show(step.expr))
            wide = self._widened(expr, _INTEGER if is_integer else _REAL)
            scope.values[step.name] = self._evaluated(wide, dtype)

    def _folded(self, expr: Expr) -> Expr:
        """In terms of operands and open extents, or else a constant."""
        match expr:
            case Cast():
                return self._folded(expr.arg)
            case Access():
                return self._known.get(expr.name, expr)
            case Const(value=Open() as size):
                products = [
                    _joined("mul", [Const(n), *map(self._extent, product)])
                    for product, n in size.terms.items()
                ]
                return _joined("add", products)
            case Apply():
                args = tuple(map(self._folded, expr.args))
                values = [arg.value for arg in args if isinstance(arg, Const)]
                is_known = len(values) == len(args)
                return (
                    Const(apply_to_numbers(expr.op, values)) if is_known else Apply(expr.op, args)
                )
        return expr

    def _extent(self, symbol: object) -> Expr:
        assert isinstance(symbol, Symbol)
        if (name := f"size({symbol.name})") not in self._places:
            self._places[name] = self._scope.code.let("extent", [extent_of(symbol)])
            self._types[name] = _INTEGER
        return Access(name, ())

    def _sample(self, expr: Expr) -> Number:
        if isinstance(expr, Apply):
            return apply_to_numbers(expr.op, [*map(self._sample, expr.args)])
        if isinstance(expr, Access):
            one: Number = self._types[expr.name].type(1).item()
            return one
        assert isinstance(expr, Const)
        return expr.value

    def _widened(self, expr: Expr, integers: DType) -> Expr:
        """With the type of every part stated, since a comparison too gives a number."""
        kind = default_type(self._sample(expr))
        if isinstance(expr, Apply):
            expr = Apply(expr.op, tuple(self._widened(arg, integers) for arg in expr.args))
        return Cast(expr, kind if kind.kind in "fc" else integers)

    def _check_fit(self, expr: Expr, dtype: DType, what: str) -> None:
        exact, rough = (self._widened(expr, integers) for integers in (_INTEGER, _REAL))
        bounds, most = np.iinfo(dtype), int(np.iinfo(_INTEGER).max)
        # The two differ if the integer has wrapped, or stands for a fraction.
        gap = Apply("abs", (Apply("sub", (rough, Cast(exact, _REAL))),))
        tests = (
            Apply("le", (gap, Apply("mul", (Const(1e-9), Apply("abs", (rough,)))))),
            Apply("ge", (exact, Const(int(bounds.min)))),
            Apply("le", (exact, Const(min(int(bounds.max), most)))),
        )
        fits = self._evaluated(_joined("mul", tests), _FLAG)
        with self._scope.code.block(f"if not load({fits}, 0, 1)"):
            refusal = message(f"{what} does not fit in {dtype}")
            self._scope.code.do("fail", "run", "OUT_OF_RANGE", refusal, 0, 0)

    def _evaluated(self, expr: Expr, dtype: DType) -> str:
        code, target = self._scope.code, Access("=", (), dtype)
        nest = Nest(
            target, Promotion("", self._types, {}).typed(expr, dtype), (), {}, {}, Write.STORE
        )
        tensors = {name: Tensor((), kind) for name, kind in (self._types | {"=": dtype}).items()}
        plan = Plan(self._scope.plan.machine, tensors, (), (nest,), {})
        place = code.let("number", "stack(2)")
        Launching(Scope(code, plan, dict(self._places), into={"=": place}), nest).write()
        return place


def _joined(op: str, parts: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda a, b: Apply(op, (a, b)), parts)
