"""The mesh, in emulated cycles: the experiments of Manthena's thesis, and larger tensors."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import workloads
from timing import Report, Setup, race

import tcompiler as tc

TTV, MTTKRP = "Y[i,j] = X[i,j,k] * v[k]", "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]"
GEMV, GEMM = "y[i] = A[i,j] * x[j]", "C[i,j] = A[i,k] * B[k,j]"
STRATEGIES = ("reduce", "segments", "fibres")
SHAPES = ("row", "column", "square")
PHASES = ("copy_in", "compute", "communicate", "copy_out")
_MEGAHERTZ = 850

_COUNTS, _PES = (128, 512, 2048, 8192, 32_768), (2, 4, 8, 16, 32, 64, 128, 256)
_LIMIT_COUNTS, _LIMIT_PES = (128, 1024, 4096, 16_384), (64, 128)
# Side, nonzeros and PEs.
_CASES = [
    *((50, count, pes) for count in _COUNTS for pes in _PES),
    *((68, count, pes) for count in _LIMIT_COUNTS for pes in _LIMIT_PES),
    (64, 512, 64),
]
_CURVES = [
    ("reduce on a row: compute", ("row", "reduce"), "compute"),
    ("reduce on a row: total", ("row", "reduce"), "total"),
    ("auto on a square: total", ("square", "auto"), "total"),
]


class Run(NamedTuple):
    first: dict[str, int]
    again: dict[str, int] | None
    plan: tc.Plan
    from_specs: tc.Plan

    @property
    def total(self) -> int:
        return self.first["total"]

    def misprediction(self, plan: tc.Plan) -> float:
        return 1 + abs(plan.cycles["total"] / self.total - 1)

    @property
    def layout(self) -> str:
        return "; then ".join(
            "{} on {} x {}".format(stage["strategy"], *stage["used"])
            + f", {stage['rounds']} rounds" * (stage["rounds"] > 1)
            for stage in self.plan.to_dict()["stages"]
        )


def uniform(side: int, count: int) -> tc.SparseTensor:
    rng = np.random.default_rng([side, count])
    cells = np.unravel_index(rng.choice(side**3, count, replace=False), (side,) * 3)
    return tc.sparse(cells, rng.random(count, np.float32), (side,) * 3)


def vector(extent: int) -> np.ndarray:
    return np.random.default_rng(extent).random(extent, np.float32)


def square(pes: int) -> tuple[int, int]:
    height = 1 << (pes.bit_length() - 1) // 2
    return pes // height, height


def emulated(source: str, operands: dict, target: tc.WSE, repeat: bool = False) -> Run:
    """The result is checked against the CPU's."""
    kernel = tc.compile(source, target=target)
    profile, expected = kernel.profile(operands), tc.evaluate(source, operands)
    if isinstance(result := profile.result, tc.SparseTensor):
        np.testing.assert_array_equal(result.coords, expected.coords)
        result, expected = result.values, expected.values
    np.testing.assert_allclose(result, expected, rtol=1e-4)
    again = kernel.profile(operands).cycles if repeat else None
    specs = {
        name: tc.Spec(x.shape, x.dtype, x.format, x.nnz) if isinstance(x, tc.SparseTensor) else x
        for name, x in operands.items()
    }
    return Run(profile.cycles, again, kernel.plan(operands), kernel.plan(specs))


def _predictions(report: Report, runs: list[Run]) -> None:
    what = "One plus the error of the predicted cycles"
    report.at_most(what, 1.15, [run.misprediction(run.plan) for run in runs])
    errors = [run.misprediction(run.from_specs) for run in runs]
    report.at_most("The same from a `Spec`, without the pattern", 1.15, errors)


