"""Each fault at run time names its PE, its cycle, its line and, where there is one, its colour."""

import numpy as np
import pytest
from emulator_support import DONE, STREAM_IN, STREAM_OUT, Machine, eastward, fabric, memory, route

import tcompiler as tc
from tcompiler.backends.wse.emulator.machine import clock
from tcompiler.emulator import Fault

ASYNC = ".{ .async = true }"
A = memory("a", 8)
TASK = "task t() void { } comptime { @bind_local_task(t, @get_local_task_id(9)); }"
READER = (
    "task t(v: f32) void { } comptime { @bind_data_task(t, @get_data_task_id(@get_color(1))); }"
)
PAUSE = "for (@range(i16, 9)) |i| { }"
LOOP = route(0, 1, "RAMP", "RAMP") + route(0, 2, "RAMP", "RAMP")


def send(colour, queue=None, options="", extent=8):
    return f"@fmovs({fabric('out', extent, colour, queue)}, 1.0, {options});"


def receive(colour, queue=None, options=""):
    return f"@fmovs({A}, {fabric('in', 8, colour, queue)}, {options});"


def fill_again(extents):
    access = f"|i, j, k, l|{{{extents}}} -> a[0]"
    return f"@fmovs(@get_dsd(mem4d_dsd, .{{ .tensor_access = {access} }}), 1.0);"


def program(before, culprit, rest=""):
    """The culprit is on line 3, and runs on PE (0, 0)."""
    return f"""var a: [8]f32; {rest}
        fn go(n: i16) void {{ if (px == 0) {{ {before}
          {culprit}
        }} {DONE} }}"""


