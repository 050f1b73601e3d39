"""Repeated calls on tiny operands, where all the time is overhead, against `numpy.einsum`."""

import timeit
from typing import Any

import numpy as np
from timing import Report, Setup, race, times

import tcompiler as tc

_CASES = {
    "i,i->": [(8,), (8,)],
    "ii->": [(4, 4)],
    "ij,j->i": [(4, 4), (4,)],
    "ij,jk->ik": [(4, 4), (4, 4)],
    "bij,bjk->bik": [(2, 3, 3), (2, 3, 3)],
    "ijk,jr,kr->ir": [(3, 3, 3), (3, 2), (3, 2)],
}
_NAMES = "ABC"
_WAYS = {"einsum": "`tc.einsum`", "kernel": "A kernel", "evaluate": "`tc.evaluate`"}
# Calls to a reading of the clock, which takes a share of one call's time.
_BATCH = 200


def _source(subscripts: str) -> str:
    inputs, output = subscripts.split("->")
    factors = [f"{n}[{','.join(i)}]" for n, i in zip(_NAMES, inputs.split(","), strict=False)]
    result = f"R[{','.join(output)}]" if output else "R"
    return f"{result} = {' * '.join(factors)}"


def _statements(subscripts: str, names: str) -> dict[str, str]:
    """Each call as a user writes it, so that no wrapper's time is counted for either side."""
    listed, named = ", ".join(names), ", ".join(f"{name}={name}" for name in names)
    return {
        "numpy": f"np.einsum({subscripts!r}, {listed})",
        "einsum": f"tc.einsum({subscripts!r}, {listed})",
        "kernel": f"kernel({named})",
        "evaluate": f"tc.evaluate({_source(subscripts)!r}, {named})",
    }


def run(setup: Setup, report: Report) -> None:
    rng, rows = np.random.default_rng(0), []
    ratios: dict[str, list[float]] = {way: [] for way in _WAYS}
    for subscripts, shapes in _CASES.items():
        names = _NAMES[: len(shapes)]
        scope: dict[str, Any] = dict(zip(names, map(rng.random, shapes), strict=True))
        scope |= {"np": np, "tc": tc, "kernel": tc.compile(_source(subscripts))}
        statements = _statements(subscripts, names)
        for statement in [*statements.values()] * 2:
            np.testing.assert_allclose(eval(statement, scope), eval(statements["numpy"], scope))
        timers = {who: timeit.Timer(text, globals=scope) for who, text in statements.items()}
        batches = {who: lambda timer=timer: timer.timeit(_BATCH) for who, timer in timers.items()}
        seconds = race(batches, setup.rounds)
        for way in _WAYS:
            ratios[way].append(seconds[way] / seconds["numpy"])
        sizes = ", ".join("x".join(map(str, shape)) for shape in shapes)
        timings = [f"{taken / _BATCH * 1e6:.2f}" for taken in seconds.values()]
        figures = [times(each[-1]) for each in ratios.values()]
        rows.append([f"`{subscripts}`", sizes, *timings, *figures])
    heads = ["Expression", "Shapes", "`numpy.einsum`", *_WAYS.values()]
    heads += [f"{title} over NumPy" for title in _WAYS.values()]
    note = (
        f"Microseconds a call, from the best run of {_BATCH} calls. The target is the default one, "
        "and `numpy.einsum` is called without `optimize`."
    )
    report.table("Repeated calls on tiny operands", note, heads, rows)
    for way, title in _WAYS.items():
        report.at_most(f"{title}, over `numpy.einsum`'s time", 3, ratios[way])
