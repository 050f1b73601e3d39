"""`einsum`, `tensordot` and `transpose`, against NumPy's."""

import os
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import opt_einsum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import dense

import tcompiler as tc
from tcompiler.frontends import einsum as frontend
from tcompiler.kernel import on_cpu
from tcompiler.storage.elements import ELEMENT_TYPES

STRINGS = (Path(__file__).parent / "data/einsum/strings.txt").read_text().splitlines()
LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"
A = np.arange(6.0).reshape(2, 3)
B = np.arange(12.0).reshape(3, 4) - 5


def filled(shape, seed=0, dtype="float64"):
    """Small whole numbers, so that every order of summing agrees; a third are zero."""
    rng = np.random.default_rng([seed, *shape])
    array = rng.integers(1, 4, shape) * (rng.random(shape) < 0.67)
    if np.dtype(dtype).kind == "c":
        array = array * (1 + 1j * rng.integers(-1, 2, shape))
    return np.asarray(array).astype(dtype)


def sparse(array, format=None):
    if not array.ndim:
        return array
    return tc.sparse(np.nonzero(array), array[array != 0], array.shape, format)


def assert_same(got, want):
    if not isinstance(got, tc.SparseTensor):
        assert type(got) is type(want)
    np.testing.assert_array_equal(dense(got), want, strict=True)


def agrees(*arguments, **options):
    want = np.einsum(*map(dense, arguments), **options)
    assert_same(got := tc.einsum(*arguments, **options), want)
    return got


