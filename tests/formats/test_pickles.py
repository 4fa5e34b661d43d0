import argparse
import collections
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch

from support.tensors import E4M3, assert_same, lazy, read_all, refused
from weightloom import core
from weightloom.core.engine import CHUNK

WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3), "b.weight": torch.ones(2)}


def awkward_tensors():
    torch.manual_seed(0)
    w, big = torch.randn(6, 8), torch.randn(3, CHUNK // 2).bfloat16()
    return {
        "w": w,
        "tied": w,
        "transposed": w.t(),
        "rows": w[2:4],
        "columns": w[1:, 3:5],
        "stepped": w.view(-1)[1::3],
        "expanded": w[0, :1].expand(4, 5),
        "channels_last": torch.randn(2, 3, 4, 5).half().contiguous(memory_format=torch.channels_last),
        "big": big,
        "big_transposed": big.t(),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "flags": torch.tensor([True, False]),
    }


def repacked(path, level):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("form", ["zip", "legacy", "protocol 4", "protocol 5", "deflate 0", "deflate 6"])
def test_tied_strided_and_view_tensors_come_out_in_logical_order(form, tmp_path):
    tensors, path = awkward_tensors(), tmp_path / "a.pt"
    if form != "legacy":
        tensors["fp8"] = torch.randn(3, 4).to(E4M3).t()
    protocol = int(form[-1]) if form.startswith("protocol") else 2
    torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=form != "legacy")
    if form.startswith("deflate"):
        repacked(path, int(form[-1]))
    assert_same(read_all(core.save(core.load(path), tmp_path / "out").path), tensors)


def test_a_zip_is_streamed_in_place(tmp_path):
    torch.save(WEIGHTS, tmp_path / "a.pt")
    assert not any(it.data.is_whole or it.data.parents for it in core.load(tmp_path / "a.pt").tensors.values())


@pytest.mark.parametrize("wrapper", ["state_dict", "module", "model", "ema", "params_ema", "model_state_dict"])
def test_wrappers_are_unwrapped(wrapper, tmp_path):
    optimizer = {"state": {0: {"exp_avg": torch.zeros(2)}}}
    torch.save({"step": torch.tensor(3), wrapper: {"state_dict": WEIGHTS}, "optimizer": optimizer}, tmp_path / "a.ckpt")
    assert_same(core.load(tmp_path / "a.ckpt"), WEIGHTS)


def test_with_several_wrappers_the_choice_is_reported(tmp_path):
    torch.save({"ema": {"a.weight": torch.zeros(1)}, "model": WEIGHTS}, tmp_path / "a.ckpt")
    loaded = core.load(tmp_path / "a.ckpt")
    assert_same(loaded, WEIGHTS)
    assert ("Unwrapped", "model, not ema") in loaded.report.rows


def test_a_flat_file_keeps_its_tensors_despite_a_stray_wrapper(tmp_path):
    torch.save(WEIGHTS | {"state_dict": {}, "nested": {"list": [torch.ones(1)]}}, tmp_path / "a.ckpt")
    assert_same(core.load(tmp_path / "a.ckpt"), WEIGHTS | {"nested.list.0": torch.ones(1)})


class AttributeDict(dict):
    pass


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_foreign_objects_are_passed_over_and_reported_and_nothing_runs(zipped, tmp_path):
    looped = []
    looped.append(looped)
    extras = {
        "hyper_parameters": AttributeDict(rate=np.float64(0.1)),
        "callbacks": {MakesAFolder: {"best": torch.tensor(0.5)}},
        "others": [argparse.Namespace(a=1), pathlib.PurePosixPath("x"), np.ones(3), {1, 2}, b"\xff", 10**30, looped],
        "counts": collections.defaultdict(list, {(1, 2): [3]}),
        "trap": MakesAFolder(tmp_path / "ran"),
    }
    torch.save(
        {"state_dict": collections.OrderedDict(WEIGHTS), **extras},
        tmp_path / "a.ckpt",
        _use_new_zipfile_serialization=zipped,
    )
    loaded = core.load(tmp_path / "a.ckpt")
    assert_same(loaded, WEIGHTS)
    assert "AttributeDict" in dict(loaded.report.rows)["Passed over"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "whole Python object"),
        (lambda path: torch.save(torch.ones(2), path), "one tensor with no name"),
        (lambda path: torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), path), "TorchScript"),
        (lambda path: torch.save({"w": torch.eye(2).to_sparse()}, path), "w is no ordinary tensor"),
        (lambda path: torch.save({"w": torch.ones(2)._neg_view()}, path), "w is no ordinary tensor"),
        (lambda path: torch.save({"w": torch.ones(2, device="meta")}, path), "w is no ordinary tensor"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not from `torch.save`"),
        (lambda path: zipfile.ZipFile(path, "w").writestr("model.safetensors", "x"), "Unpack it first"),
        (lambda path: torch.save({"epoch": 1}, path), "no tensors"),
    ],
)
def test_what_cannot_be_read_as_data_is_named(make, words, tmp_path):
    make(tmp_path / "a.pt")
    with refused("a.pt", words):
        core.load(tmp_path / "a.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_off_pickle(zipped, tmp_path):
    path = tmp_path / "a.pt"
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=zipped)
    whole = path.read_bytes()
    for size in range(20, len(whole), 37):
        path.write_bytes(whole[:size])
        with refused("a.pt", "cut off"):
            core.load(path)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_what_we_write(mmap, tmp_path):
    tensors = awkward_tensors() | {"é": torch.randn(5).to(E4M3), "u": torch.ones(2, dtype=torch.uint16)}
    saved = core.save(lazy(tensors, {"title": "x"}), tmp_path / "out", format="pytorch", workers=3)
    assert_same(torch.load(saved.path, weights_only=True, mmap=mmap), tensors)
    assert_same(core.load(saved.path), tensors)
    assert zipfile.ZipFile(saved.path).testzip() is None
    assert "title is left out" in saved.report.warnings[0]


def test_views_of_one_storage_saved_one_a_shard_hold_only_their_own_bytes(tmp_path):
    views = {f"v{index}": row for index, row in enumerate(torch.randn(10, 10_000))}
    torch.save(views, tmp_path / "a.bin")
    shards = list(
        core.save(core.load(tmp_path / "a.bin"), tmp_path / "out", "tensor", format="pytorch").path.glob("*.bin")
    )
    assert len(shards) == 10 and all(shard.stat().st_size < 42_000 for shard in shards)
    assert_same({key: it for shard in shards for key, it in torch.load(shard).items()}, views)


def test_weights_beside_the_wrapper_are_warned_of(tmp_path):
    torch.save({"model": WEIGHTS, "projector": WEIGHTS, "ema": WEIGHTS, "step": torch.ones(())}, tmp_path / "a.pt")
    assert core.load(tmp_path / "a.pt").report.warnings == ["Tensors beside `model` are left out: projector."]
