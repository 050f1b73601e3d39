"""What our tensor classes share: they compute in programs, and not through Python's operators."""

from numbers import Number
from typing import ClassVar, NoReturn

from tcompiler.errors import InvalidType


class Opaque:
    """Refuses operators, with `_INSTEAD` as advice."""

    __slots__ = ()
    _INSTEAD: ClassVar[str]

    def _refuse_arithmetic(self, *_: object, **__: object) -> NoReturn:
        raise InvalidType(f"a {type(self).__name__} has no operators; {self._INSTEAD}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse_arithmetic
    __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _refuse_arithmetic
    __neg__ = __pos__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_arithmetic
    __array_ufunc__ = _refuse_arithmetic

    def __eq__(self, other: object) -> bool:
        """A comparison of identities must not pass for one of entries."""
        if other is not self and (isinstance(other, Number | list) or hasattr(other, "__array__")):
            raise InvalidType(f"a {type(self).__name__} has no == or !=; {self._INSTEAD}")
        return other is self

    __hash__ = object.__hash__
