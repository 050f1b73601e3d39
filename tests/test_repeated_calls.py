"""A repeated call takes a shortcut to one native script, and is no less safe for it."""

import gc
import multiprocessing
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support import MTTKRP, arbitrary_planner, dense, random_dense, random_sparse

import tcompiler as tc
from tcompiler.backends.cpu.execute import Executable
from tcompiler.kernel import on_cpu, shortcuts
from tcompiler.native import adding, pool, recycling, script
from tcompiler.native.memory import address, allocate
from tcompiler.storage.elements import ELEMENT_TYPES
from tcompiler.storage.tensor import copies_of

PRODUCT = "C[i,k] = A[i,j] * B[j,k]"
CHAIN = "T[i,k] = A[i,j] * B[j,k]; U[i,k] = tanh(T[i,k] / 99); V[i,l] = U[i,k] * U[l,k]"
A, B = random_dense(4, 4), random_dense(4, 4, seed=1)


def by_shortcut(call):
    """What a call gives once it is a repeated one, which neither plans nor runs step by step."""
    call(), call()
    with (
        mock.patch.object(on_cpu.OnCPU, "_entry", side_effect=AssertionError),
        mock.patch.object(Executable, "run", side_effect=AssertionError),
    ):
        return call()


def bits(results):
    results = results if isinstance(results, tuple) else [results]
    return [(result.dtype, result.shape, result.tobytes()) for result in results]


def starting_at(array, offset):
    """A copy that starts so many bytes into a cache line."""
    room = allocate((array.nbytes + offset,), np.dtype(np.uint8), "a test")
    moved = np.ndarray(array.shape, array.dtype, room, offset)
    moved[...] = array
    return moved


@pytest.fixture(params=["kernel", "mapping", "evaluate", "einsum"])
def product(request):
    """A matrix product that has its shortcuts for `A` and `B`, with and without `out`."""
    kernel = tc.compile(PRODUCT)
    call = {
        "kernel": lambda a, b, out=None: kernel(B=b, A=a, out=out),
        "mapping": lambda a, b, out=None: kernel({"A": a}, B=b, out=out),
        "evaluate": lambda a, b, out=None: tc.evaluate(PRODUCT, A=a, B=b, out=out),
        "einsum": lambda a, b, out=None: tc.einsum("ij,jk", a, b, out=out),
    }[request.param]
    np.testing.assert_allclose(by_shortcut(lambda: call(A, B)), A @ B)
    np.testing.assert_allclose(by_shortcut(lambda: call(A, B, np.empty((4, 4)))), A @ B)
    return call


def test_each_call_reads_its_own_operands_into_a_new_result(product):
    first, second = product(B, A), product(A, A)
    np.testing.assert_allclose([first, second], [B @ A, A @ A])


def test_operands_that_differ_in_one_respect(product):
    class Subclass(np.ndarray):
        pass

    swapped, unaligned = A.astype(A.dtype.newbyteorder()), starting_at(A, 1)
    others = [A.T, A[::-1], A[:3], A.view(np.int64), swapped, unaligned, A.view(Subclass)]
    for other in [*others, A.tolist(), np.broadcast_to(A[0], (4, 4))] * 3:
        result = product(other, B)
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, np.asarray(other) @ B)
    for refused in [np.ma.masked_array(A), A[:, :3], A.astype(object), None, tc.Spec((4, 4))] * 2:
        with pytest.raises(tc.Error):
            product(refused, B)


def test_an_operand_that_is_changed_in_place(product):
    changing = A.copy()
    product(changing, B)
    changing.resize((2, 8))
    with pytest.raises(tc.Error):
        product(changing, B)


def test_out_is_checked_in_every_call(product):
    read_only = np.zeros((4, 4))
    read_only.flags.writeable = False
    for refused in [read_only, np.zeros((4, 3)), np.zeros((4, 4), np.int64), [[0.0] * 4] * 4] * 2:
        with pytest.raises(tc.Error):
            product(A, B, refused)
        assert not np.any(refused)
    for _ in range(3):
        swapped = np.empty((4, 4), A.dtype.newbyteorder())
        for out in (np.empty((4, 4)).T, np.empty((4, 4), complex), starting_at(A, 1), swapped):
            assert product(A, B, out) is out
            np.testing.assert_allclose(out, A @ B)
        both = np.concatenate([B, A])
        np.testing.assert_allclose(product(A, both[:4], both[1:5]), A @ B)


def test_names_are_checked_in_every_call():
    kernel = tc.compile(PRODUCT)
    by_shortcut(lambda: kernel(A=A, B=B))
    np.testing.assert_allclose(by_shortcut(lambda: kernel(B=A, A=B)), B @ A)
    for positional, named in [
        ((), {"A": A, "b": B}),
        ((), {"A": A, "B": B, "C": B}),
        (({"A": A},), {"A": A, "B": B}),
        (({"A": A}, {}), {"B": B}),
        ((A,), {"A": A, "B": B}),
    ]:
        with pytest.raises(tc.Error):
            kernel(*positional, **named)


