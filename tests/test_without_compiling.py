"""NumPy's ways to sort, check and expand, for a process that only loads kernels."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import random_dense, random_sparse

import tcompiler as tc
from tcompiler.storage import packing, sorting
from tcompiler.storage.foreign import indices

few_integers = st.lists(st.integers(-1, 5), max_size=6).map(lambda n: np.array(n, np.int32))


def both_ways(module, work):
    outcomes = []
    for is_native in (True, False):
        with mock.patch.object(module, "repays_loading", return_value=is_native):
            try:
                outcomes.append(work())
            except tc.Error as error:
                outcomes.append(str(error))
    np.testing.assert_equal(*outcomes)


@pytest.mark.parametrize("shape", [(5, 7, 3), (70_000, 2, 10**15)])
def test_sorting(shape):
    both_ways(sorting, lambda: random_sparse(shape, 500, format="csf(2,0,1)").coords)


@given(few_integers, few_integers, st.booleans())
def test_checking_rows(starts, columns, tidy):
    starts = np.clip(np.sort(starts), 0, len(columns)) if tidy else starts
    starts = np.array([0, *starts, len(columns)], np.int32)
    both_ways(indices, lambda: indices.check_rows(starts, columns, len(starts) - 1, 5))


@given(few_integers, few_integers)
def test_checking_columns(rows, columns):
    pair = [np.sort(rows[: len(columns)]), columns[: len(rows)]]
    both_ways(indices, lambda: indices.check_columns(pair, (0, 1), (5, 5)))


@pytest.mark.parametrize("source", ["S[a] = x[a]", "S[a,b,c,d] = x[a] * x[b] * x[c] * x[d]"])
def test_expanding(source):
    packed = tc.asarray(tc.reference(source, x=random_dense(24).round(1) * 10 // 1), "symmetric")
    both_ways(packing, packed.to_dense)
