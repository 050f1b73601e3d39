"""The bounds check of `make test-bounds` passes sound kernels, and catches one that strays."""

from unittest import mock

import pytest
from checked_bounds import checked_bounds
from support import MTTKRP, assert_matches_reference, random_dense, random_sparse

import tcompiler as tc
from tcompiler.backends.cpu import execute


def test_a_sound_kernel_passes():
    operands = {"X": random_sparse((5, 6, 7), 40), "B": random_dense(6, 3), "C": random_dense(7, 3)}
    with checked_bounds():
        assert_matches_reference(MTTKRP, operands)


@pytest.mark.parametrize("index", [-1, 4])
def test_one_element_past_either_end_is_caught(index):
    gather = tc.compile("y[s] = x[I[s]]")
    with (
        checked_bounds(),
        mock.patch.object(execute, "check_range"),
        pytest.raises(AssertionError, match="out of bounds"),
    ):
        gather(x=random_dense(4), I=tc.asarray([0, index]))