def run(setup: Setup, report: Report) -> None:
    runs = {}
    for side, count, pes in _CASES:
        operands = {"X": uniform(side, count), "v": vector(side)}
        runs[side, count, pes] = {
            (shape, strategy): emulated(TTV, operands, tc.WSE(mesh, strategy))
            for shape, mesh in zip(SHAPES, ((pes, 1), (1, pes), square(pes)), strict=True)
            for strategy in ("auto", *STRATEGIES)
        }

    def gains(line: str, shape: str) -> list[float]:
        return [case[line, "reduce"].total / case[shape, "auto"].total for case in runs.values()]

    for line in "row", "column":
        report.at_least(f"`reduce` over `auto`, both on a {line}", 3, gains(line, line))
    unequal = "`reduce` on a row, over `auto` on a square, which has up to 16 host channels for 1"
    report.at_least(unequal, 3, gains("row", "square"))
    regrets = [
        case[shape, "auto"].total / min(case[shape, strategy].total for strategy in STRATEGIES)
        for case in runs.values()
        for shape in SHAPES
    ]
    report.at_most("`auto` over the best strategy", 1.1, regrets)
    _predictions(report, [found for case in runs.values() for found in case.values()])
    _sweep(report, runs)
    _limit(report, runs)
    _strategies(report, runs[64, 512, 64])
    shown = [("row", "reduce"), ("row", "auto"), ("column", "reduce"), ("column", "auto")]
    shown.append(("square", "auto"))
    heads = [f"`{strategy}`, {shape}" for shape, strategy in shown]
    rows = [
        [*sizes, *(f"{case[key].total:,}" for key in shown), case["square", "auto"].layout]
        for sizes, case in runs.items()
    ]
    report.table(
        "All cases",
        "Total emulated cycles of a first call, host copies included. The thesis uses a row. Each "
        "row of PEs has one host channel, up to 16, which is most of what a square or a column "
        "gains. On one row the nonzeros take nearly as long to come in under any strategy, so "
        "`auto` gains little where they are many. Our `reduce` has the same packed copy and 16-bit "
        "indices as the others, but its dense result rules out jagged diagonals, so it keeps a "
        "plain scalar loop. The prediction shares its costs with the emulator, so their agreement "
        "says nothing of hardware.",
        ["Side", "Nonzeros", "PEs", *heads, "Its choice"],
        rows,
    )


def _draw(panels: list, name: str, points: tuple, lines: dict[str, list[dict]], top: float) -> None:
    """A panel for each of `_CURVES`. Each of `lines` has a case for each of `points`."""
    for axes, (title, key, phase) in zip(panels, _CURVES, strict=True):
        for label, cases in lines.items():
            axes.loglog(points, [case[key].first[phase] for case in cases], ".-", label=label)
        axes.set(title=title, xlabel=name, ylim=(100, top))
    panels[0].set(ylabel="emulated cycles")
    panels[1].legend(fontsize="x-small", loc="lower left")


def _sweep(report: Report, runs: dict) -> None:
    note = (
        "TTV of a 50 x 50 x 50 tensor with uniform nonzeros, in float32. **As in the thesis**, "
        "compute cycles fall as PEs are added; here they end at the 1,250 cycles that clear a "
        "dense result. **Unlike its compute cycles**, total cycles level off or rise, as that "
        "result is summed and copied out whatever the number of PEs. The thesis's runs with most "
        "nonzeros ran out of memory; here those that do not fit take several rounds. Its text "
        "gives no cycle counts, so only trends can be compared."
    )
    lines = {f"{n:,} nonzeros": [runs[50, n, pes] for pes in _PES] for n in _COUNTS}
    _draw(report.plot("mesh", "The thesis's sweep", note, panels=3), "PEs", _PES, lines, 1e6)


def _limit(report: Report, runs: dict) -> None:
    note = (
        "68 x 68 x 68, the largest tensor that the thesis could run. **As there**, 128 PEs compute "
        "faster than 64, though barely with few nonzeros. In total cycles `reduce` gains at most a "
        "few percent from them. [Larger tensors](mesh-large.md) run too."
    )
    lines = {f"{pes} PEs": [runs[68, n, pes] for n in _LIMIT_COUNTS] for pes in _LIMIT_PES}
    panels = report.plot("mesh-68", "The thesis's largest tensor", note, panels=3)
    _draw(panels, "nonzeros", _LIMIT_COUNTS, lines, 1e5)


