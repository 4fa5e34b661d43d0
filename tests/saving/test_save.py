import json
import os
import stat

import pytest
import torch

from support import models
from support.tensors import assert_same, files_under, lazy, metadata_of, read_all, refused, sharded, written
from weightloom import core
from weightloom.core.files.saving.target import folder_for

OLD, NEW = {"a": torch.zeros(2), "b": torch.zeros(2)}, {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}


needs_links = pytest.mark.usefixtures("links")


@pytest.mark.parametrize(
    ("name", "format", "expected"),
    [
        ("my.ptq.safetensors", "safetensors", "my.ptq.safetensors"),
        ("my.ptq", "safetensors", "my.ptq.safetensors"),
        ("x.pt.d/o", "safetensors", "x.pt.d/o.safetensors"),
        ("o.ckpt", "safetensors", "o.safetensors"),
        ("o.ckpt", "pytorch", "o.ckpt"),
        ("v1.5.safetensors", "pytorch", "v1.5.pt"),
    ],
)
def test_only_the_true_extension_is_touched(name, format, expected, tmp_path):
    core.save(lazy(NEW), tmp_path / name, format=format)
    assert files_under(tmp_path) == [expected]
    with refused(tmp_path / expected, "exists"):
        core.save(lazy(NEW), tmp_path / name, format=format, if_exists="stop")


@pytest.mark.parametrize("shard_size", ["", "tensor"])
def test_number_stop_and_replace(shard_size, tmp_path):
    first, second = (core.save(lazy(OLD), tmp_path / "x", shard_size).path for _ in range(2))
    assert (first.stem, second.stem) == ("x", "x_2")
    with refused("exists"):
        core.save(lazy(NEW), tmp_path / "x", shard_size, if_exists="stop")
    assert_same(read_all(first), OLD)
    assert core.save(lazy(NEW), tmp_path / "x", shard_size, if_exists="replace").path == first
    assert_same(read_all(first), NEW)
    assert len(list(tmp_path.iterdir())) == 2 and len(files_under(tmp_path)) == (7 if shard_size else 2)


def test_shards_fill_in_order_and_an_oversized_tensor_has_its_own(tmp_path):
    sizes = {"a": 100, "b": 150, "c": 1000, "d": 1, "e": 249, "f": 1}
    saved = core.save(
        lazy({key: torch.ones(size) for key, size in sizes.items()}, {"title": "x"}), tmp_path / "x", "1kB"
    )
    index = json.loads((saved.path / "model.safetensors.index.json").read_text())
    numbers = dict(zip(sizes, (1, 1, 2, 3, 3, 4), strict=True))
    assert index["weight_map"] == {key: f"model-{number:05}-of-00004.safetensors" for key, number in numbers.items()}
    assert index["metadata"] == {"total_size": 4 * sum(sizes.values())}
    assert core.load(saved.path).metadata["title"] == "x"
    assert all(metadata_of(shard)["format"] == "pt" for shard in saved.path.glob("*.safetensors"))


@pytest.mark.parametrize(("size", "shards"), [("1kB", 2), ("1KiB", 1), ("0.001 mb", 2), (" 5GB ", 1), ("Tensor", 2)])
def test_shard_sizes(size, shards, tmp_path):
    saved = core.save(lazy({"a": torch.ones(128), "b": torch.ones(128)}), tmp_path / "x", size)
    assert files_under(saved.path)[0] == ("model.safetensors" if shards == 1 else "model-00001-of-00002.safetensors")


@pytest.mark.parametrize("size", ["500", "1,5GB", "0GB", "-1GB", "5G", "big"])
def test_unclear_shard_sizes_are_refused(size, tmp_path):
    with refused(size, "`5GB`"):
        core.save(lazy(NEW), tmp_path / "x", size)


@pytest.mark.parametrize(
    ("source", "format", "expected"),
    [
        ("diffusion_pytorch_model.fp16.safetensors", "safetensors", "diffusion_pytorch_model.safetensors"),
        ("diffusion_pytorch_model.safetensors", "pytorch", "diffusion_pytorch_model.bin"),
        ("model.safetensors", "pytorch", "pytorch_model.bin"),
        ("pytorch_model.bin", "safetensors", "model.safetensors"),
    ],
)
def test_a_folder_has_the_names_that_its_library_looks_for(source, format, expected, tmp_path):
    loaded = core.load(written(tmp_path / source, NEW))
    assert files_under(core.save(loaded, tmp_path / "x", as_folder=True, format=format).path) == [expected]


