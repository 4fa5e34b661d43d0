"""Whose model it is, and what other programs are told of it."""

import pytest

from support import models
from support.layouts import sparse_layout
from support.loras import wan_lora
from support.tensors import lazy, metadata_of
from weightloom import core

THEIRS = {"modelspec.title": "Their Mix", "modelspec.author": "Them", "modelspec.thumbnail": "data:", "note": "x"}


def warnings(state_dict, tmp_path):
    return " ".join(core.save(state_dict, tmp_path / "a", dry_run=True).report.warnings)


def test_a_merge_is_warned_of_until_it_is_its_makers(tmp_path):
    a, b = lazy(models.wan(0, depth=1), THEIRS), lazy(models.wan(1, depth=1))
    assert not warnings(core.quantize(a), tmp_path) and not warnings(core.blend(b, a), tmp_path)
    for merged in (core.blend(a, b), core.merge([a, b]), core.add_difference(a, b, a), core.merge_deltas(a, [b])):
        assert 'title "Their Mix", author "Them", thumbnail' in warnings(core.quantize(merged), tmp_path)
    named = core.edit_metadata(merged, {"modelspec.title": "Mine", "modelspec.author": "Them"})
    assert "first model's thumbnail." in warnings(named, tmp_path)
    assert not warnings(core.edit_metadata(named, remove=["*thumbnail"]), tmp_path)


def test_so_is_a_merge_of_loras(tmp_path):
    one, other = (lazy(wan_lora(models.wan(depth=1), seed), THEIRS) for seed in (0, 100))
    assert "Their Mix" in warnings(core.merge_loras([one, other]), tmp_path)
    assert "Their Mix" not in warnings(core.merge_loras([one], [0.5]), tmp_path)


@pytest.mark.parametrize(
    ("layout", "architecture"),
    [
        ("sd15_single", "stable-diffusion-v1"),
        ("sd15_inpaint", "stable-diffusion-v1-inpainting"),
        ("sdxl_single_vpred", "stable-diffusion-xl-v1-base"),
        ("sd3_medium_single", "stable-diffusion-v3-medium"),
        ("flux1_dev_allinone", "Flux.1-dev"),
        ("wan21_t2v_1_3b", "wan-2_1-text2video-1_3b"),
        ("wan21_i2v_14b", "wan-2_1-image2video-14b"),
        ("wan21_vace_14b", None),
        ("flux1_dev_diffusers", None),
        ("t5xxl_encoder", None),
    ],
)
def test_the_entries_that_other_programs_need_are_filled_in(layout, architecture, tmp_path):
    found = core.edit_metadata(core.load(sparse_layout(tmp_path, layout)), {"modelspec.author": "Me"}).metadata
    assert (found.get("modelspec.architecture"), found["modelspec.sai_model_spec"]) == (architecture, "1.0.0")
    assert ("modelspec.implementation" in found) == bool(architecture) and found["modelspec.title"]
    assert (found.get("modelspec.prediction_type") == "v") == ("vpred" in layout)


def test_what_the_file_says_of_itself_stays(tmp_path):
    own = {"modelspec.architecture": "stable-diffusion-v1/custom", "modelspec.resolution": "768x768"}
    named = core.edit_metadata(lazy(models.checkpoint(), own), {"modelspec.title": "Mine"})
    assert metadata_of(core.save(named, tmp_path / "a").path).items() >= (own | {"modelspec.title": "Mine"}).items()
    assert core.edit_metadata(lazy(models.checkpoint()), {"note": "x"}).metadata == {"note": "x"}
