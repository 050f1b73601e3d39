"""DSD operations: their values, bit for bit, and their cost."""

from fractions import Fraction

import numpy as np
import pytest
from emulator_support import DONE, Machine, eastward, fabric, memory

N = 2000
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


def any_bits(kind, seed):
    """Every sort of value, and then ordinary ones."""
    rng, size = np.random.default_rng(seed), np.dtype(kind).itemsize
    values = rng.integers(0, 1 << 8 * size, N, f"u{size}").view(kind)
    values[N // 2 :] = rng.normal(size=N // 2)
    info = np.finfo(kind)
    values[:6] = rng.permutation([0.0, -0.0, np.inf, -np.inf, info.max, info.smallest_subnormal])
    return values


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


def with_arrays(kind, functions, **settings):
    arrays = "".join(f"var {n}: [{N}]{kind}; const {n.upper()} = {memory(n, N)};\n" for n in "dab")
    code = "".join(
        f"fn go_{name}() void {{ {body}; {DONE} }}\n" for name, body in functions.items()
    )
    return Machine(arrays + code, **settings)


@pytest.mark.parametrize(("kind", "suffix"), [("f32", "s"), ("f16", "h")])
def test_floats_round_as_numpy_does(kind, suffix):
    functions = {name: f"@f{name}{suffix}(D, A, B)" for name in BINARY}
    functions |= {"left": f"@fsub{suffix}(D, 0.1, B)", "right": f"@fmul{suffix}(D, A, 0.1)"}
    machine = with_arrays(kind, functions | {"fill": f"@fmov{suffix}(D, 0.1)"})
    dtype = machine.kinds["d"]
    a, b, tenth = any_bits(dtype, 1), any_bits(dtype, 2), dtype(0.1)
    machine.put("a", a)
    machine.put("b", b)
    with np.errstate(all="ignore"):
        expected = {name: function(a, b) for name, function in BINARY.items()}
        expected |= {"left": tenth - b, "right": a * tenth, "fill": np.full(N, tenth)}
    for name, values in expected.items():
        machine.launch(f"go_{name}")
        assert_same(machine.get("d", N), values)


def test_signs_and_maxima():
    machine = with_arrays("f32", {"n": "@fnegs(D, A)", "a": "@fabss(D, A)", "m": "@fmaxs(D, A, B)"})
    a, b = any_bits(np.float32, 3), any_bits(np.float32, 4)
    machine.put("a", a)
    machine.put("b", b)
    for name, values in {"n": -a, "a": abs(a), "m": np.maximum(a, b)}.items():
        machine.launch(f"go_{name}")
        np.testing.assert_array_equal(machine.get("d", N), values)


def test_integers_wrap():
    functions = {"a": "@add16(D, A, B)", "s": "@sub16(D, A, -7)", "m": "@mov16(D, B)"}
    machine = with_arrays("i16", functions)
    a, b = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, (2, N), np.int16)
    machine.put("a", a)
    machine.put("b", b)
    for name, values in {"a": a + b, "s": a + np.int16(7), "m": b}.items():
        machine.launch(f"go_{name}")
        np.testing.assert_array_equal(machine.get("d", N), values)


def nearest(exact, kind):
    guess = kind(float(exact))
    around = [np.nextafter(guess, kind(end)) for end in (-np.inf, np.inf)]
    odd = lambda value: int(value.view(f"u{value.itemsize}")) & 1  # noqa: E731
    return min(guess, *around, key=lambda value: (abs(Fraction(float(value)) - exact), odd(value)))


