"""Copies, streams and launches, what they cost, and what is refused."""

import math
import signal

import numpy as np
import pytest
from emulator_support import DONE, STREAM_IN, STREAM_OUT, Machine, fabric, memory, route, sources

import tcompiler as tc
from tcompiler.backends.wse.emulator.host import sdk_utils
from tcompiler.emulator import Fault, MemcpyDataType, MemcpyOrder, SdkRuntime, build

PLAIN = f"""var a: [100]u32; var h: [4]u16;
    fn go(n: i16, f: f32) void {{ a[0] += @as(u32, n); a[1] = @bitcast(u32, f); {DONE} }}"""
ECHO = f"""const id = @get_data_task_id(@get_color({STREAM_IN}));
    task echo(v: u32) void {{ @mov32({fabric("out", 1, STREAM_OUT, 2)}, v + @as(u32, px)); }}
    comptime {{ @bind_data_task(echo, id); }}"""
HALF = {"data_type": MemcpyDataType.MEMCPY_16BIT}


@pytest.mark.parametrize(
    ("order", "letter"), [(MemcpyOrder.ROW_MAJOR, "C"), (MemcpyOrder.COL_MAJOR, "F")]
)
def test_each_element_reaches_its_pe(order, letter):
    machine, values = (
        Machine(PLAIN, width=4, height=3),
        np.arange(30, dtype=np.int32).reshape(2, 3, 5),
    )
    machine.memcpy_h2d(machine.get_id("a"), values.ravel(letter), 1, 1, 3, 2, 5, order=order)
    one, back = np.zeros(5, np.int32), np.zeros(60, np.int32)
    machine.memcpy_d2h(one, machine.get_id("a"), 3, 1, 1, 1, 5)
    np.testing.assert_array_equal(one, values[0, 2])
    machine.memcpy_d2h(back[::2], machine.get_id("a"), 1, 1, 3, 2, 5, order=order)
    np.testing.assert_array_equal(back[::2], values.ravel(letter))


def test_halves_are_packed_on_the_pe():
    machine, back = Machine(PLAIN), np.full(2, 0xFFFF_FFFF, np.uint32)
    machine.memcpy_h2d(machine.get_id("a"), np.uint32([0x7_0001, 0x7_0002]), 0, 0, 1, 1, 2, **HALF)
    assert machine.get("a", 2).tolist() == [0x2_0001, 0]
    machine.memcpy_d2h(back, machine.get_id("a"), 0, 0, 1, 1, 2, **HALF)
    assert back.tolist() == [1, 2]


@pytest.mark.parametrize(("channels", "used"), [(1, 1), (2, 2), (16, 4)])
def test_copies_and_streams_cost_what_the_channels_allow(channels, used):
    words, where = np.zeros(1600, np.uint32), (0, 0, 4, 4, 100)
    into, out_of = fabric("in", 100, STREAM_IN, 2), fabric("out", 100, STREAM_OUT, 2)
    relay = f"""fn go_in() void {{ @mov32({memory("a", 100)}, {into}); {DONE} }}
        fn go_out() void {{ @mov32({out_of}, {memory("a", 100)}); {DONE} }}"""
    machine = Machine(PLAIN + relay, width=4, height=4, flags=f"--channels={channels}")
    machine.memcpy_h2d(machine.get_id("a"), words, *where)
    machine.memcpy_d2h(words, machine.get_id("a"), *where)
    inward, outward = (50 + math.ceil(1600 / (rate * used)) for rate in (0.87, 0.30))
    copied = machine.report()
    phases = {"copy_in": inward, "compute": 0, "communicate": 0, "copy_out": outward}
    assert copied.cycles == {"total": inward + outward, **phases}
    machine.launch("go_in", nonblock=True)
    machine.memcpy_h2d(STREAM_IN, words, *where, streaming=True)
    machine.launch("go_out")
    machine.memcpy_d2h(words, STREAM_OUT, *where, streaming=True)
    streamed = machine.report().since(copied).cycles
    assert [streamed["copy_in"], streamed["copy_out"]] == pytest.approx([inward, outward], rel=0.01)


@pytest.mark.parametrize("reader_first", [False, True])
def test_streams_flow_side_by_side(reader_first):
    machine, sent = (
        Machine(ECHO, width=3, stream_buffer_words=8),
        np.arange(300, dtype=np.uint32) << 12,
    )
    got, how = (
        np.zeros_like(sent),
        {"streaming": True, "nonblock": True, "order": MemcpyOrder.COL_MAJOR},
    )
    calls = [
        lambda: machine.memcpy_h2d(STREAM_IN, sent[:120], 0, 0, 3, 1, 40, **how),
        lambda: machine.memcpy_h2d(STREAM_IN, sent[120:], 0, 0, 3, 1, 60, **how),
        lambda: machine.memcpy_d2h(got, STREAM_OUT, 0, 0, 3, 1, 100, **how),
    ]
    handles = [call() for call in calls[2:] * reader_first + calls[: 3 - reader_first]]
    machine.task_wait(handles[0 if reader_first else 2])
    np.testing.assert_array_equal(got, sent + np.arange(300) % 3)
    machine.stop()
    assert not machine.warnings