def test_numbers_and_index_operands_are_checked_in_every_call():
    kernel, x = tc.compile("y[s] = a * x[I[s]] + size(s)"), np.arange(4, dtype=np.int8)
    for a in (2, 3, 0.5, 1j):
        index = np.array([3, 0, 1])
        result = by_shortcut(lambda a=a, index=index: kernel(a=a, x=x, I=index))
        np.testing.assert_array_equal(result, a * x[index] + 3, strict=True)
    for a, last, cause in [(2, 4, "out of range"), (200, 1, "int8"), (10**400, 1, "too large")]:
        with pytest.raises(tc.Error, match=cause):
            kernel(a=a, x=x, I=np.array([3, 0, last]))


def test_options_of_einsum_are_checked_in_every_call():
    for options in [{}, {"dtype": np.float64}, {"dtype": complex}, {"order": "F"}]:
        got = by_shortcut(lambda options=options: tc.einsum("ij,jk", A, B, **options))
        expected = np.einsum("ij,jk", A, B, **options)
        np.testing.assert_allclose(got, expected, strict=True)
        assert got.strides == expected.strides
    for options in [{"optimize": 0}, {"order": ["K"]}, {"target": 1}, {"dtype": np.float32}]:
        with pytest.raises(tc.Error):
            tc.einsum("ij,jk", A, B, **options)


def test_lists_of_labels_are_checked_in_every_call():
    np.testing.assert_allclose(by_shortcut(lambda: tc.einsum(A, [0, 1], B, [1, 2])), A @ B)
    np.testing.assert_allclose(by_shortcut(lambda: tc.einsum(A, [0, 1], [1])), A.sum(0))
    np.testing.assert_allclose(by_shortcut(lambda: tc.einsum(A, [0, 1], B[0], [1])), A @ B[0])
    with pytest.raises(tc.Error):
        tc.einsum(A, [0, 1.0], B, [1, 2])


@pytest.mark.parametrize("subscripts", ["ij->ji", "ii->i"])
def test_a_repeated_view_is_as_writeable_as_its_operand(subscripts):
    for array in [A.copy(), A.copy().T, A.copy()[::-1], A.copy()[:0, :0]] * 2:
        for writeable in (True, False):
            array.flags.writeable = writeable
            view = tc.einsum(subscripts, array)
            np.testing.assert_array_equal(view, np.einsum(subscripts, array))
            assert (view.flags.writeable, address(view)) == (writeable, address(array))


def test_a_change_of_cores_is_followed():
    kernel, x = tc.compile("s = x[i] * x[i]"), random_dense(500_000)
    for cores in (1, 3, 1):
        with (
            mock.patch.object(on_cpu, "usable_cores", return_value=cores),
            mock.patch.object(shortcuts, "usable_cores", return_value=cores),
        ):
            assert bits(kernel(x=x)) == bits(kernel.profile(x=x).result)
    assert len(kernel._calls._entries) == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("source", [CHAIN, "s = A[i,j] * B[j,i]; d[j,j] = A[i,j] * B[j,k]"])
def test_any_plan_gives_the_bits_that_it_gives_step_by_step(source, seed):
    kernel, a, b = tc.compile(source, target=tc.CPU(3)), random_dense(24, 16), random_dense(16, 24)
    with arbitrary_planner(seed):
        for offset in (0, 8):
            operands = {"A": starting_at(a, offset), "B": starting_at(b, offset)}
            got = by_shortcut(lambda operands=operands: kernel(operands))
            assert bits(got) == bits(kernel.profile(operands).result)


@pytest.mark.parametrize("result", ["M[i,r]", "M[r,i]", "M[k,r]"])
def test_a_sparse_operand_with_a_heavy_slice(result):
    X = random_sparse((50, 300, 300), 40_000)
    rows = np.where(np.arange(X.nnz) % 2, X.coords[0], 20)
    kernel = tc.compile(MTTKRP.replace("M[i,r]", result), target=tc.CPU(3))
    for values in (X.values, -X.values):
        operands = {"X": tc.sparse([rows, *X.coords[1:]], values, X.shape)}
        for offset in (0, 8):
            operands |= dict.fromkeys("BC", starting_at(random_dense(300, 16), offset))
            got = by_shortcut(lambda operands=operands: kernel(operands))
            assert bits(got) == bits(kernel.profile(operands).result)


def test_absence_passes_through_a_dense_temporary():
    kernel = tc.compile("t[i] = X[i,j] * x[j]; y[i] = t[i] * w[i] + 1; s = t[i] * w[i]")
    X, w = tc.sparse(([0, 0, 2], [0, 1, 1]), [1.0, 2.0, 3.0]), np.array([1, np.inf, 2])
    tensors = kernel.plan(X=X, x=np.ones(2), w=w)._plan.tensors
    assert any(tensor.mask is not None for tensor in tensors.values())
    results = by_shortcut(lambda: kernel(X=X, x=np.ones(2), w=w))
    assert (results["y"].tolist(), results["s"]) == ([4, 1, 7], 9)


