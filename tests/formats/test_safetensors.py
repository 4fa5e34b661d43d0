import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tensors import assert_same, lazy, metadata_of, raw_file, refused, written
from weightloom import core
from weightloom.core.model.dtypes import BY_TORCH

ONE = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


def every_dtype():
    torch.manual_seed(0)
    tensors = {}
    for dtype in BY_TORCH:
        for shape in ((), (0,), (2, 0), (3, 5)):
            raw = torch.randint(2 if dtype is torch.bool else 64, (15 * dtype.itemsize,), dtype=torch.uint8)
            tensors[f"{dtype} ü {shape}"] = raw.view(dtype)[: torch.Size(shape).numel()].view(shape).clone()
    return tensors


def test_every_dtype_round_trips_through_the_library_both_ways(tmp_path):
    tensors = every_dtype()
    theirs = written(tmp_path / "theirs.safetensors", tensors, {"format": "pt"})
    assert_same(core.load(theirs), tensors)
    assert_same(load_file(core.save(lazy(tensors), tmp_path / "ours").path), tensors)


def test_a_copy_of_the_librarys_file_is_the_same_file(tmp_path):
    tensors = {key: tensor for key, tensor in every_dtype().items() if tensor.numel()}
    tensors["fp4"] = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    save_file(tensors, tmp_path / "theirs.safetensors", {"format": "pt"})
    ours = core.save(core.load(tmp_path / "theirs.safetensors"), tmp_path / "ours").path
    assert ours.read_bytes() == (tmp_path / "theirs.safetensors").read_bytes()


def test_a_dtype_that_torch_lacks_is_copied_but_not_computed_with(tmp_path):
    header = {"w": {"dtype": "F6_E3M2", "shape": [4], "data_offsets": [0, 3]}}
    loaded = core.load(raw_file(tmp_path / "a.safetensors", header, b"abc"))
    assert core.save(loaded, tmp_path / "copy").path.read_bytes().endswith(b"abc")
    for job in (
        lambda: core.cast(loaded),
        lambda: core.to_tensors(loaded),
        lambda: core.save(loaded, tmp_path / "b", format="pytorch"),
    ):
        with refused("fp6_e3m2"):
            job()


def test_metadata_is_carried_over_sorted_and_as_text(tmp_path):
    found = {
        "format": "pt",
        "b": {"nested": 1},
        "a": "é",
        "sshs_model_hash": "0",
        "modelspec.hash_sha256": "0",
        "prompt": "{}",
    }
    files = [
        core.save(
            core.load(raw_file(tmp_path / "a.safetensors", {"__metadata__": it, "w": ONE}, bytes(4))), tmp_path / "b"
        ).path
        for it in (found, dict(reversed(found.items())))
    ]
    assert metadata_of(files[0]) == {"format": "pt", "a": "é", "b": '{"nested": 1}'}
    assert files[0].read_bytes() == files[1].read_bytes()


def test_what_the_library_accepts_is_accepted(tmp_path):
    byte = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1], "extra": 1}
    header = {"__metadata__": None, "w": ONE | {"data_offsets": [1, 5]}, "byte": byte}
    path = raw_file(tmp_path / "a.safetensors", header, b"\7" + torch.tensor([1.5]).numpy().tobytes())
    assert_same(core.load(path), {"w": torch.tensor([1.5]), "byte": torch.tensor([7], dtype=torch.uint8)})


def test_trailing_bytes_are_warned_of_and_not_written(tmp_path):
    loaded = core.load(raw_file(tmp_path / "a.safetensors", {"w": ONE}, bytes(5)))
    assert "1 byte after its last tensor" in loaded.report.warnings[0]
    assert_same(load_file(core.save(loaded, tmp_path / "b").path), {"w": torch.zeros(1)})


def test_a_cut_off_file_gives_both_sizes(tmp_path):
    path = written(tmp_path / "a.safetensors", {"w": torch.ones(300)})
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    with refused(path, "cut off", f"{len(whole):,}", f"{len(whole) - 1:,}"):
        core.load(path)
    for size in range(80):
        path.write_bytes(whole[:size])
        with refused(path, "again"):
            core.load(path)


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"w": ONE | {"dtype": "F8_E4M3FN"}}, "Known are U64"),
        ({"w": ONE | {"shape": [2]}}, "does not fit"),
        ({"w": ONE | {"shape": [-1, -1]}}, "no valid dtype and shape"),
        ({"w": ONE | {"shape": [True]}}, "no valid dtype and shape"),
        ({"w": ONE | {"shape": [0, 2**40, 2**40], "data_offsets": [0, 0]}}, "no valid dtype and shape"),
        ({"w": ONE | {"data_offsets": [4, 8]}}, "begins at byte 4"),
        ({"w": ONE, "v": ONE}, "begins at byte 0"),
        ({"w": ONE, "__metadata__": [1]}, "metadata"),
        ({"\ud800": ONE}, "not valid Unicode"),
        (b'{"w": ', "not valid JSON"),
        ({}, "no tensors"),
    ],
)
def test_bad_headers(header, words, tmp_path):
    with refused("bad.safetensors", words):
        core.load(raw_file(tmp_path / "bad.safetensors", header, bytes(8)))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git-lfs pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML"),
        (json.dumps({"error": "Unauthorized"}).encode(), "JSON text"),
        (bytes(4096), "download has not finished"),
        (b"", "is empty"),
        (b"Entry not found", "Entry not found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["a.safetensors", "a.ckpt"])
def test_a_file_that_is_no_model_is_named_as_what_it_is(content, words, name, tmp_path):
    (tmp_path / name).write_bytes(content)
    with refused(name, words):
        core.load(tmp_path / name)


def test_the_format_is_told_from_the_bytes(tmp_path):
    tensors = {"w": torch.ones(2)}
    torch.save(tensors, tmp_path / "pickle.safetensors")
    assert_same(core.load(tmp_path / "pickle.safetensors"), tensors)
    assert_same(core.load(written(tmp_path / "safe.ckpt", tensors)), tensors)
    header = json.dumps({"w": ONE}).encode().ljust(128)  # its length begins as a pickle does
    assert_same(core.load(raw_file(tmp_path / "0x80.bin", header, bytes(4))), {"w": torch.zeros(1)})


def test_files_that_no_reader_could_open_are_not_written(tmp_path):
    with refused("__metadata__"):
        core.save(lazy({"__metadata__": torch.ones(1)}), tmp_path / "a")
    with refused("no tensors"):
        core.save(lazy({}), tmp_path / "a")
    assert not list(tmp_path.iterdir())
