"""The emulator's cycles against the vendor's simulator, and the time that it takes itself."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import Report, Setup, ms, timed

from tcompiler.emulator import SdkRuntime, build

_EXAMPLES = Path(__file__).parents[1] / "examples" / "csl"
_REPEATS = 3

# Published cycles of the vendor's WSE-2 simulator: the program, its parameters, and the count.
_FITTED = [("chain", {"P": 4, "B": 16}, 95)]
_CHAIN = {1: 3128, 4: 3131, 16: 3143, 64: 3191, 256: 3383, 1024: 4151, 4096: 7223, 8192: 11319}
_BY_LENGTH = {1: 819, 16: 849, 64: 945, 256: 1329, 1024: 2865, 4096: 9009}
_BY_GROUP = {2: 10055, 4: 9421, 8: 9117, 16: 8989, 32: 8973, 64: 9061, 128: 9297, 256: 9800}
_TREE = {1: 742, 16: 832, 64: 1155, 256: 2681, 1024: 9585, 4096: 37233}
_HELD_OUT = [
    *(("chain", {"P": 512, "B": B}, cycles) for B, cycles in _CHAIN.items()),
    *(("two_phase", {"P": 512, "S": 32, "B": B}, cycles) for B, cycles in _BY_LENGTH.items()),
]
_PRELOADED = [
    ("chain", {"P": 512, "B": 4096}, 7218),
    *(("two_phase", {"P": 512, "S": S, "B": 4096}, cycles) for S, cycles in _BY_GROUP.items()),
    ("two_phase", {"P": 512, "S": 28, "B": 64}, 928),
]
_ROW_UPDATES = {(65, 36): 7179, (1025, 36): 112779, (65, 132): 19659}

_LAYOUT = """
param P: i16; param B: i16; param n: i16 = 0;
const memcpy = @import_module("<memcpy/get_params>", .{ .width = P, .height = 1 });
layout {
  @set_rectangle(P, 1);
  for (@range(i16, P)) |x| {
    var levels: i16 = 0;
    while ((1 << levels) < P and x % (2 << levels) == 0) { levels += 1; }
    @set_tile_code(x, 0, "pe.csl", .{
      .memcpy_params = memcpy.get_params(x), .B = B, .n = n, .levels = levels, .root = x == 0 });
    var k: i16 = 0;
    while ((1 << k) < P) : (k += 1) {
      const place = x % (2 << k);
      const rx = if (place == (1 << k)) RAMP else EAST;
      const tx = if (place == 0) RAMP else WEST;
      @set_color_config(x, 0, @get_color(k), .{ .routes = .{ .rx = .{rx}, .tx = .{tx} } });
    }
  }
  @export_name("v", [*]f32, true);
  @export_name("reduce", fn() void);
}
"""
_PRELUDE = """
param memcpy_params; param B: i16; param n: i16; param levels: i16; param root: bool;
const sys = @import_module("<memcpy/memcpy>", memcpy_params);
var v = @zeros([B]f32);
var v_pointer: [*]f32 = &v;
const mine = @get_dsd(mem1d_dsd, .{ .base_address = &v, .extent = B });
comptime { @export_symbol(v_pointer, "v"); @export_symbol(reduce); }
"""
_LEVELS = "".join(
    f"if (levels > {k}) @fadds(if (levels == {k + 1}) onward else mine, mine, "
    f"@get_dsd(fabin_dsd, .{{ .extent = B, .fabric_color = @get_color({k}) }}));\n"
    for k in range(9)
)
_PROGRAMS = {
    "tree": f"""
        const west = @get_dsd(fabout_dsd, .{{ .extent = B, .fabric_color = @get_color(levels) }});
        const onward = if (root) mine else west;
        fn reduce() void {{
          if (levels == 0) @fmovs(onward, mine);
          {_LEVELS}
          sys.unblock_cmd_stream();
        }}""",
    "row_update": """
        var row = @zeros([n]i16); var column = @zeros([n]i16); var value = @zeros([n]f32);
        fn reduce() void {
          for (@range(i16, n)) |p| {
            const y = @increment_dsd_offset(mine, row[p] * B, f32);
            @fmacs(y, y, @increment_dsd_offset(mine, column[p] * B, f32), value[p]);
          }
          sys.unblock_cmd_stream();
        }""",
}


class _Job(NamedTuple):
    """A launch whose result has been checked."""

    pes: int
    cycles: int
    events: int
    seconds: float


def _launch(runtime: SdkRuntime, name: str) -> _Job:
    before = runtime.report()
    seconds = timed(lambda: runtime.launch(name))
    counts = runtime.report().since(before)
    return _Job(counts.memory.size, counts.cycles["total"], counts.events, seconds)


def _started(program: str, params: dict[str, int], **settings: int) -> SdkRuntime:
    flags = "--channels=16 --params=" + ",".join(f"{name}:{n}" for name, n in params.items())
    if program in _PROGRAMS:
        built = build({"layout.csl": _LAYOUT, "pe.csl": _PRELUDE + _PROGRAMS[program]}, flags)
    else:
        built = build(_EXAMPLES / program, flags, **settings)
    runtime = SdkRuntime(built)
    runtime.load()
    runtime.run()
    return runtime


def _reduce(program: str, params: dict[str, int], **settings: int) -> _Job:
    runtime, P, B = _started(program, params, **settings), params["P"], params["B"]
    vectors, total = np.random.default_rng(0).random((P, B), np.float32), np.zeros(B, np.float32)
    runtime.memcpy_h2d(runtime.get_id("v"), vectors.ravel(), 0, 0, P, 1, B)
    job = _launch(runtime, "reduce")
    runtime.memcpy_d2h(total, runtime.get_id("v"), 0, 0, 1, 1, B)
    np.testing.assert_allclose(total, vectors.sum(axis=0, dtype=float), rtol=1e-5)
    return job


def _gemv(program: str, params: dict[str, int], **settings: int) -> _Job:
    runtime, (W, H, rows, columns) = _started(program, params, **settings), params.values()
    rng, y = np.random.default_rng(0), np.zeros(H * rows, np.float32)
    A, x = rng.random((H * rows, W * columns), np.float32), rng.random(W * columns, np.float32)
    blocks = A.reshape(H, rows, W, columns).transpose(0, 2, 3, 1).ravel()
    runtime.memcpy_h2d(runtime.get_id("A"), blocks, 0, 0, W, H, rows * columns)
    runtime.memcpy_h2d(runtime.get_id("x"), x, 0, 0, W, 1, columns)
    job = _launch(runtime, "multiply")
    runtime.memcpy_d2h(y, runtime.get_id("y"), W - 1, 0, 1, H, rows)
    np.testing.assert_allclose(y, A.astype(float) @ x, rtol=1e-5)
    return job


def _spelled(params: dict[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in params.items())


def _calibrate(report: Report) -> None:
    updates = [("row_update", {"P": 1, "B": R, "n": n}, c) for (n, R), c in _ROW_UPDATES.items()]
    uses = {
        "fitted": _FITTED,
        "held out": _HELD_OUT,
        "held out; registers preloaded": _PRELOADED,
        "the core's costs were chosen to match": updates,
        "a trend only": [("tree", {"P": 512, "B": B}, cycles) for B, cycles in _TREE.items()],
    }
    rows, ratios = [], []
    for use, cases in uses.items():
        for program, params, published in cases:
            ours = _reduce(program, params).cycles
            off = f"{ours / published - 1:+.1%}"
            rows.append([program, _spelled(params), use, f"{published:,}", f"{ours:,}", off])
            if use.startswith("held out"):
                ratios.append(max(ours / published, published / ours))
    note = (
        "P PEs sum B float32 values each, in groups of S; a row update has n nonzeros and rows of "
        "B. The simulator's counts are those published in the repository pr0f3ss/SpMM_Cerebras; "
        "the reductions are from Luczynski et al., *Near-Optimal Wafer-Scale Reduce*. Its "
        "two-phase and tree programs switch routes, where ours use more colours. "
        "Only `launch_cycles` was fitted here. The ramp's 2 cycles and the hop's 1 were published "
        "with these rows, so the chain is no independent test of them."
    )
    heads = ["Program", "Parameters", "Use", "Vendor's simulator", "Emulator", "Difference"]
    report.table("Calibration", note, heads, rows)
    report.at_most("Held-out cycles against the simulator's, larger over smaller", 1.1, ratios)


def _timed(program: str, params: dict[str, int], **settings: int) -> tuple[float, _Job]:
    """The least seconds for the whole job, and the run whose launch was the quickest."""
    runs = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        job = (_gemv if program == "gemv" else _reduce)(program, params, **settings)
        runs.append((time.perf_counter() - start, job))
    return min(whole for whole, _ in runs), min((job for _, job in runs), key=lambda j: j.seconds)


def _time(report: Report) -> None:
    chain = {"P": 512, "B": 4096}
    cases = {
        "short": ("chain", {"P": 512, "B": 512}, {}),
        "chain": ("chain", chain, {}),
        "long": ("chain", {"P": 512, "B": 8192}, {}),
        "idle": ("chain", chain, {"launch_cycles_per_hop": 10_000}),
        "two": ("two_phase", {"P": 512, "S": 32, "B": 4096}, {}),
        "narrow": ("chain", {"P": 64, "B": 16}, {}),
        "wide": ("chain", {"P": 750, "B": 16}, {}),
        **{
            f"gemv {n}": ("gemv", {"W": n, "H": n, "rows": 32, "columns": 32}, {})
            for n in (16, 32, 64)
        },
    }
    rows, minutes, each = [], {}, {}
    for case, (program, params, settings) in cases.items():
        whole, job = _timed(program, params, **settings)
        minutes[case], each[case] = whole / 60, job.seconds / job.events
        counts = [f"{count:,}" for count in (job.events, job.pes * job.cycles)]
        figures = f"{whole:.2f}", ms(job.seconds), f"{each[case] * 1e9:,.0f}"
        rows.append([program, _spelled(params | settings), *counts, *figures])
    note = (
        f"The best of {_REPEATS} runs on one thread. The whole job is compiling the CSL, loading, "
        "copies, the launch and the check; the other columns are of the launch alone. An event is "
        "an element step, a wavelet's move over one link, a task or a memory operation. The first "
        "two are native code, and the others cost microseconds of Python. With "
        "`launch_cycles_per_hop`, the PEs start one after another, and mostly stand idle."
    )
    heads = ["Program", "Parameters", "Events", "PEs x cycles", "Whole job, s", "Launch, ms"]
    report.table("Time", note, [*heads, "ns an event"], rows)
    report.at_most("A chain of 512 PEs and 4,096 words, over a minute", 0.5, [minutes["chain"]])
    report.at_most("GEMV on 64 x 64 PEs, over a minute", 0.5, [minutes["gemv 64"]])
    pairs = ("long", "short"), ("idle", "chain"), ("wide", "narrow"), ("gemv 64", "gemv 16")
    growth = [each[large] / each[small] for large, small in pairs]
    report.at_most("Time for an event, with more PEs x cycles against fewer", 1.5, growth)


def run(setup: Setup, report: Report) -> None:
    _calibrate(report)
    _time(report)
