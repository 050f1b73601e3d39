"""Tensor operations with TensorLy's names and conventions.

`inner`, `outer` and `vectorize` are here alone, as NumPy gives those names other meanings.
"""

from tcompiler.algorithms.tenalg.contractions import inner, mode_dot, multi_mode_dot
from tcompiler.algorithms.tenalg.products import hadamard, khatri_rao, kronecker, outer
from tcompiler.algorithms.tenalg.proximal import procrustes, soft_thresholding, svd_thresholding
from tcompiler.algorithms.tenalg.reshaping import fold, unfold, vectorize

__all__ = [
    "fold",
    "hadamard",
    "inner",
    "khatri_rao",
    "kronecker",
    "mode_dot",
    "multi_mode_dot",
    "outer",
    "procrustes",
    "soft_thresholding",
    "svd_thresholding",
    "unfold",
    "vectorize",
]
