"""Exported kernels, loaded into Python, against the just-in-time ones."""

import functools
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import workloads
from timing import Report, Setup, ms, race, times

import tcompiler as tc

_RANK = 32
_TENSORS = ("nell", "sotu-trigrams", "flights-5d", "wn18rr")


class _Case(NamedTuple):
    title: str
    source: str
    operands: dict[str, Any]
    options: dict[str, Any] | None = None
    wrt: tuple[str, ...] = ()

    def compiled(self, target: tc.CPU | None = None) -> tc.Kernel:
        make = functools.partial(tc.grad, wrt=self.wrt) if self.wrt else tc.compile
        return make(self.source, target=target, **self.options or {})


def _cases(setup: Setup) -> Iterator[_Case]:
    rng = np.random.default_rng(0)
    for name in (name for name in _TENSORS if name in setup.tensors):
        X = workloads.load(setup.data, name)
        indices, factors = "ijklm"[: X.ndim], workloads.factors(X.shape, _RANK)
        others = {f"F{index}": f for index, f in zip(indices[1:], factors[1:], strict=True)}
        product = " * ".join(f"{factor}[{factor[1]},r]" for factor in others)
        yield _Case(
            f"MTTKRP, {name}", f"M[i,r] = X[{','.join(indices)}] * {product}", {"X": X} | others
        )
    X = workloads.skewed_tensor((12092, 9184, 28818), 1_000_000)
    yield _Case("TTV, 10^6 entries", "Y[i,j] = X[i,j,k] * v[k]", {"X": X, "v": rng.random(28818)})
    yield _Case(
        "Poisson loss and gradients, 10^6 entries",
        "M[i,j,k] = A[i,r] * B[j,r] * C[k,r]\n"
        "loss = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k] + 1e-10))",
        {"X": X} | dict(zip("ABC", workloads.factors(X.shape, _RANK), strict=True)),
        wrt=("A", "B", "C"),
    )

    def matrix(n: int, each: int) -> tc.SparseTensor:
        return tc.sparse(rng.integers(n, size=(2, n * each)), rng.random(n * each), (n, n), "csr")

    spmv = {"A": matrix(200_000, 5), "x": rng.random(200_000)}
    yield _Case("SpMV, 200,000 rows of 5", "y[i] = A[i,j] * x[j]", spmv)
    product, pair = "C[i,j] = A[i,k] * B[k,j]", {name: matrix(30_000, 16) for name in "AB"}
    yield _Case("SpGEMM, 30,000 rows of 16", product, pair)
    yield _Case("Sparse addition, the same", "C[i,j] = A[i,j] + B[i,j]", pair)
    yield _Case("Matrix product, 1000", product, {name: rng.random((1000, 1000)) for name in "AB"})
    cube = {"X": rng.random((200, 200, 200)), **{name: rng.random((200, _RANK)) for name in "BC"}}
    yield _Case("Dense MTTKRP, 200", "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]", cube)
    yield _Case(
        "Fourth moment, 5,000 x 30",
        "K[a,b,c,d] = X[n,a] * X[n,b] * X[n,c] * X[n,d] / size(n)",
        {"X": rng.random((5000, 30))},
        {"formats": {"K": "symmetric"}},
    )
    small = {"A": rng.random((4, 4)), "x": rng.random(4)}
    yield _Case("Matrix and vector, 4", "y[i] = A[i,j] * x[j]", small)


def _any_size(operand: Any) -> tc.Spec:
    shape = [extent if extent == _RANK else None for extent in operand.shape]
    return tc.Spec(shape, operand.dtype, getattr(operand, "format", "dense"))


def _loaded(case: _Case, operands: dict[str, Any], setup: Setup) -> dict[int, tc.LoadedKernel]:
    with tempfile.TemporaryDirectory() as folder:
        case.compiled().plan(operands).export(folder)
        return {threads: tc.load(folder, target=tc.CPU(threads)) for threads in setup.threads}


def _arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, tc.Results):
        return [array for part in result for array in _arrays(part)]
    if isinstance(result, tc.SparseTensor):
        return [*result.coords, result.values]
    return [np.asarray(result)]


def run(setup: Setup, report: Report) -> None:
    rows, ratios = [], {"given": list[float](), "any": list[float]()}
    for case in _cases(setup):
        specs = {name: _any_size(operand) for name, operand in case.operands.items()}
        given, any_size = (_loaded(case, operands, setup) for operands in (case.operands, specs))
        for threads in setup.threads:
            kernels = {"jit": case.compiled(tc.CPU(threads))}
            kernels |= {"given": given[threads], "any": any_size[threads]}
            calls = {who: functools.partial(k, **case.operands) for who, k in kernels.items()}
            wanted = _arrays(calls["jit"]())
            for call in calls.values():
                for got, want in zip(_arrays(call()), wanted, strict=True):
                    np.testing.assert_allclose(got, want, 1e-8, 1e-10 * np.abs(want).max())
            seconds = race(calls, 2 * setup.rounds)
            for who, found in ratios.items():
                found.append(seconds[who] / seconds["jit"])
            figures = [times(found[-1]) for found in ratios.values()]
            rows.append([case.title, threads, *map(ms, seconds.values()), *figures])
    note = (
        "Milliseconds for a repeated call from Python, all with NumPy's BLAS. Each kernel is "
        "exported once for all thread counts: from the very operands, and from `Spec`s in which "
        f"every extent but the rank of {_RANK} is `None`, and which have no statistics."
    )
    heads = ["Program", "Threads", "Just in time", "Exported", "For any size"]
    heads += ["Exported over just in time", "For any size over just in time"]
    report.table("Exported kernels", note, heads, rows)
    report.at_most("An exported kernel's time, over the just-in-time one's", 1.05, ratios["given"])
