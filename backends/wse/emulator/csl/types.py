"""CSL's types. Each exists once, so they are compared with `is`."""

import math
import weakref
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Type:
    """`parts` are an element, a struct's fields, or a function's parameters and then its result.

    `code` is the letter of `struct` for a type that memory holds as a number. Pointers and DSDs
    take up room there, but are held beside it, with the variable that they were made from.
    """

    kind: str
    name: str
    size: int = 0
    alignment: int = 1
    code: str = ""
    storable: bool = True
    low: int = 0
    high: int = 0
    const: bool = False
    parts: tuple["Type", ...] = ()
    shape: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    # The offsets of a struct's fields, or the values of an enum's members.
    numbers: tuple[int, ...] = ()
    # How many scalars it holds, however they are nested.
    scalars: int = 1

    def __str__(self) -> str:
        return self.name

    @property
    def element(self) -> "Type":
        return self.parts[0]

    @property
    def innermost(self) -> "Type":
        """Itself, or the element of an array."""
        return self.element.innermost if self.kind == "array" else self

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are all that there is to it."""
        if self.kind in ("array", "struct"):
            return all(part.is_plain for part in set(self.parts))
        return bool(self.code)

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def _integer(name: str, code: str) -> Type:
    bits = int(name[1:])
    low = -(1 << bits - 1) if name[0] == "i" else 0
    return Type("int", name, bits // 8, bits // 8, code, low=low, high=low + (1 << bits) - 1)


def _handle(name: str) -> Type:
    return Type("handle", name, 2, 2, "H")


def _compile_time(name: str, kind: str = "other") -> Type:
    return Type(kind, name, storable=False)


I8, I16, I32, I64 = map(_integer, ("i8", "i16", "i32", "i64"), "bhiq")
U8, U16, U32, U64 = map(_integer, ("u8", "u16", "u32", "u64"), "BHIQ")
F16, F32 = Type("float", "f16", 2, 2, "e"), Type("float", "f32", 4, 4, "f")
BOOL, VOID = Type("bool", "bool", 1, 1, "?"), _compile_time("void")
INTEGER, FLOAT = _compile_time("comptime_int", "int"), _compile_time("comptime_float", "float")
COLOUR, DIRECTION, MICROTHREAD = map(_handle, ("color", "direction", "ut_id"))
LOCAL_TASK, DATA_TASK = map(_handle, ("local_task_id", "data_task_id"))
INPUT_QUEUE, OUTPUT_QUEUE = map(_handle, ("input_queue", "output_queue"))
MEM1D, MEM4D = Type("dsd", "mem1d_dsd", 6, 2), Type("dsd", "mem4d_dsd", 18, 2)
FABIN, FABOUT = Type("dsd", "fabin_dsd", 4, 2), Type("dsd", "fabout_dsd", 4, 2)
TYPE, STRING, MODULE = map(_compile_time, ("type", "comptime_string", "imported_module"))
ANONYMOUS = _compile_time("comptime_struct")
RANGE, ACCESS, NATIVE = map(_compile_time, ("range", "tensor access", "library function"))

UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}
NAMED = {
    each.name: each
    for each in (
        *(I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, BOOL, VOID, INTEGER, FLOAT),
        *(COLOUR, DIRECTION, MICROTHREAD, LOCAL_TASK, DATA_TASK, INPUT_QUEUE, OUTPUT_QUEUE),
        *(MEM1D, MEM4D, FABIN, FABOUT, TYPE, STRING, MODULE, ANONYMOUS),
    )
}

_LONGEST_NAME = 200
_made: "weakref.WeakValueDictionary[Any, Type]" = weakref.WeakValueDictionary()


def _intern(kind: str, name: str, **details: Any) -> Type:
    if len(name) > _LONGEST_NAME:
        name = name[:_LONGEST_NAME] + "..."
    return _made.setdefault((kind, *details.items()), Type(kind, name, **details))


def array_of(shape: tuple[int, ...], element: Type) -> Type:
    return _intern(
        "array",
        f"[{', '.join(map(str, shape))}]{element}",
        size=math.prod(shape) * element.size,
        alignment=element.alignment,
        storable=element.storable,
        parts=(element,),
        shape=shape,
        scalars=math.prod(shape) * element.scalars or 1,
    )


def pointer_to(element: Type, const: bool, many: bool = False) -> Type:
    return _intern(
        "many" if many else "pointer",
        f"{'[*]' if many else '*'}{'const ' * const}{element}",
        size=2,
        alignment=2,
        storable=element.storable,
        const=const,
        parts=(element,),
    )


def function_of(kind: str, parameters: tuple[Type, ...], result: Type) -> Type:
    name = f"{kind}({', '.join(map(str, parameters))}) {result}"
    return _intern(kind, name, storable=False, parts=(*parameters, result))


def struct_of(fields: dict[str, Type]) -> Type:
    offsets, end = [], 0
    for each in fields.values():
        offsets.append(end + -end % each.alignment)
        end = offsets[-1] + each.size
    alignment = max((each.alignment for each in fields.values()), default=1)
    return _intern(
        "struct",
        f"struct {{ {', '.join(f'{name}: {each}' for name, each in fields.items())} }}",
        size=end + -end % alignment,
        alignment=alignment,
        storable=all(each.storable for each in fields.values()),
        parts=tuple(fields.values()),
        names=tuple(fields),
        numbers=tuple(offsets),
        scalars=sum(each.scalars for each in fields.values()) or 1,
    )


def enum_of(base: Type, members: dict[str, int]) -> Type:
    return _intern(
        "enum",
        f"enum({base}) {{ {', '.join(members)} }}",
        size=base.size,
        alignment=base.alignment,
        code=base.code,
        parts=(base,),
        names=tuple(members),
        numbers=tuple(members.values()),
    )
