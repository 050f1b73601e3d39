"""Removing what a function computes and never uses, such as most presence flags."""

from tcompiler.loops.ir import Assign, Call, Function, Prefetch, Statement, Store, inputs, variables
from tcompiler.records import replace


def prune(function: Function) -> Function:
    live = {var.name for var in variables(function.result)}
    # A variable that is read earlier in a loop than it is set is found by another pass.
    while True:
        before = len(live)
        body = _needed(function.body, live)
        if len(live) == before:
            break
    parameters = tuple(p for p in function.parameters if p.var.name in live)
    return replace(function, parameters=parameters, body=body)


def _needed(body: tuple[Statement, ...], live: set[str]) -> tuple[Statement, ...]:
    kept = []
    for statement in reversed(body):
        if isinstance(statement, Assign):
            if statement.target.name not in live:
                continue
        elif not isinstance(statement, Store | Prefetch | Call):
            if not (inside := _needed(statement.body, live)):
                continue
            statement = replace(statement, body=inside)
        live.update(var.name for var in inputs(statement))
        kept.append(statement)
    return tuple(reversed(kept))
