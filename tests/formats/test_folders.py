import json

import pytest
import torch

from support import models
from support.tensors import assert_same, files_under, refused, sharded, written
from weightloom import core

TENSORS = {f"layers.{index}.a.weight": torch.full((2,), float(index)) for index in range(12)}
NAMINGS = [
    ("model-{:05}-of-{:05}.safetensors", "model.safetensors.index.json"),
    ("fp8_converted_model-{:05}-of-{:05}.safetensors", None),
    ("pytorch_model-{:05}-of-{:05}.bin", "pytorch_model.bin.index.json"),
    ("pytorch_model-{:05}-of-{:05}.bin", None),
    ("model.fp16-{:05}-of-{:05}.safetensors", "model.safetensors.index.fp16.json"),
    ("model-{:05}-of-{:05}.fp16.safetensors", "model.safetensors.fp16.index.json"),
    ("part_{}-of-{}.safetensors", None),
    ("weights {} {}.safetensors", "model.safetensors.index.json"),
]


def edit_index(index, change):
    content = json.loads(index.read_text())
    change(content["weight_map"])
    index.write_text(json.dumps(content))
    return index


@pytest.mark.parametrize(("pattern", "index"), NAMINGS)
def test_a_set_of_shards_is_one_model(pattern, index, tmp_path):
    folder = tmp_path / "m [v2] é 模型"
    entry = sharded(folder, TENSORS, 12, pattern, index)
    assert core.find_models(tmp_path) == [f"{folder.name}/{entry.name}"]
    for path in (entry, folder, f"{folder}/"):
        assert_same(core.load(path), TENSORS)

    (folder / pattern.format(2, 12)).unlink()
    assert len(core.find_models(tmp_path)) == 1
    with refused("lacks", pattern.format(2, 12)):
        core.load(entry)


@pytest.mark.parametrize("last", [1, 2])
def test_shards_may_count_from_zero(last, tmp_path):
    for number in range(last + 1):
        written(tmp_path / f"model-{number:05}-of-00002.safetensors", {str(number): torch.ones(1)})
    assert len(core.load(tmp_path).tensors) == last + 1


def test_variants_leftovers_and_pipeline_components_are_separate_entries(tmp_path):
    for pattern, index in (NAMINGS[0], NAMINGS[4]):
        sharded(tmp_path / "transformer", TENSORS, 2, pattern, index)
    for name in (
        "transformer/model.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
        "text_encoder/model.safetensors",
    ):
        written(tmp_path / name, TENSORS)
    for name in (
        "model_index.json",
        "transformer/training_args.bin",
        "vae/a.safetensors.part",
        "vae/._a.safetensors",
        ".cache/b.pt",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert core.find_models(tmp_path) == [
        "text_encoder/model.safetensors",
        "transformer/model.safetensors",
        "transformer/model.safetensors.index.fp16.json",
        "transformer/model.safetensors.index.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]
    for folder, count in ((tmp_path, 5), (tmp_path / "transformer", 3)):
        with refused(f"{count} separate models"):
            core.load(folder)


def test_a_folder_with_a_dit_a_vae_and_a_t5_is_never_one_model(tmp_path):
    for name in ("wan", "vae", "t5"):
        written(tmp_path / f"{name}.safetensors", getattr(models, name)())
    (tmp_path / "config.json").write_text("{}")
    with refused("3 separate models", "t5.safetensors"):
        core.load(tmp_path)
    assert not core.load(tmp_path / "vae.safetensors").side_files


def test_an_index_from_an_older_sharding_points_to_the_set_that_is_there(tmp_path):
    index = sharded(tmp_path, TENSORS, 6)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    first = sharded(tmp_path, TENSORS, 3, index=None)
    assert core.find_models(tmp_path) == [first.name, index.name]
    with refused("needs 6 shards", f"pick {first.name}"):
        core.load(index)
    assert_same(core.load(first), TENSORS)


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text[:-20], lambda text: "// note\n" + text])
def test_a_damaged_index_is_named_when_its_folder_is_loaded(damage, tmp_path):
    index = sharded(tmp_path, TENSORS)
    index.write_text(damage(index.read_text()))
    with refused(index.name, "is not valid JSON"):
        core.load(tmp_path)


def test_an_index_that_disagrees_with_its_shards(tmp_path):
    first, key = "model-00001-of-00003.safetensors", "layers.11.a.weight"
    for change, words in (
        (lambda it: it.pop(key), "does not list"),
        (lambda it: it.update({key: first}), "wrong shard"),
    ):
        loaded = core.load(edit_index(sharded(tmp_path, TENSORS), change))
        assert_same(loaded, TENSORS)
        assert words in loaded.report.warnings[0] and key in loaded.report.warnings[0]
    with refused("ghost", "in none of its shards"):
        core.load(edit_index(sharded(tmp_path, TENSORS), lambda it: it.update(ghost=first)))
    with refused("leaves out model-00002-of-00003"):
        core.load(edit_index(sharded(tmp_path, TENSORS), lambda it: it.update(dict.fromkeys(it, first))))


def test_a_key_in_two_shards_is_settled_by_the_index_or_stops(tmp_path):
    index = sharded(tmp_path, {"a": torch.zeros(1), "b": torch.zeros(1)}, 2)
    second = written(tmp_path / "model-00002-of-00002.safetensors", {"a": torch.ones(1), "b": torch.zeros(1)})
    assert core.to_tensors(core.load(index))["a"] == 0
    with refused("a is in both"):
        core.load(second)


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "..\\x.safetensors", "a/../../x.safetensors", "/x", "C:x", "\\\\h\\x", ".. /x", "", "a\0"],
)
def test_shard_names_cannot_leave_the_folder(name, tmp_path):
    written(tmp_path / "x.safetensors", TENSORS)
    with refused("A shard in"):
        core.load(edit_index(sharded(tmp_path / "model", TENSORS), lambda it: it.update(dict.fromkeys(it, name))))


