"""The disk cache of object code."""

import ast
import errno
import importlib
import inspect
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_python

from tcompiler.backends.cpu import compile as compiling
from tcompiler.backends.cpu import source
from tcompiler.native import cache, compiler
from tcompiler.native.host import processor

KEY = "0" * 32
ENTRY = f"tcompiler-{KEY}.o"
JOB = """
import sys, numpy as np, tcompiler as tc
X = tc.sparse(([1, 0, 1], [0, 1, 1]), [1.0, 2.0, 3.0])
y = tc.evaluate("y[i] = X[i,j] * exp(x[j])", X=X, x=np.zeros(2))
assert y.tolist() == [2, 4]
print("compiled" if "numba" in sys.modules else "loaded")
"""


def job(folder, **environment):
    return run_python(JOB, TCOMPILER_CACHE_DIR=folder, **environment)


def test_concurrent_writers_then_a_reader_without_numba(tmp_path):
    with ThreadPoolExecutor(3) as writers:
        assert "compiled" in list(writers.map(job, [tmp_path] * 3))
    assert {entry.suffix for entry in tmp_path.iterdir()} == {".o"}
    assert job(tmp_path) == "loaded"


HOLDER = """
import os, sys
from tcompiler.native import cache

def make():
    if sys.argv[1] == "fork" and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    sys.stdin.read()
    return b"theirs"

cache.entry("0" * 32, make)
"""


@pytest.mark.parametrize("fate", ["finish", "kill", "fork", "stall"])
def test_waiting_for_another_process(fate, tmp_path, monkeypatch):
    """With `fork`, the process is killed and its child lives on."""
    monkeypatch.setenv("TCOMPILER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_PATIENCE_SECONDS", 0.05 if fate == "stall" else 600)
    refused = threading.Event()

    def watched(handle, lock=cache._lock):
        return lock(handle) or refused.set()

    monkeypatch.setattr(cache, "_lock", watched)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        ThreadPoolExecutor(1) as waiter,
        subprocess.Popen([sys.executable, "-c", HOLDER, fate], **pipes) as holder,
    ):
        holder.stdout.readline()
        found = waiter.submit(cache.entry, KEY, lambda: b"ours")
        assert refused.wait(120)
        {"finish": holder.stdin.close, "stall": lambda: None}.get(fate, holder.kill)()
        assert found.result(120) == (b"theirs" if fate == "finish" else b"ours")
    assert os.listdir(tmp_path) == [ENTRY]


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setenv("TCOMPILER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache.fcntl, "lockf", refuse)
    assert cache.entry(KEY, lambda: b"first") == b"first"
    assert cache.entry(KEY, lambda: b"second") == b"first"
    assert os.listdir(tmp_path) == [ENTRY]


def test_an_interrupted_compilation_leaves_nothing(tmp_path, monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setenv("TCOMPILER_CACHE_DIR", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        cache.entry(KEY, interrupted)
    assert not os.listdir(tmp_path)


def test_damaged_entries_are_replaced(tmp_path):
    job(tmp_path)
    entries = sorted(tmp_path.iterdir())
    sound = [entry.read_bytes() for entry in entries]
    assert len(entries) >= 3
    entries[0].write_bytes(sound[0][:-40])
    entries[1].write_bytes(sound[1][:200] + bytes([sound[1][200] ^ 1]) + sound[1][201:])
    entries[2].write_bytes(sound[0])
    assert job(tmp_path) == "compiled"
    assert job(tmp_path) == "loaded"


def test_a_home_that_cannot_be_written(tmp_path):
    # A file in the way stops root too, which permissions would not.
    (home := tmp_path / "home").write_text("")
    assert job("", HOME=home, XDG_CACHE_HOME="") == "compiled"
    assert list(tmp_path.iterdir()) == [home]


def test_numba_s_debugging_switch_does_not_matter(tmp_path):
    code = "import tcompiler as tc; print(tc.evaluate('s = X[i,i]', X=tc.sparse([[1], [1]], 2)))"
    assert run_python(code, TCOMPILER_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1) == "2"


def test_code_for_another_processor_is_not_used(tmp_path):
    if "+avx2" not in processor().features:
        pytest.skip("this machine does not run AVX2")
    assert [job(tmp_path), job(tmp_path, TCOMPILER_CPU="x86-64-v3")] == ["compiled"] * 2


def imported_by(module):
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.import_module(node.module)
            for value in (getattr(home, alias.name) for alias in node.names):
                yield value.__name__ if inspect.ismodule(value) else node.module


def test_every_module_that_shapes_a_kernel_is_in_its_key():
    waiting, reached = (
        re.findall(r"from (tcompiler\S+) import .*\"", inspect.getsource(source)),
        set(),
    )
    assert waiting
    while waiting:
        name = waiting.pop()
        if (
            name.startswith("tcompiler")
            and (module := importlib.import_module(name)) not in reached
        ):
            reached.add(module)
            if not name.startswith("tcompiler.native"):
                waiting += imported_by(module)
    # The compiler is in the key of every native function.
    assert {Path(module.__file__) for module in reached - {compiler}} == {*compiling._LIBRARY}
