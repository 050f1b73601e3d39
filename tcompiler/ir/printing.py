"""Expressions as text in the tensor language, and messages that point into source text."""

import unicodedata

from tcompiler.ir.expr import (
    Access,
    Apply,
    Cast,
    Const,
    Expr,
    Orderings,
    Reduce,
    Size,
    Statement,
    Subscript,
)
from tcompiler.ir.operators import OPERATORS

_COMPARISON, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(6)
_BINDING = {
    "add": _SUM,
    "sub": _SUM,
    "mul": _PRODUCT,
    "div": _PRODUCT,
    "neg": _UNARY,
    "pow": _POWER,
}
_CONTEXT_CHARACTERS = 50


def show(expr: Expr) -> str:
    return _show(expr, _COMPARISON)


def show_statement(statement: Statement) -> str:
    sign = "+=" if statement.accumulates else "="
    if statement.like:
        sign = f"like {statement.like.name} ="
    return f"{show(statement.target)} {sign} {show(statement.expr)}"


def _subscript(subscript: Subscript) -> str:
    return show(subscript) if isinstance(subscript, Access) else str(subscript)


def _show(expr: Expr, needed: int) -> str:
    text, binding = _spell(expr)
    return text if binding >= needed else f"({text})"


def _spell(expr: Expr) -> tuple[str, int]:
    match expr:
        case Const(value=bool(value), dtype=None):
            return "0 == 0" if value else "0 != 0", _COMPARISON
        case Const(value=value):
            text = repr(value).replace("inf", "1e999").replace("nanj", "nan*1j")
            text = text.replace("nan", "(0/0)")
            return text, _UNARY if text.startswith("-") else _ATOM
        case Size():
            return f"size({expr.index})", _ATOM
        case Access():
            subscripts = ",".join(map(_subscript, expr.subscripts))
            return f"{expr.name}[{subscripts}]" if subscripts else expr.name, _ATOM
        case Reduce():
            return f"{expr.op}[{','.join(expr.indices)}]({show(expr.body)})", _ATOM
        case Orderings():
            return f"orderings({','.join(expr.indices)})", _ATOM
        case Cast():
            return f"{expr.dtype}({show(expr.arg)})", _ATOM
        case Apply(op=op, args=args):
            symbol, binding = OPERATORS[op].symbol, _BINDING.get(op, _COMPARISON)
            if symbol is None:
                return f"{op}({', '.join(map(show, args))})", _ATOM
            if op == "neg":
                return f"-{_show(args[0], _UNARY)}", _UNARY
            if op == "pow":
                return f"{_show(args[0], _ATOM)}^{_show(args[1], _UNARY)}", _POWER
            left = _show(args[0], max(binding, _SUM))
            return f"{left} {symbol} {_show(args[1], binding + 1)}", binding


def point_at(source: str, at: int, message: str) -> str:
    """`message`, then the line of `source` that holds position `at`, with a caret under it."""
    start = source.rfind("\n", 0, at) + 1
    before, after = source[start:at], source[at:].partition("\n")[0].rstrip()
    if len(before) > _CONTEXT_CHARACTERS * 2:
        before = "..." + before[-_CONTEXT_CHARACTERS:]
    if len(after) > _CONTEXT_CHARACTERS * 2:
        after = after[:_CONTEXT_CHARACTERS] + "..."
    before, after = ("".join(c if c.isprintable() else " " for c in s) for s in (before, after))
    line = f"line {source.count(chr(10), 0, at) + 1}: " if "\n" in source.strip() else ""
    return f"{line}{message}\n    {before}{after}\n    {' ' * sum(map(_columns, before))}^"


def _columns(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
