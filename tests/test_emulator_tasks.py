"""The scheduler, microthreads, and how they share time and memory."""

import random

import numpy as np
import pytest
from emulator_support import DONE, Machine, eastward, fabric, memory, route

LOG = "var log: [12]i16; var logged: i16; fn note(n: i16) void { log[logged] = n; logged += 1; }"


def tasks(**bodies):
    """Local tasks, with ids from 8 on."""
    return "".join(
        f"const {name}_id = @get_local_task_id({number}); task {name}() void {{ {body} }}\n"
        f"comptime {{ @bind_local_task({name}, {name}_id); }}\n"
        for number, (name, body) in enumerate(bodies.items(), start=8)
    )


def pause(iterations):
    return f"for (@range(i32, {iterations})) |_i| {{ }}"


@pytest.mark.parametrize(("lowest", "order"), [(True, [0, 1, 2, 3]), (False, [0, 2, 3, 1])])
def test_activation_is_a_flag_that_outlasts_blocking(lowest, order):
    code = LOG + tasks(a="note(1);", b="note(2); @unblock(c_id);", c=f"note(3); {DONE}")
    code += """comptime { @block(c_id); }
        fn go() void {
          @activate(c_id); @activate(b_id); @activate(a_id); @activate(a_id); note(0);
        }"""
    machine = Machine(code, lowest_task_first=lowest)
    machine.launch("go")
    assert machine.get("log", 5).tolist() == [*order, 0]


def test_a_task_that_is_active_at_the_start_runs_before_any_command():
    code = LOG + tasks(a=f"{pause(500)} note(7);") + "comptime { @activate(a_id); }"
    assert Machine(code).get("log", 2).tolist() == [7, 0]


@pytest.mark.parametrize("arch", ["wse2", "wse3"])
def test_a_data_task_runs_for_each_wavelet_once_unblocked(arch):
    code = f"""{LOG}
        const iq = @get_input_queue(2); const oq = @get_output_queue(2); const c = @get_color(1);
        const id = if (@is_arch("wse3")) @get_data_task_id(iq) else @get_data_task_id(c);
        var words: [5]u32;
        task take(low: i16, high: i16) void {{ note(low); note(high); if (logged == 11) {DONE} }}
        fn go() void {{
          if (px == 0) {{ @mov32({fabric("out", 5, 1, 2)}, {memory("words", 5)}); {DONE} }}
          else {{ {pause(40)} note(99); @unblock(id); }}
        }}
        comptime {{
          @bind_data_task(take, id); @block(id); @initialize_queue(iq, .{{ .color = c }});
          @initialize_queue(oq, if (@is_arch("wse3")) .{{ .color = c }} else .{{}});
        }}"""
    machine, halves = Machine(code, eastward(1), 2, flags=f"--arch={arch}"), np.arange(-5, 5)
    machine.put("words", halves.astype(np.int16).view(np.uint32))
    machine.launch("go")
    assert machine.get("log", 11, x=1).tolist() == [99, *halves]


def test_a_task_that_ends_with_its_operation_is_followed_by_the_next():
    code = f"""{LOG} {tasks(a=f"note(1); {DONE}")}
        var s: f32;
        fn go() void {{
          @fmovs(&s, {fabric("in", 1, 1, 3)}, .{{ .async = true }});
          @activate(a_id);
          @fmovs({fabric("out", 1, 0, 2)}, 1.0);
        }}"""
    machine = Machine(code, route(0, 0, "RAMP", "RAMP"))
    machine.launch("go")
    assert machine.get("log", 1) == 1


def test_two_operations_join_in_one_task():
    code = f"""var a: [40]f32; var b: [40]f32; var total: [1]f32;
        {tasks(both=f"total[0] += a[39] + b[39]; {DONE}")}
        fn go() void {{
          if (px == 0) {{
            @fmovs({fabric("out", 40, 0, 2)}, 1.0); {pause(100)}
            @fmovs({fabric("out", 40, 1, 3)}, 2.0);
            {DONE}
          }} else {{
            @block(both_id);
            @fmovs({memory("a", 40)}, {fabric("in", 40, 0, 2)},
                   .{{ .async = true, .activate = both }});
            @fmovs({memory("b", 40)}, {fabric("in", 40, 1, 3)},
                   .{{ .async = true, .unblock = both_id }});
          }}
        }}"""
    machine = Machine(code, eastward(0) + eastward(1), 2)
    machine.launch("go")
    machine.launch("go")
    assert machine.get("total", 1, x=1) == 6


