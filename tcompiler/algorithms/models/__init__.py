"""Factored tensors, as the decompositions return them."""
