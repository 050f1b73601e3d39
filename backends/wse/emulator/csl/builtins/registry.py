"""The table of builtins, and the checks that they share."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.context import Context, rule, suggestion
from tcompiler.backends.wse.emulator.csl.conversions import coerce
from tcompiler.backends.wse.emulator.csl.modules import fields_of
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.syntax import Node, outside_subset
from tcompiler.backends.wse.emulator.csl.types import Type
from tcompiler.backends.wse.emulator.csl.values import NOTHING, Known, Value, record

Definition = TypeVar("Definition", bound=Callable[..., Value | None])

# Words in the names of builtins, fields and libraries that belong to a feature which is left out.
_FEATURES = {
    "dsr": "DSRs",
    "fifo": "FIFOs",
    "control": "control tasks",
    "switch": "router switches",
    "pop_mode": "router switches",
    "swap": "colour swaps",
    "filter": "router filters",
    "type_of": "generics",
}


class _Builtin(NamedTuple):
    function: Callable[..., Value | None]
    counts: tuple[int, ...]
    within: str
    takes_nodes: bool


_BUILTINS: dict[str, _Builtin] = {}


def builtin(
    name: str, *counts: int, within: str = "", takes_nodes: bool = False
) -> Callable[[Definition], Definition]:
    """Registers `@name`, for these numbers of arguments, and perhaps one kind of block."""

    def register(function: Definition) -> Definition:
        _BUILTINS[f"@{name}"] = _Builtin(function, counts, within, takes_nodes)
        return function

    return register


def unsupported(name: str, choices: Collection[str], where: str = "") -> str:
    feature = next((f" ({text})" for word, text in _FEATURES.items() if word in name), "")
    return outside_subset(name + where + feature) + ("" if feature else suggestion(name, choices))


@rule("builtin")
def _builtin(cx: Context, name: str, arguments: list[Node]) -> Value:
    if name not in _BUILTINS:
        raise cx.error(unsupported(name, _BUILTINS))
    function, counts, within, takes_nodes = _BUILTINS[name]
    if len(arguments) not in counts:
        expected = f"{' or '.join(map(str, counts))} argument{'s' * (counts != (1,))}"
        raise cx.error(f"{name} takes {expected}, not {len(arguments)}")
    if within and cx.frame.within != within:
        raise cx.error(f"{name} stands only in a top-level {within} block")
    given = arguments if takes_nodes else [value_of(cx, each) for each in arguments]
    return function(cx, *given) or NOTHING


def known(cx: Context, value: Value, type: Type, what: str) -> Any:
    return cx.known(coerce(cx, value, type, what))


def known_type(cx: Context, value: Value) -> Type:
    type: Type = known(cx, value, types.TYPE, "this argument")
    return type


def options(
    cx: Context, value: Value, what: str, required: Collection[str], optional: Collection[str] = ()
) -> dict[str, Value]:
    """The fields of a struct that configures something."""
    fields = fields_of(cx, value, what)
    for name in fields:
        if name not in required and name not in optional:
            choices = [f".{each}" for each in (*required, *optional)]
            raise cx.error(unsupported(f".{name}", choices, f" in {what}"))
    for name in required:
        if name not in fields:
            raise cx.error(f".{name} is missing from {what}")
    return fields


def library(**members: Value | tuple[int, Callable[..., Value]]) -> Value:
    """A function is given with its number of arguments, which it takes after the context."""
    return record(
        **{
            name: Known(types.NATIVE, (name, *member)) if isinstance(member, tuple) else member
            for name, member in members.items()
        }
    )
