"""TensorLy's functions and algorithms, on our back end and on its own."""

import warnings

import numpy as np
import pytest
import sparse
import tensorly as tl
import torch
from support import random_dense
from tensorly import decomposition, regression, tenalg

import tcompiler as tc
from tcompiler.native import functions

X = random_dense(3, 4, 5) ** 2
U = [random_dense(n, 2, seed=n) for n in X.shape]
MASK = 1.0 * (np.arange(60).reshape(X.shape) % 7 > 0)
CUBE = np.einsum("ir,jr,kr->ijk", *[U[1]] * 3)
SAMPLES, Y = random_dense(40, 3, 4, 5), random_dense(40)
CORES = [random_dense(1, 2, 3, 2), random_dense(2, 3, 2, 2), random_dense(2, 2, 4, 1)]
RUN = {"n_iter_max": 4, "random_state": 0}


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """Switches the back end on, and lists the kernels that it runs."""
    calls = []

    def counted(self, *arguments, call=tc.Kernel._call):
        calls.append(self)
        return call(self, *arguments)

    monkeypatch.setattr(tc.Kernel, "_call", counted)
    tc.use_in_tensorly()
    yield calls
    tenalg.set_backend("core")


def arrays_in(result):
    if hasattr(result, "dtype"):
        return [result]
    return [array for part in result for array in arrays_in(part)] if np.iterable(result) else []


def assert_as_on_core(work, kernel_calls):
    with tenalg.backend_context("core"):
        expected = arrays_in(work())
    assert not kernel_calls
    found = arrays_in(work())
    assert kernel_calls
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert isinstance(ours, torch.Tensor) == isinstance(theirs, torch.Tensor)
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)


def test_switching():
    assert tenalg.get_backend() == "tcompiler"
    assert all(hasattr(tenalg.current_backend(), name) for name in tenalg.get_backend_dir())
    tenalg.set_backend("core")
    with tenalg.backend_context("tcompiler"), pytest.raises(tc.Error):
        tenalg.mode_dot(X, U[0], 0)
    assert tenalg.get_backend() == "core"


FUNCTIONS = {
    "mode_dot": lambda X, U: tenalg.mode_dot(X, U[1], 1, transpose=True),
    "multi_mode_dot": lambda X, U: tenalg.multi_mode_dot(X, U, skip=0, transpose=True),
    "kronecker": lambda X, U: tenalg.kronecker(U, skip_matrix=1, reverse=True),
    "khatri_rao": lambda X, U: tenalg.khatri_rao(U, weights=U[0][0], mask=X),
    "inner": lambda X, U: tenalg.inner(X, X),
    "outer": lambda X, U: tenalg.outer([U[0], X[0, 1]]),
    "batched_outer": lambda X, U: tenalg.batched_outer([X, U[0]]),
    "mttkrp": lambda X, U: tenalg.unfolding_dot_khatri_rao(X, (U[0][0], U), 1),
    "tensordot": lambda X, U: tenalg.tensordot(X, U[2], 1),
    "batched tensordot": lambda X, U: tenalg.tensordot(X, X[0], ([-1], [1]), batched_modes=(1, 0)),
}


