"""Tensors that files back: the right values, whatever happens to their sources, and nothing left behind."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from support import models
from support.tensors import assert_same, lazy, read_all, refused, sharded, written
from weightloom import core
from weightloom.core.files.mapping import Mapper

WAN = models.wan()
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")


def mapped(folder, *state_dicts, lost=pytest.fail, **options):
    return Mapper(folder / "temp", lost, **options).tensors(state_dicts, core.Report(), lambda done, total: None)


def backing(tensor):
    """The file behind a tensor, as the system tells it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return line.split(maxsplit=5)[-1]


GRAPHS = {
    "as loaded": lambda model: model,
    "pruned": lambda model: core.prune(model, "0,2"),
    "partly merged": lambda model: core.merge([model, lazy(models.wan(1))], keys="blocks.1"),
    "quantized": lambda model: core.quantize(model, "nvfp4"),
    "with one tensor twice": lambda model: core.combine(model, core.select(model, "head"), "add_keys", "again"),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("source", ["file", "shards", "pickle"])
def test_they_are_what_save_writes_and_may_be_overwritten(source, graph, tmp_path):
    odd = WAN | {"empty": torch.empty(0), "scalar": torch.tensor(3)}
    if source == "shards":
        sharded(path := tmp_path / "shards", odd)
    else:
        (torch.save if source == "pickle" else save_file)(odd, path := tmp_path / "model.safetensors")
    model = GRAPHS[graph](core.load(path))
    expected = read_all(core.save(model, tmp_path / "out" / "x").path)
    first, second = mapped(tmp_path, model, model)
    for tensors in (first, second):
        assert_same(tensors, expected)
        for key, tensor in tensors.items():  # as the host's converters do
            assert_same({key: tensor}, {key: expected[key]})
            tensor.reshape(-1).view(torch.uint8).zero_()
    assert_same(*mapped(tmp_path, model), expected)


@on_linux
def test_only_changed_tensors_are_written_and_their_file_has_no_name_and_goes_with_them(tmp_path):
    path = written(tmp_path / "wan.safetensors", WAN)
    (tensors,) = mapped(tmp_path, GRAPHS["partly merged"](core.load(path)))
    files = {key: backing(it) for key, it in tensors.items()}
    assert {key for key, file in files.items() if file != str(path)} == {key for key in WAN if "blocks.1." in key}
    assert not list((tmp_path / "temp").iterdir())
    kept = tensors["blocks.1.ffn.0.weight"].T
    del tensors
    assert backing(kept).startswith(str(tmp_path / "temp"))
    del kept
    gc.collect()
    descriptors = [os.path.realpath(it) for it in Path("/proc/self/fd").iterdir()]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text() and not any("/temp/" in it for it in descriptors)


def in_another_program(path, other):
    subprocess.run([sys.executable, "-c", f"open({str(path)!r}, 'wb').write(b'short')"], check=False)


def in_place(path, other):
    with path.open("r+b") as file:
        file.write(other.read_bytes())


CHANGES = {
    "copied over": lambda path, other: shutil.copyfile(other, path),
    "written in place": in_place,
    "cut short by another program": in_another_program,
    "saved over by the library": lambda path, other: save_file(models.wan(1), path),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_does_not_change_them(change, tmp_path):
    path, other = (written(tmp_path / f"{seed}.safetensors", models.wan(seed)) for seed in (0, 1))
    before, (first,), (second,) = path.read_bytes(), *(mapped(tmp_path, core.load(path)) for _ in range(2))
    try:
        CHANGES[change](path, other)
    except (OSError, SafetensorError):
        assert sys.platform == "win32"  # which refuses the writer
    assert sys.platform == "win32" or not path.exists() or path.read_bytes() != before
    assert_same(first, WAN)
    assert_same(second, WAN)


@on_linux
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("_patience", lambda: 0, "in time"), ("shutil.disk_usage", lambda _: SimpleNamespace(free=5), "has 5 B free")],
)
def test_with_no_time_or_room_for_a_copy_their_user_hears_before_they_change(name, value, words, tmp_path, monkeypatch):
    path, heard = written(tmp_path / "wan.safetensors", WAN), []

    def lost(cause):
        heard.append((cause, all(it.equal(WAN[key]) for key, it in tensors.items())))

    (tensors,) = mapped(tmp_path, core.load(path), lost=lost)
    monkeypatch.setattr(f"weightloom.core.files.frozen.{name}", value)
    in_another_program(path, None)
    ((cause, were_whole),) = heard
    assert words in cause and str(path) in cause and were_whole
    assert not any(it.any() for it in tensors.values())  # read past the file's end, they would have ended us


@on_linux
def test_a_new_date_is_no_loss(tmp_path):
    path, heard = written(tmp_path / "wan.safetensors", WAN), []
    (tensors,) = mapped(tmp_path, core.load(path), lost=heard.append)
    os.utime(path, (0, 0))
    in_another_program(path, None)
    assert_same(tensors, WAN)
    assert not heard


def test_a_source_that_is_not_mapped_can_be_replaced_on_any_system(tmp_path):
    path = written(tmp_path / "wan.safetensors", WAN)
    (tensors,) = mapped(tmp_path, core.load(path), may_map=lambda source: False)
    core.save(lazy(models.wan(1)), path, if_exists="replace")
    assert_same(tensors, WAN)


def test_a_source_that_is_open_for_writing_is_copied(tmp_path):
    path = written(tmp_path / "wan.safetensors", WAN)
    with path.open("r+b") as file:
        (tensors,) = mapped(tmp_path, core.load(path))
        file.write(bytes(path.stat().st_size))
    assert_same(tensors, WAN)


def test_a_source_that_changed_since_it_was_loaded_stops(tmp_path):
    model = core.load(written(tmp_path / "wan.safetensors", WAN))
    written(tmp_path / "wan.safetensors", models.wan(1))
    with refused("changed after it was loaded"):
        mapped(tmp_path, model)


def test_too_little_disk_stops_before_any_work(tmp_path):
    from weightloom.cli.demo.random_wan import random_model

    with refused("a temporary file of 140.74 TB", "free", "--temp-directory"):
        mapped(tmp_path, random_model({"a.weight": (2**23, 2**23)}, 0))


def test_hold_tells_the_hosts_cache_what_it_holds(tmp_path):
    model = core.load(written(tmp_path / "wan.safetensors", WAN))
    assert not model._comfy_cache_tensors()
    assert sum(it.nbytes for it in core.hold(model)._comfy_cache_tensors()) == sum(it.nbytes for it in WAN.values())
