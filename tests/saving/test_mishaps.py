"""Whatever goes wrong, the old file stays whole and nothing is left that looks like a model."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.tensors import assert_same, files_under, lazy, read_all, refused, written
from weightloom import core
from weightloom.core.files.saving.writer import Writer

OLD, NEW = {"a": torch.zeros(2), "b": torch.zeros(2)}, {"a": torch.ones(2), "b": torch.ones(2)}
SHAPES = pytest.mark.parametrize("shard_size", ["", "tensor"])

# Dies, with no clean-up, at each of its dealings with the disk in turn.
KILLED = """
import itertools, os, shutil, sys, torch
from weightloom import core
from weightloom.core.files.saving.writer import Writer
root, shard_size = sys.argv[1:]
for point in itertools.count():
    shutil.copytree(f"{root}/start", f"{root}/{point}")
    if os.fork() == 0:
        calls = itertools.count()
        def die_in_turn(event, arguments):
            if event in ("open", "write", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"):
                if next(calls) == point:
                    os._exit(9)
        write = Writer.write
        Writer.write = lambda *arguments: (sys.audit("write"), write(*arguments))
        sys.addaudithook(die_in_turn)
        new = core.StateDict.from_tensors({"a": torch.ones(2), "b": torch.ones(2)})
        core.save(new, f"{root}/{point}/x", shard_size, if_exists="replace", workers=1)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks once for each point")
@SHAPES
@pytest.mark.slow
def test_a_kill_at_any_point_loses_nothing(shard_size, tmp_path):
    name = core.save(lazy(OLD), tmp_path / "start" / "x", shard_size).path.name
    subprocess.run([sys.executable, "-I", "-c", KILLED, tmp_path, shard_size], check=True)
    states = []
    for folder in sorted(tmp_path.glob("[0-9]*"), key=lambda path: int(path.name)):
        assert all(entry.split("/")[0] == name for entry in core.find_models(folder))
        for leftover in folder.glob(".*/**/*.safetensors"):  # ComfyUI's own list looks into hidden folders
            assert leftover.parent.name in ("folder", "x") and read_all(leftover)
        core.save(lazy(OLD), folder / "next")
        assert not [path for path in folder.glob(".*/**/*") if path.is_file() and path.stat().st_size]
        found = read_all(folder / name)
        assert_same(found, NEW if found["a"][0] else OLD)
        assert sorted(path.name for path in folder.glob("[!.]*")) == ["next.safetensors", name]
        states.append(int(found["a"][0]))
    assert states == sorted(states) and states.count(0) > 10 and states.count(1) > 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks once for each point")
@pytest.mark.slow
def test_a_replaced_folder_never_comes_back_after_a_kill(tmp_path):
    core.save(lazy(OLD), tmp_path / "start" / "x", "tensor")
    subprocess.run([sys.executable, "-I", "-c", KILLED, tmp_path, "tensor"], check=True)
    replaced = [it for it in tmp_path.glob("[0-9]*") if (it / "x").exists() and read_all(it / "x")["a"][0]]
    assert sum(len(list(folder.glob(".*/*/x/*"))) in (1, 2) for folder in replaced) == 2  # killed while deleting
    for folder in replaced:
        (folder / "x").rename(folder / "mine")
        core.save(lazy(NEW), folder / "next")
        assert sorted(path.name for path in folder.glob("[!.]*")) == ["mine", "next.safetensors"]


@pytest.mark.parametrize("moment", ["between the renames", "name taken since", "while deleting"])
def test_what_a_killed_save_of_version_0_1_left(moment, tmp_path):
    hidden = tmp_path / ".weightloom-0123abcd"
    old = core.save(lazy(OLD), hidden / "replaced" / "x", "tensor").path
    new = core.save(lazy(NEW), hidden / "files" / "folder", "tensor").path
    (hidden / "lock").touch()
    if moment == "while deleting":
        new.rename(tmp_path / "mine")
        (old / "model-00002-of-00002.safetensors").unlink()
    if moment == "name taken since":
        shutil.copytree(new, tmp_path / "x", copy_function=shutil.copyfile)
    core.save(lazy(NEW), tmp_path / "next").path.unlink()
    expected = {
        "between the renames": {"x": OLD},
        "name taken since": {"x": NEW, "x_2": OLD},
        "while deleting": {"mine": NEW},
    }[moment]
    assert sorted(path.name for path in tmp_path.iterdir()) == list(expected)
    for name, tensors in expected.items():
        assert_same(read_all(tmp_path / name), tensors)


@SHAPES
@pytest.mark.parametrize("moment", [0, 1, 2])
def test_a_cancel_leaves_the_old_file_alone(shard_size, moment, tmp_path):
    old = core.save(lazy(OLD), tmp_path / "x", shard_size).path
    calls = iter(range(moment))
    with pytest.raises(StopIteration):
        core.save(lazy(NEW), old, shard_size, if_exists="replace", progress=lambda *_: next(calls))
    assert list(tmp_path.iterdir()) == [old]
    assert_same(read_all(old), OLD)


@pytest.mark.parametrize("change", ["rewritten", "cut", "deleted"])
def test_a_source_that_changes_after_loading_stops_the_save(change, tmp_path):
    source = written(tmp_path / "in" / "a.safetensors", OLD)
    loaded = core.load(source)

    def meddle(done, total):
        if change == "rewritten":
            os.utime(written(source, NEW), ns=(0, 0))
        elif source.exists():
            source.unlink() if change == "deleted" else os.truncate(source, 20)

    with refused(source, "does not exist" if change == "deleted" else "changed after it was loaded"):
        core.save(loaded, tmp_path / "out" / "x", progress=meddle)
    assert files_under(tmp_path / "out") == []


def test_a_source_that_changes_while_it_is_being_read_stops_the_save(tmp_path, monkeypatch):
    source, write = written(tmp_path / "in" / "a.safetensors", {"a": torch.ones(2)}), Writer.write
    monkeypatch.setattr(Writer, "write", lambda *it: (os.utime(source, ns=(0, 0)), write(*it)))
    with refused("changed after it was loaded"):
        core.save(core.load(source), tmp_path / "out" / "x")
    assert files_under(tmp_path / "out") == []


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small filesystem cannot be mounted here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@SHAPES
def test_a_full_disk(shard_size, small_disk):
    old = core.save(lazy(OLD), small_disk / "x", shard_size).path
    with refused("needs 2.00 MB", "free"):
        core.save(lazy({"a": torch.ones(500_000)}), old, shard_size, if_exists="replace")

    def fill_it_meanwhile(done, total):
        if not (small_disk / "filler").exists():
            (small_disk / "filler").write_bytes(bytes(600_000))

    with refused("No space left", "Nothing was replaced"):
        core.save(
            lazy(NEW | {"c": torch.ones(200_000)}), old, shard_size, if_exists="replace", progress=fill_it_meanwhile
        )
    assert sorted(small_disk.iterdir()) == [small_disk / "filler", old]
    assert_same(read_all(old), OLD)


def test_an_error_that_only_the_flush_shows(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with refused("Input/output error"):
        core.save(lazy(NEW), tmp_path / "x")
    assert not list(tmp_path.iterdir())


@SHAPES
def test_saves_to_one_name_do_not_collide(shard_size, tmp_path):
    def save(value):
        return core.save(lazy({"a": torch.full((2,), value), "b": torch.ones(2)}), tmp_path / "x", shard_size).path

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(save, range(16)))
    assert [int(read_all(path)["a"][0]) for path in paths] == list(range(16))
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_a_save_does_not_clear_the_files_of_one_that_is_running(tmp_path):
    inner = []
    outer = core.save(lazy(NEW), tmp_path / "x", progress=lambda *_: inner.append(core.save(lazy(OLD), tmp_path / "x")))
    assert_same(read_all(outer.path), NEW)
    assert len(list(tmp_path.iterdir())) == len(inner) + 1


@pytest.fixture
def like_windows(monkeypatch):
    """No POSIX calls and no mapping; nothing open may be renamed or deleted; `rename` never overwrites."""

    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "not supported")

    def guarded(call, overwrites):
        def guard(*paths, dir_fd=None):
            base = Path(f"/proc/self/fd/{dir_fd}") if dir_fd else Path()
            held = [Path(os.path.realpath(link)) for link in Path("/proc/self/fd").iterdir() if link.is_file()]
            assert not any(file.is_relative_to((base / path).resolve()) for file in held for path in paths)
            if not overwrites and os.path.lexists(paths[1]):
                raise FileExistsError
            call(*paths, **({"dir_fd": dir_fd} if dir_fd else {}))

        return guard

    for name in (
        "pread",
        "preadv",
        "pwrite",
        "pwritev",
        "fork",
        "fdatasync",
        "posix_fadvise",
        "posix_fallocate",
        "sendfile",
        "O_DIRECTORY",
        "sched_getaffinity",
    ):
        monkeypatch.delattr(os, name)
    for name in ("fcntl", "resource"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(mmap, "mmap", refuse)
    monkeypatch.setattr(os, "link", refuse)
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name), overwrites=name != "rename"))


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the open files through /proc")
@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@SHAPES
def test_the_file_layer_with_only_what_windows_has(format, shard_size, like_windows, tmp_path):
    first, second = (core.save(lazy(it), tmp_path / "x", shard_size, format=format).path for it in (OLD, NEW))
    core.save(core.load(second), first, shard_size, format=format, if_exists="replace")
    assert_same(core.load(first), NEW)
    assert sorted(tmp_path.iterdir()) == [first, second]
