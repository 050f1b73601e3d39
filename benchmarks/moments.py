"""Moment tensors against BLAS on packed products, the blocked method, and opt_einsum."""

import ctypes
import functools
import itertools
import math
import multiprocessing
import operator
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import threadpoolctl
from dense import peak_flops
from timing import Report, Setup, ms, race, timed, times

import tcompiler as tc

# Gives the sums over some rows in its own layout, and where the entries at coordinates lie in it.
Sums = tuple[np.ndarray, Callable[[np.ndarray], Any]]


class Case(NamedTuple):
    rows: int
    columns: int
    order: int

    @property
    def flops(self) -> float:
        """A multiplication and an addition for each row and unique entry."""
        return 2.0 * self.rows * math.comb(self.columns + self.order - 1, self.order)


FOURTH = (Case(80_000, 50, 4), Case(1_000_000, 30, 4))
OTHERS = (Case(400_000, 60, 3), Case(40_000, 24, 5), Case(20_000, 16, 6))
LARGE = Case(10_000_000, 60, 4)
_WANTED = {"packed": 2, "blocked": 4, "opt_einsum": 10}
_TILES, _BLOCKS = (256, 1024, 128, 2048), (2, 3, 4, 5, 6, 8, 10, 15)
_TUNING_ROWS, _EINSUM_BYTES = 4096, 1e9
_QUICK_SECONDS, _SLOW_SECONDS = 1.5, 5


@numba.njit(nogil=True, fastmath=True)
def _products(tile, tuples, out):
    """The products of tuples of a transposed tile's rows."""
    for k in range(len(tuples)):
        row, first, last = out[k], tile[tuples[k, 0]], tile[tuples[k, -1]]
        if tuples.shape[1] == 1:
            for n in range(len(row)):
                row[n] = first[n]
        elif tuples.shape[1] == 2:
            for n in range(len(row)):
                row[n] = first[n] * last[n]
        else:
            middle = tile[tuples[k, 1]]
            for n in range(len(row)):
                row[n] = first[n] * middle[n] * last[n]


