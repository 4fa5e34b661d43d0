"""A source must be the file that was loaded, however many there are."""

import errno
import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from support.tensors import assert_same, files_under, read_all, refused, sharded, written
from weightloom import core
from weightloom.core.basics import source_file
from weightloom.core.basics.source_file import SourceFile

OLD = {"a": torch.zeros(2**20)}


@pytest.mark.parametrize("how", ["renamed", "renamed, with one value changed", "overwritten"])
def test_a_swap_for_a_file_of_equal_size_and_time_is_noticed(how, tmp_path):
    new = {"a": torch.ones(2**20)}
    if how == "renamed, with one value changed":
        new["a"] = OLD["a"].index_fill(0, torch.tensor([5000]), 1)
    source = written(tmp_path / "a.safetensors", OLD)
    os.utime(source, (1e9, 1e9))
    loaded, before = core.load(source), SourceFile.at(source)
    other = written(tmp_path / "b.safetensors", new)
    while other.stat().st_ctime_ns == source.stat().st_ctime_ns:  # the file system's clock is coarse
        other.unlink()
        written(other, new)
    source.write_bytes(other.read_bytes()) if how == "overwritten" else other.replace(source)
    os.utime(source, (1e9, 1e9))

    with refused(source, "changed after it was loaded"):
        core.save(loaded, tmp_path / "out" / "x")
    assert files_under(tmp_path / "out") == []
    assert repr(SourceFile.at(source)) != repr(before)  # so ComfyUI loads it again
    assert_same(read_all(core.save(core.load(source), tmp_path / "out" / "x").path), new)


@pytest.mark.parametrize("event", ["chmod", "link", "moved away and back", "made-up inodes"])
def test_what_leaves_the_weights_alone_is_no_swap(event, monkeypatch, tmp_path):
    source, inodes, fstat = written(tmp_path / "a.safetensors", OLD), itertools.count(), os.fstat
    loaded, before = core.load(source), SourceFile.at(source)

    def like_a_network_drive(descriptor):
        status = fstat(descriptor)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ino": next(inodes)})

    {
        "chmod": lambda: source.chmod(0o444),
        "link": lambda: os.link(source, tmp_path / "link"),
        "moved away and back": lambda: source.rename(tmp_path / "away").rename(source),
        "made-up inodes": lambda: monkeypatch.setattr(os, "fstat", like_a_network_drive),
    }[event]()
    assert repr(SourceFile.at(source)) == repr(before)
    assert_same(loaded, OLD)


def test_an_average_over_more_shards_than_may_be_open(tmp_path):
    resource = pytest.importorskip("resource", reason="it lowers the limit of open files")
    tensors = {f"blocks.{n}.mix.weight": torch.full((2, 2), float(n)) for n in range(300)}
    loaded = core.load(sharded(tmp_path / "in", tensors, 300))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        saved = core.save(core.prune(loaded, "0", dropped="average"), tmp_path / "x")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.testing.assert_close(read_all(saved.path), {"blocks.0.mix.weight": torch.stack([*tensors.values()]).mean(0)})


def test_too_many_open_files_are_not_blamed_on_permissions(monkeypatch, tmp_path):
    def exhausted(path):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(source_file, "FileIO", exhausted)
    with refused("Too many open files. Restart ComfyUI"):
        core.load(written(tmp_path / "a.safetensors", OLD))