def test_a_script_keeps_no_sparse_tensor_alive_and_outlives_a_dropped_copy():
    kernel = tc.compile("y[i] = X[i,j] * x[j]", formats={"X": "csc"})
    X, x = random_sparse((30, 30), 200, format="csr"), random_dense(30)
    expected = by_shortcut(lambda: kernel(X=X, x=x))  # noqa: F821
    primary, copy = map(weakref.ref, copies_of(X).layouts())
    copies_of(X)._kept.clear()
    assert copy() is None
    assert bits(kernel(X=X, x=x)) == bits(expected)
    assert bits(by_shortcut(lambda: kernel(X=X, x=x))) == bits(expected)  # noqa: F821
    del X
    gc.collect()
    assert primary() is None


@pytest.mark.parametrize("dtype", ELEMENT_TYPES.values(), ids=str)
def test_private_copies_are_added_as_numpy_adds(dtype):
    sums, terms = (np.random.default_rng(0).integers(3, size=(2, 80)) * 63).astype(dtype)
    for count in (0, 1, 64, 75):
        expected = np.concatenate([sums[:count] + terms[:count], sums[count:]])
        frame = np.array([[0, address(sums), address(terms), count * dtype.itemsize]])
        pool.run(adding.adder(dtype), frame, 1)
        np.testing.assert_array_equal(sums, expected, strict=True)


_chain = tc.compile(CHAIN, target=tc.CPU(2))


def chain_is_right(seed):
    a, b = random_dense(96, 64, seed=seed), random_dense(64, 96, seed=seed)
    # Not with `@`: OpenBLAS hangs if a fork finds its own threads at work.
    first, u = _chain(A=a, B=b), np.tanh(np.einsum("ik,kj", a, b) / 99)
    np.testing.assert_allclose(first, np.einsum("ik,jk", u, u))
    return all(np.array_equal(_chain(A=a, B=b), first) for _ in range(40))


def test_concurrent_callers_share_no_arena_and_few_stay_idle():
    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(chain_is_right, range(8)))
    assert len({id(arena) for arena in script._idle}) == len(script._idle) <= script.KEPT_ARENAS


def test_a_call_made_in_the_middle_of_another():
    """As a signal handler or a finaliser might, when the arena is taken."""
    wake, inner = pool.Pool.wake, []

    def interrupted(self, helpers):
        with mock.patch.object(pool.Pool, "wake", wake):
            inner.append(chain_is_right(1))
        wake(self, helpers)

    # Large enough that each product is shared out, however wide the registers.
    a, b = random_dense(256, 128), random_dense(128, 256)
    with mock.patch.object(script, "_LEG_SECONDS", 0):
        kernel = tc.compile(CHAIN, target=tc.CPU(2))
        expected = kernel(A=a, B=b)
    with mock.patch.object(pool.Pool, "wake", interrupted):
        assert bits(kernel(A=a, B=b)) == bits(expected)
    assert len(inner) > 1
    assert all(inner)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_is_in_a_script():
    assert chain_is_right(0)
    with ThreadPoolExecutor(1) as caller:
        busy = caller.map(chain_is_right, range(10))
        with multiprocessing.get_context("fork").Pool(2) as children:
            assert all(children.map_async(chain_is_right, [1, 2]).get(200))
        assert all(busy)


def test_a_result_is_reused_only_when_no_view_of_it_is_left():
    kernel, x = tc.compile("Y[i,j] = a * x[i] * x[j]"), np.ones(100)
    views = [kernel(a=a, x=x).T[3:][0] for a in range(3 * recycling.MOST_RECENT)]
    assert [set(view) for view in views] == [{a} for a in range(len(views))]
    assert len(recycling._recent) <= recycling.MOST_RECENT
    place = address(kernel(a=1, x=x))
    assert (address(kernel(a=2, x=x)), place % 64) == (place, 0)


def test_ready_made_operations_take_the_shortcut():
    X = random_sparse((4, 4, 4), 30)
    for tensor in (X, X.to_dense(), random_sparse((4, 4, 4), 30, seed=1)):
        got = by_shortcut(lambda tensor=tensor: tc.mttkrp(tensor, [None, A, B], 0))
        np.testing.assert_allclose(got, np.einsum("ijk,jr,kr->ir", dense(tensor), A, B))


def test_memory_stays_bounded():
    kernel = tc.compile("T[i] = x[i] + 1; m = max[i](T[i]); s = sum[i](T[i] / m)")
    x = np.ones(script.LARGEST_KEPT_ARENA // 8 + 1)
    assert by_shortcut(lambda: kernel(x=x)) == len(x)
    assert all(len(arena) <= script.LARGEST_KEPT_ARENA for arena in script._idle)
    by_shortcut(lambda: tc.einsum("ij,jk", A, B))
    tracemalloc.start()
    for _ in range(2000):
        tc.einsum("ij,jk", A, B)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 10_000