@pytest.mark.parametrize(("kind", "suffix"), [("f32", "s"), ("f16", "h")])
def test_a_multiply_add_rounds_once(kind, suffix):
    functions = {"mac": f"@fmac{suffix}(D, A, B, b[0])"}
    machine, unfused = (with_arrays(kind, functions, fused_multiply_add=f) for f in (True, False))
    dtype = machine.kinds["d"]
    a, b = np.random.default_rng(5).normal(size=(2, N)).astype(dtype)
    # The product is just short of half a unit of an odd number: rounding twice would go up.
    unit = np.finfo(dtype).eps
    a[1], b[0], b[1] = 1 + unit, 1 + unit, unit / 2 * (1 - unit)
    for each in (machine, unfused):
        each.put("a", a)
        each.put("b", b)
        each.launch("go_mac")
    x, y = ([Fraction(float(value)) for value in values[:300]] for values in (a, b))
    exact = [nearest(p + q * y[0], dtype) for p, q in zip(x, y, strict=True)]
    assert exact[1] == a[1]
    np.testing.assert_array_equal(machine.get("d", 300), exact)
    np.testing.assert_array_equal(unfused.get("d", N), a + b * b[0])


def test_elements_go_in_order():
    machine = Machine(f"""
        var a: [8]f32; var d: [8]f32; var out: [6]f32;
        var sum: f32 = 0.5;
        fn go() void {{
          const all = {memory("a", 8)};
          @fadds({memory("out", 8, 0)}, {memory("out", 8, 0)}, all);
          @fadds(&sum, sum, all);
          out[1] = sum;
          @fmaxs(&out[2], -9.0, all);
          @fmovs(&out[3], all);
          @fmovs(&out[4], 2.5);
          @fadds(&out[5], 1.5, {memory("a", 0)});
          @fmovs({memory("d", 8, -1, 7)}, all);
          @fadds({memory("a", 7, 1, 1)}, {memory("a", 7)}, {memory("a", 7, 1, 1)});
          {DONE}
        }}""")
    a = np.float32([1e8, 1, -1e8, 3, 0.25, -2, 7, 5])
    machine.put("a", a)
    machine.launch("go")
    sums = np.cumsum(a)
    assert machine.get("out", 6).tolist() == [sums[-1], sums[-1], 1e8, 5, 2.5, 1.5]
    np.testing.assert_array_equal(machine.get("d", 8), a[::-1])
    np.testing.assert_array_equal(machine.get("a", 8), sums)


def test_nested_descriptors_through_the_fabric():
    code = f"""
        var a: [2, 3, 4]f16; var d: [4, 6]f16;
        const part = @get_dsd(mem4d_dsd, .{{
          .tensor_access = |i, j, k|{{3, 2, 3}} -> a[j, 2 - k, i + 1] }});
        const across = @get_dsd(mem4d_dsd, .{{ .tensor_access = |i, j|{{6, 3}} -> d[j, i] }});
        fn go() void {{
          if (px == 0) {{ @fmovh({fabric("out", 18, 0, 2)}, part); @fmovh(across, part); }}
          else {{ @fmach(across, across, {fabric("in", 18, 0, 2)}, -2.0); }}
          {DONE}
        }}"""
    machine, a = Machine(code, eastward(0), 2), np.arange(24.0).reshape(2, 3, 4)
    machine.put("a", a)
    machine.launch("go")
    expected = a[:, ::-1, 1:].transpose(2, 0, 1).reshape(6, 3).T.ravel()
    np.testing.assert_array_equal(machine.get("d", 18), expected)
    np.testing.assert_array_equal(machine.get("d", 18, x=1), -2 * expected)


def test_two_fabric_inputs_and_a_fold():
    first, second = fabric("in", 3, 0, 2), fabric("in", 3, 1, 3)
    code = f"""
        var a: [5]f32;
        fn go() void {{
          if (px == 0) {{
            @fmovs({fabric("out", 6, 0, 2)}, 1.5);
            @fmovs({fabric("out", 3, 1, 3)}, {memory("a", 3)});
          }} else {{
            @fsubs({memory("a", 3)}, {first}, {second});
            @fadds(&a[3], 10.0, {first});
            @fadds(&a[4], 7.0, {fabric("in", 0, 0, 2)});
          }}
          {DONE}
        }}"""
    machine = Machine(code, eastward(0) + eastward(1), 2)
    machine.put("a", [1, 2, 3])
    machine.launch("go")
    assert machine.get("a", 5, x=1).tolist() == [0.5, -0.5, -1.5, 14.5, 7]


