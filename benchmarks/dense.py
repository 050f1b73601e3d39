"""Dense contractions against the best of NumPy, opt_einsum, TBLIS and PyTorch."""

import csv
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import threadpoolctl
from timing import Report, Setup, ms, race, timed, times

import tcompiler as tc
from tcompiler.planner.dense import choice, notation

# The list's contractions are scaled down to this much work and this many elements a tensor.
_MOST_FLOPS, _MOST_ELEMENTS = 2e9, 8e6
_FAR_BEHIND = 2


class Case(NamedTuple):
    subscripts: str
    extents: Mapping[str, int]

    @property
    def flops(self) -> float:
        return 2.0 * math.prod(self.extents.values())

    @property
    def terms(self) -> list[str]:
        return self.subscripts.replace("->", ",").split(",")

    def size(self, term: str) -> int:
        return math.prod(map(self.extents.__getitem__, term))


def _single_index(n: int) -> Iterator[Case]:
    """The 36 cases. Their arrays are column-major, which is C order with the indices reversed."""
    for a in ("mk", "km", "nk", "kn", "pk", "kp"):
        for b in itertools.permutations(sorted(set("mnpk") - set(a) | {"k"})):
            yield Case(f"{a[::-1]},{''.join(b)}->pnm", dict.fromkeys("mnpk", n))


def _listed(path: Any) -> Iterator[Case]:
    with path.open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            sizes = dict(pair.split("=") for pair in row["sizes_f64"].split(","))
            case = Case(row["einsum"], extents := {i: int(n) for i, n in sizes.items()})
            while case.flops > _MOST_FLOPS or max(map(case.size, case.terms)) > _MOST_ELEMENTS:
                longest = max(extents, key=extents.__getitem__)
                extents[longest] -= 4
            yield case


def _mttkrps(ranks: tuple[int, ...] = (16, 32, 64)) -> Iterator[Case]:
    for (modes, n), rank in itertools.product((("ijk", 200), ("ijkl", 60)), ranks):
        for kept in modes:
            factors = ",".join(f"{index}r" for index in modes if index != kept)
            yield Case(f"{modes},{factors}->{kept}r", dict.fromkeys(modes, n) | {"r": rank})


def _peers(case: Case, arrays: list[np.ndarray], report: Report) -> dict[str, Callable[[], Any]]:
    """Each returns an array in C order, with its path or plan made beforehand where it can be."""
    text, ordered = case.subscripts, np.ascontiguousarray
    path = np.einsum_path(text, *arrays, optimize=("optimal", 10**12))[0]
    calls = {"NumPy": lambda: ordered(np.einsum(text, *arrays, optimize=path))}
    if opt_einsum := report.peer("opt_einsum"):
        planned = opt_einsum.contract_expression(text, *(array.shape for array in arrays))
        calls["opt_einsum"] = lambda: ordered(planned(*arrays))
    if tblis := report.peer("pytblis"):
        options = {"optimize": path} if len(arrays) > 2 else {}
        contract = tblis.einsum if options else tblis.contract
        calls["TBLIS"] = lambda: ordered(contract(text, *arrays, **options))
    if torch := report.peer("torch"):
        tensors = [*map(torch.from_numpy, arrays)]
        calls["PyTorch"] = lambda: torch.einsum(text, *tensors).contiguous().numpy()
    return calls


def _kernel(case: Case, threads: int) -> tc.Kernel:
    *inputs, output = (",".join(term) for term in case.terms)
    product = " * ".join(f"x{n}[{term}]" for n, term in enumerate(inputs))
    return tc.compile(f"C[{output}] = {product}", target=tc.CPU(threads))


def _forced(case: Case, operands: dict[str, Any], threads: int) -> dict[str, Callable[[], Any]]:
    """The best plan of each kind of mapping that the case allows, but for the chosen one."""
    candidates, calls = choice.candidates, {}
    chosen = _kernel(case, threads).plan(operands).source

    def kind(candidate: Any) -> str:
        return "copy" if candidate.copies else notation.mapping_kind(candidate.product)

    for wanted in ("register tiles", "flattened GEMM", "strided-batched GEMM", "copy"):
        with mock.patch.multiple(
            choice,
            candidates=lambda problem, w=wanted: [c for c in candidates(problem) if kind(c) == w],
            _total=lambda candidate: candidate.nanoseconds * 1e-15,
        ):
            kernel = _kernel(case, threads)
            plan = kernel.plan(operands)
            if any("mapping" in step for step in plan.to_dict()["steps"]) and plan.source != chosen:
                calls[f"forced {wanted}"] = functools.partial(kernel, operands)
    return calls


