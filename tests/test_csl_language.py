"""What CSL programs compute."""

import operator

import numpy as np
import pytest
from csl_programs import PROGRAMS
from csl_support import compiled, showing, shown, shown_by
from emulator_support import DONE, Machine, sources
from hypothesis import given, settings
from hypothesis import strategies as st

from tcompiler.emulator import Fault, SdkRuntime, build


@pytest.mark.parametrize("name", PROGRAMS)
def test_feature(name):
    top, body, expected = PROGRAMS[name]
    assert shown(top, body) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a[n] = 0.0;", "index 4 is out of bounds for a, which has 4 elements"),
        ("m[0, n - 2] = 0.0;", "index 2 is out of bounds for m, which has 2 elements along axis 1"),
        ("const p: [*]f32 = &a; p[n] = 1.0;", "through a pointer is out of bounds"),
        ("var p: *f32; show(p.*);", "null pointer"),
        ("count(1 % (n - 4));", "integer division by zero"),
        ("count(n << -n);", "a shift by -4"),
        ("const c = [1]f32{ 1.0 }; var p = @ptrcast([*]f32, &c); p[0] = 2.0;", "c, which is const"),
        ("const c: f32 = 1.0; var p = @ptrcast(*f32, &c); @fmovs(p, 2.0);", "c, which is const"),
        ("@assert(n < 4);", "@assert failed"),
        ("for (@range(i16, 0, 1, n - 4)) |i| {}", "step of this range is zero"),
        ("count(endless(n));", "recursion is more than 100 calls deep"),
        ("const c = @get_color(n * 10);", "colour 40 is out of range"),
    ],
)
def test_a_fault_has_its_line_and_pe(body, cause):
    top = """var a: [4]f32; var m: [2, 2]f32; var n: i16 = 4;
        fn endless(k: i16) i16 { return endless(k) + 1; }""".replace("\n", "")
    with pytest.raises(Fault, match=rf"pe.csl:[12]: PE \(0, 0\), cycle \d+: .*{cause}"):
        shown(top, body)


def test_an_endless_loop_meets_the_cycle_limit():
    with pytest.raises(Fault, match=r"pe.csl:2: .*cycle limit"):
        shown("", "while (true) {}", max_cycles=1000)


def test_each_import_is_a_fresh_copy_found_from_its_importer():
    top = """const a = @import_module("lib/tally.csl", .{ .step = 2, .report = count });
        const b = @import_module("lib/tally.csl", .{ .report = count });"""
    files = sources(showing(top, "a.add(); a.add(); b.add(); a.total += 1; count(a.total);"))
    files["lib/base.csl"] = "\ufeffconst start: i16 = 100; // caf\u00e9\r\n"
    files["lib/tally.csl"] = """param step: i16 = 5; param report: fn(i16) void;
        var total = @import_module("base.csl").start;
        fn add() void { total += step; report(total); }"""
    runtime, out = SdkRuntime(build(files)), np.zeros(4, np.float32)
    runtime.load()
    runtime.run()
    runtime.launch("go")
    runtime.memcpy_d2h(out, runtime.get_id("out"), 0, 0, 1, 1, 4)
    assert out.tolist() == [102, 104, 105, 105]


def test_a_program_says_where_its_symbols_and_variables_are():
    (tile,) = compiled(sources("\nfn go() void {}\nvar a: [3]f32;")).tiles
    assert tile.program.symbols["go"].line == 2
    assert "@export_symbol" in tile.program.symbols["a"].text
    _, start, end = tile.program.variables["a"]
    assert end - start == 12


def test_launch_arguments_take_their_types():
    code = "fn go_with(a: i16, b: f16, c: u32) void { count(a); show(@as(f32, b));"
    machine = Machine(showing(code + f"show(@as(f32, c)); {DONE} }}", ""))
    machine.launch("go_with", -3, 0.1, 2**31)
    assert shown_by(machine) == [-3, float(np.float16(0.1)), 2**31]


