"""@import_module, and the libraries for the host, the layout and collectives."""

import functools
from collections.abc import Callable

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.builtins import handles, observers
from tcompiler.backends.wse.emulator.csl.builtins.descriptors import fabric_dsd
from tcompiler.backends.wse.emulator.csl.builtins.mathematics import mathematics, randomness
from tcompiler.backends.wse.emulator.csl.builtins.registry import (
    builtin,
    known,
    library,
    options,
    unsupported,
)
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import coerce
from tcompiler.backends.wse.emulator.csl.modules import fields_of, instantiate
from tcompiler.backends.wse.emulator.csl.sources import library_source
from tcompiler.backends.wse.emulator.csl.types import COLOUR, LOCAL_TASK, U16
from tcompiler.backends.wse.emulator.csl.values import (
    NOTHING,
    Aggregate,
    Known,
    Value,
    is_known,
    record,
)

Params = dict[str, Value]

_STREAMS = [f"MEMCPY{way}_{n}" for way in ("H2D", "D2H") for n in (1, 2, 3, 4)]
_FIRST_PRIVATE_COLOUR = 24


def _streams(cx: Context, params: Params) -> Params:
    """The stream colours, exactly as they were given. The layout takes note of them."""
    cx.layout.uses_memcpy = True
    streams = {name: params[name] for name in _STREAMS if name in params}
    for name, given in streams.items():
        colour = given if given.type is COLOUR else handles.make(cx, COLOUR, given)
        noted = cx.layout.streams_in if "H2D" in name else cx.layout.streams_out
        noted.add(cx.known(handles.usable(cx, colour, COLOUR, f".{name}")))
    return streams


def _memcpy_params(cx: Context, params: Params) -> Value:
    for name in params:
        if name not in ("width", "height", *_STREAMS):
            cx.layout.warn(f"<memcpy/get_params> has no param {name}", cx.site)
    for name in ("width", "height"):
        if name not in params:
            raise cx.error(f"param {name} of <memcpy/get_params> has no value")
        known(cx, params[name], U16, f".{name}")
    opaque = record(memcpy=Known(types.BOOL, True), **_streams(cx, params))

    def get_params(cx: Context, column: Value) -> Value:
        coerce(cx, column, U16, "the column")
        return opaque

    return library(get_params=(1, get_params))


def _unblock_commands(cx: Context) -> Value:
    cx.writer.pending += cx.layout.costs.call
    cx.on_core(f"core.unblock_commands({cx.constant(cx.site)})")
    return NOTHING


def _streaming_fabout(cx: Context, colour: Value, extent: Value, queue: Value) -> Value:
    named = {"fabric_color": colour} if cx.layout.arch == "wse2" else {}
    return fabric_dsd(cx, types.FABOUT, record(extent=extent, output_queue=queue, **named))


def _memcpy(cx: Context, params: Params) -> Value:
    if "memcpy" not in params:
        raise cx.error(
            "<memcpy/memcpy> takes the struct that get_params of <memcpy/get_params> gives"
        )
    return library(
        unblock_cmd_stream=(0, _unblock_commands),
        get_streaming_fabout_dsd=(3, _streaming_fabout),
        **_streams(cx, params),
    )


def _coordinate(axis: str, cx: Context) -> Value:
    cx.charge()
    return cx.result_of(U16, f"core.{axis}")


def _layout(cx: Context, params: Params) -> Value:
    return library(**{f"get_{a}_coord": (0, functools.partial(_coordinate, a)) for a in "xy"})


def _pair(cx: Context, value: Value, type: types.Type, what: str) -> list[Value]:
    if not isinstance(value, Aggregate) or len(value.items) != 2:
        raise cx.error(f"{what} holds two values of type {type}")
    return [coerce(cx, item, type, what) for item in value.items]


def _collective_params(cx: Context, x: Value, y: Value, config: Value) -> Value:
    names = [f"{axis}_{what}" for axis in "xy" for what in ("colors", "entrypoints")]
    fields = options(cx, config, "the collectives' configuration", (), names)
    axes = {}
    for number, (axis, position) in enumerate({"x": x, "y": y}.items()):
        wanted = names[2 * number :][:2]
        if all(name in fields for name in wanted):
            colours = _pair(cx, fields[wanted[0]], COLOUR, f".{wanted[0]}")
            first, second = _pair(cx, fields[wanted[1]], LOCAL_TASK, f".{wanted[1]}")
            pe_id = known(cx, position, U16, axis)
            parity, private = pe_id % 2, _FIRST_PRIVATE_COLOUR + 2 * number
            axes[axis] = record(
                pe_id=Known(U16, pe_id),
                horizontal=Known(types.BOOL, axis == "x"),
                from_low=colours[parity],
                to_high=colours[1 - parity],
                from_high=Known(COLOUR, private + parity),
                to_low=Known(COLOUR, private + 1 - parity),
                advance_id=first,
                finish_id=second,
            )
    return record(**axes)


def _collectives(cx: Context, params: Params) -> Value:
    if "dim_params" not in params:
        raise cx.error("param dim_params of <collectives_2d/pe> has no value")
    source = library_source("<collectives_2d/pe>", "collectives.csl")
    return Known(types.MODULE, instantiate(cx, source, params, cx.frame.module))


_LIBRARIES: dict[str, Callable[[Context, Params], Value]] = {
    "<memcpy/get_params>": _memcpy_params,
    "<memcpy/memcpy>": _memcpy,
    "<layout>": _layout,
    "<time>": observers.time,
    "<simprint>": observers.simprint,
    "<debug>": observers.debug,
    "<math>": lambda cx, params: mathematics(),
    "<random>": lambda cx, params: randomness(),
    "<empty>": lambda cx, params: library(),
    "<collectives_2d/params>": lambda cx, params: library(get_params=(3, _collective_params)),
    "<collectives_2d/pe>": _collectives,
}


@builtin("import_module", 1, 2)
def _import_module(cx: Context, file: Value, given: Value | None = None) -> Value:
    path = known(cx, file, types.STRING, "the file")
    params = fields_of(cx, given, "the params") if given else {}
    if not all(map(is_known, params.values())):
        raise cx.error("the params of a module must be known at compile time")
    if path in _LIBRARIES:
        return _LIBRARIES[path](cx, params)
    if path.startswith("<") and not cx.layout.sources.on_import_path(path):
        raise cx.error(unsupported(path, _LIBRARIES))
    importer = cx.frame.module
    source = cx.layout.sources.find(path, importer.source.name, cx.site)
    return Known(types.MODULE, instantiate(cx, source, params, importer))
