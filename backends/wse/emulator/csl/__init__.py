"""A compiler from CSL to the image that the emulator runs.

One evaluator serves compile time and run time. What it can work out is a `Known` value; for the
rest it writes Python. It takes all the PEs of one file at once, with a `Varying` number where their
params differ, and parts them only where such a number decides a type or a branch.
"""

from tcompiler.backends.wse.emulator.csl.compiler import compile_layout

__all__ = ["compile_layout"]