@pytest.mark.parametrize("library", ["numpy", "pytorch"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, library, kernel_calls):
    with tl.backend_context(library):
        operands = tl.tensor(X), [*map(tl.tensor, U)]
        assert_as_on_core(lambda: FUNCTIONS[name](*operands), kernel_calls)


def test_moments():
    # TensorLy's own fails, as it misuses batched_outer.
    expected = np.einsum("na,nb,nc->abc", *[U[2]] * 3) / 5
    np.testing.assert_allclose(tenalg.higher_order_moment(U[2], 3), expected)


@pytest.mark.parametrize("name", ["multi_mode_dot", "khatri_rao", "mttkrp"])
@pytest.mark.parametrize("of_tensor", [False, True])
def test_gradients(name, of_tensor, kernel_calls):
    def gradients():
        tensor = torch.tensor(X, requires_grad=of_tensor)
        factors = [torch.tensor(each, requires_grad=not of_tensor) for each in U]
        loss = FUNCTIONS[name](tensor, factors).square().sum()
        return torch.autograd.grad(loss, tensor if of_tensor else factors[2])

    with tl.backend_context("pytorch"):
        assert_as_on_core(gradients, kernel_calls)


def test_derivatives_are_never_lost_or_stale():
    tensor, factor = torch.tensor(X), torch.tensor(U[1], requires_grad=True)
    with tl.backend_context("pytorch"):
        loss = tenalg.mode_dot(tensor, factor, 1, True).sum()
        tensor += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.no_grad():
            assert not tenalg.mode_dot(tensor, factor, 1, True).requires_grad
        with pytest.raises(tc.Error, match="keep its gradient"):
            tenalg.kronecker([factor, tensor[0].to_sparse()])
        # PyTorch warns of its own use of TorchScript.
        with torch.autograd.forward_ad.dual_level(), warnings.catch_warnings(action="ignore"):
            dual = torch.autograd.forward_ad.make_dual(tensor, tensor)
            with pytest.raises(tc.Error, match="forward-mode"):
                tenalg.inner(dual, tensor)


def test_complex_mttkrp(kernel_calls):
    factors = [each + 1j * each[::-1] for each in U]
    assert_as_on_core(lambda: FUNCTIONS["mttkrp"](X, factors), kernel_calls)


def seeded(work):
    np.random.seed(0)
    return work()


ALGORITHMS = {
    "parafac": lambda: decomposition.parafac(X, 2, normalize_factors=True, **RUN),
    "masked parafac": lambda: decomposition.parafac(X, 2, mask=MASK, init="random", **RUN),
    "non-negative parafac": lambda: decomposition.non_negative_parafac(X, 2, **RUN),
    "hals": lambda: decomposition.non_negative_parafac_hals(X, 2, **RUN),
    "tucker": lambda: decomposition.tucker(X, [2, 2, 2], **RUN),
    "partial tucker": lambda: decomposition.partial_tucker(X, [2, 2], modes=[1, 2], **RUN),
    "non-negative tucker": lambda: decomposition.non_negative_tucker(X, [2, 2, 2], **RUN),
    "power": lambda: seeded(lambda: decomposition.parafac_power_iteration(X, 1, 1)),
    "symmetric power": lambda: seeded(lambda: decomposition.symmetric_power_iteration(CUBE, 1)),
    "tt matrix": lambda: tl.tt_matrix_to_tensor(CORES),
    "cp regression": lambda: (
        regression.CPRegressor(2, verbose=0, **RUN).fit(SAMPLES, Y).predict(SAMPLES)
    ),
    "tucker regression": lambda: (
        regression.TuckerRegressor([2, 2, 2], verbose=0, **RUN).fit(SAMPLES, Y).predict(SAMPLES)
    ),
    "plsr": lambda: regression.CP_PLSR(2).fit(SAMPLES, Y).predict(SAMPLES),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithms(name, kernel_calls):
    assert_as_on_core(ALGORITHMS[name], kernel_calls)


def test_an_algorithm_on_pytorch(kernel_calls):
    with tl.backend_context("pytorch"):
        assert_as_on_core(
            lambda: decomposition.tucker(tl.tensor(X), [2, 2, 2], **RUN), kernel_calls
        )


def test_near_ranks_share_their_kernels():
    decomposition.parafac(X, 2, init="random", **RUN)
    before = len(functions._loaded)
    for rank in (1, 3, 4):
        tenalg.unfolding_dot_khatri_rao(X, tl.random.random_cp(X.shape, rank), 0)
    assert len(functions._loaded) == before


def test_sparse_results_are_of_the_operands_library():
    expected = np.einsum("ijk,jr->irk", X * MASK, U[1])
    result = tenalg.mode_dot(sparse.COO(X * MASK), U[1], 1, transpose=True)
    np.testing.assert_allclose(result.todense(), expected)
    with tl.backend_context("pytorch"):
        result = tenalg.mode_dot(tl.tensor(X * MASK).to_sparse(), tl.tensor(U[1]), 1, True)
    np.testing.assert_allclose(result.to_dense(), expected)


def test_the_mttkrp_of_tensorlys_sparse_back_end():
    weights, factors = sparse.ones(2), [*map(sparse.COO, U)]
    result = tenalg.unfolding_dot_khatri_rao(sparse.COO(X), (weights, factors), 1)
    assert isinstance(result, sparse.COO)
    np.testing.assert_allclose(result.todense(), np.einsum("ijk,ir,kr->jr", X, U[0], U[2]))


def test_a_matrix_keeps_its_weights():
    result = tenalg.unfolding_dot_khatri_rao(X[0], (U[0][0], U[1:]), 0)
    np.testing.assert_allclose(result, X[0] @ U[2] * U[0][0])


def test_another_array_library_is_refused(monkeypatch):
    monkeypatch.setattr(tl, "get_backend", lambda: "jax")
    with pytest.raises(tc.Error, match="not on jax"):
        tenalg.kronecker(U)
