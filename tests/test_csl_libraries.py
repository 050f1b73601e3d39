"""The modules that come with CSL."""

import numpy as np
import pytest
from csl_support import compiled, refusal, showing, shown
from emulator_support import DONE, STREAM_IN, STREAM_OUT, Machine, sources

from tcompiler.emulator import Fault, SdkRuntime, build

FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in ["abs", "sign", "floor", "ceil", "sqrt", "exp", "log", "sin", "cos", "tanh"]
    },
    "inv": lambda x: 1 / x,
    "invsqrt": lambda x: x**-0.5,
}


@pytest.mark.parametrize(("kind", "dtype"), [("f32", np.float32), ("f16", np.float16)])
@pytest.mark.parametrize("x", [2.75, -1.5, 0.0])
def test_math(kind, dtype, x):
    calls = [f"{name}{suffix}(x)" for suffix in ("", f"_{kind}") for name in FUNCTIONS]
    calls += ["pow(x, 3.0)", "min(x, 1.0)", f"max_{kind}(1.0, x)", "PI", "E"]
    body = "".join(f"show(@as(f32, @as({kind}, math.{call})));" for call in calls)
    with np.errstate(all="ignore"):
        exact = [function(np.float64(x)) for function in FUNCTIONS.values()] * 2
    expected = np.array([*exact, x**3, min(x, 1), max(x, 1), np.pi, np.e]).astype(dtype)
    found = shown(f'const math = @import_module("<math>"); var x: {kind} = {x};', body)
    np.testing.assert_array_equal(found, expected)


def test_timestamps_count_cycles_while_they_are_enabled():
    top = """const time = @import_module("<time>"); var stamp = @zeros([time.tsc_size_words]u16);
        fn wait() void { for (@range(i16, 10000)) |i| {} }
        fn now() void { time.get_timestamp(&stamp);
          show(@as(f32, stamp[0]) + 65536.0 * @as(f32, stamp[1])); }"""
    body = """time.enable_tsc(); now(); wait(); now(); time.disable_tsc(); wait(); now();
        time.reset_tsc_counter(); now();"""
    first, second, stopped, reset = shown(top, body)
    assert 90_000 < second - first < 90_100
    assert 0 < stopped - second < 100
    assert reset == 0


def test_coordinates():
    code = f"""const at = @import_module("<layout>"); var out: [1]u32;
        fn go() void {{ out[0] = @as(u32, at.get_x_coord() + 10 * at.get_y_coord()); {DONE} }}"""
    machine, out = Machine(code, width=3, height=2), np.zeros(6, np.uint32)
    machine.launch("go")
    machine.memcpy_d2h(out, machine.get_id("out"), 0, 0, 3, 2, 1)
    assert out.tolist() == [0, 1, 2, 10, 11, 12]


def test_random_numbers_have_their_distributions_and_follow_the_seed():
    machine = Machine(f"""const random = @import_module("<random>");
        var flat: [2000]f32; var bell: [2000]f32; var bits: [2000]u32; var half: [2000]f16;
        fn go(seed: u32) void {{ random.set_global_prng_seed(seed);
          for (@range(i16, 2000)) |i| {{
            flat[i] = random.random_f32(-1.0, 3.0); bell[i] = random.random_normal_f32();
            bits[i] = random.random_pow_u32(3); half[i] = random.random_f16(1024.0, 1026.0);
          }} {DONE} }}""")
    runs = []
    for seed in (1, 2, 1):
        machine.launch("go", seed)
        runs.append(machine.get("flat", 2000).tolist())
    assert runs[0] == runs[2] != runs[1]
    assert np.percentile(runs[0], [0, 50, 100]) == pytest.approx([-1, 1, 3], abs=0.15)
    bell = machine.get("bell", 2000)
    assert (bell.mean(), bell.std()) == pytest.approx((0, 1), abs=0.1)
    assert set(machine.get("bits", 2000)) == set(range(8))
    assert set(machine.get("half", 2000)) == {1024, 1025}