def _race_of_the_near(
    own: dict[str, Callable[[], Any]], peers: dict[str, Callable[[], Any]], rounds: int
) -> dict[str, float]:
    """After one round, those far behind the best of their side drop out."""
    first, near = race(own | peers, 1), {"ours": own["ours"]}
    for side in (own, peers):
        best = min(map(first.__getitem__, side))
        near |= {who: call for who, call in side.items() if first[who] < _FAR_BEHIND * best}
    return first | {who: min(first[who], time) for who, time in race(near, rounds - 1).items()}


def peak_flops(threads: int) -> float:
    square = np.ones((2000, 2000))
    with threadpoolctl.threadpool_limits(threads):
        return 2 * len(square) ** 3 / race({"": lambda: square @ square}, 3)[""]


def _measure(title: str, cases: list[Case], setup: Setup, report: Report) -> dict[str, list[float]]:
    rows, rng = [], np.random.default_rng(0)
    found: dict[str, list[float]] = {"speed": [], "choice": [], "memory": []}
    peaks = {threads: peak_flops(threads) for threads in setup.threads}
    for case, threads in itertools.product(cases, setup.threads):
        arrays = [rng.random([case.extents[i] for i in term]) for term in case.terms[:-1]]
        operands, kernel = {f"x{n}": x for n, x in enumerate(arrays)}, _kernel(case, threads)
        ours, peers = functools.partial(kernel, operands), _peers(case, arrays, report)
        setting_up, forced = timed(ours), _forced(case, operands, threads)
        for module in filter(None, map(report.peer, ("torch", "pytblis"))):
            module.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads):
            expected = ours()
            for call in (*peers.values(), *forced.values()):
                assert np.allclose(call(), expected, rtol=1e-10)
            del expected
            seconds = _race_of_the_near({"ours": ours, **forced}, peers, setup.rounds)
        best, plan = min(peers, key=seconds.__getitem__), kernel.plan(operands)
        found["speed"].append(seconds[best] / seconds["ours"])
        found["choice"].append(seconds["ours"] / min(seconds[who] for who in ("ours", *forced)))
        found["memory"].append(plan.temporary_bytes / arrays[0].nbytes)
        mapping = ", ".join(step.get("mapping", "nest") for step in plan.to_dict()["steps"])
        sizes = "x".join(str(case.extents[index]) for index in sorted(case.extents))
        share = f"{case.flops / seconds['ours'] / peaks[threads]:.0%}"
        timings = [ms(seconds["ours"]), share, best, ms(seconds[best]), ms(setting_up)]
        ratios = [times(found[what][-1]) for what in ("speed", "choice")]
        rows.append([f"`{case.subscripts}`", sizes, threads, mapping, *timings, *ratios])
    heads = [
        "Contraction",
        "Extents",
        "Threads",
        "Mapping",
        "Ours, ms",
        "Of dgemm's peak",
        "Best peer",
    ]
    heads += ["Its time", "Our set-up", "Against it", "Time against the best forced mapping"]
    peak = " and ".join(f"{flops / 1e9:.0f}" for flops in peaks.values())
    note = f"Extents are in the order of the alphabet. dgemm's peak is {peak} GFLOP/s."
    report.table(title, note, heads, rows)
    report.at_most(f"{title}: time against the best forced mapping", 1.1, found["choice"])
    return found


def run_single_index(setup: Setup, report: Report) -> None:
    for n, wanted in ((32, 2), (128, 1.4)):
        found = _measure(title := f"The 36 cases at n = {n}", [*_single_index(n)], setup, report)
        report.at_least(f"{title} against the best peer", wanted, found["speed"])


def run_listed(setup: Setup, report: Report) -> None:
    if not (path := setup.data.parent / "lists" / "tccg.tsv").exists():
        report.skip("lists/tccg.tsv is not beside the --data folder")
        return
    speeds = _measure("TCCG", [*_listed(path)], setup, report)["speed"]
    report.at_least("TCCG against the best peer", 1.3, speeds)
    report.at_least("The same, in every case", 0.9, speeds, every=True)


def run_mttkrp(setup: Setup, report: Report) -> None:
    found = _measure("Dense MTTKRP", [*_mttkrps()], setup, report)
    report.at_least("Dense MTTKRP against the best peer", 1.7, found["speed"])
    report.at_most("Its temporaries against the tensor", 0.05, found["memory"])
