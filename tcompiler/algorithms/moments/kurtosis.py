"""Principal kurtosis vectors (Aditya and others, 2019)."""

from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.moments.programs import symmetric_result
from tcompiler.algorithms.targets import collective, own_cores
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import SymmetricTensor, from_packed, packed_of


@collective
def kurtosis_vectors(K: Any, *, target: Target | None = None) -> tuple[Array, Array]:
    """The singular values and left singular vectors of the unfolding of a fourth cumulant.

    The values fall, and column `k` of the vectors belongs to value `k`. The largest entry of each
    vector is positive. They come from the unfolding's Gram matrix, so `K` is not expanded, and
    values below 1e-7 of the largest are lost in rounding.
    """
    if isinstance(K, DistributedTensor):
        raise InvalidType("K is distributed, and kurtosis_vectors needs it whole; gather() it")
    if not isinstance(K, SymmetricTensor):
        raise InvalidType(
            f"K is a SymmetricTensor, as tcompiler.cumulant(X, 4) gives, not {type(K).__name__}"
        )
    if K.ndim != 4 or not len(K) or K.dtype.kind == "c":
        raise InvalidValue(f"K must be a real fourth cumulant, not {K!r}")
    packed = packed_of(K).astype(np.float64)
    if not np.isfinite(scale := max(packed.max(), -packed.min())):
        raise InvalidValue("K holds NaN or infinity; leave out the samples that do")
    # The squares of its entries might overflow or vanish.
    packed /= scale or 1
    operands = {"C": from_packed(packed, 4, len(K))}
    gram = symmetric_result(2, "C[a,i,j,k] * C[b,i,j,k]", operands, own_cores(target))
    squares, vectors = Team(target).agreed(np.linalg.eigh(gram.to_dense()))
    vectors = vectors[:, ::-1]
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(K))])
    return scale * np.sqrt(np.maximum(squares[::-1], 0)), vectors * signs