def test_a_blocking_stream_is_buffered_up_to_a_point():
    machine, got = Machine(ECHO, stream_buffer_words=16), np.zeros(30, np.uint32)
    machine.memcpy_h2d(STREAM_IN, np.arange(30, dtype=np.uint32), 0, 0, 1, 1, 30, streaming=True)
    machine.memcpy_d2h(got, STREAM_OUT, 0, 0, 1, 1, 30, streaming=True)
    assert got.tolist() == [*range(30)]
    with pytest.raises(Fault, match=r"(?s)deadlock.*colour 7 \(which the host is not reading"):
        machine.memcpy_h2d(STREAM_IN, np.zeros(99, np.uint32), 0, 0, 1, 1, 99, streaming=True)


def test_a_stream_comes_after_an_earlier_launch():
    code = f"""var a: [2]u32; const again = @get_local_task_id(9);
        task count() void {{ a[0] += 1; if (a[0] < 99) {{ @activate(again); }} else {{ {DONE} }} }}
        task take(v: u32) void {{ a[1] = a[0] + v; }}
        fn go() void {{ @activate(again); }}
        comptime {{
          @bind_local_task(count, again);
          @bind_data_task(take, @get_data_task_id(@get_color({STREAM_IN})));
        }}"""
    machine = Machine(code)
    machine.launch("go", nonblock=True)
    machine.memcpy_h2d(STREAM_IN, np.uint32([1]), 0, 0, 1, 1, 1, streaming=True)
    assert machine.get("a", 2).tolist() == [99, 100]


def test_streams_on_two_colours_come_in_their_order():
    files = sources(f"""var a: [2]u32;
        task add(v: u32) void {{ a[0] += v; }}
        task scale(v: u32) void {{ a[1] = a[0] * v; }}
        comptime {{
          @bind_data_task(add, @get_data_task_id(@get_color(8)));
          @bind_data_task(scale, @get_data_task_id(@get_color({STREAM_IN})));
        }}""")
    second = ".MEMCPYH2D_2 = @get_color(8), .MEMCPYD2H_1"
    files["layout.csl"] = files["layout.csl"].replace(".MEMCPYD2H_1", second)
    runtime, got = SdkRuntime(build(files)), np.zeros(2, np.uint32)
    runtime.load()
    runtime.run()
    for colour, words in ((8, np.ones(50, np.uint32)), (STREAM_IN, np.uint32([3]))):
        runtime.memcpy_h2d(colour, words, 0, 0, 1, 1, words.size, streaming=True, nonblock=True)
    runtime.memcpy_d2h(got, runtime.get_id("a"), 0, 0, 1, 1, 2)
    assert got.tolist() == [50, 150]


def test_commands_that_do_not_block_keep_their_order():
    machine, first, last = Machine(PLAIN), np.uint32([5]), np.zeros(2, np.uint32)
    machine.memcpy_h2d(machine.get_id("a"), first, 0, 0, 1, 1, 1, nonblock=True)
    machine.launch("go", np.int16(2), 0, nonblock=True)
    machine.launch("go", 3, np.float32(1.5), nonblock=True)
    machine.memcpy_d2h(last, machine.get_id("a"), 0, 0, 1, 1, 2, nonblock=True)
    machine.stop()
    assert (last[0], last.view(np.float32)[1]) == (10, 1.5)


@pytest.mark.parametrize(("turnaround", "seen"), [(100_000, 1), (0, 0)])
def test_the_host_is_slow_to_follow_an_early_unblock(turnaround, seen):
    code = f"""var a: [1]f32;
        fn go() void {{
          @fmovs({fabric("out", 900, 1, 2)}, 1.0, .{{ .async = true }});
          @fmaxs(&a[0], 0.0, {fabric("in", 900, 1, 3)}, .{{ .async = true }});
          {DONE}
        }}"""
    machine = Machine(code, route(0, 1, "RAMP", "RAMP"), turnaround_cycles=turnaround)
    machine.launch("go")
    assert machine.get("a", 1) == seen
    assert ["still running" in warning for warning in machine.warnings] == [True] * (not seen)