def test_shards_in_a_subfolder_may_be_named_with_a_backslash(tmp_path):
    written(tmp_path / "parts" / "x.safetensors", TENSORS)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(TENSORS, "parts\\x.safetensors")}))
    assert_same(core.load(index), TENSORS)


def test_links_into_a_hub_cache_are_followed_and_loops_are_not(links, tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "main", tmp_path / "blobs"
    index = sharded(snapshot, TENSORS)
    (snapshot / "config.json").write_text("{}")
    blobs.mkdir()
    for number, path in enumerate(sorted(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    (snapshot / "up").symlink_to(tmp_path)
    (snapshot / "self").symlink_to("self")
    (tmp_path / "gone.safetensors").symlink_to("nowhere")
    assert core.find_models(tmp_path) == ["gone.safetensors", f"snapshots/main/{index.name}"]
    assert_same(core.load(index), TENSORS)
    assert list(core.load(index).side_files) == ["config.json"]
    with refused("link to a file that is gone"):
        core.load(tmp_path / "gone.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    index = sharded(tmp_path, TENSORS)
    for path, content in ((index, json.loads(index.read_text())), (tmp_path / "config.json", {"n_layers": 12, "é": 1})):
        path.write_bytes(json.dumps(content, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert json.loads(core.prune(core.load(index), "0").side_file("config.json")) == {"n_layers": 1, "é": 1}


def test_listing_opens_no_model_and_one_bad_file_spoils_nothing(tmp_path):
    for number in range(5000):
        (tmp_path / f"{number}.safetensors").touch()
    (tmp_path / "bad.safetensors.index.json").write_text("<html>")
    (tmp_path / "x-00001-of-999999.safetensors").touch()
    assert len(core.find_models(tmp_path)) == 5002
    with refused("bad.safetensors.index.json is not valid JSON"):
        core.load(tmp_path / "bad.safetensors.index.json")


def test_resharding_copies_side_files_but_no_old_weights_or_index(tmp_path):
    source = tmp_path / "source"
    index = sharded(source, TENSORS, 3, *NAMINGS[2])
    side_files = ["1_Pooling/config.json", "README.md", "config.json", "empty.txt", "tokenizer/spiece.model"]
    for name in (*side_files, ".git/config", "onnx/model.onnx", "onnx/config.json", "tf_model.h5"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("" if name == "empty.txt" else '{"name":  "%s"}' % name)  # noqa: UP031
    saved = core.save(core.load(index), tmp_path / "out", "48B").path
    weights = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    assert files_under(saved) == sorted(side_files + weights)
    assert all((saved / name).read_bytes() == (source / name).read_bytes() for name in side_files)


def saved_beside(tmp_path, files):
    source = written(tmp_path / "source/model.safetensors", TENSORS).parent
    for name, content in ({"config.json": "{}"} | files).items():
        (source / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return core.save(core.load(source), tmp_path / "out", as_folder=True)


def test_side_files_with_a_secret_or_a_workflow_are_left_out_and_all_are_named(tmp_path):
    private = {
        "train_config.yaml": "hf_token: abc\n",
        "token.json": '{"token": "0123456789abcdef0123456789abcdef"}',
        "run.bat": f"login hf_{'aB' * 17}".encode("utf-16"),
        "train.py": "get('https://jo:word@a.b')",
        "mine.json": '{"1": {"class_type": "KSampler"}}',
    }
    clean = {
        "config.json": '{"_name_or_path":"org/model",\r\n"api_key": "needed"}',
        "README.md": 'base_model: org/model\r\nTrigger token: ohwx, https://a.b/?v=2, api_key="YOUR_KEY" \xe9'.encode(
            "latin-1"
        ),
        "args.json": '{"hub_token": "<HUB_TOKEN>", "password": null, "image_token": "img"}',
        "vocab.json": '{"password": 1, "class_type": 2}',
        "tokenizer_config.json": '{"secret": 3}',
    }
    saved = saved_beside(tmp_path, private | clean)
    assert files_under(saved.path) == sorted([*clean, "model.safetensors"])
    assert all((saved.path / name).read_bytes() == (tmp_path / "source" / name).read_bytes() for name in clean)
    assert [text.split(",")[0] for label, text in saved.report.rows if label == "Left out"] == sorted(private)
    assert ("Copied", ", ".join(sorted(clean))) in saved.report.rows
    assert [it.split()[0] for it in saved.report.warnings if "seems to hold" in it] == ["config.json"]


@pytest.mark.parametrize(
    "path", ["/home/Jo/bäse", "C:\\Users\\O'Jo, B\\bäse", "D:/a b/Jo/bäse", "//nas/Jo/bäse", "../Jo/bäse"]
)
def test_the_paths_that_libraries_note_are_cut_to_their_last_name(tmp_path, path):
    def files(it):
        return {
            "config.json": json.dumps({"_name_or_path": it, "text": {"_name_or_path": it}}),
            "adapter_config.json": json.dumps({"base_model_name_or_path": it}, indent=4),
            "README.md": f"---\nbase_model: {it}\nx: /a/b\nbase_model:\n- org/x\n- '{it}'\n---\n",
        }

    folder = saved_beside(tmp_path, files(path)).path
    assert {name: (folder / name).read_text("utf-8") for name in files(path)} == files("bäse")


def test_a_model_among_other_files_does_not_take_them_along(tmp_path):
    for name in ("taxes.pdf", "tokenizer.json"):
        (tmp_path / name).touch()
    assert list(core.load(written(tmp_path / "model.safetensors", TENSORS)).side_files) == ["tokenizer.json"]
