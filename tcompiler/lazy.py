"""Values that are computed once, when first wanted, and classes that are not yet imported."""

import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class lazy(Generic[T]):
    """Like `functools.cached_property`, whose lock in Python 3.11 can deadlock a forked child."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            raise AttributeError(self._compute.__name__)
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


def remembered(method: F) -> F:
    """The first argument keeps the results, by the others. Callers must not change them."""
    name = f"{method.__name__} results"

    def recall(self: Any, *arguments: Any) -> Any:
        try:
            known = self.__dict__[name]
        except KeyError:
            known = self.__dict__[name] = {}
        if (found := known.get(arguments)) is None:
            found = known[arguments] = method(self, *arguments)
        return found

    return cast(F, recall)


def class_if_imported(module: str, name: str) -> Any:
    """A class for `isinstance`. Until its module is imported, nothing is one."""
    return getattr(sys.modules.get(module), name, ())
