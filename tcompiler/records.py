"""Dataclasses that are quick to define, to make and to copy.

The standard decorator compiles six methods for each class, which for the compiler's hundred classes
takes nearly as long as importing NumPy. Here two are compiled, each when it is first called.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform, overload

__all__ = ["record", "replace"]

T = TypeVar("T")


@overload
def record(kind: type[T], /) -> type[T]: ...
@overload
def record(*, frozen: bool = True, eq: bool = True) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(kind: Any = None, /, *, frozen: bool = True, eq: bool = True) -> Any:
    """As `dataclass`, but frozen by default. A record that is not frozen equals only itself."""
    if kind is None:
        return functools.partial(record, frozen=frozen, eq=eq)
    # A class without one would be given its signature, which is slow to find.
    kind.__doc__ = kind.__doc__ or kind.__name__
    # From Python 3.13, `dataclass` adds a slow `__replace__`, which is not to pass for the class's.
    written = set(vars(kind))
    dataclasses.dataclass(kind, init=False, repr=False, eq=False)
    methods: dict[str, Any] = {"__repr__": _repr}
    methods["__init__"] = _on_first_call(kind, "__init__", _init_source)
    methods["__replace__"] = _on_first_call(kind, "__replace__", _replace_source)
    if frozen:
        methods["__setattr__"] = methods["__delattr__"] = _refuse_change
    if frozen and eq:
        key = operator.attrgetter(*(f.name for f in dataclasses.fields(kind) if f.compare))
        methods["__hash__"] = lambda self: hash(key(self))
        methods["__eq__"] = lambda self, other: (
            key(self) == key(other) if type(self) is type(other) else NotImplemented
        )
    for name, method in methods.items():
        if name not in written:
            setattr(kind, name, method)
    return kind


if TYPE_CHECKING:
    from dataclasses import replace
else:

    def replace(old, /, **changes):
        """As `dataclasses.replace`, and for a record several times as quick."""
        own = getattr(old, "__replace__", None)
        return own(**changes) if own else dataclasses.replace(old, **changes)


def _on_first_call(kind: type, name: str, write: Callable[[type], str]) -> Callable[..., Any]:
    def first_call(self: Any, /, *arguments: Any, **named: Any) -> Any:
        scope: dict[str, Any] = {"_missing": dataclasses.MISSING}
        scope |= {f"_{field.name}_field": field for field in dataclasses.fields(kind)}
        exec(write(kind), scope)
        setattr(kind, name, scope[name])
        return scope[name](self, *arguments, **named)

    return first_call


def _init_source(kind: type) -> str:
    parameters, lines = ["self"], ["_values = self.__dict__"]
    for field in dataclasses.fields(kind):
        name = value = field.name
        has_factory = field.default_factory is not dataclasses.MISSING
        if not (field.init or has_factory):
            continue
        if not field.init:
            value = f"_{name}_field.default_factory()"
        elif has_factory:
            parameters.append(f"{name}=_missing")
            value = f"_{name}_field.default_factory() if {name} is _missing else {name}"
        else:
            required = field.default is dataclasses.MISSING
            parameters.append(name if required else f"{name}=_{name}_field.default")
        lines.append(f"_values[{name!r}] = {value}")
    lines += ["self.__post_init__()"] * hasattr(kind, "__post_init__")
    return f"def __init__({', '.join(parameters)}): {'; '.join(lines)}"


def _replace_source(kind: type) -> str:
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    parameters = ", ".join(f"{name}=_missing" for name in names)
    values = ", ".join(f"self.{name} if {name} is _missing else {name}" for name in names)
    return f"def __replace__(self, *, {parameters}): return self.__class__({values})"


def _repr(self: Any) -> str:
    fields = (f"{f.name}={getattr(self, f.name)!r}" for f in dataclasses.fields(self) if f.repr)
    return f"{type(self).__qualname__}({', '.join(fields)})"


def _refuse_change(self: Any, name: str, value: Any = None) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change field {name!r}")