@pytest.mark.parametrize(("arch", "peak"), [("wse2", 2), ("wse3", 4)])
def test_costs_on_memory(arch, peak):
    functions = {"add": "@fadds(D, A, B)", "half": "@faddh(D, A, B)", "mul": "@fmuls(D, A, B)"}
    functions |= {"mac": "@fmacs(D, A, B, 1.0)", "fold": "@fadds(&d[0], 0.0, A)", "none": "{}"}
    machine = with_arrays("f32", functions, flags=f"--arch={arch}", scalar_cycles=0)
    cycles = {name: machine.cycles(f"go_{name}") for name in functions}
    each = {name: (count - cycles["none"] - 15) / N for name, count in cycles.items()}
    del each["none"]
    assert each == {"add": 1 / peak, "half": 0.5 / peak, "mul": 2, "mac": 2, "fold": 2}


@pytest.mark.parametrize(
    ("kind", "suffix", "bits"), [("f32", "s", 0xFF80_0001), ("f16", "h", 0xFFFF)]
)
def test_a_scalar_that_is_no_number_keeps_its_bits(kind, suffix, bits):
    word = f"u{kind[1:]}"
    code = f"""var a: [2]{word}; fn go(n: {word}) void {{
          @fmov{suffix}({memory("a", 1)}, @bitcast({kind}, n));
          if (px == 0) {{ @fmov{suffix}({fabric("out", 1, 0)}, @bitcast({kind}, n)); }}
          else {{ @fmov{suffix}({memory("a", 1, 1, 1)}, {fabric("in", 1, 0)}); }}
          {DONE}
        }}"""
    machine = Machine(code, eastward(0), 2)
    machine.launch("go", bits)
    assert machine.get("a", 2, x=1).tolist() == [bits, bits]


def test_an_index_moves_marked_operands_and_rides_in_wavelets():
    marked = ".wavelet_index_offset = true"
    code = f"""var a: [8]f32; var b: [4]f32; var h: [8]u16; var got: [2]u32;
        var A = @get_dsd(mem1d_dsd, .{{ .tensor_access = |i|{{1}} -> b[i], {marked} }});
        const H = @get_dsd(mem4d_dsd, .{{ .tensor_access = |i, j|{{2, 1}} -> h[3 * i], {marked} }});
        const out = @get_dsd(fabout_dsd, .{{
          .extent = 9, .fabric_color = @get_color(1), {marked} }});
        fn go(k: u16) void {{
          A = @set_dsd_stride(@set_dsd_length(@set_dsd_base_addr(A, &a), 3), 2);
          @fmovs({memory("b", 3)}, @increment_dsd_offset(A, 1, f32), .{{ .index = 2 * k }});
          if (px == 0) @mov16(@set_dsd_length(out, 2), H, .{{ .index = k }})
          else @mov32({memory("got", 2)}, {fabric("in", 2, 1)});
          {DONE} }}"""
    machine = Machine(code, eastward(1), 2)
    machine.put("a", np.arange(8))
    machine.put("h", 10 + np.arange(8))
    machine.launch("go", 2)
    assert machine.get("b", 4).tolist() == [3, 5, 7, 0]
    assert machine.get("got", 2, x=1).tolist() == [2 << 16 | 12, 2 << 16 | 15]


def test_the_strides_of_a_mem4d_dsd_count_from_the_last_element():
    wanted = [1 + 9 * i + j + 2 * k for i in range(2) for j in range(3) for k in range(4)]
    fields = ".base_address = &a, .offset = 1, .extent = .{2, 3, 4}, .stride = .{2, -5, 1}"
    code = f"""var a: [32]f32; var b: [24]f32;
        fn go() void {{ @fmovs({memory("b", 24)}, @get_dsd(mem4d_dsd, .{{ {fields} }})); {DONE} }}
        """
    machine = Machine(code)
    machine.put("a", np.arange(32))
    machine.launch("go")
    assert machine.get("b", 24).tolist() == wanted
