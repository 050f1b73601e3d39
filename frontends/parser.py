"""From program text to a checked `Program`."""

import difflib
import functools
import io
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import lark
from lark import Token

from tcompiler.collecting import without_collecting
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.forking import no_fork
from tcompiler.frontends.implicit_sums import GROUP, make_sums_explicit
from tcompiler.ir.checks import check, normal_name
from tcompiler.ir.expr import (
    Access,
    Apply,
    Const,
    Expr,
    Program,
    Reduce,
    Size,
    Statement,
    Subscript,
)
from tcompiler.ir.limits import MAX_DEPTH, MAX_SOURCE_CHARACTERS, stack_room
from tcompiler.ir.numbers import apply_to_numbers
from tcompiler.ir.operators import OPERATORS, REDUCTIONS, functions
from tcompiler.ir.printing import point_at
from tcompiler.native import cache
from tcompiler.native.functions import file_digest
from tcompiler.storage.elements import MAX_MODES

Node = TypeVar("Node", bound=Expr)

_BINARY = {op.symbol: name for name, op in OPERATORS.items() if op.arity == 2} | {"**": "pow"}
_EXPECTATIONS = {
    "NUMBER": "a name or a number",
    "ACCUMULATE": "'=' or '+='",
    "NAME": "a name",
    "ASSIGN": "'='",
    "RSQB": "',' or ']'",
    "RPAR": "an operator or ')'",
    "TIMES": "an operator",
}
# Habits from NumPy, einsum and TACO, by the text up to and from the place of the mistake.
_HABITS = (
    (r"", r"@", "a product names its indices, as in C[i,k] = A[i,j] * B[j,k]"),
    (r"\[[^][]*", r":", "there are no slices; name an index for each mode, as in A[i,j]"),
    (r"\] *", r"\[", "all indices go in one pair of brackets, as in A[i,j]"),
    (r"(^|;) *\w+ *", r"\(", "indices go in square brackets, as in y[i]"),
    (r"\b(np|numpy|math|torch|tc)", r"\.", "a function has no prefix, as in exp(x[i])"),
    (r"^[\w.,]*", r"[\w., ]*->", "subscripts like these are for tcompiler.einsum"),
)


class _Mistake(Exception):
    """A message and a position, before the source text is attached."""


def _at(token: Token) -> int:
    return token.start_pos or 0


def _name(token: Token) -> str:
    if not token.isidentifier():
        place = next(n for n, c in enumerate(token) if not ("_" * bool(n) + c).isidentifier())
        raise _Mistake(f"unexpected {token[place]!r}", _at(token) + place)
    name = normal_name(str(token))
    if name == "out":
        raise _Mistake("the name out is reserved for the out= argument", _at(token))
    return name


def _apply(op: str, args: list[Expr], at: int) -> Expr:
    literals = [arg.value for arg in args if isinstance(arg, Const)]
    complex_literal = any(isinstance(value, complex) for value in literals)
    if len(literals) == len(args) and (OPERATORS[op].takes_complex or not complex_literal):
        return Const(apply_to_numbers(op, literals), at=min(at, args[0].at))
    return _within_depth(Apply(op, tuple(args), at=at))


def _within_depth(node: Node) -> Node:
    if node.depth > MAX_DEPTH:
        raise _Mistake(f"this expression is more than {MAX_DEPTH} operations deep", node.at)
    return node


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    def start(self, *statements: Statement) -> tuple[Statement, ...]:
        return statements

    def statement(self, target: Access, sign: Token, expr: Expr) -> Statement:
        return Statement(target, expr, accumulates=sign == "+=")

    def modelled(
        self, target: Access, word: Token, model: Token, _: Token, expr: Expr
    ) -> Statement:
        if word != "like":
            raise _Mistake(f"unexpected {str(word)!r}; expected '=' or '+='", _at(word))
        return Statement(target, expr, like=Access(_name(model), target.subscripts, at=_at(model)))

    def binary(self, left: Expr, symbol: Token, right: Expr) -> Expr:
        return _apply(_BINARY[symbol], [left, right], _at(symbol))

    def signed(self, sign: Token, arg: Expr) -> Expr:
        return arg if sign == "+" else _apply("neg", [arg], _at(sign))

    def group(self, inner: Expr) -> Expr:
        is_sum = isinstance(inner, Apply) and inner.op in ("add", "sub")
        return Apply(GROUP, (inner,), at=inner.at) if is_sum else inner

    def number(self, token: Token) -> Const:
        if token.endswith("j"):
            return Const(complex(token), at=_at(token))
        exact = token.isdigit() and len(token) < 300
        return Const(int(token) if exact else float(token), at=_at(token))

    def call(self, token: Token, *given: Expr | None) -> Expr:
        args, at = [arg for arg in given if arg is not None], _at(token)
        if token == "size":
            match args:
                case [Access(name=index, subscripts=())]:
                    return Size(index, at=at)
            raise _Mistake("size takes one index, as in size(i)", at)
        if token in REDUCTIONS and (token not in functions() or len(args) == 1):
            raise _Mistake(f"a reduction names its indices, as in {token}[i](x[i])", at)
        if token not in functions():
            close = difflib.get_close_matches(token, [*functions(), "size"], 1)
            hint = f"did you mean {close[0]}?" if close else "indices go in square brackets"
            raise _Mistake(f"unknown function {token}; {hint}", at)
        if len(args) != (arity := OPERATORS[token].arity):
            raise _Mistake(f"{token} takes {counted(arity, 'argument')}, not {len(args)}", at)
        return _apply(str(token), args, at)

    def reduction(self, token: Token, subscripts: tuple[Subscript, ...], body: Expr) -> Expr:
        if token not in REDUCTIONS:
            choices = ", ".join(REDUCTIONS)
            raise _Mistake(f"{token} is no reduction ({choices}); is a * missing?", _at(token))
        indices = tuple(dict.fromkeys(s for s in subscripts if isinstance(s, str)))
        if not indices or len(indices) != len(subscripts):
            raise _Mistake(f"{token} needs a list of different indices", _at(token))
        return _within_depth(Reduce(str(token), indices, body, _at(token)))

    def access(self, token: Token, subscripts: tuple[Subscript, ...] | None) -> Access:
        if len(subscripts or ()) > MAX_MODES:
            raise _Mistake(f"a tensor has at most {MAX_MODES} modes", _at(token))
        return _within_depth(Access(_name(token), subscripts or (), at=_at(token)))

    def subscripts(self, *given: Subscript | None) -> tuple[Subscript, ...]:
        return tuple(subscript for subscript in given if subscript is not None)

    def subscript(self, first: Access | Token, *rest: Token) -> Subscript:
        if isinstance(first, Access):
            return first if first.subscripts else first.name
        if rest or not first.isdigit() or len(first) > 19:
            raise _Mistake("a literal index is a whole number that counts from 0", _at(first))
        return int(first)


