"""Generalized CP: a CP model under any elementwise loss."""