def test_a_sparse_row_update_costs_what_was_measured():
    def cycles(nonzeros, length):
        return Machine(f"""
            var row: [99]i16; var col: [99]i16; var val: [99]f32;
            var y: [{length}]f32; var b: [{length}]f32; const R: i16 = {length};
            const y0 = @get_dsd(mem1d_dsd, .{{ .base_address = &y, .extent = R }});
            const b0 = @get_dsd(mem1d_dsd, .{{ .base_address = &b, .extent = R }});
            fn go() void {{
              for (@range(i16, {nonzeros})) |p| {{
                const sum = @increment_dsd_offset(y0, row[p] * R, f32);
                @fmacs(sum, sum, @increment_dsd_offset(b0, col[p] * R, f32), val[p]);
              }} {DONE} }}""").cycles()

    for length in (36, 132):
        assert cycles(65, length) - cycles(1, length) == 64 * (38 + 2 * length)


def test_pes_share_a_program_until_a_param_decides_a_type_or_a_branch():
    top = """var own = [2]i16{ px, 10 - px }; const table = [6]i16{ 5, 4, 3, 2, 1, 0 };
        var sized = @zeros([1 + px / 5]f32);"""
    body = """count(own[1] * px); count(table[px]); if (px % 2 == 0) count(-1);
        for (sized) |x| { show(x); }"""
    image = compiled(sources(showing(top, body), width=6))
    assert len({tile.program for tile in image.tiles}) == 3
    machine = Machine(showing(top, body), width=6)
    machine.launch("go")
    for x in range(6):
        assert shown_by(machine, x) == [(10 - x) * x, 5 - x, *[-1][x % 2 :], *[0] * (1 + x // 5)]


KINDS = {f"{k}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)}
KINDS |= {"f16": np.dtype("f2"), "f32": np.dtype("f4")}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
BITS = {"&": operator.and_, "|": operator.or_, "^": operator.xor}


def reference(symbol, a, b):
    if a.dtype.kind != "f" and symbol in "/%":
        remainder = np.fmod(a, b)
        return remainder if symbol == "%" else (a - remainder) // b
    return (ARITHMETIC | BITS | {"<<": operator.lshift, ">>": operator.rshift})[symbol](a, b)


@st.composite
def calculations(draw):
    """A type, operands for two PEs, and operations that are applied from the left."""
    name = draw(st.sampled_from(list(KINDS)))
    kind = KINDS[name]
    if kind.kind == "f":
        numbers = st.floats(width=8 * kind.itemsize, allow_nan=False, allow_infinity=False)
        steps = st.tuples(st.sampled_from(list(ARITHMETIC)), numbers)
    else:
        low, high = np.iinfo(kind).min, np.iinfo(kind).max
        numbers = st.integers(low, high) | st.sampled_from([low, high])
        steps = (
            st.tuples(st.sampled_from(["+", "-", "*", *BITS]), numbers)
            | st.tuples(st.sampled_from("/%"), numbers.filter(bool))
            | st.tuples(st.sampled_from(["<<", ">>"]), st.integers(0, 8 * kind.itemsize - 1))
        )
    return name, draw(st.tuples(numbers, numbers)), draw(st.lists(steps, min_size=1, max_size=5))


@settings(max_examples=settings().max_examples // 3)
@given(calculations())
def test_arithmetic_is_numpys_whenever_it_is_done(calculation):
    """At compile time for one PE and for both at once, and at run time."""
    name, starts, steps = calculation
    kind, text = KINDS[name], "x"
    expected = np.array(starts, kind)
    for symbol, number in steps:
        text = f"({text} {symbol} {number!r})"
        with np.errstate(all="ignore"):
            expected = reference(symbol, expected, kind.type(number))
    code = f"""var out: [6]u32; const starts = [2]{name}{{ {starts[0]!r}, {starts[1]!r} }};
        fn f(x: {name}) {name} {{ return {text}; }}
        const alike = [2]{name}{{ f(starts[0]), f(starts[1]) }}; const own = f(starts[px]);
        fn go() void {{ const p = @ptrcast([*]{name}, &out);
          p[0] = alike[px]; p[1] = own; p[2] = f(starts[px]); {DONE} }}"""
    machine = Machine(code, width=2)
    machine.launch("go")
    for x in range(2):
        np.testing.assert_array_equal(machine.get("out", 6, x).view(kind)[:3], expected[x])
