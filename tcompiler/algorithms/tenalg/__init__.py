"""Tensor operations with TensorLy's names and conventions, and a back end for TensorLy itself."""
