"""The disk cache's size cap, its failures, and `tcompiler cache`."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

import tcompiler as tc
from tcompiler.cli import main
from tcompiler.native import cache, cache_folder

CODE = bytes(4000)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TCOMPILER_CACHE_DIR", str(folder := tmp_path / "new" / "cache"))
    monkeypatch.delenv("TCOMPILER_CACHE_SIZE", raising=False)
    return folder


def key(number):
    return f"{number:032x}"


def add(number, code=CODE):
    assert cache.entry(key(number), lambda: code) == code
    return cache_folder.path_of(key(number), "o")


def age(path, hours):
    os.utime(path, (then := time.time() - 3600 * hours, then))


def kept(home):
    return sorted(int(path.stem.split("-")[1], 16) for path in home.glob("*.o"))


def add_strangers(home):
    """Old and large, and named nearly as ours are."""
    (inner := home / f"tcompiler-{key(90)}.o").mkdir(parents=True)
    names = ["notes.txt", f"{key(91)}.o", "tcompiler-kernel.o", f"tcompiler-{key(92)}.o.bak"]
    files = [*(home / name for name in [*names, "x.part", "x.lock"]), inner / inner.name]
    for path in files:
        path.write_bytes(bytes(50_000))
        age(path, 1000)
    (home / f"tcompiler-{key(93)}.o").symlink_to(files[0])
    return set(home.rglob("*"))


def test_the_least_recently_used_entries_make_room(home, monkeypatch):
    monkeypatch.setenv("TCOMPILER_CACHE_SIZE", "16KiB")
    for number in range(4):
        age(add(number), 10 - number)
    assert cache.entry(key(0), None) == CODE
    add(4)
    assert kept(home) == [0, 2, 3, 4]
    add(5, CODE * 2)
    assert kept(home) == [0, 4, 5]
    add(6, CODE * 5)
    assert kept(home) == [0, 4, 5]


def test_the_cap_holds_without_a_look_for_each_entry(home, monkeypatch):
    monkeypatch.setenv("TCOMPILER_CACHE_SIZE", "512KiB")
    looks, files = [], cache_folder.files
    monkeypatch.setattr(cache_folder, "files", lambda home: looks.append(home) or files(home))
    for number in range(200):
        add(number)
        assert len(os.listdir(home)) <= 128
    assert len(kept(home)) >= 120
    assert len(looks) == 25


def test_a_cap_of_zero_turns_the_cache_off(home, monkeypatch):
    add(0)
    monkeypatch.setenv("TCOMPILER_CACHE_SIZE", "0")
    add(0, b"anew"), add(1)
    assert kept(home) == [0]


def test_a_cap_that_is_no_size_is_refused(home, monkeypatch, capsys):
    monkeypatch.setenv("TCOMPILER_CACHE_SIZE", "plenty")
    with pytest.raises(tc.Error, match="TCOMPILER_CACHE_SIZE is 'plenty'"):
        add(0)
    assert main(["cache"]) == main(["info", "x.tns"]) == 2
    assert capsys.readouterr().err.count("a size such as 500MB") == 2


def test_only_our_files_are_counted_and_deleted(home, monkeypatch, capsys):
    monkeypatch.setenv("TCOMPILER_CACHE_SIZE", "10kB")
    strangers = add_strangers(home)
    for number in range(5):
        add(number)
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        str(home),
        "  holds: 2 entries, 8.19 kB",
        "  size cap: 10 kB",
        f"  last used: {time.strftime('%Y-%m-%d', time.localtime(add(4).stat().st_mtime))}",
    ]
    assert main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.startswith("Deleted 2 entries, 8.19 kB")
    assert set(home.rglob("*")) == strangers


def test_a_tilde_that_no_shell_has_expanded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TCOMPILER_CACHE_DIR", "~/kernels")
    add(1)
    assert kept(tmp_path / "home" / "kernels") == [1]


def test_a_missing_folder_is_empty_and_stays_missing(home, capsys):
    assert main(["cache", "show"]) == main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.count("0 entries") == 2
    assert not home.parent.exists()


def test_a_folder_that_is_deleted_during_a_compilation(home):
    def make():
        cache_folder.path_of(key(0), "lock").unlink()
        home.rmdir()
        return CODE

    assert cache.entry(key(0), make) == CODE
    assert add(1).exists()


def test_a_file_in_place_of_the_folder(home, capsys):
    home.parent.write_text("mine")
    add(0)
    assert main(["cache", "clear"]) == 2
    assert "cannot read the cache" in capsys.readouterr().err
    assert home.parent.read_text() == "mine"


def test_a_read_only_folder(home, monkeypatch, capsys):
    # Permissions would not stop root.
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    age(add(0), 5)
    with monkeypatch.context() as patch:
        for name in ("open", "unlink", "utime", "mkdir"):
            patch.setattr(os, name, refuse)
        patch.setattr(os, "access", lambda *_: False)
        assert cache.entry(key(0), None) == CODE
        assert not add(1).exists()
        assert [main(["cache"]), main(["cache", "clear"])] == [0, 2]
    out, err = capsys.readouterr()
    assert "cannot be written" in out
    assert "cannot delete 1 entry" in err
    assert "Read-only file system" in err


# Past the limit a write fails as on a full disk, or the process is killed, if it lets that be.
CUT_SHORT = """
import resource, signal, sys
from tcompiler.native import cache
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
assert cache.entry("0" * 32, lambda: bytes(4000)) == bytes(4000)
"""


def test_a_full_disk_leaves_nothing(home):
    run_python(CUT_SHORT, "SIG_IGN")
    assert not os.listdir(home)


@pytest.mark.parametrize("tidied", ["by clear", "in time"])
def test_a_kill_during_a_write(home, tidied):
    killed = subprocess.run([sys.executable, "-c", CUT_SHORT, "SIG_DFL"])
    assert killed.returncode == -signal.SIGXFSZ
    (draft,) = home.glob("*.part")
    assert draft.stat().st_size == 1000
    entry = add(0, b"anew")
    assert set(home.iterdir()) == {entry, draft}
    if tidied == "by clear":
        main(["cache", "clear"])
    else:
        age(draft, 2)
        cache_folder._allowances.clear()
        add(1)
    assert not draft.exists()


def test_processes_that_add_trim_and_clear_at_once(home, monkeypatch):
    monkeypatch.setenv("TCOMPILER_CACHE_SIZE", "64KiB")
    code = """
import random, sys
from tcompiler.cli import main
from tcompiler.native import cache
draw = random.Random(sys.argv[1])
for turn in range(400):
    number = draw.randrange(40)
    code = bytes([number]) * 3000
    assert cache.entry(f"{number:032x}", lambda: code) == code
    assert turn % 150 or main(["cache", "clear"]) == 0
"""
    with ThreadPoolExecutor(3) as users:
        list(users.map(run_python, [code] * 3, range(3)))
    assert 8 <= len(kept(home)) == len(os.listdir(home)) <= 16 + 3
