"""The words that MPI ranks send, against the best grid and the lower bound; and sparse balance."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from launch import has_mpi, on_ranks
from timing import Report, Setup, times

import tcompiler as tc

MTTKRP, MATMUL = "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]", "C[i,j] = A[i,k] * B[k,j]"
# The indices of each operand, and then of the result.
_TENSORS = {
    MTTKRP: {"X": "ijk", "B": "jr", "C": "kr", "": "ir"},
    MATMUL: {"A": "ik", "B": "kj", "": "ij"},
}
Case = tuple[str, Mapping[str, int]]


def _cases(side: int, small: int, large: int, matrix: int) -> dict[str, Case]:
    cube = dict.fromkeys("ijk", side)
    return {
        f"MTTKRP {side}^3, rank {small}": (MTTKRP, cube | {"r": small}),
        f"MTTKRP {side}^3, rank {large}": (MTTKRP, cube | {"r": large}),
        f"Matrices {matrix}^2": (MATMUL, dict.fromkeys("ijk", matrix)),
        f"Matrices {matrix}^2, rank {small}": (MATMUL, {"i": matrix, "k": matrix, "j": small}),
    }


_COUNTED, _COUNTED_RANKS = _cases(24, 4, 2304, 240), (2, 3, 4, 6, 8)
_PLANNED = _cases(512, 32, 16384, 16384)
_PLANNED_RANKS = sorted([*(2**n for n in range(1, 17)), 7, 60, 1000, 10_000])


def _grids(indices: list[str], ranks: int) -> Iterator[dict[str, int]]:
    if len(indices) == 1:
        yield {indices[0]: ranks}
        return
    for parts in (n for n in range(1, ranks + 1) if ranks % n == 0):
        yield from ({indices[0]: parts} | rest for rest in _grids(indices[1:], ranks // parts))


def _fewest_words(source: str, extents: Mapping[str, int], ranks: int) -> float:
    """By exhaustive search, with perfectly even blocks and shares."""

    def words(grid: Mapping[str, int], indices: str) -> float:
        block = math.prod(extents[index] / grid[index] for index in indices)
        return block * (1 - math.prod(grid[index] for index in indices) / ranks)

    grids = (g for g in _grids([*extents], ranks) if all(g[i] <= extents[i] for i in g))
    return min(sum(words(grid, tensor) for tensor in _TENSORS[source].values()) for grid in grids)


def _shapes(source: str, extents: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    return {n: tuple(extents[i] for i in indices) for n, indices in _TENSORS[source].items() if n}


def _count(target: tc.MPI, setup: Setup) -> tuple[dict[str, list[tuple]], dict[str, float]]:
    counts, imbalances = {}, {}
    for name, (source, extents) in _COUNTED.items():
        rng = np.random.default_rng(0)
        whole = {operand: rng.random(shape) for operand, shape in _shapes(source, extents).items()}
        operands = {operand: target.scatter(array) for operand, array in whole.items()}
        kernel, counts[name] = tc.compile(source, target=target), []
        for _ in range(2):
            plan, profile = kernel.plan(operands), kernel.profile(operands)
            assert plan.words == profile.words
            counts[name].append((profile.words, plan.lower_bound, plan.grid))
        *inputs, output = _TENSORS[source].values()
        expected = np.einsum(f"{','.join(inputs)}->{output}", *whole.values(), optimize=True)
        np.testing.assert_allclose(profile.result.gather(), expected)
    # The small tensors too, which are the hardest to balance.
    for path in sorted(setup.data.glob("*.tns.gz")):
        entries, name = target.read(path).nnz_by_rank, path.name.removesuffix(".tns.gz")
        imbalances[name] = max(entries) * target.size / sum(entries)
    return counts, imbalances


def _grid(parts: Mapping[str, int]) -> str:
    return " x ".join(map(str, parts.values()))


def run(setup: Setup, report: Report) -> None:
    if has_mpi(report):
        _counted(setup, report)
    note = (
        "From `tc.Spec` operands in one process. The bound is zero where a rank owns as much as "
        "its products touch, and no ratio to it is drawn there."
    )
    to_bound, to_best = report.plot("mpi-words", "Planned words", note, panels=2)
    ratios = []
    for name, (source, extents) in _PLANNED.items():
        specs = {operand: tc.Spec(shape) for operand, shape in _shapes(source, extents).items()}
        plans = {
            n: tc.compile(source, target=tc.MPI(processes=n)).plan(specs) for n in _PLANNED_RANKS
        }
        assert all(plan.words >= plan.lower_bound for plan in plans.values())
        bounded = {n: p.words / p.lower_bound for n, p in plans.items() if p.lower_bound}
        ratios += (own := [p.words / _fewest_words(source, extents, n) for n, p in plans.items()])
        to_bound.loglog(*zip(*bounded.items(), strict=True), ".-")
        to_best.semilogx(_PLANNED_RANKS, own, ".-", label=name)
    to_bound.set(xlabel="ranks", ylabel="words / lower bound")
    to_best.set(xlabel="ranks", ylabel="words / best grid's", ylim=(0.99, 1.1))
    to_best.legend(fontsize="x-small")
    report.at_most("Planned words over the best grid's, up to 65,536 ranks", 1.1, ratios)


def _counted(setup: Setup, report: Report) -> None:
    found = {ranks: on_ranks(ranks, _count, setup)[0] for ranks in _COUNTED_RANKS}
    rows, ratios = [], []
    for name, case in _COUNTED.items():
        for ranks, (counts, _) in found.items():
            (first, _, _), (words, bound, grid) = counts[name]
            assert min(first, words) >= bound
            ratios.append(words / _fewest_words(*case, ranks))
            figures = (f"{count:,.0f}" for count in (first, words, bound))
            rows.append([name, ranks, _grid(grid), *figures, times(ratios[-1])])
    report.table(
        "Counted words",
        "The most that one rank sent, which equalled `plan.words` in every call. Operands are "
        "scattered with no knowledge of the program, so a first call also moves them to their "
        "places. The ratio is for the calls after it.",
        ["Case", "Ranks", "Grid", "First call", "Later calls", "Lower bound", "Over the best grid"],
        rows,
    )
    report.at_most("Counted words over the best grid's, up to 8 ranks", 1.1, ratios)
    tensors = found[_COUNTED_RANKS[0]][1]
    report.table(
        "Balance of nonzeros",
        "The fullest rank's entries over the mean, after `target.read` of each file in `--data`.",
        ["Tensor", *(f"{ranks} ranks" for ranks in found)],
        [[name, *(f"{each[name]:.3f}" for _, each in found.values())] for name in tensors],
    )
    report.at_most("Imbalance", 1.2, [x for _, each in found.values() for x in each.values()])