def test_printed_lines_come_in_the_order_of_their_cycles(capsys):
    top = """const out1 = @import_module("<simprint>"); var n: u16 = 42;
        const off = @import_module("<simprint>", .{ .enable = false });"""
    body = r"""for (@range(i16, 50 - 50 * px)) |i| {}
        out1.fmt_with_coords("{{{d} {X} {b} {f}} '\"", .{ n, @as(u32, n), n, @as(f32, 0.1) });
        off.print_string("no\n"); out1.print_u16_hex(n); out1.print_string("\tend\nlost");"""
    Machine(showing(top, body), width=2).launch("go")
    lines = [line.split(" ", 1) for line in capsys.readouterr().err.splitlines()]
    rest = "): {42 0000002A 0000000000101010 0.1} '\""
    assert [text for _, text in lines] == [
        f"PE(1,0{rest}",
        "002A\tend",
        f"PE(0,0{rest}",
        "002A\tend",
    ]
    cycles = [int(stamp[1:]) for stamp, _ in lines]
    assert cycles[2] - cycles[0] == 50 * 9


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ('fmt("{d}", .{})', "takes a tuple of 1 value"),
        ('fmt("{0.a}", .{1})', "a format has {d}"),
        ('fmt("{d}", .{ @as(f32, 1.0) })', "{d} prints a u16 or u32, not f32"),
    ],
)
def test_a_wrong_format_is_refused(call, cause):
    assert cause in refusal(f'fn go() void {{ @import_module("<simprint>").{call}; }}')


def test_a_trace_keeps_what_its_buffer_has_room_for():
    class Core:
        now, horizon, operate = 0, 10**9, None

    code = """const log = @import_module("<debug>", .{ .key = "k", .buffer_size = 4 });
        fn go() void { log.trace_string("a"); log.trace_timestamp(); log.trace(@as(f32, 0.5));
          for (@range(i16, 7, 10, 1)) |i| { log.trace_i16(i); } }"""
    (tile,) = compiled(sources(code)).tiles
    instance = tile.bind(Core(), bytearray(tile.memory))
    list(instance.functions["go"]())
    assert instance.traces == {"k": ["a", 4, 0.5, 7]}


OLD = """param unused: comptime_struct = .{};
    const from_host = sys.MEMCPYH2D_1; const to_host = sys.MEMCPYD2H_1;
    const in = @get_dsd(fabin_dsd, .{ .extent = 3, .fabric_color = from_host, .input_queue = iq });
    const out = @get_dsd(fabout_dsd, .{ .extent = 3, .fabric_color = to_host, .output_queue = oq });
    comptime { if (@is_arch("wse3")) { @initialize_queue(iq, .{ .color = from_host });
      @initialize_queue(oq, .{ .color = to_host }); } else @initialize_queue(oq); }"""
NEW = """const to_host = @get_color(@bitcast(u16, sys.MEMCPYD2H_1));
    const in = @get_dsd(fabin_dsd, .{ .extent = 3, .input_queue = iq });
    const out = sys.get_streaming_fabout_dsd(to_host, 3, oq);
    comptime { @initialize_queue(iq, .{ .color = @get_color(@bitcast(u16, sys.MEMCPYH2D_1)) });
      @initialize_queue(oq, if (@is_arch("wse3")) .{ .color = to_host } else .{}); }"""


@pytest.mark.parametrize("arch", ["wse2", "wse3"])
@pytest.mark.parametrize("dialect", [OLD, NEW], ids=["1.4", "2.10"])
def test_streams_in_both_dialects(dialect, arch):
    files = sources(f"""{dialect} const iq = @get_input_queue(2); const oq = @get_output_queue(3);
        const id = @get_local_task_id(8); task double() void {{ @fmuls(out, in, 2.0); }}
        comptime {{ @activate(id); @bind_local_task(double, id); }}""")
    if dialect is NEW:
        files["layout.csl"] = files["layout.csl"].replace("@get_color(", "@as(i16, ")
    runtime, words = SdkRuntime(build(files, f"--arch={arch}")), np.arange(3, dtype=np.float32)
    runtime.load()
    runtime.run()
    runtime.memcpy_h2d(STREAM_IN, words, 0, 0, 1, 1, 3, streaming=True)
    runtime.memcpy_d2h(words, STREAM_OUT, 0, 0, 1, 1, 3, streaming=True)
    assert words.tolist() == [0, 2, 4]


