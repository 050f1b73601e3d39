"""Compiled programs as users hold them: checking operands, planning, running and reporting."""
