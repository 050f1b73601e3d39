"""Checks for the tests of files."""

import numpy as np
import pytest

import tcompiler as tc


def entries(tensor):
    places = zip(*(column.tolist() for column in tensor.coords), strict=True)
    return dict(zip(places, tensor.values.tolist(), strict=True))


def assert_damage_is_refused_or_harmless(read, content, name, tries=150):
    """Every cut is refused. After a changed byte, nothing but a refusal may be raised."""
    for length in range(0, len(content), max(len(content) // 50, 1)):
        with pytest.raises(tc.Error):
            read(content[:length], name)
    rng = np.random.default_rng(0)
    for _ in range(tries):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.choice([0, 1, 127, 255, rng.integers(256)])
        try:
            read(bytes(damaged), name)
        except tc.Error:
            continue
