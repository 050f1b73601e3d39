"""Kernels as PyTorch functions, against PyTorch's own derivatives and its numerical checks."""

import pickle
import warnings

import numpy as np
import pytest
from support import MTTKRP, random_sparse

import tcompiler as tc

torch = pytest.importorskip("torch")


def leaf(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


def check(source, second=True, **operands):
    function = tc.torch_function(source)
    names = [name for name, value in operands.items() if getattr(value, "requires_grad", False)]
    tensors = [operands[name] for name in names]

    def positional(*values):
        results = function(operands | dict(zip(names, values, strict=True)))
        return tuple(results) if isinstance(results, tuple) else results

    assert torch.autograd.gradcheck(positional, tensors)
    assert not second or torch.autograd.gradgradcheck(positional, tensors)


def test_a_sparse_constant():
    check(MTTKRP, X=random_sparse((3, 4, 5), 20), B=leaf(4, 2), C=leaf(5, 2), second=False)


def test_several_results_and_second_derivatives():
    source = "y[s] = tanh(x[I[s]]) * c; z = x[i] * x[i] / size(i); n[s] = I[s] + 1"
    check(source, x=leaf(3), I=torch.tensor([2, 0, 2]), c=1.5)


def test_second_derivatives_at_zeros():
    x = torch.tensor([[0.0, 2, 3], [0, 0, 3], [0, 0, 0], [1, 2, 3]], dtype=torch.float64)
    check("p[i] = prod[j](x[i,j])", x=x.requires_grad_())


def test_complex_tensors():
    z = leaf(3, dtype=torch.complex128)
    check("y[i] = conj(z[i]) * sign(z[i]) * x[i] + imag(z[i]^2)", z=z, x=leaf(3), second=False)


def test_only_the_gradients_that_are_needed_are_computed():
    function = tc.torch_function(tc.compile("C[i,k] = A[i,j] * B[j,k]"))
    A, B = leaf(3, 4, dtype=torch.float32), leaf(4, 2, dtype=torch.float32).detach()
    function(A=A, B=B).square().sum().backward()
    torch.testing.assert_close(A.grad, 2 * (A @ B) @ B.T)
    ((backward, _),) = function._backward.values()
    assert backward.kernel.source.splitlines()[1:] == [
        "dA[i,j] like A = sum[k](C_seed[i,k] * B[j,k])"
    ]
    torch.testing.assert_close(pickle.loads(pickle.dumps(function))(A=A, B=B), A @ B)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_operand_has_a_gradient_on_its_entries(layout):
    full = torch.tensor([[1.0, 0, 2], [0, 0, 3]], dtype=torch.float64)
    with warnings.catch_warnings(action="ignore"):
        A, x = full.to_sparse(layout=layout).requires_grad_(), leaf(3)
        y = tc.torch_function("y[i] = A[i,j] * x[j]")(A=A, x=x)
        dA, dx = torch.autograd.grad(y.square().sum(), [A, x])
    assert dA.layout == layout
    torch.testing.assert_close(dA.to_dense(), 2 * torch.outer(y, x) * (full != 0))
    torch.testing.assert_close(dx, 2 * y @ full)


def test_a_sparse_result():
    X, v = random_sparse((3, 4), 6), leaf(4)
    Y = tc.torch_function("Y[i,j] = X[i,j] * v[j]")(X=X, v=v)
    assert Y.is_sparse
    Y.values().sum().backward()
    np.testing.assert_allclose(v.grad, X.to_dense().sum(0))


def test_a_changed_operand_is_noticed():
    x = leaf(3) * 1
    y = tc.torch_function("y = x[i] * x[i]")(x=x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


@pytest.mark.parametrize(
    ("operand", "words"),
    [
        (torch.ones(3, device="meta"), "operand x.*device meta"),
        (torch.ones(3, dtype=torch.bfloat16), "operand x.*bfloat16"),
        (torch.ones(3, dtype=torch.float16), "operand x.*float16"),
        (torch.ones(3, 3), "2 modes"),
    ],
)
def test_refused_operands(operand, words):
    with pytest.raises(tc.Error, match=words):
        tc.torch_function("y = x[i] * x[i]")(x=operand)


def test_refused_kernels():
    with pytest.raises(tc.Error, match="a Kernel or a program"):
        tc.torch_function(len)
    with pytest.raises(tc.Error, match="no symmetric"):
        tc.torch_function(tc.compile("G[a,b] = x[a] * x[b]", formats={"G": "symmetric"}))