def operands_for(string):
    """Extents of 2 to 4, and the most modes under each ellipsis that NumPy accepts."""
    terms = string.replace(" ", "").partition("->")[0].split(",")
    spread = "" if "->" in string and "..." not in string.partition("->")[2] else "YZ"
    shapes = [[2 + ord(label) % 3 for label in term.replace("...", spread)] for term in terms]
    return [filled(shape, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_strings_of_numpy_and_opt_einsum(kind, subtests):
    # Each string compiles kernels of its own, so the quick profile takes a sample.
    for string in STRINGS if LONG else STRINGS[5 + (kind == "sparse") :: 32]:
        with subtests.test(string):
            operands = operands_for(string)
            agrees(string, *(map(sparse, operands) if kind == "sparse" else operands))


def test_every_string_gives_numpys_shape():
    for string in STRINGS:
        operands = operands_for(string)
        bound = frontend.bind(frontend.parse_subscripts(string), [x.shape for x in operands], False)
        assert bound.shape == np.einsum(string, *operands).shape, string


@st.composite
def contractions(draw):
    extents = {label: draw(st.sampled_from([2, 3, 5, 9, 1, 0])) for label in "abcD"}
    spread = draw(st.lists(st.integers(1, 3), max_size=2))
    types = draw(st.lists(st.sampled_from(sorted(ELEMENT_TYPES)), min_size=1, max_size=2))
    terms, operands = [], []
    for seed in range(draw(st.integers(1, 3))):
        term = draw(st.lists(st.sampled_from("abcD"), max_size=3))
        stretched = draw(st.sets(st.sampled_from("abcD"), max_size=1))
        shape = [1 if label in stretched else extents[label] for label in term]
        if draw(st.booleans()):
            at, modes = draw(st.integers(0, len(term))), spread[draw(st.integers(0, 2)) :]
            shape[at:at] = [draw(st.sampled_from([extent, 1])) for extent in modes]
            term.insert(at, "...")
        array = filled(shape, seed, draw(st.sampled_from(types)))
        layout = draw(st.sampled_from(["coo", "csf", "C", "F"]))
        operands.append(array.copy(layout) if layout in "CF" else sparse(array, layout))
        terms.append(term)
    string = ",".join(map("".join, terms))
    if draw(st.booleans()):
        labels = draw(st.permutations(sorted({"...", *(x for term in terms for x in term)})))
        string += "->" + "".join(x for x in labels if x == "..." or draw(st.booleans()))
    return string, operands


@settings(max_examples=settings().max_examples // 7)
@given(contractions(), st.sampled_from("KCFA"))
def test_random_contractions(contraction, order):
    string, operands = contraction
    agrees(string, *operands, order=order)


@settings(max_examples=settings().max_examples * 2)
@given(st.text("ab,.-> ", max_size=6) | st.from_regex(r"([ab, ]|\.\.\.|->){0,6}", fullmatch=True))
def test_any_text_is_accepted_or_refused_as_by_numpy(string):
    shapes = [(2, 2)] * (1 + string.count(","))
    try:
        want = np.einsum(string, *map(np.ones, shapes)).shape
    except ValueError:
        with pytest.raises(tc.Error):
            frontend.bind(frontend.parse_subscripts(string), shapes, False)
    else:
        assert frontend.bind(frontend.parse_subscripts(string), shapes, False).shape == want


@pytest.mark.parametrize("make", [np.asarray, sparse])
def test_modes_of_extent_one_are_broadcast(make):
    agrees("ij,ij->ij", make(A[1:]), make(A))
    agrees("ij,jk", make(A[:, 1:2]), B)
    agrees("...j,...j", make(filled((4, 1, 3))), A)


def test_the_interleaved_form_takes_any_integers():
    agrees(A, [0, 1], B, [1, 2], [2, 0])
    agrees(A, [30, 1], B, (1, ...))
    assert_same(tc.einsum(A, [10**20, -4], B, np.array([-4, 77])), (A @ B).T)


def test_scalars_have_types_of_their_own():
    agrees(",ij", 2.0, A.astype("float32"))
    agrees(",,->", 2, np.int8(3), np.array(True))
    agrees("i,i", [1, 2], (3, 4))
    agrees("", 3.0)


@pytest.mark.parametrize("make", [np.asarray, sparse])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16"])
def test_small_integers_wrap_and_bools_are_ored(make, dtype):
    rows = (filled((3, 256)) * 41).astype(dtype)
    rows[0] = 1
    assert agrees("ij,j->i", make(rows), rows[0]).dtype == dtype
    assert tc.evaluate("y[i] = A[i,j] * x[j]", A=make(rows), x=rows[0])[0] == 256


@pytest.mark.parametrize("make", [np.asarray, sparse])
def test_dtype_and_casting(make):
    small = (A * 25).astype("int8")
    agrees("ij,ij->i", make(small), small, dtype="int64")
    agrees("ij,ij->i", make(A + 0.5), A, dtype=np.int8, casting="unsafe")
    agrees("ij,ij->i", make(A / 8), A, dtype=bool, casting="unsafe")
    agrees("ij,ij->i", make(A), A, dtype="f4", casting="same_kind")
    with warnings.catch_warnings(action="ignore"):
        agrees("ij,ij->i", make(A + 1j), A, dtype=float, casting="unsafe")


def test_asking_for_float64_is_not_taken_for_asking_for_nothing():
    single = A.astype("float32")
    for dtype in (None, np.dtype("float64"), None):
        agrees("ij,ij->i", single, single, dtype=dtype)


@pytest.mark.parametrize(
    ("string", "operands", "out", "options"),
    [
        ("ij,jk", (A, B), np.ones((4, 2)).T, {}),
        ("ij,jk", (sparse(A), sparse(B)), np.ones((2, 4)), {}),
        ("ij,jk", (A, B), np.ones((2, 4), "float32"), {"casting": "same_kind"}),
        ("ij,jk", (A, B), np.ones((2, 4), ">f8"), {}),
        ("ij,jk", (A[1:], B), np.ones((2, 4)), {}),
        ("ij,ij", ((A * 25).astype("int8"),) * 2, np.ones((), "int64"), {}),
        ("ij->ji", (A,), np.ones((3, 2)), {}),
    ],
)
def test_out(string, operands, out, options):
    want = np.einsum(string, *map(dense, operands), out=out.copy(), **options)
    assert tc.einsum(string, *operands, out=out, **options) is out
    assert_same(out, want)


@pytest.mark.parametrize("order", "CFAK")
@pytest.mark.parametrize("layout", "CF")
def test_order(order, layout):
    operands = A.copy(layout), B.copy(layout)
    want = np.einsum("ij,jk", *operands, order=order)
    assert agrees("ij,jk", *operands, order=order).strides == want.strides
    assert agrees("ij,jk", sparse(A), B, order=order).flags.f_contiguous == (order == "F")


def test_a_rearrangement_is_a_view_that_can_be_written():
    square = np.zeros((3, 3))
    tc.einsum("ii->i", square)[:] = 1
    assert_same(square, np.eye(3))
    assert np.shares_memory(agrees("ji", A), A)
    assert tc.einsum("ji", A, dtype=complex).dtype == complex


def test_every_form_of_optimize():
    operands = "ij,jk,lk", A, B, B
    path = np.einsum_path(*operands)[0]
    for optimize in (True, None, "greedy", "optimal", ("greedy", 10**6), path):
        agrees(*operands, optimize=optimize)
    assert tc.einsum("...j->", A, optimize=True) == 15


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((), {}, "at least one operand"),
        (("ij",), {}, "at least one operand"),
        (("ij,jk", A), {}, "for 2 operands, and the call has 1"),
        (("i", A), {}, "2 modes.* 1 label;"),
        (("ijk...", A), {}, "2 modes.* 3 labels"),
        (("i1", A), {}, "unexpected '1'"),
        (("i..j", A), {}, r"one '\.\.\.'"),
        (("ij->k", A), {}, "'k', which no operand has"),
        (("ij->ii", A), {}, "more than once"),
        (("...j->j", A), {}, "output needs it"),
        (("ii", A[:1]), {}, "repeated in operand 0, with extents 1 and 3"),
        (("ij,ik", A, B), {}, "'i' has extent 2 in operand 0 and extent 3 in operand 1"),
        (("...,...", A, B), {}, r"under '\.\.\.'"),
        ((A, [0, 1.5]), {}, "list of integers"),
        ((A, [..., ...]), {}, "one Ellipsis"),
        (("ij->i", A), {"out": [0, 0]}, "NumPy array"),
        (("ij->i", A), {"out": np.zeros(3)}, r"\(3,\).*\(2,\)"),
        (("ij->i", A), {"out": np.broadcast_to(0.0, 2)}, "read-only"),
        (("ij->i", A), {"out": np.zeros(2, int)}, "float64 to int64"),
        (("ij->i", A), {"dtype": "float32"}, "float64 to float32"),
        (("ij->i", A), {"dtype": "real"}, "not an element type"),
        (("ij,j", A, [1, 2, 3]), {"casting": "no"}, "int64 to float64"),
        (("ij->i", A), {"casting": "any"}, "casting is one of"),
        (("ij->i", A), {"order": "Z"}, "order is"),
        (("ij->i", A), {"order": ["C"]}, "order is"),
        (("ij->i", A), {"optimize": 1}, "optimize is"),
        (("ij,ij,ij", A, A, A), {"optimize": "best"}, "best"),
    ],
)
def test_refusals_are_of_numpys_kinds(arguments, options, words):
    with pytest.raises((ValueError, TypeError, KeyError)) as numpys:
        np.einsum(*arguments, **options)
    with pytest.raises(numpys.type, match=words) as ours:
        tc.einsum(*arguments, **options)
    assert isinstance(ours.value, tc.Error)


def test_a_hundred_tensors_with_three_hundred_labels():
    labels = [*map(opt_einsum.get_symbol, range(301))]
    string = ",".join("".join(labels[3 * n : 3 * n + 4]) for n in range(100))
    operands = [np.random.default_rng(n).random((2, 2, 2, 2)) for n in range(100)]
    string += f"->{labels[-1]}{labels[0]}"
    np.testing.assert_allclose(tc.einsum(string, *operands), opt_einsum.contract(string, *operands))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("," * 256, *[1] * 257), "257 operands; the limit is 256"),
        ((" " * 100_001, 1), "characters"),
        (
            [x for n in range(33) for x in (np.ones([1] * 32), range(32 * n, 32 * n + 32))],
            "1,056 labels",
        ),
        ([x for n in range(65) for x in ([1], [n])], "65 modes"),
    ],
    ids=range(4),
)
def test_limits(arguments, words):
    with pytest.raises(tc.Error, match=words):
        tc.einsum(*arguments)