def test_a_microthread_reads_memory_as_it_goes_and_a_task_sees_it_write():
    code = f"""var a: [200]f32;
        fn go() void {{
          if (px == 0) {{
            @fmovs({fabric("out", 200, 0, 2)}, {memory("a", 200)}, .{{ .async = true }});
            {pause(2)} a[0] = -1.0; a[199] = -1.0;
          }} else {{
            @fmovs({memory("a", 200)}, {fabric("in", 200, 0, 2)}, .{{ .async = true }});
            while (a[199] == 0.0) {{ }}
            a[1] = a[198];
          }}
          {DONE}
        }}"""
    machine = Machine(code, eastward(0), 2)
    machine.put("a", np.arange(1, 201))
    machine.launch("go")
    assert machine.get("a", 200, x=1).tolist() == [1, 199, *range(3, 200), -1]


def test_microthreads_take_their_cycles_from_the_task():
    code = f"""fn go() void {{
          if (px == 0) {{
            @fmovs({fabric("out", 300, 0, 2)}, 1.0, .{{ .async = true }}); {pause(200)}
          }} else {{ var last: f32 = 0.0; @fmovs(&last, {fabric("in", 300, 0, 2)}); }}
          {DONE}
        }}"""
    shared, apart = (
        Machine(code, eastward(0), 2, microthreads_share_core=sharing).cycles()
        for sharing in (True, False)
    )
    assert shared - apart == 300


@pytest.mark.parametrize(("queues", "depths"), [((2, 2), 6 + 4), ((4, 5), 2 + 2)])
def test_a_sender_stalls_once_every_buffer_on_its_way_is_full(queues, depths):
    code = f"""fn go() void {{
          if (px == 0) @fmovs({fabric("out", 99, 0, queues[0])}, 1.0, .{{ .async = true }});
          {DONE}
        }}
        comptime {{
          @initialize_queue(@get_input_queue({queues[1]}), .{{ .color = @get_color(0) }});
        }}"""
    machine = Machine(code, eastward(0, 3), 3)
    machine.launch("go")
    # The two queues, the two ramps and three routers.
    assert machine.report().steps[0, 0] == depths + 2 * 2 + 3 * 2


def test_a_stalled_colour_blocks_no_other_and_a_multicast_reaches_all():
    code = f"""var a: [50]f32;
        fn go() void {{
          if (px == 0) {{
            @fmovs({fabric("out", 99, 0, 2)}, 9.0, .{{ .async = true }});
            @fmovs({fabric("out", 50, 1, 3)}, {memory("a", 50)});
          }} else {{ @fmovs({memory("a", 50)}, {fabric("in", 50, 1, 2)}); }}
          {DONE}
        }}"""
    routes = route(0, 1, "RAMP", "EAST") + route(1, 1, "WEST", "RAMP, EAST")
    machine = Machine(code, routes + route(2, 1, "WEST", "RAMP") + eastward(0, 3), 3)
    machine.put("a", range(50))
    machine.launch("go")
    assert [machine.get("a", 50, x).tolist() for x in (1, 2)] == [[*range(50)]] * 2
    machine.stop()
    operations, wavelets = machine.warnings
    assert "PE (0, 0), pe.csl:4: @fmovs waits to send on colour 0" in operations
    assert "not being read at PE (2, 0)" in operations
    assert "PE (1, 0) holds 2 wavelets on colour 0" in wavelets


