"""Ten einsum expressions over sparse operands, against pydata/sparse."""

import functools
from typing import Any

import numpy as np
from timing import Report, Setup, ms, race, timed, times

import tcompiler as tc

# Each operand is a shape and a number of entries; None is dense.
_MATRIX, _CUBE = ((5000, 5000), 100_000), ((300, 300, 300), 200_000)
_CASES: dict[str, list[tuple[tuple[int, ...], int | None]]] = {
    "ij,j->i": [_MATRIX, ((5000,), None)],
    "ij,jk->ik": [_MATRIX, _MATRIX],
    "ij,ji->ij": [_MATRIX, _MATRIX],
    "ij,jk,ki->": [_MATRIX, _MATRIX, _MATRIX],
    "ij,ir,jr->ij": [_MATRIX, ((5000, 16), None), ((5000, 16), None)],
    "ijk->ik": [_CUBE],
    "ijk,ijk->i": [_CUBE, _CUBE],
    "ijk,jr,kr->ir": [_CUBE, ((300, 16), None), ((300, 16), None)],
    "ijk,ljk->il": [_CUBE, _CUBE],
    "bij,bjk->bik": [_CUBE, _CUBE],
}


def _spelled_by_hand(sparse: Any) -> dict[str, Any]:
    """What a user who knows the library would write instead, where that is quicker."""
    return {
        "ij,j->i": lambda a, x: a @ x,
        "ij,jk->ik": lambda a, b: a @ b,
        "ij,ji->ij": lambda a, b: a * b.T,
        "ij,jk,ki->": lambda a, b, c: (a @ b * c.T).sum(),
        "ijk->ik": lambda a: a.sum(axis=1),
        "ijk,ijk->i": lambda a, b: (a * b).sum(axis=(1, 2)),
        "ijk,ljk->il": lambda a, b: sparse.tensordot(a, b, ((1, 2), (1, 2))),
        "bij,bjk->bik": sparse.matmul,
    }


def _probe(result: Any) -> float:
    """A weighted sum that depends on every coordinate and value, without a dense copy."""
    if isinstance(result, np.ndarray | np.generic) or not result.shape:
        dense = np.asarray(result.todense() if hasattr(result, "todense") else result)
        coords, values = np.nonzero(np.atleast_1d(dense)), dense[dense != 0]
    elif isinstance(result, tc.SparseTensor):
        coords, values = result.coords, result.values
    else:
        coords, values = result.coords, result.data
    return float(values @ (2 + np.sin(sum((1.3 + n) * c for n, c in enumerate(coords)))))


def run(setup: Setup, report: Report) -> None:
    if not (sparse := report.peer("sparse")):
        return
    rng, rows = np.random.default_rng(0), []
    ratios: dict[str, list[float]] = {"own": [], "theirs": [], "by hand": []}
    for subscripts, specs in _CASES.items():
        theirs = [
            sparse.random(shape, nnz=nnz, random_state=rng) if nnz else rng.random(shape)
            for shape, nnz in specs
        ]
        ours = functools.partial(tc.einsum, subscripts, target=tc.CPU(1))
        calls = {
            "own": functools.partial(ours, *map(tc.asarray, theirs)),
            "theirs": functools.partial(ours, *theirs),
            "einsum": functools.partial(sparse.einsum, subscripts, *theirs),
        }
        if by_hand := _spelled_by_hand(sparse).get(subscripts):
            calls["by hand"] = functools.partial(by_hand, *theirs)
        setting_up = timed(calls["own"]) + timed(calls["own"])
        np.testing.assert_allclose(
            [_probe(call()) for call in calls.values()], _probe(calls["own"]())
        )
        seconds = race(calls, setup.rounds)
        for whose in ("own", "theirs"):
            ratios[whose].append(seconds["einsum"] / seconds[whose])
        ratios["by hand"].append(
            min(seconds["einsum"], seconds.get("by hand", np.inf)) / seconds["own"]
        )
        timings = [ms(seconds.get(who)) for who in ("own", "theirs", "einsum", "by hand")]
        figures = [times(each[-1]) for each in ratios.values()]
        rows.append([f"`{subscripts}`", *timings, ms(setting_up), *figures])
    heads = ["Expression", "Ours", "On its arrays", "`sparse.einsum`", "By hand", "Our set-up"]
    heads += ["Against einsum", "The same, on its arrays", "Against its best"]
    note = (
        "One thread, as pydata/sparse has no more; times in ms. Matrices are 5000 x 5000 with "
        "100,000 entries, and tensors 300^3 with 200,000, in COO. On its arrays, every call of "
        "ours checks them and converts them afresh. By hand is its `@`, `*`, `sum` or `tensordot`."
    )
    report.table("Sparse einsum", note, heads, rows)
    report.at_least("Against `sparse.einsum`", 10, ratios["own"])
    report.at_least("The same, called on its arrays", 10, ratios["theirs"])
    report.at_least("Against the best way to write each in pydata/sparse", 10, ratios["by hand"])
