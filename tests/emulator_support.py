"""Small CSL programs around a few lines of interest."""

import re

import numpy as np

from tcompiler.emulator import MemcpyDataType, SdkRuntime, build

DONE = "sys.unblock_cmd_stream();"
TYPES = {"f32": np.float32, "f16": np.float16, "u32": np.uint32, "u16": np.uint16, "i16": np.int16}
STREAM_IN, STREAM_OUT = 6, 7


def route(x, colour, rx, tx, y=0):
    routes = f".{{ .routes = .{{ .rx = .{{{rx}}}, .tx = .{{{tx}}} }} }}"
    return f"@set_color_config({x}, {y}, @get_color({colour}), {routes});\n"


def eastward(colour, width=2):
    """From the first PE of a row to the last."""
    between = "".join(route(x, colour, "WEST", "EAST") for x in range(1, width - 1))
    return route(0, colour, "RAMP", "EAST") + between + route(width - 1, colour, "WEST", "RAMP")


def memory(array, extent, stride=1, offset=0):
    fields = f".base_address = &{array}, .extent = {extent}, .stride = {stride}, .offset = {offset}"
    return f"@get_dsd(mem1d_dsd, .{{ {fields} }})"


def fabric(way, extent, colour=None, queue=None):
    fields = [f".extent = {extent}"]
    fields += [f".fabric_color = @get_color({colour})"] * (colour is not None)
    fields += [f".{way}put_queue = @get_{way}put_queue({queue})"] * (queue is not None)
    return f"@get_dsd(fab{way}_dsd, .{{ {', '.join(fields)} }})"


def sources(code, routes="", width=1, height=1):
    """Each `var name: [n]type;` is exported, and so is each function whose name starts with go."""
    arrays = re.findall(r"var (\w+): \[[\d, ]+\](\w+);", code)
    functions = re.findall(r"fn (go\w*)(\(.*?\))", code)
    names = [f'@export_name("{name}", [*]{kind}, true);' for name, kind in arrays]
    names += [f'@export_name("{name}", fn{parameters} void);' for name, parameters in functions]
    symbols = [f'@export_symbol({name}_pointer, "{name}");' for name, _ in arrays]
    symbols += [f"@export_symbol({name});" for name, _ in functions]
    pointers = [f"var {n}_pointer: [*]{kind} = @ptrcast([*]{kind}, &{n});" for n, kind in arrays]
    layout = f"""
        const memcpy = @import_module("<memcpy/get_params>", .{{
          .width = {width}, .height = {height},
          .MEMCPYH2D_1 = @get_color({STREAM_IN}), .MEMCPYD2H_1 = @get_color({STREAM_OUT}) }});
        layout {{
          @set_rectangle({width}, {height});
          for (@range(i16, {width})) |x| {{ for (@range(i16, {height})) |y| {{
            @set_tile_code(x, y, "pe.csl", .{{ .memcpy_params = memcpy.get_params(x), .px = x }});
          }} }}
          {routes} {" ".join(names)}
        }}"""
    pe = f"""{code}
        param memcpy_params; param px: i16;
        const sys = @import_module("<memcpy/memcpy>", memcpy_params);
        {" ".join(pointers)}
        comptime {{ {" ".join(symbols)} }}"""
    return {"layout.csl": layout, "pe.csl": pe}


class Machine(SdkRuntime):
    """A running program, with short ways to move whole arrays."""

    def __init__(self, code, routes="", width=1, height=1, flags="", **settings):
        super().__init__(build(sources(code, routes, width, height), flags, **settings))
        self.kinds = {n: TYPES[t] for n, t in re.findall(r"var (\w+): \[[\d, ]+\](\w+);", code)}
        self.load()
        self.run()

    def _width(self, name):
        wide = np.dtype(self.kinds[name]).itemsize == 4
        return MemcpyDataType.MEMCPY_32BIT if wide else MemcpyDataType.MEMCPY_16BIT

    def put(self, name, values, x=0):
        values = np.ravel(values).astype(self.kinds[name])
        words = values.view(f"u{values.itemsize}").astype(np.uint32)
        self.memcpy_h2d(
            self.get_id(name), words, x, 0, 1, 1, words.size, data_type=self._width(name)
        )

    def get(self, name, count, x=0):
        words, kind = np.zeros(count, np.uint32), np.dtype(self.kinds[name])
        self.memcpy_d2h(words, self.get_id(name), x, 0, 1, 1, count, data_type=self._width(name))
        return words.astype(f"u{kind.itemsize}").view(kind)

    def cycles(self, name="go", *arguments):
        before = self.report()
        self.launch(name, *arguments)
        return self.report().since(before).cycles["total"]