@functools.cache
def _unique(extent: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted tuples, and the number of each."""
    tuples = np.array([*itertools.combinations_with_replacement(range(extent), length)])
    numbers = np.zeros((extent,) * length, int)
    numbers[*tuples.T] = range(len(tuples))
    return tuples, numbers


@functools.cache
def _in_block(size: int, length: int) -> np.ndarray:
    return np.array([*np.ndindex((size,) * length)])


@functools.cache
def _blas(name: str, arguments: int) -> Any:
    """SciPy's BLAS as a C function, which unlike its Python wrapper releases the GIL."""
    address = numba.extending.get_cython_function_address("scipy.linalg.cython_blas", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


@numba.njit(nogil=True)
def _add_product(gemm, syrk, left, right, total, is_square):
    """`total += left @ right.T`; if they are the same, only its upper triangle."""
    letters, one = np.array([ord("T"), ord("N"), ord("L")], np.uint8), np.ones(1)
    sizes = np.array([len(right), len(left), left.shape[1]], np.int32)
    t, n, lower = letters[0:].ctypes, letters[1:].ctypes, letters[2:].ctypes
    wide, high, deep = sizes[0:].ctypes, sizes[1:].ctypes, sizes[2:].ctypes
    a, b, c, unit = right.ctypes, left.ctypes, total.ctypes, one.ctypes
    if is_square:
        syrk(lower, t, wide, deep, unit, a, deep, unit, c, wide)
    else:
        gemm(t, n, wide, high, deep, unit, a, deep, b, deep, unit, c, wide)


def _tiles(X: np.ndarray, rows: int, columns: int) -> Iterator[np.ndarray]:
    """Transposed tiles in one buffer, padded with zeros."""
    tile = np.zeros((columns, rows))
    for start in range(0, len(X), rows):
        part = X[start : start + rows]
        tile[: X.shape[1], : len(part)] = part.T
        tile[:, len(part) :] = 0
        yield tile


def packed(X: np.ndarray, order: int, rows: int) -> Sums:
    """The products of unique tuples of columns, then `syrk`, or for an odd order `gemm`."""
    half, columns = order // 2, X.shape[1]
    (low, low_at), (high, high_at) = _unique(columns, half), _unique(columns, order - half)
    left, total = np.empty((len(low), rows)), np.zeros((len(low), len(high)))
    right = np.empty((len(high), rows)) if order % 2 else left
    for tile in _tiles(X, rows, columns):
        _products(tile, low, left)
        if right is not left:
            _products(tile, high, right)
        _add_product(_blas("dgemm", 13), _blas("dsyrk", 10), left, right, total, right is left)
    return total, lambda at: (low_at[*at[:half]], high_at[*at[half:]])


@numba.njit(nogil=True)
def _add_blocks(gemm, syrk, tile, blocks, low, high, left, right, total):
    half, last = low.shape[1], blocks[0] - 1
    for number, starts in enumerate(blocks):
        if (starts[:half] != last[:half]).any():
            _products(tile, low + starts[:half], left)
        _products(tile, high + starts[half:], right)
        _add_product(gemm, syrk, left, right, total[number], False)
        last = starts


def blocked(X: np.ndarray, order: int, rows: int, size: int) -> Sums:
    """Li, Kolla and Phipps: two Khatri-Rao products and a GEMM for each unique block."""
    half, count = order // 2, -(-X.shape[1] // size)
    blocks, block_at = _unique(count, order)
    low, high = _in_block(size, half), _in_block(size, order - half)
    left, right = np.empty((len(low), rows)), np.empty((len(high), rows))
    total, blas = (
        np.zeros((len(blocks), len(low), len(high))),
        (_blas("dgemm", 13), _blas("dsyrk", 10)),
    )
    for tile in _tiles(X, rows, count * size):
        _add_blocks(*blas, tile, blocks * size, low, high, left, right, total)
    return total.reshape(-1, *[size] * order), lambda at: (block_at[*at // size], *at % size)


def by_einsum(opt_einsum: Any, X: np.ndarray, order: int, rows: int) -> Sums:
    """With the path that balances the two Khatri-Rao products, which its own search can miss."""
    text = ",".join(f"n{index}" for index in "abcdef"[:order]) + "->" + "abcdef"[:order]
    path = [(0, 2) if (order, step) == (6, 2) else (0, 1) for step in range(order - 1)]
    parts = (X[start : start + rows] for start in range(0, len(X), rows))
    products = (opt_einsum.contract(text, *[part] * order, optimize=path) for part in parts)
    return functools.reduce(operator.iadd, products), tuple


def _threaded(
    method: Callable[[np.ndarray], Sums], workers: int, threads: int, X: np.ndarray
) -> Sums:
    """Each worker takes a share of the rows, and BLAS has the threads that are left."""
    with _controller().limit(limits=threads // workers), ThreadPoolExecutor(workers) as pool:
        totals, places = zip(*pool.map(method, np.array_split(X, workers)), strict=True)
    return functools.reduce(operator.iadd, totals), places[0]


@functools.cache
def _controller() -> threadpoolctl.ThreadpoolController:
    _blas("dgemm", 13)
    return threadpoolctl.ThreadpoolController()


def _peers(case: Case, X: np.ndarray, threads: int, report: Report) -> dict[str, tuple[str, Any]]:
    """Each peer at the settings that are fastest on the first rows, and those settings."""
    order, columns, trial = case.order, case.columns, X[: _TUNING_ROWS * threads]

    def best(methods: dict[str, Any], splits: set[int]) -> tuple[str, Any]:
        calls = {
            name + ", threads by rows" * (workers > 1): functools.partial(
                _threaded, method, workers, threads
            )
            for (name, method), workers in itertools.product(methods.items(), splits)
        }
        # Fills each method's tables, so that they are not timed.
        for method in methods.values():
            method(X[:0])
        seconds = {name: timed(functools.partial(call, trial)) for name, call in calls.items()}
        close = sorted(seconds, key=seconds.__getitem__)[:3]
        name = min(close, key=lambda n: min(seconds[n], timed(functools.partial(calls[n], trial))))
        return name, functools.partial(calls[name], X)

    def tiled(method: Any, sizes: Any, label: str = "", **options: int) -> dict[str, Any]:
        return {
            f"{label}{rows} rows": functools.partial(method, order=order, rows=rows, **options)
            for rows in sizes
        }

    # Compiles them.
    packed(X[:8], order, 8), blocked(X[:8], order, 8, 2)
    work = {
        size: math.comb(-(-columns // size) + order - 1, order) * size**order for size in _BLOCKS
    }
    blocks: dict[str, Any] = {}
    for size in (size for size in _BLOCKS if work[size] <= 3 * work[2]):
        blocks |= tiled(blocked, _TILES[:2], f"blocks of {size}, ", size=size)
    peers = {
        "packed": best(tiled(packed, _TILES), {1, threads}),
        "blocked": best(blocks, {threads}),
    }
    if opt_einsum := report.peer("opt_einsum"):
        rows = min(int(_EINSUM_BYTES / 16 / columns ** (order - order // 2)), case.rows)
        method = functools.partial(by_einsum, opt_einsum, order=order, rows=rows)
        peers["opt_einsum"] = f"{rows:,} rows", functools.partial(_threaded, method, 1, threads, X)
    return peers


def _samples(rows: int, columns: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((rows, columns))


def _entries(case: Case) -> np.ndarray:
    """Sorted coordinates to check, with a row for each mode."""
    return np.sort(np.random.default_rng(0).integers(case.columns, size=(case.order, 2000)), 0)


def _check_centred(found: tc.SymmetricTensor, X: np.ndarray, at: np.ndarray) -> None:
    """With the diagonal, as most central moments of independent columns are nearly zero."""
    at = np.hstack([at[:, ::50], np.tile(np.arange(X.shape[1]), (len(at), 1))])
    columns = np.ascontiguousarray((X - X.mean(0)).T)
    # NumPy adds up rows one by one, which leaves 1e-14 of the mean.
    columns -= columns.mean(1, keepdims=True)
    expected = [functools.reduce(operator.mul, (columns[i] for i in to)).mean() for to in at.T]
    assert np.allclose(found[*at], expected, rtol=1e-10, atol=1e-15), "centred"


def _measure(
    title: str, cases: tuple[Case, ...], setup: Setup, report: Report
) -> dict[str, list[float]]:
    rows, settings, speeds = [], [], {name: [] for name in _WANTED}
    peaks = {threads: peak_flops(threads) for threads in setup.threads}
    for case, threads in itertools.product(cases, setup.threads):
        X, at = _samples(case.rows, case.columns), _entries(case)
        ours = functools.partial(tc.moment, X, case.order, target=tc.CPU(threads))
        first, expected = timed(ours), ours()[*at]
        peers, seconds = _peers(case, X, threads, report), {}
        for name, (_, call) in peers.items():
            results: list[Sums] = []
            seconds[name] = timed(lambda call=call, results=results: results.append(call()))
            total, places = results.pop()
            assert np.allclose(total[places(at)] / case.rows, expected, rtol=1e-10, atol=0), name
            if _QUICK_SECONDS <= seconds[name] < _SLOW_SECONDS:
                seconds[name] = min(seconds[name], timed(call))
        quick = {name: call for name, (_, call) in peers.items() if seconds[name] < _QUICK_SECONDS}
        centred = functools.partial(ours, center=True)
        _check_centred(centred(), X, at)
        seconds |= race({"ours": ours, "centred": centred, **quick}, setup.rounds)
        share = f"{case.flops / seconds['ours'] / peaks[threads]:.0%}"
        label = [case.order, f"{case.rows:,} x {case.columns}", threads]
        rows.append([*label, ms(seconds["ours"]), share, ms(seconds["centred"])])
        rows[-1].append(ms(max(first - seconds["ours"], 0)))
        for name in _WANTED:
            if name in peers:
                speeds[name].append(seconds[name] / seconds["ours"])
            rows[-1].append(
                f"{ms(seconds[name])} ({times(speeds[name][-1])})" if name in peers else "-"
            )
        settings.append([*label, *(peers.get(name, "-")[0] for name in _WANTED)])
    heads, names = ["Order", "Samples", "Threads"], ["Packed", "Blocked", "opt_einsum"]
    peak = " and ".join(f"{flops / 1e9:.0f}" for flops in peaks.values())
    note = (
        f"Times are in ms. dgemm's peak is {peak} GFLOP/s, and our share of it counts only the "
        f"unique entries. A peer that takes over {_QUICK_SECONDS} s is timed twice, and over "
        f"{_SLOW_SECONDS} s once."
    )
    ours_heads = ["Ours", "Of dgemm's peak", "Ours, centred", "Our set-up"]
    report.table(title, note, [*heads, *ours_heads, *names], rows)
    note = "The rows are those of a tile. opt_einsum gets as many as keep its products near 1 GB."
    report.table(f"{title}: the peers' settings", note, [*heads, *names], settings)
    return speeds


def _judge(title: str, cases: tuple[Case, ...], setup: Setup, report: Report) -> None:
    for name, speeds in _measure(title, cases, setup, report).items():
        peer = name if name == "opt_einsum" else f"the {name} method"
        report.at_least(f"{title} against {peer}", _WANTED[name], speeds, every=cases is FOURTH)


run = functools.partial(_judge, "The fourth moment", FOURTH)
run_orders = functools.partial(_judge, "Orders 3, 5 and 6", OTHERS)


def _private_bytes() -> int:
    """Resident memory, without the pages of mapped files, which the system can drop."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10


def _watched(call: Callable[[], Any]) -> tuple[Any, float, int]:
    """The result, the time, and the most that private memory grew."""
    readings, done = [_private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(_private_bytes())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            start, result = time.perf_counter(), call()
            seconds = time.perf_counter() - start
        finally:
            done.set()
    return result, seconds, max(*readings, _private_bytes()) - readings[0]


def _large_call(path: Path, threads: int, at: np.ndarray) -> tuple[np.ndarray, float, int]:
    """In a new process, so that no freed memory is reused."""
    X = np.load(path, mmap_mode="r")
    found, seconds, grown = _watched(lambda: tc.moment(X, LARGE.order, target=tc.CPU(threads)))
    return found[*at], seconds, grown - found.nbytes


def run_large(setup: Setup, report: Report) -> None:
    if not Path("/proc/self/status").exists():
        report.skip("memory is measured through /proc")
        return
    case, threads, at, step = LARGE, max(setup.threads), _entries(LARGE)[:, ::100], 100_000
    expected = np.zeros(at.shape[1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "X.npy")
        X = np.lib.format.open_memmap(path, "w+", shape=(case.rows, case.columns))
        for start in range(0, case.rows, step):
            X[start : start + step] = part = _samples(
                min(step, case.rows - start), case.columns, start
            )
            expected += part[:, at].prod(axis=1).sum(axis=0) / case.rows
        X.flush()
        # Fills the cache of compiled kernels.
        tc.moment(X[: 2 * step], case.order, target=tc.CPU(threads))
        del X
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found, seconds, grown = pool.submit(_large_call, path, threads, at).result()
    assert np.allclose(found, expected, rtol=1e-10, atol=0)
    share = f"{case.flops / seconds / peak_flops(threads):.0%}"
    report.table(
        "The fourth moment of a mapped file",
        "One call in a new process. Memory is its peak, beyond the file and the result.",
        ["Samples", "Threads", "Seconds", "Of dgemm's peak", "Memory, MB"],
        [
            [
                f"{case.rows:,} x {case.columns}",
                threads,
                f"{seconds:.1f}",
                share,
                f"{grown / 1e6:.0f}",
            ]
        ],
    )
    report.at_most("Its memory against 200 MB", 1, [max(grown, 1) / 200e6])
