"""From the text of a CSL file to a tree."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lark

from tcompiler.backends.wse.emulator.csl.limits import MAX_SYNTAX_DEPTH
from tcompiler.backends.wse.emulator.faults import CompileError, Site, located
from tcompiler.forking import no_fork

_LEVELS = ("or", "and", "== != < <= > >=", "& ^ |", "<< >>", "+ -", "* / %")
_PRECEDENCE = {symbol: n for n, level in enumerate(_LEVELS) for symbol in level.split()}
_WORDS = {"storage", "callable", "assigner", "operator", "sign", "eager", "constant"}
_LISTS = {"exprs", "names", "parameters", "parameter_types"}
_FOREIGN = {
    "&&": "CSL writes && as 'and'",
    "||": "CSL writes || as 'or'",
    "++": "CSL has no ++; write += 1",
    "/*": "CSL has only // comments",
    "?": "CSL has no ?: operator; write if (c) a else b",
}
_UNSUPPORTED_WORDS = re.compile(r"\b(asm|extern|linksection|linkname|noinline|packed|union)\b")
_LABEL = re.compile(r"\b(break|continue)\s*:|\w\s*:\s*(\{|(for|while)\b)")
_EXPECTATIONS = {
    "NUMBER": "an expression",
    "SEMICOLON": "';'",
    "RPAR": "')'",
    "RSQB": "']'",
    "RBRACE": "'}'",
    "STRUCT": "a type",
    "NAME": "a name",
    "LAYOUT": "a declaration",
    "LBRACE": "'{'",
    "COLON": "':'",
    "LPAR": "'('",
    "VBAR": "'|'",
}


class Node(NamedTuple):
    """A rule of the grammar. Its parts are nodes, words, lists of either, or None if left out."""

    kind: str
    site: Site
    parts: tuple[Any, ...]


def walk(tree: Any) -> Iterator[Node]:
    """Every node in a node or a list of them."""
    waiting = [tree]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Node):
            yield part
            waiting.extend(part.parts)
        elif isinstance(part, list):
            waiting.extend(part)


def outside_subset(what: str) -> str:
    return f"{what} is outside the subset of CSL that the emulator runs"


class _KeepForeign(lark.lark.PostLex):
    always_accept = ("FOREIGN",)

    def process(self, stream: Iterator[lark.Token]) -> Iterator[lark.Token]:
        return stream


@functools.cache
def _parser() -> lark.Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    with no_fork():
        return lark.Lark(
            grammar, parser="lalr", lexer="basic", propagate_positions=True, postlex=_KeepForeign()
        )


class _Reader:
    def __init__(self, file: str, text: str) -> None:
        self.file, self.lines = file, text.split("\n")

    def site(self, place: Any) -> Site:
        line = getattr(place, "line", 1)
        return Site(self.file, line, getattr(place, "column", 1), self.lines[line - 1])

    def convert(self, tree: Any, depth: int) -> Any:
        if not isinstance(tree, lark.Tree):
            return tree and str(tree)
        kind, site = str(tree.data), self.site(tree.meta)
        if kind in _WORDS:
            return str(tree.children[0])
        is_chain = kind in ("expr", "leading_chain")
        depth += len(tree.children) // 2 if is_chain else 1
        if depth > MAX_SYNTAX_DEPTH:
            raise CompileError(located(f"this is nested more than {MAX_SYNTAX_DEPTH} deep", site))
        if is_chain:
            return self.chain(tree.children, depth)
        parts = [self.convert(child, depth) for child in tree.children]
        return parts if kind in _LISTS else Node(kind, site, tuple(parts))

    def chain(self, children: list[Any], depth: int) -> Node:
        operands: list[Node] = [self.convert(children[0], depth)]
        waiting: list[lark.Token] = []

        def join_down_to(level: int) -> None:
            while waiting and _PRECEDENCE[waiting[-1]] >= level:
                symbol, right, left = waiting.pop(), operands.pop(), operands.pop()
                kind = "logical" if symbol in ("and", "or") else "binary"
                operands.append(Node(kind, self.site(symbol), (left, str(symbol), right)))

        for operator, operand in zip(children[1::2], children[2::2], strict=True):
            join_down_to(_PRECEDENCE[operator.children[0]])
            waiting.append(operator.children[0])
            operands.append(self.convert(operand, depth))
        join_down_to(0)
        return operands[0]

    def explain(self, error: lark.UnexpectedInput) -> str:
        site = self.site(error)
        code = site.text.partition("//")[0]
        if not isinstance(error, lark.UnexpectedToken):
            found = site.text[site.column - 1]
            cause = "this string is never closed" if found == '"' else f"unexpected {found!r}"
        elif error.token.type == "FOREIGN":
            cause = _FOREIGN[error.token]
        elif error.token == ":" and _LABEL.search(code):
            cause = outside_subset("a label")
        elif word := _UNSUPPORTED_WORDS.search(code):
            cause = outside_subset(word[0])
        else:
            found = "end of file" if error.token.type == "$END" else repr(str(error.token)[:40])
            accepted = error.accepts or error.expected
            wanted = [text for kind, text in _EXPECTATIONS.items() if kind in accepted]
            if {"NUMBER", "RBRACE", "WHILE"} <= accepted:
                wanted = ["a statement or '}'"]
            cause = f"unexpected {found}" + (f"; expected {wanted[0]}" if wanted else "")
        return located(cause, site)


@functools.lru_cache(maxsize=32)
def parse(file: str, text: str) -> tuple[Node, ...]:
    """The top-level items of `text`. Messages call it `file`."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    reader = _Reader(file, text)
    try:
        tree = _parser().parse(text)
    except lark.UnexpectedInput as error:
        raise CompileError(reader.explain(error)) from None
    return tuple(reader.convert(item, 0) for item in tree.children)