def _strategies(report: Report, case: dict) -> None:
    note = (
        "64 x 64 x 64 with 512 nonzeros, on 64 PEs. The thesis found `reduce` fastest, because its "
        "other two made many small host copies. **Here the order is reversed**: with one packed "
        "copy each way they move only the result's entries, and `reduce` all 4,096 cells."
    )
    (axes,) = report.plot("mesh-strategies", "The three strategies", note)
    names, left = [f"{strategy}, {shape}" for shape, strategy in case], np.zeros(len(case))
    for phase in PHASES:
        cycles = [found.first[phase] for found in case.values()]
        axes.barh(names, cycles, left=left, label=phase.replace("_", " "))
        left = left + cycles
    axes.invert_yaxis()
    axes.set(xlabel="emulated cycles")
    axes.legend(fontsize="x-small")


def _large_cases(setup: Setup, report: Report) -> Iterator[tuple[str, str, dict, int]]:
    """Each has a name, a program, operands and the side of its mesh."""
    if (path := workloads.real_path(setup.data, "flights-3d")).exists():
        read = tc.read(path)
        flights = tc.sparse(read.coords, read.values.astype(np.float32), read.shape)
        name = "`flights-3d`, {} x {} x {}, {:,} nonzeros".format(*flights.shape, flights.nnz)
        _, B, C = (factor.astype(np.float32) for factor in workloads.factors(flights.shape, 16))
        yield f"TTV of {name}", TTV, {"X": flights, "v": vector(flights.shape[2])}, 16
        yield "MTTKRP of it, rank 16", MTTKRP, {"X": flights, "B": B, "C": C}, 16
    else:
        report.skip("flights-3d.tns.gz is not in the --data folder")
    cube = {"X": uniform(1000, 10**6), "v": vector(1000)}
    yield "TTV of 1000^3, 1,000,000 nonzeros", TTV, cube, 32
    yield "The same, on too few PEs to hold it", TTV, cube, 8
    rng = np.random.default_rng(0)
    yield "GEMV, 1024^2", GEMV, {"A": rng.random((1024, 1024), np.float32), "x": vector(1024)}, 16
    yield "GEMM, 128^3", GEMM, {name: rng.random((128, 128), np.float32) for name in "AB"}, 16


def run_large(setup: Setup, report: Report) -> None:
    rows, beside, runs = [], [], []
    for name, source, operands, side in _large_cases(setup, report):
        found = emulated(source, operands, tc.WSE((side, side)), repeat=True)
        runs.append(found)
        counts = [found.first[phase] for phase in (*PHASES, "total")]
        counts += [
            found.plan.cycles["total"],
            found.from_specs.cycles["total"],
            found.again["total"],
        ]
        rows.append([name, found.layout, *(f"{count:,}" for count in counts)])
        call = functools.partial(tc.compile(source), operands)
        micros = [found.again[phase] / _MEGAHERTZ for phase in ("total", "compute")]
        micros.append(1e6 * race({"cpu": call}, setup.rounds)["cpu"])
        beside.append([name, *(f"{micro:,.0f}" for micro in micros)])
    _predictions(report, runs)
    phases = [phase.replace("_", " ").capitalize() for phase in PHASES]
    report.table(
        "Past the thesis's 68 x 68 x 68",
        "Emulated cycles with `auto`, in float32. A later call finds a sparse tensor on the mesh, "
        "unless it takes several rounds. The prediction shares its costs with the emulator, so "
        "their agreement says nothing of hardware.",
        ["Case", "Choice", *phases, "Total", "Predicted", "From a `Spec`", "A later call"],
        rows,
    )
    report.table(
        "Beside the CPU",
        f"Microseconds of a later call, in float32. The mesh's are emulated cycles at {_MEGAHERTZ} "
        "MHz, and leave out the host's packing and assembling. The CPU's are the whole call.",
        ["Case", "Mesh, emulated", "Its compute alone, emulated", "CPU, measured"],
        beside,
    )
