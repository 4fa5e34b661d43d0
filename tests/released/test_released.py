"""What a release promised. The files beside this one may gain entries, and must never change otherwise."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support.gguf_files import values_in
from support.surface import surface
from support.tensors import assert_same, read_all, real_values, written
from weightloom import core
from weightloom.cli.main import main

HERE = Path(__file__).parent
PINNED, NOW = json.loads((HERE / "surface.json").read_text()), surface()


def sources():
    """The two models that the saved files were made from."""
    ramp = torch.arange(64.0).view(8, 8)
    return {
        name: {f"blocks.{n}.mix.weight": (ramp * (n + 1) + shift) % 7 - 3 for n in range(4)}
        for name, shift in (("a", 0), ("b", 2))
    }


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in PINNED for name in PINNED[group]])
def test_the_surface_only_grows(group, name):
    for part, pinned in PINNED[group][name].items():
        now = NOW[group][name][part]
        if part == "flags":  # their order does not matter
            now = sorted(now, key=lambda it: [*(old["name"] for old in pinned), it["name"]].index(it["name"]))
        for old, new in zip(pinned, now[: len(pinned)], strict=True):
            choices = {"choices": new["choices"][: len(old["choices"])]} if "choices" in old else {}
            assert new | choices == old
        assert not any(new.get("required") for new in now[len(pinned) :])


def test_everything_public_is_pinned():
    assert {group: sorted(names) for group, names in NOW.items()} == {
        group: sorted(names) for group, names in PINNED.items()
    }


@pytest.mark.parametrize("saved", ["workflow_0.1.json", "recipe_1.safetensors"])
def test_saved_workflows_recipes_and_profiles_give_the_same_tensors(saved, tmp_path, capsys):
    for name, tensors in sources().items():
        written(tmp_path / "checkpoints" / f"{name}.safetensors", tensors)
    (tmp_path / "weightloom_profiles").mkdir()
    shutil.copy(HERE / "profile_1.safetensors", tmp_path / "weightloom_profiles")
    assert main(["run", str(HERE / saved), "--models", str(tmp_path), "--output", str(tmp_path)]) == 0
    assert_same(read_all(tmp_path / "recipe_1.safetensors"), read_all(HERE / "recipe_1.safetensors"))
    shown = capsys.readouterr()
    assert "keep = 0-1,3" in shown.out and "differs" not in shown.err


def test_a_saved_profile_opens_whole():
    profile = core.load_profile(HERE / "profile_1.safetensors")
    assert profile.influence == {f"blocks.{n}": (total, 2) for n, total in enumerate((1.0, 0.5, 0.125, 0.25))}
    assert [(total.tolist(), count) for total, count in profile.energy.values()] == [([list(range(8))], 16)] * 4


def test_a_saved_profile_with_peaks_opens_whole():
    old, new = (core.load_profile(HERE / f"profile_{version}.safetensors") for version in (1, 2))
    assert (new.shapes, new.influence) == (old.shapes, old.influence) and not old.peaks
    torch.testing.assert_close(new.energy, old.energy)
    assert list(new.peaks.values()) == [(n + 1.5, 32, 16) for n in range(4)]


def test_a_saved_profile_with_sketches_opens_whole():
    sketches = list(core.load_profile(HERE / "profile_2_with_sketches.safetensors").sketches.values())
    assert [it.tokens for it in sketches] == [14, 14, 14, 7] and sketches[0] is sketches[2]
    rows = torch.arange(41.0)[:, None] + torch.arange(8)
    for sketch, wanted in ((sketches[0], rows), (sketches[3], 2 * rows)):
        parts = (sketch.rest, sketch.held_out, sketch.directions)
        assert [it.tolist() for it in parts] == [wanted[0].tolist(), wanted[1:9].tolist(), wanted[9:].tolist()]


def test_a_saved_record_of_kept_blocks_pairs_them():
    whole = core.StateDict.from_tensors({f"blocks.{n}.mix.weight": torch.full((2, 2), 10.0 * n) for n in range(4)})
    merged = core.to_tensors(core.merge([core.load(HERE / "kept_blocks_1.safetensors"), whole], normalize=False))
    assert [float(tensor[0, 0]) for tensor in merged.values()] == [0, 22, 33]


def test_a_saved_record_of_repeated_blocks_pairs_them():
    whole = core.StateDict.from_tensors({f"blocks.{n}.mix.weight": torch.full((2, 2), 10.0 * n) for n in range(4)})
    merged = core.to_tensors(core.merge([core.load(HERE / "kept_blocks_2.safetensors"), whole], normalize=False))
    assert [float(merged[f"blocks.{n}.mix.weight"][0, 0]) for n in range(3)] == [33, 11, 11]


def test_a_saved_gguf_opens_whole():
    model, ramp = core.load(HERE / "types_1.gguf"), torch.arange(512.0).view(2, 256)
    assert model.metadata["title"] == "é" and model.tensors["blocks.1.mix.weight"].encoding == "Q4_K"
    found = real_values(model)
    others = {"scalar": torch.tensor(2.5), "bytes": torch.arange(250, 256, dtype=torch.uint8)}
    assert_same({key: found.pop(key) for key in others}, others)
    wanted = {f"blocks.{n}.mix.weight": ramp * (n + 1) % 7 - 3 for n in range(2)}
    torch.testing.assert_close(found, wanted, atol=0.2, rtol=0)  # half a step of Q4_K
    assert_same(found, {key: values_in(HERE / "types_1.gguf")[key] for key in wanted})


def test_a_saved_sweep_gives_the_same_files(tmp_path):
    a, b = sources().values()
    for name, tensors in sources().items():
        written(tmp_path / "checkpoints" / f"{name}.safetensors", tensors)
    assert main(["run", str(HERE / "sweep.json"), "--models", str(tmp_path), "--output", str(tmp_path)]) == 0
    for share in (0.25, 0.5, 0.75):
        assert_same(read_all(tmp_path / f"a-{share}.safetensors"), {key: a[key].lerp(b[key], share) for key in a})


@pytest.mark.parametrize("saved", ["recipe_1_with_models.safetensors", "fingerprints_1.json"])
def test_saved_fingerprints_find_a_renamed_model_with_other_metadata(saved, tmp_path):
    for name, tensors in sources().items():
        written(tmp_path / "checkpoints" / f"{'z' if name == 'a' else name}.safetensors", tensors, {"title": name})
    assert main(["run", str(HERE / saved), "--models", str(tmp_path), "--output", str(tmp_path)]) == 0
    assert_same(read_all(tmp_path / "copy.safetensors"), sources()["a"])
