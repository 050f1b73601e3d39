"""Programs that do not compile, and the compiler's limits."""

import random
import re

import pytest
from csl_programs import PROGRAMS
from csl_support import compiled, refusal, showing
from emulator_support import route, sources
from hypothesis import settings

from tcompiler.backends.wse.emulator.csl import limits
from tcompiler.emulator import CompileError, build

OUTSIDE = {
    "const f = @allocate_fifo(a);": "@allocate_fifo (FIFOs)",
    "const r = @get_dsr(dsr_dest, 0);": "@get_dsr (DSRs)",
    "const c: control_task_id = 1;": "control_task_id (control tasks)",
    "fn go() void { @map(go, a); }": "@map",
    "fn f(x: anytype) void {} const g = f;": "anytype (generics)",
    "fn f(comptime T: type) void {} const g = f;": "a type as an argument (generics)",
    "fn f(comptime n: u16) [n]f32 {} const g = f;": (
        "a type that depends on the argument n (generics)"
    ),
    "fn go() void { outer: while (true) { break :outer; } }": "a label",
    "extern var e: i16;": "extern",
    "var p: [*]f32 = &a; const q = @ptrcast(*u16, &p);": (
        "reading the bytes of a pointer or DSD ([*]f32 as u16)"
    ),
    "var p: [1]*f32; const d = @set_dsd_base_addr(v, p);": "a DSD over the bytes of a [1]*f32",
    "var h: bf16;": "bf16 (floats other than f16 and f32)",
    "fn f() void {} var p = &f;": "p, a function pointer that is kept in memory,",
    'const m = @import_module("<tile_config>");': "<tile_config>",
    "const d = @get_dsd(fabout_dsd, .{ .extent = 1, .control = true });": (
        ".control in a fabout_dsd (control tasks)"
    ),
    "comptime { @set_local_color_config(@get_color(0), .{ .switches = .{} }); }": (
        ".switches in a colour's configuration (router switches)"
    ),
    "comptime { @set_local_color_config(@get_color(0), .{ .filter = .{} }); }": (
        ".filter in a colour's configuration (router filters)"
    ),
}
TASK = "task t() void {} const id = @get_local_task_id(8);"
MISTAKES = {
    "const x = 1": "expected ';'",
    "const x = true && false;": "CSL writes && as 'and'",
    'const s = "open;': "this string is never closed",
    'const s = "\\q";': "a string has no escape",
    "const x = lenght; const length = 1;": "lenght is not declared; did you mean length?",
    "const x = y; const y = x;": "x depends on itself",
    "var a: i16;": "a is already declared",
    "var x: f64;": "there is no f64",
    "var x = 1;": "give it a type",
    "param p: i16;": "param p has no value",
    "const x: i8 = 128;": "128, which does not fit in i8",
    "const x: f16 = 1e5;": "does not fit in f16",
    "const n: i16 = 200; var x: [n * n]u8 = @zeros([4]u8);": "does not fit in i16",
    "const x = @as(i16, 1) + @as(u16, 1);": "mixed types, i16 and u16",
    "fn go() void { a[0] = a[1] * @as(f16, 1.0); }": "mixed types, f32 and f16",
    "fn go() void { if (1) {} }": "a condition is a bool",
    "fn go(n: i16) void { n = 1; }": "n is constant",
    "fn go(n: i16) void { var x = @zeros([n]f32); }": "known only at run time",
    "fn go(n: i16) void { switch (n) { 1 => {} } }": "needs an else",
    "fn go() void { a[4] = 1.0; }": "index 4 is out of bounds for a",
    "fn f() i16 {} const x = f();": "can reach its end without returning i16",
    "const x = 1 / 0;": "division by zero",
    "const x = 1.0 / 0.0;": "divided by zero",
    "const E = enum(u8) { p = 1, q = 1 };": "the same value",
    'comptime { @comptime_assert(1 > 2, "why"); }': "@comptime_assert failed: why",
    "const s = @concat_structs(.{ .k = 1 }, .{ .k = 2 });": "both structs have the field .k",
    "const r = @range(i16, 0, 5);": "@range takes 2 or 4 arguments",
    "var big = @zeros([10749]f32);": "memory is over budget",
    "var p: u8 align(32768); var q: u8 align(32768); var r: u8 align(32768);": "over budget",
    "fn go() void { var big = @zeros([10749]f32); }": "memory is over budget",
    "const d = @get_dsd(mem1d_dsd, .{ .tensor_access = |i|{1} -> a[200 * i] });": "fit in i8",
    "const d = @get_dsd(mem1d_dsd, .{ .tensor_access = |i|{2} -> a[i * i] });": "must be affine",
    "fn go() void { @fmacs(v, v, v, v); }": "argument 4 of @fmacs must be a scalar",
    "fn go() void { @fmovs(v, v, .{ .async = true }); }": ".async needs a fabric operand",
    "fn go() void { @fmovs(v, v, .{ .activate = 1, .unblock = 1 }); }": "both .activate and",
    "const c = @zeros([4]f32); fn go() void { @fmovs(@set_dsd_base_addr(v, &c), v); }": (
        "this writes to c, which is constant"
    ),
    "const c = @get_color(24);": "colour 24 is out of range",
    "const q = @get_output_queue(6);": "output queue 6 is out of range: wse2 has 0 to 5",
    "comptime { @initialize_queue(@get_output_queue(0)); }": "reserved by memcpy",
    "const q = @get_output_queue(2); comptime { @initialize_queue(q); @initialize_queue(q); }": (
        "initialised twice"
    ),
    TASK + "comptime { @bind_local_task(t, @get_local_task_id(29)); }": "reserved by the system",
    TASK + "comptime { @bind_local_task(t, id); @bind_local_task(t, id); }": "bound twice",
    TASK + "comptime { @activate(id); }": "an unbound task is activated",
    TASK + "fn go() void { t(); }": "t is a task, which cannot be called",
    "comptime { @export_symbol(v); }": "does not match any @export_name",
    'const m = @import_module("gone.csl");': "cannot read gone.csl",
    "comptime { @set_rectangle(1, 1); }": "only in a top-level layout block",
}
BEFORE = "var a: [4]f32; const v = @get_dsd(mem1d_dsd, .{ .base_address = &a, .extent = 4 });\n"


