"""Expr, the form that says what is computed, with its checks, types and meaning."""