def test_a_repeated_call_neither_parses_nor_plans():
    S = sparse(A)
    for _ in range(2):
        agrees("ij,jk", S, B)
    with (
        mock.patch.object(frontend, "bind", side_effect=AssertionError),
        mock.patch.object(on_cpu, "plan_program", side_effect=AssertionError),
    ):
        agrees("ij,jk", S, B + 1)


@pytest.mark.parametrize("axes", [0, 1, (1, 0), ([-1], [0]), ((), ())])
def test_tensordot(axes):
    for left in (A, sparse(A)):
        assert_same(tc.tensordot(left, B, axes), np.tensordot(A, B, axes))


def test_tensordot_over_several_modes():
    assert_same(tc.tensordot(A, A), np.tensordot(A, A))
    X, axes = filled((3, 4, 2)), ([2, 0], [0, 1])
    assert_same(tc.tensordot(sparse(X), A, axes), np.tensordot(X, A, axes))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("tensordot", (A, B)),
        ("tensordot", (A[:, :1], B, 1)),
        ("tensordot", (A, B, ([1, 0], [0]))),
        ("tensordot", (A, B, ([2], [0]))),
        ("tensordot", (A, B, ([1, 1], [0, 0]))),
        ("tensordot", (A, B, 1.0)),
        ("transpose", (A, [0])),
        ("transpose", (A, [0, 0])),
        ("transpose", (A, [0, 2])),
        ("transpose", (A, [0, 1.0])),
    ],
)
def test_bad_axes(name, arguments):
    kinds = (ValueError, TypeError, IndexError)
    with pytest.raises(kinds) as numpys:
        getattr(np, name)(*arguments)
    with pytest.raises(tc.Error) as ours:
        getattr(tc, name)(*arguments)
    assert all(isinstance(ours.value, kind) for kind in kinds if isinstance(numpys.value, kind))


@pytest.mark.parametrize("format", ["coo", "csf(1,2,0)", "dense,compressed,dense"])
@pytest.mark.parametrize("axes", [None, (1, 2, 0), (0, -1, 1)])
def test_transpose(format, axes):
    X = filled((2, 3, 4))
    assert np.shares_memory(tc.transpose(X, axes), X)
    turned = tc.transpose(sparse(X, format), axes)
    assert_same(turned, X.transpose(axes))
    assert_same(turned.values, X.transpose(axes)[turned.coords])


def test_a_transpose_keeps_its_labels_and_serves_as_an_operand():
    turned = tc.transpose(sparse(A, "csr").with_labels({"row": [7, 8], "column": [*"abc"]}))
    assert (turned.format, list(turned.labels)) == ("csc", ["column", "row"])
    agrees("ji,jk", turned, B)


@pytest.mark.parametrize("string", ["ij,jk,lk->li", "ij,jk,jk->ji"])
def test_as_a_back_end_of_opt_einsum(string):
    want = np.einsum(string, A, B, B)
    assert_same(opt_einsum.contract(string, A, B, B, backend="tcompiler"), want)
    assert_same(opt_einsum.contract(string, sparse(A), sparse(B), B), want)
