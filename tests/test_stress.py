"""A full disk, a kill, a memory cap, and a process that may start no thread."""

import os
import sys
import threading

import numpy as np
import pytest
from support import random_dense, run_python

import tcompiler as tc
from tcompiler.io import pipeline, replacing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
DENSE = random_dense(30, 21)


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "tns", "mtx.gz", "csv"])
def test_a_disk_that_fills_at_any_point_keeps_the_old_file(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    tc.write(path := tmp_path / f"x.{suffix}", DENSE)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, len(old) // 2, len(old) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(tc.Error, match=r"cannot write .*: File too large"):
                tc.write(path, DENSE)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], old)


KILLED = """
import os, signal, sys
from tcompiler.io.replacing import replacing
if os.fork() == 0:
    with replacing(sys.argv[1]) as file:
        file.write(bytes(100_000))
        os.kill(os.getpid(), signal.SIGKILL)
print(os.wait()[1])
"""


def test_a_killed_write_leaves_nothing(tmp_path):
    if not (nameless := replacing._nameless(tmp_path)):
        pytest.skip("this file system has no nameless files")
    nameless.close()
    (path := tmp_path / "run.checkpoint").write_text("old")
    assert run_python(KILLED, path) == "9"
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("lacking", ["O_TMPFILE", "link"])
def test_writing_without_nameless_files_or_links(tmp_path, monkeypatch, lacking):
    def refuse(*arguments, **options):
        raise PermissionError

    if lacking == "link":
        monkeypatch.setattr(os, "link", refuse)
    else:
        monkeypatch.delattr(os, lacking)
    (path := tmp_path / "x.npz").touch(0o640)
    tc.write(path, DENSE)
    np.testing.assert_array_equal(tc.read(path), DENSE)
    assert (list(tmp_path.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o640)


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_blocks_keep_their_order_when_threads_run_out(monkeypatch, allowed):
    tickets = [None] * allowed

    def start_if_allowed(thread, start=threading.Thread.start):
        if not tickets:
            raise RuntimeError("can't start new thread")
        tickets.pop()
        start(thread)

    monkeypatch.setattr(pipeline, "usable_cores", lambda: 4)
    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    assert [*pipeline.map_ahead(str, (n for n in range(50)))] == [*map(str, range(50))]


CAPPED = """
import resource, time
import numpy as np
import tcompiler as tc

cells, A = np.zeros(1 << 24, np.int8), np.ones((300, 300))
unaligned = np.zeros((1 << 26) + 1, np.uint8)[1:].view(float)
calls = [
    (tc.sparse, [cells], 1.0),
    (tc.asarray, unaligned),
    (tc.einsum, "i->", unaligned),
    (tc.evaluate, "y = x[i]", {"x": unaligned}),
    (tc.evaluate, f"y[i] = A[i,j] * {time.time()}", {"A": A}),
    (tc.cp, A, 2),
]
with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (24 << 20),) * 2)
for function, *arguments in calls:
    try:
        function(*arguments)
    except tc.Error as error:
        print(isinstance(error, MemoryError), *str(error).split()[:5])
"""


def test_a_memory_cap_gives_refusals():
    *arrays, compiling, blas = run_python(CAPPED).splitlines()
    assert arrays == ["True there is not enough memory:"] * 4
    assert compiling.startswith("True compiling needs")
    assert blas.startswith("True BLAS needs")