WORDS = np.zeros(4, np.uint32)
REFUSALS = {
    "unknown name 'b'.* a, h, go": lambda m: m.get_id("b"),
    "unknown name 'stop'": lambda m: m.launch("stop"),
    "not a function": lambda m: m.launch("a"),
    "takes 2 arguments": lambda m: m.launch("go", 1),
    "argument 1, of type i16, must be an integer": lambda m: m.launch("go", 1.5, 1),
    "cannot hold 70000": lambda m: m.launch("go", 70_000, 1),
    "so large a number": lambda m: m.launch("go", 1, 10**400),
    "must be a number": lambda m: m.launch("go", 1, "1"),
    "wrong size: 4 items": lambda m: m.memcpy_h2d(0, WORDS, 0, 0, 1, 1, 3),
    "32-bit items": lambda m: m.memcpy_h2d(0, np.zeros(4), 0, 0, 1, 1, 4),
    "NumPy array, not list": lambda m: m.memcpy_d2h([0], 0, 0, 0, 1, 1, 1),
    "must be an integer, not ndarray": lambda m: m.memcpy_d2h(0, WORDS, 0, 0, 1, 1, 4),
    "read-only": lambda m: m.memcpy_d2h(np.frombuffer(bytes(4), "u4"), 0, 0, 0, 1, 1, 1),
    "outside the rectangle of 2 x 1": lambda m: m.memcpy_h2d(0, WORDS, 1, 0, 2, 1, 2),
    "outside": lambda m: m.memcpy_h2d(0, WORDS, -1, 0, 1, 1, 4),
    "unknown id 9": lambda m: m.memcpy_h2d(9, WORDS, 0, 0, 1, 1, 4),
    "must be a MemcpyOrder": lambda m: m.memcpy_h2d(0, WORDS, 0, 0, 1, 1, 4, order="C"),
    "colour 7 is no MEMCPYH2D": lambda m: m.memcpy_h2d(7, WORDS, 0, 0, 1, 1, 4, streaming=True),
    "takes a command": lambda m: m.task_wait(None),
    "of this runtime": lambda m: m.task_wait(Machine(PLAIN).launch("go", 1, 1)),
    "once, after load": lambda m: m.run(),
    "no timeline": lambda m: m.timeline(),
}


def test_a_refusal_leaves_the_machine_working():
    machine = Machine(PLAIN, width=2)
    for cause, call in REFUSALS.items():
        with pytest.raises(tc.Error, match=cause):
            call(machine)
    machine.launch("go", 4, 0)
    assert machine.get("a", 1, x=1) == 4


def test_faults_of_the_host():
    files = sources(PLAIN)
    files["layout.csl"] = files["layout.csl"].replace("u32, true", "u32, false")
    files["pe.csl"] = files["pe.csl"].replace("var a_pointer", "const a_pointer")
    runtime = SdkRuntime(build(files))
    a, h = runtime.get_id("a"), runtime.get_id("h")
    runtime.load()
    with pytest.raises(Fault, match=r"launch\(\) comes before run\(\)"):
        runtime.launch("go", 1, 1)
    runtime.run()
    with pytest.raises(Fault, match="through a, an immutable export"):
        runtime.memcpy_h2d(a, WORDS, 0, 0, 1, 1, 4)
    with pytest.raises(Fault, match=r"pe.csl:\d+: PE \(0, 0\), cycle .*16 bytes, and h has 8"):
        runtime.memcpy_h2d(h, WORDS, 0, 0, 1, 1, 4)


@pytest.mark.parametrize(
    ("flags", "settings", "cause"),
    [
        ("--arch=wse9", {}, "wse2 or wse3"),
        ("--channels 17", {}, "from 1 to 16"),
        ("--params=P", {}, "NAME:VALUE"),
        ("--fabric-dims=8", {}, "two numbers"),
        ("--fabric-dims=7,3", {}, "fabric"),
        ("--fabric-dims=9000,3", {}, "larger than the fabric"),
        ("--fast", {}, "unknown compiler flag"),
        ("-o", {}, "needs a value"),
        ("", {"hop_cycle": 2}, "did you mean hop_cycles"),
        ("", {"router_words": 0}, "from 1 to"),
        ("", {"ramp_cycles": 1.5}, "whole number"),
        ("", {"round_robin": "maybe"}, "true or false"),
        ("", {"input_depths": "4,4"}, "takes 8 numbers"),
        ("", {"data_bytes": 100}, "bytes"),
    ],
)
def test_bad_flags_and_settings(flags, settings, cause):
    with pytest.raises(tc.Error, match=cause):
        build(sources(PLAIN), flags, **settings)


@pytest.mark.parametrize("body", ["while (true) { }", f"@fmovs({fabric('out', 1, 1)}, 1.0);"])
def test_ctrl_c_ends_a_task_or_the_fabric(body):
    circle = route(0, 1, "RAMP, EAST", "EAST") + route(1, 1, "WEST", "WEST")
    machine = Machine(f"fn go() void {{ if (px == 0) {{ {body} }} }}", circle, 2, max_cycles=10**13)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            machine.launch("go")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert machine.failed


def test_the_utilities():
    words = sdk_utils.input_array_to_u32(np.int16([[-1, 2], [3, 4]]), 1, 2)
    assert words.tolist() == [0xFFFF, 0x1_0002, 3, 0x1_0004]
    assert sdk_utils.input_array_to_u32(np.float16([1]), None, 1).tolist() == [0x3C00]
    view = sdk_utils.memcpy_view(words, np.dtype(np.int16))
    assert view.tolist() == [-1, 2, 3, 4]
    view[1] = 9
    assert words[1] == 0x1_0009
    assert (
        sdk_utils.calculate_cycles(np.uint16([5, 1, 0, 2, 3, 0]).view(np.float32)) == (2 << 16) - 3
    )
