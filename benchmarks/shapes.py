"""That time follows the number of entries, and not the shape."""

import functools

import numpy as np
from timing import Report, Setup, ms, race, times

import tcompiler as tc

_MODEL = "M[i,j,k] = U[i,r] * V[j,r] * W[k,r]\n"
_SPARSE = {
    "Sum with a transpose": "C[i,j] = A[i,j] + A[j,i]",
    "Product": "C[i,j] = A[i,k] * A[k,j]",
    "Triangles": "t = A[i,j] * A[j,k] * A[k,i]",
    "Tensor times matrix": "Y[i,j,l] = X[i,j,k] * A[k,l]",
    "Sum of exponentials": "t = sum[i,j,k](exp(X[i,j,k]))",
}
_LOSSES = {
    "Poisson loss": _MODEL + "loss = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k] + 1e-10))",
    "Squared loss": _MODEL + "loss = sum[i,j,k]((X[i,j,k] - M[i,j,k])^2)",
}
_RANK, _ENTRIES = 16, 300_000
# More entries fit the caches less well, and wider coordinates take more passes to sort.
_LEEWAY = 2.0


def _operands(entries: int, used: int, extent: int) -> dict[str, object]:
    """Entries on `used` coordinates of each mode, spread evenly over its extent."""
    rng = np.random.default_rng(0)
    found: dict[str, object] = {}
    for name, modes in (("A", 2), ("X", 3)):
        coords = rng.integers(used, size=(modes, entries)) * (extent // used)
        found[name] = tc.sparse(coords, rng.random(entries), (extent,) * modes)
    return found | {name: rng.random((used, _RANK)) / 4 for name in "UVW"}


def _check(source: str, operands: dict[str, object], result: object) -> None:
    """The two losses against their closed forms."""
    X, U, V, W = (operands[name] for name in "XUVW")
    model = (U[X.coords[0]] * V[X.coords[1]] * W[X.coords[2]]).sum(axis=1)
    if "log" in source:
        expected = (U.sum(0) * V.sum(0) * W.sum(0)).sum() - X.values @ np.log(model + 1e-10)
    else:
        expected = (U.T @ U * (V.T @ V) * (W.T @ W)).sum() + X.values @ (X.values - 2 * model)
    np.testing.assert_allclose(result, expected, rtol=1e-12)


def _seconds(source: str, cases: list[dict[str, object]], setup: Setup) -> list[float]:
    kernel, calls = tc.compile(source, target=tc.CPU(1)), {}
    for n, operands in enumerate(cases):
        calls[n] = functools.partial(
            kernel, {k: v for k, v in operands.items() if f"{k}[" in source}
        )
        calls[n]()
        if source in _LOSSES.values():
            _check(source, operands, calls[n]())
    return list(race(calls, setup.rounds).values())


def run(setup: Setup, report: Report) -> None:
    used, rows, by_shape, by_entries = _ENTRIES // 3, [], [], []
    cases = [_operands(_ENTRIES, used, extent) for extent in (used, 10**9, 10**18)]
    cases.append(_operands(10 * _ENTRIES, 10 * used, 10**9))
    for name, source in _SPARSE.items():
        seconds = _seconds(source, cases, setup)
        by_shape.append(seconds[2] / seconds[1])
        by_entries.append(seconds[3] / seconds[1] / 10)
        rows.append([name, *map(ms, seconds), times(by_shape[-1]), times(by_entries[-1])])
    heads = ["Program", "Extent 10^5", "10^9", "10^18", "10^9, ten times the entries"]
    note = f"{_ENTRIES:,} entries on 10^5 coordinates of each mode. One thread; times in ms."
    report.table("Shapes", note, [*heads, "10^18 against 10^9", "For each entry"], rows)
    report.at_most("Time at an extent of 10^18 against 10^9", _LEEWAY, by_shape)
    report.at_most("Time for each entry, with ten times as many", _LEEWAY, by_entries)

    counts, rows = (100_000, 1_000_000, 10_000_000), []
    cases = [_operands(entries, 100_000, 100_000) for entries in counts]
    for name, source in _LOSSES.items():
        seconds = _seconds(source, cases, setup)
        rows.append([name, *map(ms, seconds)])
        report.at_most(
            f"{name} for each entry, 10^7 against 10^6", 1.25, [seconds[2] / seconds[1] / 10]
        )
    note = f"A rank-{_RANK} model of a 10^5 x 10^5 x 10^5 tensor. One thread; times in ms."
    report.table("Losses", note, ["Program", *(f"{count:,} entries" for count in counts)], rows)
