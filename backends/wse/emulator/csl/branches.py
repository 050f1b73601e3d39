"""`if` and `switch`, as statements and as values. An arm that is ruled out is never looked at."""

import contextlib
import functools
from collections.abc import Callable

from tcompiler.backends.wse.emulator.csl.context import Context, Jump, rule
from tcompiler.backends.wse.emulator.csl.conversions import coerce, common_type, settled
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.syntax import Node
from tcompiler.backends.wse.emulator.csl.types import ANONYMOUS, BOOL, VOID
from tcompiler.backends.wse.emulator.csl.values import NOTHING, Computed, Known, Value
from tcompiler.backends.wse.emulator.csl.writer import Block

Branch = tuple[Callable[[], Value], Node | None]
_ALWAYS = Known(BOOL, True)


def condition(cx: Context, node: Node) -> Value:
    value = value_of(cx, node)
    if value.type is not BOOL:
        raise cx.error(f"a condition is a bool, not {value.type}", node.site)
    return value


def _choose(cx: Context, branches: list[Branch]) -> Value:
    """The first arm whose test holds. The last test always does."""
    for n, (test, arm) in enumerate(branches):
        holds = test()
        if isinstance(holds, Computed):
            return _choose_at_run_time(cx, holds, arm, branches[n + 1 :])
        if cx.known(holds):
            break
    return value_of(cx, arm) if arm else NOTHING


def _choose_at_run_time(
    cx: Context, first: Computed, arm: Node | None, rest: list[Branch]
) -> Value:
    writer = cx.writer
    ends: list[tuple[Block, Value]] = []

    def write_arm(block: Block, arm: Node | None) -> None:
        with writer.inside(block), contextlib.suppress(Jump):
            ends.append((block, value_of(cx, arm) if arm else NOTHING))

    writer.pending += cx.layout.costs.branch
    # Later tests stand under a flag, not under each other, so a long chain does not nest.
    undecided = writer.assign(f"not {first.code}") if len(rest) > 1 else ""
    write_arm(cx.open(f"if {first.code}:"), arm)
    for test, arm in rest:
        block = cx.open(f"if {undecided}:" if undecided else "else:")
        with writer.inside(block):
            try:
                holds = test()
            except Jump:
                break
            if isinstance(holds, Computed):
                writer.pending += cx.layout.costs.branch
                writer.line(f"{undecided} = not {holds.code}")
                write_arm(cx.open(f"if {holds.code}:"), arm)
                continue
        if cx.known(holds):
            write_arm(block, arm)
            break
    if not ends:
        raise Jump("return")
    return _join(cx, ends)


def _join(cx: Context, ends: list[tuple[Block, Value]]) -> Value:
    if any(value.type is VOID for _, value in ends):
        return NOTHING
    type = ends[0][1].type
    for _, value in ends:
        type = common_type(cx, type, value.type, "the arms")
    if type is ANONYMOUS:
        type = settled(cx, ends[0][1]).type
    if not type.storable and type.kind not in ("int", "float"):
        raise cx.error(f"a {type} exists only at compile time, so run time cannot choose one")
    result = cx.writer.variable()
    for block, value in ends:
        with cx.writer.inside(block):
            cx.writer.line(f"{result} = {cx.code(coerce(cx, value, type, 'an arm'))}")
    return Computed(type, result)


@rule("if")
def _if(cx: Context, test: Node, then: Node, otherwise: Node | None) -> Value:
    branches: list[Branch] = [(functools.partial(condition, cx, test), then)]
    while otherwise and otherwise.kind == "if":
        test, then, otherwise = otherwise.parts
        branches.append((functools.partial(condition, cx, test), then))
    return _choose(cx, [*branches, (lambda: _ALWAYS, otherwise)])


@rule("switch")
def _switch(cx: Context, subject: Node, *cases: Node) -> Value:
    value = value_of(cx, subject)
    type = value.type
    if type.kind not in ("int", "enum"):
        raise cx.error(f"switch takes an integer or an enum, not {type}")
    seen: set[int] = set()
    branches: list[Branch] = []
    for case in (case for case in cases if case.kind == "case"):
        labels = []
        for label in case.parts[:-1]:
            with cx.at_compile_time():
                labels.append(cx.known(coerce(cx, value_of(cx, label), type, "this case")))
            if labels[-1] in seen:
                raise cx.error(f"the case {labels[-1]} appears twice", label.site)
            seen.add(labels[-1])
        members = Known(ANONYMOUS, tuple(labels))
        test = functools.partial(cx.compute, BOOL, "{0} in {1}", value, members)
        branches.append((test, case.parts[-1]))
    defaults = [case.parts[0] for case in cases if case.kind == "default"]
    if len(defaults) > 1:
        raise cx.error("this switch has more than one else")
    if not defaults:
        possible = len(set(type.numbers)) if type.kind == "enum" else type.high - type.low + 1
        if not (type.size and branches and len(seen) == possible):
            raise cx.error("this switch does not cover every value, so it needs an else")
        defaults = [branches.pop()[1]]
    return _choose(cx, [*branches, (lambda: _ALWAYS, defaults[0])])