def test_a_bare_name_goes_by_content():
    lora = {"a.lora_A.weight": torch.ones(1, 2), "a.lora_B.weight": torch.ones(2, 1)}
    contents = [models.checkpoint(), models.wan(), lora, models.vae(), models.t5(), models.clip()]
    assert [folder_for(lazy(it)) for it in contents] == [
        "checkpoints",
        "diffusion_models",
        "loras",
        "vae",
        "clip",
        "clip",
    ]


@needs_links
def test_a_path_that_the_graph_reads_is_refused(tmp_path):
    source, index = written(tmp_path / "a.safetensors", OLD), sharded(tmp_path / "set", OLD, 2)
    (tmp_path / "alias").symlink_to(tmp_path)
    merged = core.merge([core.load(source), core.load(index)])
    for target, as_folder in (("a", False), ("alias/a", False), ("set", True), ("set/model-00001-of-00002", False)):
        with refused("read by this very graph"):
            core.save(merged, tmp_path / target, as_folder=as_folder, if_exists="replace")
    assert_same(merged, OLD)


@pytest.mark.parametrize("stranger", ["notes.txt", "other.safetensors", "sub/model.safetensors"])
def test_replace_does_not_delete_a_folder_with_other_things_in_it(stranger, tmp_path):
    folder = core.save(lazy(OLD), tmp_path / "x", "tensor").path
    written(folder / stranger, OLD)
    before = files_under(tmp_path)
    with refused("would delete"):
        core.save(lazy(NEW), folder, "tensor", if_exists="replace")
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@pytest.mark.parametrize("has_config", [False, True])
def test_shards_replace_the_shards_of_another_model(format, has_config, tmp_path):
    alpha, beta = written(tmp_path / "1" / "alpha.safetensors", OLD), written(tmp_path / "2" / "beta.safetensors", NEW)
    if has_config:
        alpha.with_name("config.json").write_text("{}")
    folder = core.save(core.load(alpha), tmp_path / "x", "tensor", format=format).path
    core.save(core.load(beta), folder, "tensor", if_exists="replace")
    assert_same(read_all(folder), NEW)
    assert all(name.startswith("beta") for name in files_under(folder))


def test_replace_does_not_take_a_folder_with_one_lora_in_it_for_a_saved_model(tmp_path):
    mine = written(tmp_path / "loras" / "mine.safetensors", OLD)
    with refused("would delete mine.safetensors"):
        core.save(lazy(NEW), mine.parent, "tensor", if_exists="replace")
    assert_same(read_all(mine), OLD)


@needs_links
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_save_replaces_a_link_and_never_writes_through_it(as_folder, tmp_path):
    blob = written(tmp_path / "cache" / "model.safetensors", OLD)
    link = tmp_path / ("x" if as_folder else "x.safetensors")
    link.symlink_to(blob.parent if as_folder else blob)
    core.save(lazy(NEW), link, as_folder=as_folder, if_exists="replace")
    assert_same(read_all(blob), OLD)
    assert_same(read_all(link), NEW)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_the_umask_is_honoured(umask, tmp_path):
    before = os.umask(umask)
    try:
        file, folder = (core.save(lazy(NEW), tmp_path / "x", size).path for size in ("", "tensor"))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (file, *folder.iterdir())} == {0o666 & ~umask}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o777 & ~umask


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_nan_or_inf_in_an_input_is_reported_by_key(bad, tmp_path):
    loaded = core.load(written(tmp_path / "a.safetensors", {"fine": torch.ones(2), "spoiled": torch.tensor([1, bad])}))
    assert core.save(loaded, tmp_path / "copy").report.warnings == [
        "NaN or inf was copied unchanged from spoiled in a.safetensors."
    ]
    with refused("spoiled in a.safetensors", "NaN or inf"):
        core.save(core.cast(loaded, "fp8_e4m3fn", keys="*"), tmp_path / "cast")
    core.save(core.cast(loaded, keys="!spoiled"), tmp_path / "rest")
    assert files_under(tmp_path) == ["a.safetensors", "copy.safetensors", "rest.safetensors"]
