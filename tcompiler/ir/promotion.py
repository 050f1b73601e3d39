"""Element types: NumPy's promotion, with each product's factors cast to its final type first."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from tcompiler.errors import Error, InvalidType, InvalidValue
from tcompiler.ir.expr import Access, Apply, Cast, Const, Expr, Number, Reduce, Size, type_of
from tcompiler.ir.numbers import as_element, evaluate_number
from tcompiler.ir.operators import OPERATORS, REDUCTIONS
from tcompiler.ir.printing import point_at, show
from tcompiler.ir.rewrites import term_places, terms_of
from tcompiler.native.memory import DType
from tcompiler.records import record

# An array's element type, or a sample of a Python number.
Type: TypeAlias = DType | Number

_BOOL, _INT64, _UINT64, _FLOAT64 = map(np.dtype, ("bool", "int64", "uint64", "float64"))


def default_type(kind: Type) -> DType:
    """The element type of a value that meets no array."""
    return np.result_type(type(kind)(1)) if isinstance(kind, int | float | complex) else kind


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if type_of(expr) == dtype else Cast(expr, dtype, expr.at)


@record(frozen=False)
class Promotion:
    """Types the expressions of one statement.

    A Python number that is not a literal becomes a scalar tensor, listed in `numbers`, which is
    computed before the kernels run. A `Cast` that a front end puts around a product gives that
    product's final type, so its sums do not widen.
    """

    source: str
    types: Mapping[str, Type]
    extents: Mapping[str, int]
    numbers: dict[Access, Expr] = field(default_factory=dict)
    _known: dict[Expr, Type] = field(default_factory=dict)

    def typed(self, expr: Expr, dtype: DType | None = None) -> Expr:
        """`expr` with every node typed, and converted to `dtype` if one is given."""
        kind = self.infer(expr)
        dtype = default_type(kind) if dtype is None else dtype
        if not isinstance(kind, np.dtype):
            return self._number(expr, dtype)
        match expr:
            case Access():
                return cast(self.access(expr), dtype)
            case Cast():
                return cast(self._factor(expr.arg, kind), dtype)
            case Apply(op="mul" | "div") | Reduce(op="sum"):
                return cast(self._factor(expr, kind), dtype)
            case Reduce():
                body = self._factor(expr.body, kind)
                return cast(Reduce(expr.op, expr.indices, body, expr.at), dtype)
        assert isinstance(expr, Apply)
        return cast(self._apply(expr, kind), dtype)

    def typed_like(self, expr: Expr, dtype: DType) -> Expr:
        """`expr` with its terms computed in at least `dtype`, and their sum converted to that."""
        kinds = [self.infer(term) for term in terms_of(expr)]
        common = np.result_type(dtype, *map(_sample, kinds))
        total = self._terms(expr, common)
        if common.kind == "c" and dtype.kind == "f":
            total = Apply("real", (total,), np.finfo(common).dtype)
        if dtype.kind == "b" or not np.can_cast(type_of(total), dtype, "same_kind"):
            message = f"these terms are {common}, and cannot be added up in a tensor of {dtype}"
            raise InvalidType(point_at(self.source, expr.at, message))
        return cast(total, dtype)

    def _terms(self, expr: Expr, dtype: DType) -> Expr:
        if not (places := term_places(expr)):
            return self._factor(expr, dtype)
        if isinstance(expr, Reduce):
            return Reduce("sum", expr.indices, self._terms(expr.body, dtype), expr.at)
        assert isinstance(expr, Apply)
        args = [
            self._terms(arg, dtype) if place in places else self.typed(arg, _BOOL)
            for place, arg in enumerate(expr.args)
        ]
        return Apply(expr.op, tuple(args), dtype, expr.at)

    def access(self, access: Access) -> Access:
        subscripts = [self._gather(s) if isinstance(s, Access) else s for s in access.subscripts]
        dtype = default_type(self.types[access.name])
        return Access(access.name, tuple(subscripts), dtype, access.at)

    def infer(self, expr: Expr) -> Type:
        if expr not in self._known:
            self._known[expr] = self._infer(expr)
        return self._known[expr]

    def _infer(self, expr: Expr) -> Type:
        match expr:
            case Access():
                return self.types[expr.name]
            case Cast():
                return expr.dtype
            case Reduce():
                body = default_type(self.infer(expr.body))
                self._result_type(REDUCTIONS[expr.op], [body, body], expr.at)
                return body if expr.op in ("max", "min") else np.zeros(0, body).sum().dtype
            case Apply() if any(isinstance(self.infer(arg), np.dtype) for arg in expr.args):
                if expr.op not in ("mul", "div"):
                    return self._result_type(expr.op, [*map(self.infer, expr.args)], expr.at)
                factors, divides = self._factor_types(expr)
                common = np.result_type(*map(_sample, factors))
                return _FLOAT64 if divides and common.kind not in "fc" else common
            case Apply():
                self._result_type(expr.op, [*map(self.infer, expr.args)], expr.at)
        samples = {name: t for name, t in self.types.items() if not isinstance(t, np.dtype)}
        return evaluate_number(expr, samples, self.extents)

    def _factor_types(self, expr: Expr) -> tuple[list[Type], bool]:
        """The types of a product's factors and denominators, and whether it has denominators."""
        if not (isinstance(expr, Apply) and expr.op in ("mul", "div")) or not any(
            isinstance(self.infer(arg), np.dtype) for arg in expr.args
        ):
            return [self.infer(expr)], False
        left, divides = self._factor_types(expr.args[0])
        if expr.op == "div":
            return [*left, self.infer(expr.args[1])], True
        right, also = self._factor_types(expr.args[1])
        return left + right, divides or also

    def _result_type(self, op: str, args: list[Type], at: int) -> DType:
        operator = OPERATORS[op]
        try:
            if not operator.takes_complex and any(default_type(a).kind == "c" for a in args):
                raise TypeError
            with np.errstate(all="ignore"):
                return np.asarray(operator.numpy(*map(_sample, args))).dtype
        except TypeError:
            kinds = " and ".join(dict.fromkeys(str(default_type(arg)) for arg in args))
            message = f"{operator.symbol or op} is not defined for {kinds}"
            raise InvalidType(point_at(self.source, at, message)) from None

    def _factor(self, expr: Expr, dtype: DType) -> Expr:
        """Part of a product whose final type is `dtype`."""
        if isinstance(self.infer(expr), np.dtype):
            match expr:
                case Apply(op="mul" | "div", args=(left, right)):
                    second = self._factor if expr.op == "mul" else self.typed
                    args = (self._factor(left, dtype), second(right, dtype))
                    return Apply(expr.op, args, dtype, expr.at)
                case Reduce(op="sum"):
                    return Reduce("sum", expr.indices, self._factor(expr.body, dtype), expr.at)
        return self.typed(expr, dtype)

    def _apply(self, expr: Apply, result: DType) -> Expr:
        if expr.op == "where":
            branches = [self.typed(arg, result) for arg in expr.args[1:]]
            return Apply("where", (self.typed(expr.args[0], _BOOL), *branches), result, expr.at)
        kinds = [self.infer(arg) for arg in expr.args]
        common = np.result_type(*map(_sample, kinds), result)
        integers = all(default_type(kind).kind in "iu" for kind in kinds)
        if integers and result == _BOOL and len({*map(repr, kinds)}) > 1:
            return self._compare_integers(expr, kinds)
        if expr.op == "pow" and isinstance(exponent := expr.args[1], Const):
            if exponent.value == 2:
                return Apply("square", (self.typed(expr.args[0], common),), result, expr.at)
            if common.kind in "iu" and exponent.value.real < 0:
                message = f"a negative power of {common} is no integer; write {exponent.value}.0"
                raise InvalidValue(point_at(self.source, expr.at, message))
        return Apply(expr.op, tuple(self.typed(arg, common) for arg in expr.args), result, expr.at)

    def _compare_integers(self, expr: Apply, kinds: list[Type]) -> Expr:
        """Exactly, as NumPy does, though neither type may hold the other's values."""

        def compare(dtype: DType) -> Expr:
            return Apply(expr.op, tuple(self.typed(a, dtype) for a in expr.args), _BOOL, expr.at)

        signed = [default_type(kind).kind == "i" for kind in kinds]
        unsigned_64 = _UINT64 in map(default_type, kinds)
        widest = _UINT64 if unsigned_64 else _INT64
        for arg in expr.args:
            if isinstance(arg, Const):
                fits = np.iinfo(widest).min <= arg.value.real <= np.iinfo(widest).max
                return compare(widest if fits else _FLOAT64)
        if not unsigned_64 or not any(signed):
            return compare(widest)
        side = self.typed(expr.args[signed.index(True)], _INT64)
        negative = Apply("lt", (side, Const(0, _INT64)), _BOOL)
        verdict = bool(OPERATORS[expr.op].numpy(*(-int(flag) for flag in signed)))
        unsigned = tuple(cast(self.typed(arg), _UINT64) for arg in expr.args)
        otherwise = Apply(expr.op, unsigned, _BOOL)
        return Apply("where", (negative, Const(verdict, _BOOL), otherwise), _BOOL, expr.at)

    def _gather(self, access: Access) -> Access:
        kind = default_type(self.types[access.name])
        if kind.kind not in "iu":
            message = f"{access.name} is used as an index, so it must hold integers, not {kind}"
            raise InvalidType(point_at(self.source, access.at, message))
        return self.access(access)

    def _number(self, expr: Expr, dtype: DType) -> Expr:
        if isinstance(expr, Const):
            try:
                return Const(as_element(expr.value, dtype, "this number").item(), dtype, expr.at)
            except Error as error:
                raise InvalidValue(point_at(self.source, expr.at, str(error))) from None
        value = with_sizes(expr, self.extents)
        scalar = Access(f"{dtype}({show(value)})", (), dtype, expr.at)
        self.numbers[scalar] = value
        return scalar


def with_sizes(expr: Expr, extents: Mapping[str, int]) -> Expr:
    """Arithmetic on Python numbers, with each `size` replaced by its value."""
    if isinstance(expr, Apply):
        return Apply(expr.op, tuple(with_sizes(arg, extents) for arg in expr.args))
    return Const(extents[expr.index]) if isinstance(expr, Size) else expr


def _sample(kind: Type) -> Any:
    return np.ones(1, kind) if isinstance(kind, np.dtype) else type(kind)(1)
