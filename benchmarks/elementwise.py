"""Fused elementwise work and reductions on dense matrices, against NumPy and PyTorch."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from timing import Report, Setup, ms, race, times

import tcompiler as tc

_SHAPE = (2000, 1000)


class _Case(NamedTuple):
    """`torch` takes the module first. Each peer is spelled as one who knows it would."""

    source: str
    operands: str
    numpy: Callable[..., Any]
    torch: Callable[..., Any]


def _softmax(x: Any) -> Any:
    y = x - x.max(axis=1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(axis=1, keepdims=True)
    return y


def _log_sum_exp(x: Any) -> Any:
    y = x - (largest := x.max(axis=1, keepdims=True))
    return largest[:, 0] + np.log(np.exp(y, out=y).sum(axis=1))


_CASES = {
    "Softmax": _Case(
        "m[i] = max[j](X[i,j]); E[i,j] = exp(X[i,j] - m[i]); Y[i,j] = E[i,j] / sum[k](E[i,k])",
        "X",
        _softmax,
        lambda torch, x: torch.softmax(x, 1),
    ),
    "Log-sum-exp": _Case(
        "m[i] = max[j](X[i,j]); y[i] = m[i] + log(sum[j](exp(X[i,j] - m[i])))",
        "X",
        _log_sum_exp,
        lambda torch, x: torch.logsumexp(x, 1),
    ),
    "Poisson loss": _Case(
        "loss = sum[i,j](M[i,j] - C[i,j] * log(M[i,j] + 1e-10))",
        "MC",
        lambda m, c: (m - c * np.log(m + 1e-10)).sum(),
        lambda torch, m, c: torch.nn.functional.poisson_nll_loss(
            m, c, log_input=False, eps=1e-10, reduction="sum"
        ),
    ),
    "Logistic loss": _Case(
        "loss = sum[i,j](softplus(X[i,j]) - M[i,j] * X[i,j])",
        "XM",
        lambda x, m: (np.maximum(x, 0) + np.log1p(np.exp(-abs(x))) - m * x).sum(),
        lambda torch, x, m: torch.nn.functional.binary_cross_entropy_with_logits(
            x, m, reduction="sum"
        ),
    ),
    "Leaky rectifier": _Case(
        "Y[i,j] = where(X[i,j] > 0, X[i,j], 0.1 * X[i,j])",
        "X",
        lambda x: np.maximum(x, 0.1 * x),
        lambda torch, x: torch.nn.functional.leaky_relu(x, 0.1),
    ),
    "Gated tanh": _Case(
        "Y[i,j] = tanh(X[i,j]) * sigmoid(M[i,j])",
        "XM",
        lambda x, m: np.tanh(x) / (1 + np.exp(-m)),
        lambda torch, x, m: torch.tanh(x).mul_(torch.sigmoid(m)),
    ),
}


def run(setup: Setup, report: Report) -> None:
    torch, rng, rows = report.peer("torch"), np.random.default_rng(0), []
    data = {"X": 3 * rng.normal(size=_SHAPE), "M": rng.random(_SHAPE), "C": rng.poisson(2, _SHAPE)}
    ratios: dict[int, list[float]] = {threads: [] for threads in setup.threads}
    for (name, case), dtype, threads in itertools.product(
        _CASES.items(), ("float64", "float32"), setup.threads
    ):
        operands = {tensor: data[tensor].astype(dtype) for tensor in case.operands}
        calls = {
            "ours": functools.partial(tc.compile(case.source, target=tc.CPU(threads)), operands),
            "numpy": functools.partial(case.numpy, *operands.values()),
        }
        if torch:
            torch.set_num_threads(threads)
            tensors = map(torch.from_numpy, operands.values())
            calls["torch"] = functools.partial(case.torch, torch, *tensors)
        for call in calls.values():
            tolerance = 1000 * np.finfo(dtype).eps
            np.testing.assert_allclose(np.asarray(call()), calls["ours"](), rtol=tolerance)
        seconds = race(calls, setup.rounds)
        ratio = min(seconds["numpy"], seconds.get("torch", np.inf)) / seconds["ours"]
        ratios[threads].append(ratio)
        timings = [ms(seconds.get(who)) for who in ("ours", "numpy", "torch")]
        rows.append([name, dtype, threads, *timings, times(ratio)])
    heads = ["Program", "Type", "Threads", "Ours", "NumPy", "PyTorch", "Against the better"]
    note = (
        f"Times in ms, on matrices of {_SHAPE[0]} x {_SHAPE[1]}, in the type shown. NumPy has one "
        "thread. PyTorch runs eagerly, with its own function for the whole program if it has one."
    )
    report.table("Elementwise work and reductions", note, heads, rows)
    for threads, cases in ratios.items():
        report.at_least(f"Against the better of NumPy and PyTorch, threads = {threads}", 1, cases)