class _JoinLines(lark.lark.PostLex):
    """As in Python, a line continues while a bracket is open."""

    always_accept = ("_BREAK",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        opened: list[Token] = []
        for token in stream:
            if token.type in ("LPAR", "LSQB"):
                opened.append(token)
                if len(opened) > MAX_DEPTH:
                    raise _Mistake(f"brackets are nested more than {MAX_DEPTH} deep", _at(token))
            elif token.type in ("RPAR", "RSQB") and opened:
                opened.pop()
            if not (opened and token == "\n"):
                yield token
        if opened:
            raise _Mistake(f"this {opened[-1]} is never closed", _at(opened[-1]))


@functools.cache
def _parser() -> lark.Lark:
    """Through the disk cache, as building the tables takes half as long as importing NumPy."""
    grammar = Path(__file__).with_name("grammar.lark")

    def build() -> bytes:
        text, saved = grammar.read_text(encoding="utf-8"), io.BytesIO()
        options = {"lexer": "basic", "transformer": _Builder(), "postlex": _JoinLines()}
        lark.Lark(text, parser="lalr", **options).save(saved)
        return saved.getvalue()

    key = cache.key_of(f"{file_digest(grammar, __file__)} {lark.__version__} {sys.version}")
    with no_fork(), without_collecting():
        return lark.Lark.load(io.BytesIO(cache.entry(key, build)))


def _describe(error: lark.UnexpectedInput, source: str) -> tuple[str, int]:
    if not isinstance(error, lark.UnexpectedToken):
        at = error.pos_in_stream or 0
        return f"unexpected {source[at]!r}", at
    token = error.token
    for before, word in itertools.pairwise(error.state.value_stack):
        if isinstance(before, Access) and getattr(word, "type", "") == "NAME" and word != "like":
            return f"unexpected {str(word)!r}; expected '=' or '+='", _at(word)
    found, at = repr(str(token)), _at(token)
    if token.type == "$END":
        found, at = "end of text", token.end_pos or 0
    elif token == "\n":
        found = "end of line"
    accepted = error.accepts or error.expected
    if token.type == "COMPARISON" and not accepted & {"NAME", "ASSIGN", "RSQB"}:
        return "comparisons do not chain; multiply them, as in (a < b) * (b < c)", at
    wanted = next((text for kind, text in _EXPECTATIONS.items() if kind in accepted), None)
    return f"unexpected {found}" + (f"; expected {wanted}" if wanted else ""), at


def _advice(source: str, at: int) -> str:
    before = source[max(source.rfind("\n", 0, at) + 1, at - 80) : at]
    for behind, ahead, advice in _HABITS:
        if re.match(ahead, source[at:]) and re.search(behind + "$", before):
            return f"; {advice}"
    return ""


def parse(source: str) -> Program:
    """The program that `source` spells, with every sum explicit."""
    if not isinstance(source, str):
        raise InvalidType(f"a program is a string, not {type(source).__name__}")
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise InvalidValue(
            f"the program has {len(source):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}"
        )
    return parse_generated(source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def parse_generated(source: str) -> Program:
    """As `parse`, for text of any length that was printed from a program."""
    try:
        statements: Any = _parser().parse(source)
    except _Mistake as mistake:
        message, at = mistake.args
        raise InvalidValue(point_at(source, at, message)) from None
    except lark.UnexpectedInput as error:
        message, at = _describe(error, source)
        raise InvalidValue(point_at(source, at, message + _advice(source, at))) from None
    if not statements:
        raise InvalidValue("the program has no statement; one looks like y[i] = A[i,j] * x[j]")
    with stack_room():
        program = Program(tuple(make_sums_explicit(s, source) for s in statements), source)
        check(program)
    return program
