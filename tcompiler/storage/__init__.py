"""Sparse tensors: their formats, arrays, conversions and statistics."""
