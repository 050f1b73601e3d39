"""Contract a matrix with each mode of a dense tensor, and see how each product is mapped.

A library that only has GEMM must copy the tensor into another order for the last two.
"""

import numpy as np

import tcompiler as tc

rng = np.random.default_rng(0)
A, B = rng.random((48, 48)), rng.random((48, 48, 48))

for result, matrix, tensor in (("mnp", "mk", "knp"), ("mnp", "nk", "mkp"), ("pnm", "kn", "mkp")):
    source = f"C[{','.join(result)}] = A[{','.join(matrix)}] * B[{','.join(tensor)}]"
    kernel = tc.compile(source)
    expected = np.einsum(f"{matrix},{tensor}->{result}", A, B)
    np.testing.assert_allclose(kernel(A=A, B=B), expected)
    print(source, kernel.plan(A=A, B=B), sep="\n")
