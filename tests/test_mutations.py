"""Programs and files with a few small changes give a result or a refusal, and nothing else."""

import contextlib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_dense, random_sparse

import tcompiler as tc

SAMPLES = Path(__file__).parent / "samples"
seeds = st.randoms(use_true_random=True)

PROGRAMS = [
    "y[i] = A[i,j] * x[j] + x[i] / size(j)",
    "M[i,j] = B[i,r] * B[j,r]; l = sum[i,j](M[i,j] - A[i,j] * log(M[i,j] + 1))",
    "G[I[s],r] += B[s,r] * A[0,r] ^ 2",
    "D[i,i] = max[j](where(A[i,j] > 0, A[i,i], -x[j]))",
]
TOKENS = [
    [*"ijr03", "I[s]", "9" * 20, "1e999", "2j"],
    [*"ABGIx", "sum", "prod", "exp", "size", "out"],
    [*"+-*/^<=;,()[]", "+=", "", "* x[i] +", "/ 0 -"],
]
OPERANDS = {
    "A": random_sparse((3, 3), 4),
    "B": random_dense(3, 3),
    "G": random_dense(3, 3),
    "I": np.array([2, 0, 2]),
    "x": random_dense(3),
}


@settings(max_examples=3 * settings.default.max_examples)
@given(seeds)
def test_a_changed_program_is_planned_or_refused(random):
    tokens = re.findall(r"\w+|\+=|\S", random.choice(PROGRAMS))
    for at in random.sample(range(len(tokens)), random.randint(1, 2)):
        tokens[at] = random.choice(next((k for k in TOKENS if tokens[at] in k), TOKENS[1]))
    source = " ".join(tokens)
    operands = {name: value for name, value in OPERANDS.items() if name in source}
    try:
        plan = tc.compile(source).plan(operands)
    except tc.Error:
        return
    assert str(plan)
    assert json.dumps(plan.to_dict())


WORDS = [b"", b"0", b"-1", b"65", b"4294967296", b"9" * 19, b"9" * 5000, b"1e400", b"1.5", b"nan"]
WORDS += [b'"', b"\n", b"\0", b"\xff", b"#", b",", "²".encode()]
FACTS = [None, True, -1, 2**70, 1.5, "", "csr", "cp", "symmetric", [], [[1]], ["a"] * 3, {}]
ARRAYS = [
    lambda a: a.ravel()[1:],
    lambda a: a[None],
    lambda a: a.T,
    lambda a: np.full_like(a, 7),
    lambda a: np.full(a.shape, -1),
    *(lambda a, kind=kind: np.ones(a.shape, kind) for kind in ("?", "f2", "c16", "U1", "M8[D]")),
]


def changed_words(content, random):
    words = re.split(rb"([^\w.]+)", content)
    for at in random.sample(range(len(words)), random.randint(1, 2)):
        words[at] = random.choice(WORDS)
    return b"".join(words)


def changed_fact(fact, random):
    if not (isinstance(fact, dict | list) and fact and random.random() < 0.9):
        return random.choice(FACTS)
    key = random.choice([*fact] if isinstance(fact, dict) else range(len(fact)))
    fact[key] = changed_fact(fact[key], random)
    return fact


def changed_archive(content, random):
    """It is saved anew, so the archive's own checksums are right."""
    arrays = dict(np.load(io.BytesIO(content)))
    if random.random() < 0.5:
        description = json.loads(arrays["tcompiler"].item())
        arrays["tcompiler"] = json.dumps(changed_fact(description, random))
    else:
        name = random.choice([*arrays])
        arrays[name] = random.choice(ARRAYS)(arrays[name])
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutations")
    for suffix in ("tns", "mtx", "csv", "mat", "npz"):
        tc.write(folder / f"sparse.{suffix}", random_sparse((3, 4, 2), 5))
    for suffix in ("tns", "mtx", "mat", "npy"):
        tc.write(folder / f"dense.{suffix}", random_dense(3, 2))
    paths = [*sorted(folder.iterdir()), *sorted(SAMPLES.glob("model-1-*.npz"))]
    return [(folder / path.name, path.read_bytes()) for path in paths]


@settings(max_examples=2 * settings.default.max_examples)
@given(random=seeds)
def test_a_changed_file_is_read_or_refused(files, random):
    path, content = random.choice(files)
    path.write_bytes((changed_archive if path.suffix == ".npz" else changed_words)(content, random))
    try:
        found = tc.read(path)
    except tc.Error as error:
        assert path.name in str(error)  # noqa: PT017
        return
    if isinstance(found, tc.SparseTensor):
        for column, extent in zip(found.coords, found.shape, strict=True):
            assert all(0 <= coordinate < extent for coordinate in column.tolist())


def fit(iterations, checkpoint):
    X = random_dense(3, 4, 2)
    return tc.cp(X, 2, seed=0, tol=0, max_iters=iterations, checkpoint=checkpoint)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    fit(1, path := tmp_path_factory.mktemp("checkpoint") / "run")
    return path, path.read_bytes(), fit(2, path)


@settings(max_examples=settings.default.max_examples // 3)
@given(random=seeds)
def test_a_changed_checkpoint_resumes_exactly_or_is_refused(checkpoint, random):
    path, content, unbroken = checkpoint
    path.write_bytes(changed_archive(content, random))
    with contextlib.suppress(tc.Error):
        np.testing.assert_array_equal(fit(2, path).factors[0], unbroken.factors[0])