@pytest.mark.parametrize("line", OUTSIDE)
def test_what_is_outside_the_subset_is_named(line):
    assert refusal(BEFORE + line).startswith(f"pe.csl:2: {OUTSIDE[line]} is outside the subset")


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_has_its_cause_and_line(line):
    heading = refusal(BEFORE + line).splitlines()[0]
    assert re.match(r"pe.csl:[23]: ", heading)
    assert MISTAKES[line] in heading


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("@set_rectangle(2, 1);", "", "@set_rectangle is missing"),
        ("@set_rectangle(2, 1);", "@set_rectangle(2, 1);" * 2, "@set_rectangle is repeated"),
        ("@set_rectangle(2, 1)", "@set_rectangle(2, 2)", "missing for PE (0, 1) and 1 more"),
        ("@set_rectangle(2, 1)", "@set_rectangle(751, 1)", "need --fabric-dims=758,3"),
        ("code(x, y", "code(0, y", "@set_tile_code is repeated for PE (0, 0)"),
        ("code(x, y", "code(x + 1, y", "PE (2, 0) is outside the rectangle"),
        ("@export_name", route(0, 1, "RAMP", "EAST") * 2 + "@export_name", "configured twice"),
        ("@export_name", route(0, 21, "RAMP", "EAST") + "@export_name", "reserved by memcpy"),
        ("[*]f32, true", "[*]f32, false", "it is a var, so mutable"),
        ("[*]f32, true", "[*]u32, true", "it has type [*]f32, not [*]u32"),
        ("[*]f32, true", "[4]f32, true", "cannot be exported"),
        ("layout {", "param N: i16; layout {", "--params=N:VALUE"),
    ],
)
def test_a_mistake_in_the_layout(old, new, cause):
    files = sources("var a: [4]f32;", width=2)
    assert old in files["layout.csl"]
    assert cause in refusal({**files, "layout.csl": files["layout.csl"].replace(old, new)})


