"""Between a finished save and its name: arrivals, other saves, scanners and limits. Nothing may be lost."""

import errno
import mmap
import os
import re
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.tensors import assert_same, files_under, lazy, read_all, refused, written
from weightloom import core

OLD, NEW, OTHER = ({"a": torch.full((2,), value), "b": torch.full((2,), value)} for value in (0.0, 1.0, 2.0))
SHAPES = pytest.mark.parametrize("shard_size", ["", "tensor"])
ON_WINDOWS = pytest.mark.skipif(os.name != "nt", reason="only Windows protects files that are open")


@pytest.fixture
def before_moves(monkeypatch):
    """Sets a function to be shown each move beforehand. Waits take no time."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hooks = [lambda source, target: None]

    def hooked(move):
        def call(source, target):
            if source != target:
                hooks[-1](Path(source), Path(target))
            move(source, target)

        return call

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, hooked(getattr(os, name)))
    return hooks.append


def deny():
    raise PermissionError(errno.EACCES, "Access is denied")


def kept_by(*arguments, **options):
    """Where a save that fails says its result is."""
    with pytest.raises(core.WeightloomError) as caught:
        core.save(*arguments, **options)
    return Path(re.search(r"kept as (.*?)\. ", str(caught.value))[1])


def no_work(done, total):
    pytest.fail("the work began")


@pytest.mark.parametrize("arrival", ["notes.txt", "mine.safetensors", "sub/picture.png", "config.json"])
@pytest.mark.parametrize("moment", ["writing", "the very last"])
def test_a_file_that_arrives_in_the_folder_survives(arrival, moment, before_moves, tmp_path):
    folder = core.save(lazy(OLD), tmp_path / "x", "tensor").path
    before = files_under(folder)
    if moment == "the very last":
        before_moves(lambda source, target: source == folder and written(folder / arrival, OTHER))
    progress = (lambda *_: written(folder / arrival, OTHER)) if moment == "writing" else None
    kept = kept_by(lazy(NEW), folder, "tensor", if_exists="replace", progress=progress)
    assert files_under(folder) == sorted([*before, arrival]) and sorted(tmp_path.iterdir()) == [folder, kept]
    assert_same(read_all(folder / arrival), OTHER)
    assert_same(read_all(kept), NEW)


@pytest.mark.parametrize(
    ("arrival", "shard_size", "if_exists"),
    [("x/mine.safetensors", "tensor", "replace"), ("x", "tensor", "replace"), ("x.safetensors", "", "stop")],
)
def test_what_arrives_under_a_name_that_was_free_survives(arrival, shard_size, if_exists, tmp_path):
    def arrive(done, total):
        written(tmp_path / arrival, OTHER)

    assert_same(read_all(kept_by(lazy(NEW), tmp_path / "x", shard_size, if_exists=if_exists, progress=arrive)), NEW)
    assert_same(read_all(tmp_path / arrival), OTHER)


def test_a_replace_that_runs_between_the_two_renames_of_another(before_moves, tmp_path):
    folder = core.save(lazy(OLD), tmp_path / "x", "tensor").path

    def cut_in(source, target):
        if target == folder:
            before_moves(lambda source, target: None)
            assert_same(read_all(core.save(lazy(OTHER), folder, "tensor", if_exists="replace").path), OTHER)

    before_moves(cut_in)
    core.save(lazy(NEW), folder, "tensor", if_exists="replace")
    assert_same(read_all(folder), NEW)
    assert list(tmp_path.iterdir()) == [folder]


@SHAPES
def test_eight_replaces_at_once_leave_one_of_them_and_nothing_hidden(shard_size, tmp_path):
    def replace(value):
        tensors = {key: torch.full((2,), float(value)) for key in OLD}
        core.save(lazy(tensors), path, shard_size, if_exists="replace")

    for _ in range(5):
        path = core.save(lazy(OLD), tmp_path / "x", shard_size, if_exists="replace").path
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(replace, range(1, 9)))
        found = {key: tensor.tolist() for key, tensor in read_all(path).items()}
        assert found["a"] == found["b"] != [0, 0] and list(tmp_path.iterdir()) == [path]


def test_the_hidden_folder_goes_though_another_save_has_its_lock_open_for_a_moment(monkeypatch, tmp_path):
    unlink, is_open = os.unlink, [True, True]

    def like_windows(path, **options):
        if Path(path).name == "lock" and is_open and is_open.pop():
            deny()
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", like_windows)
    assert [core.save(lazy(NEW), tmp_path / "x").path] == list(tmp_path.iterdir()) and not is_open


@SHAPES
@pytest.mark.parametrize("if_exists", ["number", "replace"])
def test_a_scanner_is_waited_for(shard_size, if_exists, before_moves, tmp_path):
    core.save(lazy(OLD), tmp_path / "x", shard_size)
    tries = []
    before_moves(lambda source, target: tries.append(source) or (tries.count(source) <= 4 and deny()))
    saved = core.save(lazy(NEW), tmp_path / "x", shard_size, if_exists=if_exists)
    assert saved.path.stem == {"number": "x_2", "replace": "x"}[if_exists] and not list(tmp_path.glob(".*"))
    assert_same(read_all(saved.path), NEW)


@SHAPES
def test_a_result_that_cannot_have_its_name_gets_another(shard_size, before_moves, tmp_path):
    old = core.save(lazy(OLD), tmp_path / "x", shard_size).path
    before_moves(lambda source, target: target == old and source.parent.name == "files" and deny())
    kept = kept_by(lazy(NEW), old, shard_size, if_exists="replace")
    assert sorted(tmp_path.iterdir()) == [old, kept]
    assert_same(read_all(old), OLD)
    assert_same(read_all(kept), NEW)


@pytest.mark.parametrize(("shard_size", "stuck"), [("", "all"), ("tensor", "all"), ("tensor", "leaving")])
def test_a_result_that_cannot_move_at_all_stays_until_it_is_fetched(shard_size, stuck, before_moves, tmp_path):
    old = core.save(lazy(OLD), tmp_path / "x", shard_size).path
    before_moves(lambda source, target: (stuck == "all" or target.parent == tmp_path) and deny())
    kept = kept_by(lazy(NEW), old, shard_size, if_exists="replace")
    before_moves(lambda source, target: None)
    core.save(lazy(OTHER), tmp_path / "next")
    mine = kept.rename(old.with_stem("mine"))
    for file in list(mine.glob("*.weightloom")):
        file.rename(file.with_suffix(""))
    core.save(lazy(OTHER), tmp_path / "next")
    assert_same(read_all(mine), NEW)
    assert_same(read_all(old), OLD)
    assert not list(tmp_path.glob(".*"))


@SHAPES
def test_a_name_that_is_too_long_is_refused_before_the_work(shard_size, tmp_path):
    with refused("too long", "shorter name"):
        core.save(lazy(NEW), tmp_path / ("x" * 300), shard_size, progress=no_work)
    assert not list(tmp_path.iterdir())


@SHAPES
@pytest.mark.parametrize("spare", [0, -1])
def test_a_path_limit_like_that_of_windows_is_met_before_the_work(shard_size, spare, monkeypatch, tmp_path):
    name, os_open = "x" * 100, os.open
    longest = tmp_path / name / "model-00001-of-00002.safetensors" if shard_size else tmp_path / f"{name}.safetensors"

    def limited(path, *arguments, **options):
        if len(str(path)) > len(str(longest)) + spare:
            raise FileNotFoundError(errno.ENOENT, "The system cannot find the path specified")
        return os_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", limited)
    if spare == 0:
        assert_same(read_all(core.save(lazy(NEW), tmp_path / name, shard_size).path), NEW)
    else:
        with refused("too long", "shorter name"):
            core.save(lazy(NEW), tmp_path / name, shard_size, progress=no_work)


@ON_WINDOWS
@SHAPES
def test_a_mapped_model_is_refused_before_the_work(shard_size, before_moves, tmp_path):
    old = core.save(lazy(OLD), tmp_path / "x", shard_size).path
    with next(tmp_path.rglob("*.safetensors")).open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapping, refused(file.name, "in use"):
        core.save(lazy(NEW), old, shard_size, if_exists="replace", progress=no_work)
    assert_same(read_all(old), OLD)


@ON_WINDOWS
def test_a_model_that_is_opened_during_the_save_costs_nothing(before_moves, tmp_path):
    old, opened = core.save(lazy(OLD), tmp_path / "x").path, []
    kept = kept_by(lazy(NEW), old, if_exists="replace", progress=lambda *_: opened.append(old.open("rb")))
    for file in opened:
        file.close()
    assert_same(read_all(old), OLD)
    assert_same(read_all(kept), NEW)


@ON_WINDOWS
def test_read_only_shards_do_not_stay_hidden(tmp_path):
    folder = core.save(lazy(OLD), tmp_path / "x", "tensor").path
    for file in folder.iterdir():
        file.chmod(stat.S_IREAD)
    core.save(lazy(NEW), folder, "tensor", if_exists="replace")
    assert list(tmp_path.iterdir()) == [folder]
