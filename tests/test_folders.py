"""The folders that plans are exported to are written whole or not at all."""

import os

import pytest
from support import run_python

import tcompiler as tc
from tcompiler.backends import folders


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_export_replaces_only_an_earlier_one(tmp_path):
    folders.write_folder(tmp_path, "test", 1, {"old": b"1", "both": b"1"})
    (tmp_path / "notes").write_bytes(b"mine")
    folders.write_folder(tmp_path, "test", 1, {"both": b"2"})
    assert {*os.listdir(tmp_path)} == {"both", "notes", folders.MANIFEST}
    with pytest.raises(tc.Error, match="notes is in the way"):
        folders.write_folder(tmp_path, "test", 1, {"notes": b"3"})
    (tmp_path / folders.MANIFEST).unlink()
    with pytest.raises(tc.Error, match="is not an export"):
        folders.write_folder(tmp_path, "test", 1, {"new": b"4"})
    assert contents(tmp_path) == {"both": b"2", "notes": b"mine"}


@pytest.mark.parametrize("moves", range(4))
def test_an_interrupted_export_leaves_the_earlier_one(moves, tmp_path, monkeypatch):
    folders.write_folder(tmp_path, "test", 1, {"code": b"1"})
    before, rename, done = contents(tmp_path), os.rename, []

    def interrupted(source, target):
        rename(source, target)
        done.append(target)
        if len(done) == moves + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        folders.write_folder(tmp_path, "test", 1, {"code": b"2"})
    assert contents(tmp_path) == before
    assert len(os.listdir(tmp_path)) == len(before)


def test_a_killed_export_does_not_bar_the_next(tmp_path):
    code = """if True:
        import os, sys
        from tcompiler.backends import folders
        os.rename = lambda *paths: os._exit(0)
        folders.write_folder(sys.argv[1], "test", 1, {"code": b"1"})
    """
    run_python(code, tmp_path)
    assert os.listdir(tmp_path)
    folders.write_folder(tmp_path, "test", 1, {"code": b"2"})
    assert contents(tmp_path)["code"] == b"2"