def test_flags_give_params_of_any_type_and_an_unknown_one_warns():
    files = sources("")
    files["layout.csl"] += """param n: i16; param x: f32; param on: bool; param c: color;
        comptime { @comptime_assert(n == -3 and x == 0.5 and on and @get_int(c) == 2); }"""
    params = {"n": "-3", "x": "5e-1", "on": "1", "c": "0x2"}
    assert compiled(files, params={**params, "nn": "1"}).warnings == [
        "layout.csl has no param nn; did you mean n?"
    ]
    assert "expected a number or a bool" in refusal(files, params={**params, "n": "1); x"})


def test_files_as_editors_save_them(tmp_path):
    for encoding in ("utf-8-sig", "utf-16", "latin-1"):
        for name, text in sources("// caf\u00e9\n\tconst x: i8 = 200;").items():
            (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
        with pytest.raises(CompileError, match=r"^pe.csl:2: x is 200"):
            build(tmp_path)


def in_go(text):
    return f"fn go(n: i16) void {{ {text} }}"


PAST_A_LIMIT = {
    "brackets": ("const x = " + "-(" * 600 + "1" + ")" * 600 + ";", "nested more than 500 deep"),
    "chain": ("const x = 1" + " + 1" * 600 + ";", "nested more than 500 deep"),
    "loops": (in_go("while (n > 0) {" * 17 + "}" * 17), "loops are nested more than 16"),
    "branches": (in_go("if (n > 0) {" * 81 + "}" * 81), "more than 80 blocks"),
    "calls": ("fn f() i16 { return f(); } const x = f();", "nested more than 100 deep"),
    "imports": ('const m = @import_module("m.csl");', "in a cycle: m.csl -> m.csl"),
    "globals": ("".join(f"const a{n} = a{n + 1};" for n in range(1500)), "too deeply"),
    "literal": ("const x = " + "9" * 5000 + ";", "at most 512 bits"),
    "integer": ("comptime { var x = 3; while (true) { x *= x; } }", "limit of 512 bits"),
    "array": ("const x = @zeros([1 << 40]f32);", "the limit is 1,048,576 elements"),
    "struct": ("comptime { var s = .{1}; while (true) { s = .{ s, s }; } }", "ever end?"),
    "empty": ("comptime { var s = .{}; while (true) { s = .{ s, s }; } }", "ever end?"),
    "loop": ("comptime { while (true) {} }", "does this ever end?"),
    "copies": ("comptime { while (true) { var a = @zeros([9999]f32); } }", "does this ever end?"),
    "file": ("//" + "x" * limits.MAX_FILE_BYTES, "larger than the limit"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_limits(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 20_000)
    code, cause = PAST_A_LIMIT[name]
    assert cause in refusal({**sources(code), "m.csl": 'const m = @import_module("m.csl");'})


def test_just_within_the_limits_of_nesting():
    loops = "while (n > 0) {" * 16 + "if (n > 1) {" * 64 + "}" * 80
    chain = "if (n == 0) {}" + "".join(f" else if (n == {k}) {{}}" for k in range(1, 400))
    nested = "var s = " + ".{" * 220 + "n" + "}" * 220 + ";"
    assert len(compiled(sources(in_go(loops + chain + nested))).tiles) == 1


def test_a_layout_has_steps_for_each_of_its_pes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 1000)
    assert len(compiled(sources("", width=20, height=20)).tiles) == 400


def test_a_mutated_program_compiles_or_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 20_000)
    texts = [f"{top}\nfn go() void {{ {body} }}" for top, body, _ in PROGRAMS.values()]
    split = [re.findall(r'"[^"]*"|@?\w[\w.]*\b|[-=<>!+*]=|=>|->|\.\*|\S', text) for text in texts]
    words = sorted({word for each in split for word in each if word[-1].isalnum()})
    draw, compiles = random.Random(0), 0
    for _ in range(settings().max_examples):
        tokens = draw.choice(split).copy()
        at = draw.choice([n for n, token in enumerate(tokens) if token[-1].isalnum()])
        tokens[at] = draw.choice(draw.choice([words, tokens]))
        code = showing(" ".join(tokens).replace("go", "mutant"), "mutant();")
        try:
            compiles += len(compiled(sources(code)).tiles)
        except CompileError as error:
            assert re.match(r"\w+\.csl:\d+: ", str(error))  # noqa: PT017
    assert compiles