COLLECTIVES = {
    "layout.csl": """param W: u16; param H: u16;
        const memcpy = @import_module("<memcpy/get_params>", .{ .width = W, .height = H });
        const c2d = @import_module("<collectives_2d/params>");
        layout {
          @set_rectangle(W, H);
          const given = .{
            .x_colors = .{ @get_color(0), @get_color(1) },
            .y_colors = .{ @get_color(2), @get_color(3) },
            .x_entrypoints = .{ @get_local_task_id(10), @get_local_task_id(11) },
            .y_entrypoints = .{ @get_local_task_id(12), @get_local_task_id(13) } };
          for (@range(u16, W)) |x| { for (@range(u16, H)) |y| {
            @set_tile_code(x, y, "pe.csl",
              .{ .host = memcpy.get_params(x), .axes = c2d.get_params(x, y, given) }); } }
          @export_name("data", [*]f32, true); @export_name("go", fn(u16, u16, u16, u16) void);
        }""",
    "axis.csl": """param dim_params; param done: local_task_id;
        param send: [*]f32; param recv: [*]f32;
        const line = @import_module("<collectives_2d/pe>", .{ .dim_params = dim_params });
        fn start(call: u16, root: u16, n: u16) void {
          const from = @ptrcast([*]u32, send); const to = @ptrcast([*]u32, recv);
          line.init();
          switch (call) {
            0 => line.broadcast(root, if (line.pe_id == root) from else to, n, done),
            1 => line.scatter(root, from, to, n, done),
            2 => line.gather(root, from, to, n, done),
            else => line.reduce_fadds(root, send, recv, n, done) } }""",
    "pe.csl": """param host; param axes; const sys = @import_module("<memcpy/memcpy>", host);
        var data = @zeros([3, 600]f32); var pointer = part(0); var ended: u16;
        fn part(n: i16) [*]f32 { return @ptrcast([*]f32, &data[n, 0]); }
        const x_done = @get_local_task_id(8); const y_done = @get_local_task_id(9);
        const x = @import_module("axis.csl",
          .{ .dim_params = axes.x, .done = x_done, .send = part(0), .recv = part(1) });
        const y = @import_module("axis.csl",
          .{ .dim_params = axes.y, .done = y_done, .send = part(0), .recv = part(2) });
        fn go(call: u16, column: u16, row: u16, n: u16) void {
          x.start(call, column, n); y.start(call, row, n); }
        task end() void { ended += 1; if (ended % 2 == 0) sys.unblock_cmd_stream(); }
        comptime { @bind_local_task(end, x_done); @bind_local_task(end, y_done);
          @export_symbol(pointer, "data"); @export_symbol(go); }""",
}


def collected(call, send, root, n):
    """What each PE receives, with the collective along the first axis."""
    received = np.zeros_like(send)
    for line in range(send.shape[1]):
        given, got = send[:, line], received[:, line]
        if call == 0:
            got[np.arange(len(got)) != root, :n] = given[root, :n]
        elif call == 1:
            got[:, :n] = given[root, : len(got) * n].reshape(len(got), n)
        elif call == 2:
            got[root, : len(got) * n] = given[:, :n].ravel()
        else:
            got[root, :n] = given[:, :n].sum(0)
    return received


@pytest.mark.parametrize(("width", "height", "arch"), [(4, 3, "wse2"), (1, 4, "wse3")])
def test_collectives_along_both_axes_at_once(width, height, arch):
    runtime = SdkRuntime(build(COLLECTIVES, f"--params=W:{width},H:{height} --arch={arch}"))
    runtime.load()
    runtime.run()
    random, block = np.random.default_rng(0), (0, 0, width, height, 1800)
    for call in range(4):
        for root, n in enumerate([1, 150, 0, 7]):
            data = np.zeros((height, width, 3, 600), np.float32)
            data[:, :, 0] = send = random.integers(1, 99, (height, width, 600))
            runtime.memcpy_h2d(runtime.get_id("data"), data.ravel(), *block)
            runtime.launch("go", call, root % width, root % height, n)
            runtime.memcpy_d2h(data.ravel(), runtime.get_id("data"), *block)
            along_x = collected(call, send.swapaxes(0, 1), root % width, n).swapaxes(0, 1)
            np.testing.assert_array_equal(data[:, :, 1], along_x)
            np.testing.assert_array_equal(data[:, :, 2], collected(call, send, root % height, n))
    with pytest.raises(Fault, match="The root must be a PE of this axis"):
        runtime.launch("go", 0, width, 0, 1)


def test_a_large_mesh_has_few_programs():
    image = compiled(COLLECTIVES, params={"W": 20, "H": 20})
    assert len({tile.program for tile in image.tiles}) <= 16
