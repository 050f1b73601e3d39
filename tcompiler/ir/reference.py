"""The meaning of a program in plain dense NumPy: slow, obvious, and for checking only.

Each index of a statement is one axis, and every subexpression is an array over all of them, with
a second array that says where it is present. Nothing here is shared with the compiler but the
parsed program, its extents and the operators' NumPy forms.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.ir.expr import Access, Apply, Const, Expr, Program, Reduce, Size, Statement
from tcompiler.ir.extents import infer_extents
from tcompiler.ir.numbers import apply_to_numbers, as_element, is_number
from tcompiler.ir.operators import OPERATORS
from tcompiler.ir.printing import show
from tcompiler.ir.rewrites import term_places, terms_of
from tcompiler.native.memory import Array, require
from tcompiler.records import record

_MAX_AXES = 64


@record
class Value:
    """An array or a Python number, zero where absent. `present` is None if it cannot be absent."""

    data: Any
    present: Array | None = None


def evaluate(program: Program, operands: Mapping[str, Value]) -> dict[str, Value]:
    """The value of every statement."""
    values = dict(operands)
    shapes = {name: np.shape(value.data) for name, value in operands.items()}
    for statement, extents in zip(program.statements, infer_extents(program, shapes), strict=True):
        if len(extents) > _MAX_AXES:
            raise InvalidValue(
                f"the reference gives each index an axis, so a statement may have {_MAX_AXES}; "
                f"that of {statement.target.name} has {len(extents)}"
            )
        with np.errstate(all="ignore"):
            evaluator = _Statement(values, extents)
            if like := statement.like:
                model = operands.get(like.name) or values[like.name]
                value = evaluator.run_like(statement, model, like.name in operands)
            else:
                value = evaluator.run(statement)
        values[statement.target.name] = value
    return {s.target.name: values[s.target.name] for s in program.statements}


def _both(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a & b


def _either(a: Array | None, b: Array | None) -> Array | None:
    return None if a is None or b is None else a | b


def _cleared(data: Any, present: Array | None) -> Value:
    if present is None:
        return Value(data)
    return Value(np.where(present, data, np.zeros((), data.dtype)), present)


def as_array(data: Any, dtype: Any = None) -> Array:
    if not is_number(data):
        return np.asarray(data, dtype)
    return as_element(data, np.result_type(type(data)(1)) if dtype is None else dtype, "a number")


class _Statement:
    def __init__(self, values: Mapping[str, Value], extents: Mapping[str, int]) -> None:
        self.values, self.extents = values, extents
        self.types: dict[Expr, Any] = {}

    def spread(self, indices: Any) -> tuple[int, ...]:
        """The shape of an array that varies along `indices` alone."""
        shape = tuple(n if index in indices else 1 for index, n in self.extents.items())
        require(16 * int(np.prod(shape, dtype=object)), "the dense reference")
        return shape

    def run(self, statement: Statement) -> Value:
        target, value = statement.target, self.value(statement.expr)
        if is_number(value.data) and not target.subscripts and not statement.accumulates:
            return value
        if statement.accumulates:
            before = self.values[target.name]
            if is_number(before.data) and is_number(value.data):
                return Value(apply_to_numbers("add", [before.data, value.data]))
            dtype = np.result_type(before.data, value.data)
            data = as_array(before.data, dtype).copy()
            present = None if before.present is None else before.present.copy()
        else:
            dtype = as_array(value.data).dtype
            self.spread(target.free)
            data = np.zeros([self.extents[str(index)] for index in target.subscripts], dtype)
            present = None if value.present is None else np.zeros(data.shape, bool)
        shape = self.spread(target.free)
        # A leading axis of one lets a scalar be indexed like the rest.
        cells = (np.zeros(shape, int), *self.cells(target, data.shape))
        addend = np.broadcast_to(as_array(value.data, dtype), shape)
        if statement.accumulates:
            np.add.at(data[None], cells, addend)
        else:
            data[None][cells] = addend
        if present is not None:
            if value.present is None and target.is_plain:
                return Value(data)
            arriving = True if value.present is None else value.present
            np.logical_or.at(present[None], cells, np.broadcast_to(arriving, shape))
        return Value(data, present)

    def run_like(self, statement: Statement, model: Value, is_operand: bool) -> Value:
        target, zeros = statement.target, np.zeros_like(as_array(model.data))
        common = np.result_type(zeros, *map(self.sample, terms_of(statement.expr)))
        value = self.terms(statement.expr, common)
        addend = value.data.real if zeros.dtype.kind == "f" else value.data
        if zeros.dtype.kind == "b" or not np.can_cast(addend.dtype, zeros.dtype, "same_kind"):
            raise InvalidType(f"{common} cannot be added up in a tensor of {zeros.dtype}")
        shape, present = self.spread(target.free), np.zeros(zeros.shape, bool)
        cells = (np.zeros(shape, int), *self.cells(target, zeros.shape))
        np.add.at(zeros[None], cells, np.broadcast_to(addend.astype(zeros.dtype), shape))
        if is_operand and model.present is not None:
            return _cleared(zeros, model.present)
        if value.present is None if target.is_plain else is_operand:
            return Value(zeros)
        arriving = True if value.present is None else value.present
        np.logical_or.at(present[None], cells, np.broadcast_to(arriving, shape))
        return Value(zeros, present)

    def terms(self, expr: Expr, dtype: Any) -> Value:
        """The right side of a `like` statement, with each term computed in `dtype`."""
        if not (places := term_places(expr)):
            return self.factor(expr, dtype)
        args = [
            self.terms(arg, dtype) if place in places else self.value(arg)
            for place, arg in enumerate(expr.children)
        ]
        if isinstance(expr, Reduce):
            return self.reduce(expr, args[0])
        assert isinstance(expr, Apply)
        return self.apply(expr, args)

    def cells(self, access: Access, shape: tuple[int, ...]) -> tuple[Array, ...]:
        found = []
        for subscript, extent in zip(access.subscripts, shape, strict=True):
            if isinstance(subscript, str):
                found.append(np.arange(extent).reshape(self.spread({subscript})))
            elif isinstance(subscript, int):
                found.append(np.full(self.spread(()), subscript))
            else:
                entries = np.asarray(self.value(subscript).data)
                if entries.dtype.kind not in "iu":
                    raise InvalidType(f"{subscript.name} is used as an index, and is no integer")
                if ((entries < 0) | (entries >= extent)).any():
                    raise InvalidValue(f"{show(subscript)} is out of range for extent {extent}")
                found.append(entries.astype(np.intp))
        return tuple(found)

    def value(self, expr: Expr) -> Value:
        match expr:
            case Const():
                return Value(expr.value)
            case Size():
                return Value(self.extents[expr.index])
            case Access():
                stored = self.values[expr.name]
                if is_number(stored.data):
                    return stored
                self.spread(expr.free)
                cells = self.cells(expr, stored.data.shape)
                present = None if stored.present is None else np.asarray(stored.present[cells])
                return Value(np.asarray(stored.data[cells]), present)
            case Reduce() | Apply(op="mul" | "div") if not is_number(self.sample(expr)):
                return self.factor(expr, self.sample(expr).dtype, outermost=True)
        assert isinstance(expr, Apply)
        return self.apply(expr, [self.value(arg) for arg in expr.args])

    def sample(self, expr: Expr) -> Any:
        """A Python number, or an array of one element, of the type that `expr` has."""
        if expr not in self.types:
            self.types[expr] = self.new_sample(expr)
        return self.types[expr]

    def new_sample(self, expr: Expr) -> Any:
        if isinstance(expr, Reduce):
            body = np.ones(1, as_array(self.sample(expr.body)).dtype)
            return getattr(np, expr.op)(body, keepdims=True)
        if not isinstance(expr, Apply):
            data = (
                self.values[expr.name].data if isinstance(expr, Access) else self.value(expr).data
            )
            return data if is_number(data) else np.ones(1, data.dtype)
        args = [self.sample(arg) for arg in expr.args]
        if expr.op not in ("mul", "div") or all(map(is_number, args)):
            return self.apply(expr, [Value(arg) for arg in args]).data
        factors, pending, divides = [], [expr], False
        while pending:
            node = pending.pop()
            divides |= node.op == "div"
            for place, arg in enumerate(node.args):
                if self.is_product(arg) and (node.op, place) != ("div", 1):
                    pending.append(arg)
                else:
                    factors.append(self.sample(arg))
        product = np.ones(1, np.result_type(*(type(f)(1) if is_number(f) else f for f in factors)))
        return product / product if divides else product

    def is_product(self, expr: Expr) -> TypeGuard[Apply]:
        multiplies = isinstance(expr, Apply) and expr.op in ("mul", "div")
        return multiplies and not is_number(self.sample(expr))

    def factor(self, expr: Expr, dtype: Any, outermost: bool = False) -> Value:
        """Part of a product, computed in the product's final type."""
        if isinstance(expr, Reduce) and (expr.op == "sum" or outermost):
            return self.reduce(expr, self.factor(expr.body, dtype))
        if self.is_product(expr):
            left, right = expr.args
            second = self.factor(right, dtype) if expr.op == "mul" else self.converted(right, dtype)
            return self.apply(expr, [self.factor(left, dtype), second])
        return self.converted(expr, dtype)

    def converted(self, expr: Expr, dtype: Any) -> Value:
        value = self.value(expr)
        return Value(as_array(value.data, dtype), value.present)

    def reduce(self, expr: Reduce, body: Value) -> Value:
        if expr.op in ("max", "min") and body.data.dtype.kind == "c":
            raise InvalidType(f"{expr.op} is not defined for {body.data.dtype}")
        shape = self.spread(expr.body.free | set(expr.indices))
        axes = tuple(list(self.extents).index(index) for index in expr.indices)
        data = getattr(np, expr.op)(np.broadcast_to(body.data, shape), axes, keepdims=True)
        if body.present is None:
            return Value(data)
        combine = np.all if expr.op == "prod" else np.any
        present = combine(np.broadcast_to(body.present, shape), axes, keepdims=True)
        return _cleared(data, np.asarray(present))

    def apply(self, expr: Apply, args: list[Value]) -> Value:
        operator, data = OPERATORS[expr.op], [arg.data for arg in args]
        try:
            if not operator.takes_complex and any(map(np.iscomplexobj, data)):
                raise TypeError("it has no meaning for complex numbers")
            if all(map(is_number, data)):
                return Value(apply_to_numbers(expr.op, data))
            self.spread(expr.free)
            result = np.asarray(operator.numpy(*data))
        except TypeError as error:
            raise InvalidType(f"{show(expr)} is not defined: {error}") from None
        except OverflowError as error:
            raise InvalidValue(f"in {show(expr)}: {error}") from None
        return _cleared(result, self.presence(expr, [arg.present for arg in args]))

    def presence(self, expr: Apply, flags: list[Array | None]) -> Array | None:
        if expr.op == "mul":
            return _both(*flags)
        if expr.op == "div":
            return flags[0]
        if expr.op in ("add", "sub"):
            return _either(*flags)
        literals = [arg.value if isinstance(arg, Const) else None for arg in expr.args]
        if expr.op == "where":
            ways = [_both(flags[0], flags[1]), flags[2]]
            flags = [way for way, literal in zip(ways, literals[1:], strict=True) if literal != 0]
        elif apply_to_numbers(expr.op, [literal or 0.0 for literal in literals]) == 0:
            flags = [flag for flag, literal in zip(flags, literals, strict=True) if literal is None]
        else:
            return None
        return _either(flags[0], flags[-1]) if flags else None