def test_two_sides_may_feed_one_colour_at_different_times():
    code = f"""var a: [6]f32;
        fn go() void {{
          if (px == 0) {{ {pause(20)} @fmovs({fabric("out", 3, 0)}, 1.0); }}
          else if (px == 2) {{ @fmovs({fabric("out", 3, 0)}, 2.0); }}
          else {{ @fmovs({memory("a", 6)}, {fabric("in", 6, 0)}); }}
          {DONE}
        }}"""
    routes = route(0, 0, "RAMP", "EAST") + route(2, 0, "RAMP", "WEST")
    machine = Machine(code, routes + route(1, 0, "WEST, EAST", "RAMP"), 3)
    machine.launch("go")
    assert machine.get("a", 6, x=1).tolist() == [2, 2, 2, 1, 1, 1]


def test_wse3_names_its_microthreads():
    options = ".{ .async = true, .ut_id = @get_ut_id(%d) %s }"
    code = f"""var a: [30]f32; var b: [30]f32; {tasks(end=DONE)}
        fn go() void {{
          @fmovs({fabric("out", 30, None, 2)}, {memory("a", 30)}, {options % (4, "")});
          @fmovs({memory("b", 30)}, {fabric("in", 30, None, 2)},
                 {options % (5, ", .activate = end")});
        }}
        comptime {{
          @initialize_queue(@get_input_queue(2), .{{ .color = @get_color(3) }});
          @initialize_queue(@get_output_queue(2), .{{ .color = @get_color(3) }});
        }}"""
    machine = Machine(code, route(0, 3, "RAMP", "RAMP"), flags="--arch wse3")
    machine.put("a", range(30))
    machine.launch("go")
    assert machine.get("b", 30).tolist() == [*range(30)]


def relay(rng, px, width, n):
    """One PE's way to take n values from the west, add one to each, and pass them east."""
    a, west, east = memory("a", n), fabric("in", n, px % 2, 2), fabric("out", n, 1 - px % 2, 3)
    before, during, after = (pause(rng.choice([0, 3, 70])) for _ in range(3))
    onward = ".{ .async = true, .activate = onward }"
    end = ".{ .async = true, .activate = end }"
    takes = [
        f"@fmovs({a}, {west}); @activate(onward_id);",
        f"@activate(onward_id); @fmovs({a}, {west});",
        f"@fmovs({a}, {west}, {onward}); {during}",
        f"@block(onward_id); @fmovs({a}, {west}, {onward.replace('activate', 'unblock')});"
        f"{during} @activate(onward_id);",
        f"count = 0; @unblock(@get_color({px % 2}));",
    ]
    sends = [
        f"@activate(end_id); @fadds({east}, {a}, 1.0);",
        f"@fadds({east}, {a}, 1.0, {end}); {after}",
        f"for (@range(i16, {n})) |i| {{ @fmovs({fabric('out', 1, 1 - px % 2, 3)}, a[i] + 1.0); }}"
        "@activate(end_id);",
    ]
    take = rng.choice(takes) if px else "@activate(onward_id);"
    send = rng.choice(sends) if px < width - 1 else "@activate(end_id);"
    return f"if (px == {px}) {{ {before} {take} }}", f"if (px == {px}) {{ {send} }}"


@pytest.mark.parametrize("seed", range(6))
def test_running_ahead_changes_neither_values_nor_cycles(seed):
    rng, width = random.Random(seed), 6
    n = rng.choice([1, 5, 40])
    takes, sends = zip(*(relay(rng, px, width, n) for px in range(width)), strict=True)
    code = f"""var a: [{n}]f32; var count: i16; {tasks(onward=" ".join(sends), end=DONE)}
        const id = @get_data_task_id(@get_color(px % 2));
        task take(v: f32) void {{
          a[count] = v; count += 1;
          if (count == {n}) {{ @block(id); @activate(onward_id); }}
        }}
        fn go() void {{ {" ".join(takes)} }}
        comptime {{ @bind_data_task(take, id); @block(id); }}"""
    routes = "".join(
        route(x, x % 2, "WEST", "RAMP") + route(x, 1 - x % 2, "RAMP", "EAST") for x in range(width)
    )
    cycles = set()
    for lookahead in (0, 256):
        machine = Machine(code, routes, width, lookahead_cycles=lookahead)
        machine.put("a", range(n))
        cycles.add((machine.cycles(), machine.cycles()))
        assert machine.get("a", n, x=width - 1).tolist() == [*range(width - 1, width - 1 + n)]
    assert len(cycles) == 1