FAULTS = {
    "no route": ("", send(1), "", "colour 1, which has no route here"),
    "not from the ramp": ("", send(1), route(0, 1, "EAST", "RAMP"), "colour 1.* from the RAMP"),
    "off the edge": ("", send(1), route(0, 1, "RAMP", "NORTH"), "colour 1 .*leaves the rectangle"),
    "no route there": (
        "",
        send(1),
        route(0, 1, "RAMP", "EAST"),
        r"colour 1 goes EAST.* PE \(1, 0\), which has no route",
    ),
    "none from that side": (
        "",
        send(1),
        route(0, 1, "RAMP", "EAST") + route(1, 1, "SOUTH", "RAMP"),
        r"colour 1 .*PE \(1, 0\), which has no route for it from the WEST",
    ),
    "no colour": ("", send(None, 2), "", "fabout DSD has no colour"),
    "input queue": (receive(1, 2, ASYNC), receive(2, 2), LOOP, "share input queue 2.*pe.csl:2"),
    "one colour": (receive(1, 2, ASYNC), receive(1, 3), LOOP, "read colour 1: this one.*pe.csl:2"),
    "output queue": (send(1, 2, ASYNC, 99), send(1, 2), LOOP, "share output queue 2.*colour 1"),
    "microthread": (receive(1, 2, ASYNC), send(2, 2, ASYNC), LOOP, "share microthread 2"),
    "recoloured output": (
        send(1, 2, extent=12),
        send(2, 2),
        LOOP,
        "output queue 2 changes from colour 1 to colour 2 while it is not empty",
    ),
    "recoloured input": (
        send(1, 2, extent=10) + receive(1, 3),
        receive(2, 3),
        LOOP,
        "input queue 3 changes from colour 1 to colour 2",
    ),
    "unbound": ("", "@activate(@get_local_task_id(12));", "", "task id 12 .*no task is bound"),
    "unbound at the end": (
        "",
        send(1, 2, ".{ .async = true, .activate = @get_local_task_id(12) }"),
        LOOP,
        "no task is bound",
    ),
    "past the end": ("", f"@fmovs({memory('a', 8, 1, 'n')}, 0.0);", "", "element 1 to 8 of a"),
    "before the start": ("", f"@fmovs({memory('a', 2, -1)}, 0.0);", "", "element -1 to 0 of a"),
    "received past the end": (
        "",
        f"@fmovs({memory('a', 9)}, {fabric('in', 9, 1)});",
        LOOP,
        "out of bounds",
    ),
    "nested past the end": (
        "const d = @get_dsd(mem4d_dsd, .{ .tensor_access = |i, j|{2, 4} -> a[4 * i + j] });",
        "@fmovs(@increment_dsd_offset(d, n, f32), 0.0);",
        "",
        "element 1 to 8 of a",
    ),
    "extents": (
        "",
        f"@fadds({A}, {A}, {memory('a', 7)});",
        "",
        "extents of @fadds differ: 8, 8, 7",
    ),
    **{
        f"no index for {kind}": (
            f"var d = @get_dsd({kind}_dsd, .{{ {fields}, .wavelet_index_offset = true }});",
            "@fmovh(d, 0.0);",
            "",
            "this operation has no .index",
        )
        for kind, fields in {
            "mem1d": ".base_address = &a, .extent = 2",
            "mem4d": ".base_address = &a, .extent = .{2, 2}",
            "fabout": ".extent = 2",
        }.items()
    },
    "index beside 32 bits": (
        "var d = @get_dsd(fabout_dsd, .{ .extent = 2, .wavelet_index_offset = true });",
        "@fmovs(d, 0.0, .{ .index = 1 });",
        "",
        "no room for .index",
    ),
    "index": ("", "a[n + 7] = 1.0;", "", "8"),
    "division": ("", "a[1 / (n - 1)] = 1.0;", "", "by zero"),
    "assertion": ("", "@assert(n == 0);", "", "assert"),
    "endless operation": ("", fill_again("65535, 65535, 65535, 1"), "", "cycle limit of 100,000"),
    "countless elements": ("", fill_again("65535, 65535, 65535, 65535"), "", "over 64 bits"),
    "endless loop": ("", "while (n > 0) { }", "", "cycle limit of 100,000"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_says_where(case):
    before, culprit, routes, cause = FAULTS[case]
    machine = Machine(program(before, culprit), routes, 2, max_cycles=100_000)
    with pytest.raises(Fault, match=rf"^pe.csl:3: PE \(0, 0\), cycle \d+: .*{cause}") as caught:
        machine.launch("go", 1)
    assert isinstance(caught.value, tc.Error)
    assert machine.failed
    with pytest.raises(Fault, match="after a fault"):
        machine.launch("go", 1)
    machine.stop()


def test_what_is_never_used_is_no_fault():
    unused = f"@fmovs({fabric('out', 8, 2, 3)}, {fabric('in', 8, 1, 2)}, {ASYNC});"
    machine = Machine(program("", unused), route(0, 3, "RAMP", "NORTH"))
    machine.launch("go", 1)
    machine.stop()
    assert "colour 1 (which has no route to this PE's RAMP)" in machine.warnings[0]


def test_unequal_extents_may_be_allowed():
    machine = Machine(program("", f"@fadds({A}, {memory('a', 3)}, 1.0);"), equal_extents=False)
    machine.launch("go", 1)
    assert machine.get("a", 4).tolist() == [1, 1, 1, 0]


def test_an_output_of_one_element_sends_a_whole_array():
    before = f"a[3] = 5.0; @fmovs({fabric('out', 1, 1, 2)}, {memory('a', 8, -1, 7)});"
    machine = Machine(program(before, receive(1)), LOOP)
    machine.launch("go", 1)
    assert machine.get("a", 8).tolist() == [0, 0, 0, 0, 5, 0, 0, 0]
    with pytest.raises(Fault, match="differ: 2, 8"):
        Machine(program("", f"@fmovs({fabric('out', 2, 1, 2)}, {A});"), LOOP).launch("go", 1)


def test_wse3_needs_initialised_queues():
    with pytest.raises(Fault, match=r"pe.csl:3: PE \(0, 0\).*output queue 2.*must be initialised"):
        Machine(program("", send(1, 2)), LOOP, flags="--arch=wse3").launch("go", 1)


def test_a_data_task_and_an_operation_read_one_colour():
    block, unblock = "@block(@get_color(1));", "@unblock(@get_color(1));"
    for before, after in (("", ""), (block, unblock)):
        with pytest.raises(Fault, match=r"pe.csl:3: .*data task t and @fmovs both read colour 1"):
            Machine(program(before, receive(1, 2, ASYNC) + after, READER), LOOP).launch("go", 1)
    Machine(program(block + send(1), receive(1) + unblock, READER), LOOP).launch("go", 1)


def test_two_sides_deliver_at_once():
    routes = route(0, 1, "RAMP", "EAST") + route(2, 1, "RAMP", "WEST")
    code = f"fn go() void {{ if (px != 1) {send(1)} {DONE} }}"
    with pytest.raises(Fault, match=r"pe.csl:1: PE \(1, 0\).*two rx directions deliver colour 1"):
        Machine(code, routes + route(1, 1, "WEST, EAST", "RAMP"), 3).launch("go")


def test_a_deadlock_says_who_waits_for_what():
    code = f"""var a: [8]f32; {TASK}
        fn go() void {{
          if (px == 0) {{ {send(1, extent=5)} {send(2, extent=50)} }}
          else if (px == 1) {{ @block(@get_local_task_id(9)); @activate(@get_local_task_id(9)); }}
          else {{ {receive(1)} }}
        }}"""
    with pytest.raises(Fault) as caught:
        Machine(code, eastward(1, 3) + eastward(2, 3), 3).launch("go")
    first, *lines = str(caught.value).splitlines()
    assert first.startswith("deadlock at cycle")
    assert "the host waits for launch of go" in first
    assert [line.strip() for line in lines] == [
        "PE (0, 0), pe.csl:3: @fmovs waits to send on colour 2 (which is not being read at "
        "PE (2, 0)), with 36 of 50 elements remaining",
        "PE (2, 0), pe.csl:5: @fmovs waits to receive on colour 1 (from PE (0, 0)), "
        "with 3 of 8 elements remaining",
        "PE (1, 0), pe.csl:1: task t (id 9) is active but blocked",
        "PE (1, 0) is idle and never called unblock_cmd_stream(); it last ran go (pe.csl:2)",
        "PE (2, 0) has wavelets on colour 2 that nothing reads",
    ]


def test_a_large_deadlock_is_short_and_shows_each_kind():
    code = f"var a: [8]f32; fn go() void {{ if (px < 11) {receive(1)} }}"
    with pytest.raises(Fault, match=r"(?s)PE \(11, 0\) is idle.*and 104 more$"):
        Machine(code, width=12, height=12).launch("go")


def test_the_host_waits_for_a_stream_in_vain():
    machine = Machine(program("", send(STREAM_OUT, 2, extent=3)))
    machine.launch("go", 1)
    with pytest.raises(Fault, match=r"(?s)deadlock.*awaits 2 from PE \(0, 0\) on colour 7"):
        machine.memcpy_d2h(np.zeros(5, "u4"), STREAM_OUT, 0, 0, 1, 1, 5, streaming=True)


def test_endless_tasks_and_endless_wavelets_meet_the_limit():
    again = TASK.replace("{ }", "{ @activate(@get_local_task_id(9)); }")
    with pytest.raises(Fault, match=r"PE \(0, 0\).*t is still running at the cycle limit"):
        Machine(program("", "@activate(@get_local_task_id(9));", again), max_cycles=9999).launch(
            "go", 1
        )
    circle = route(0, 1, "RAMP, EAST", "EAST") + route(1, 1, "WEST", "WEST")
    with pytest.raises(Fault, match=r"(?s)cycle limit.*holds 1 wavelet on colour 1"):
        Machine(
            f"fn go() void {{ if (px == 0) {send(1, extent=1)} }}", circle, 2, max_cycles=9999
        ).launch("go")


def test_the_limit_is_for_each_command():
    machine = Machine(program("", PAUSE), max_cycles=500)
    for _ in range(20):
        machine.launch("go", 1)
    assert machine.report().cycles["total"] > 500


def test_the_limit_bounds_a_pes_fabric_operations_unless_the_host_feeds_them(monkeypatch):
    monkeypatch.setattr(clock, "_LEAST_OPERATIONS", 0)
    code = f"""var a: [8]f32;
        fn go(n: i16) void {{ for (@range(i16, n)) |i| {{ {send(1)} {receive(1)} }} {DONE} }}
        task t(v: f32) void {{ {send(1)} {receive(1)} }}
        comptime {{ @bind_data_task(t, @get_data_task_id(@get_color({STREAM_IN}))); }}"""
    machine = Machine(code, LOOP, max_cycles=25_000)
    machine.launch("go", 50)
    machine.launch("go", 50)
    machine.memcpy_h2d(STREAM_IN, np.zeros(99, "f4"), 0, 0, 1, 1, 99, streaming=True)
    with pytest.raises(Fault, match=r"pe.csl:2: PE \(0, 0\).*allows a PE 100 fabric operations"):
        machine.launch("go", 51)


def test_a_deadlock_names_a_data_task_whose_queue_has_no_colour():
    code = f"""{READER.replace("@get_color(1)", "@get_input_queue(2)")}
        comptime {{ @initialize_queue(@get_output_queue(2), .{{ .color = @get_color(1) }}); }}
        fn go() void {{ {send(None, 2)} }}"""
    cause = r"colour 1 that nothing reads; the data task t \(pe.csl:1\).*queue 2 is not initialised"
    with pytest.raises(Fault, match=cause):
        Machine(code, LOOP, flags="--arch=wse3").launch("go")


def test_a_copy_warns_of_a_task_that_is_stalled():
    machine = Machine(program(DONE, receive(1)), width=2)
    machine.launch("go", 1)
    machine.get("a", 8, x=1)
    assert not machine.warnings
    machine.get("a", 8)
    (warning,) = machine.warnings
    assert "PE (0, 0), pe.csl:3: @fmovs waits to receive on colour 1" in warning
