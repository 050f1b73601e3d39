"""Loops, the imperative form that back ends print, and the lowering of nests to it."""
