import pytest
import torch

from support import models
from support.layouts import sparse_layout
from support.tensors import lazy, real_values, refused
from weightloom import core
from weightloom.core.ratios.curves import PRESETS, sample_curve

WAN = lazy(models.wan())


def by_block(rules, model=WAN, default=0.5):
    values = core.BlockWeights(rules, default).resolve(model)
    return [values[block.keys[0]] for block in model.anatomy.trunk]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("", [0.5] * 4),
        ("blocks = 1\nblocks.1-2 = 0  # the last match wins", [1, 0, 0, 1]),
        ("\ufeff// all\r\n\r\n* = 25%\r\n", [0.25] * 4),
        ("blocks.0, blocks.3 = -.5;", [-0.5, 0.5, 0.5, -0.5]),
        ("blocks.0=1; blocks.1=0, blocks.2=2\tblocks.3=3", [1, 0, 2, 3]),
        ("blocks.1-3 = 0 -> 1", [0.5, 0, 0.5, 1]),
        ("blocks = 0->3->0", [0, 2, 2, 0]),
        ("blocks.0-2 = grad_v", [1, 0, 1, 0.5]),
        ("Reverse-Cosine", [0, 0.25, 0.75, 1]),
        ("blocks.2-3 = 0, 1", [0.5, 0.5, 0, 1]),
        *((text, [0, 1, 0.25, 1]) for text in ("0,1,0.25,1", "0; 1; 0.25; 1;", "0\t1\t.25\t1", "0\r\n1\r\n0.25\r\n1")),
        *((text, [0, 1, 0.25, 1]) for text in ("[0, 1,\n 2.5e-1, 1]", "[\n0, 1, 0.25, 1\n]", "0，1，0.25，1")),  # noqa: RUF001
        ("1,1,1,1\nblocks.2 = 0", [1, 1, 0, 1]),
    ],
)
def test_rules_as_people_type_them(rules, expected):
    assert by_block(rules) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("* = 1\nblocks.0 = 0,8", ["Line 2", "could be 0.8"]),
        ("0,5; 0,8; 1; 0,2", ["Line 1", "could be 0.5"]),
        ("0,5 0,8", ["could be 0.5"]),
        ("blocks = 0,2 -> 1", ["`0,2` is no number"]),
        ("blocks.0 = 0,8, blocks.1 = 1", ["unclear where one rule ends"]),
        ("\n\nblocks.0 0.5", ["Line 3", "no number"]),
        ("blocks = GRAD_W", ["Did you mean GRAD_"]),
        ("blocks =", ["no value"]),
        ("= 1", ["nothing stands before"]),
        ("blocks = nan", ["no number"]),
        ("blocks = 80", ["write 80%"]),
        ("0,,1,1,1", ["no number between"]),
        ("0.1,0.2,0.3", ["has 3 numbers", "takes 4"]),
        ("blocks.0-1 = 1, 0, 1", ["has 3 numbers", "takes 2"]),
        ("# fine\nblocks.4 = 1", ["Line 2", "matches no key"]),
        ("head = 0 -> 1", ["needs blocks"]),
    ],
)
def test_no_line_is_skipped(rules, words):
    with refused(*words):
        by_block(rules)


def test_a_curve_runs_through_double_then_single_blocks_and_spares_side_branches():
    assert by_block("0 -> 4", lazy(models.flux())) == [0, 1, 2, 3, 4]
    vace = lazy(models.wan(vace=2))
    assert core.BlockWeights("1,1,1,1", 0).resolve(vace)["vace_blocks.1.modulation"] == 0
    assert core.BlockWeights("* = 0 -> 1").resolve(vace)["vace_blocks.1.modulation"] == 1


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("GRAD_V", {0: 1, 1: 0.9166667, 12: 0}),
        ("WRAP08", {3: 1, 4: 0, 20: 0, 21: 1}),
        ("MID12_50", {4: 0, 5: 0.5, 18: 0.5, 19: 0}),
        ("RING08_SOFT", {5: 0.5, 6: 1, 9: 0.5, 10: 0, 19: 0.5}),
        ("SMOOTHSTEP*3", {1: 0.015191, 10: 0.8715278, 24: 1}),
        ("R_SMOOTHSTEP/4", {1: 0.9259259, 6: 0}),
        ("COSINE", {1: 0.9957224}),
        ("TRUE_CUBIC_HERMITE", {0: 0, 1: 0.1990319, 12: 0.5208333}),
        ("FAKE_REVERSE_CUBIC_HERMITE", {1: 0.8424238}),
    ],
)
def test_presets_have_supermergers_values_at_25_blocks(name, points):
    assert len(PRESETS) == 38
    assert {index: sample_curve(PRESETS[name], 25)[index] for index in points} == pytest.approx(points, abs=1e-6)


SD15 = {
    "cond_stage_model": 0,
    "time_embed": 1,
    "input_blocks.0": 1,
    "input_blocks.11": 12,
    "middle_block": 13,
    "output_blocks.0": 14,
    "model.diffusion_model.out": 25,
}
SDXL = {
    "conditioner": 0,
    "label_emb": 1,
    "input_blocks.8": 9,
    "middle_block": 10,
    "output_blocks.0": 11,
    "model.diffusion_model.out": 19,
}
SDXL_26 = SDXL | {"middle_block": 13, "output_blocks.0": 14, "model.diffusion_model.out": 22}
FLUX = {
    "clip_l": 0,
    "t5xxl": 1,
    "guidance_in": 2,
    "double_blocks.0": 3,
    "single_blocks.0": 22,
    "single_blocks.37": 59,
    "final_layer": 60,
}


@pytest.mark.parametrize(
    ("name", "length", "slots"),
    [
        ("sd15_single", 26, SD15),
        ("sd15_single", 25, SD15),
        ("sdxl_single", 20, SDXL),
        ("sdxl_single", 19, SDXL),
        ("sdxl_single", 26, SDXL_26),
        ("flux1_dev_allinone", 61, FLUX),
    ],
)
def test_pasted_lists_follow_their_conventions(name, length, slots, tmp_path):
    model, first = core.load(sparse_layout(tmp_path, name)), int(length in (19, 25))
    values = core.BlockWeights(",".join(str(slot / 100) for slot in range(first, first + length)), -1).resolve(model)
    for selector, slot in (slots | {"@vae": -100}).items():
        assert {values[key] for key in core.select_keys(model, selector)} == {slot / 100 if slot >= first else -1}
    with refused("has 16 numbers", str(length)):
        core.BlockWeights("1 " * 16).resolve(model)


def test_they_plug_into_every_weight_share_and_strength_and_are_reported():
    zeros, ones = (
        lazy({key: torch.full((1,), value) for key in ("blocks.0.a.w", "blocks.1.a.w", "head")}) for value in (0.0, 1.0)
    )
    weights = core.BlockWeights("0.25, 1", 0)
    for merged in (
        core.merge([zeros, ones], [1, weights], normalize=False),
        core.merge([zeros, ones], [core.BlockWeights("0.75, 0", 1), weights]),
        core.blend(zeros, ones, weights),
        core.add_difference(zeros, ones, zeros, weights),
        core.merge_deltas(zeros, [ones], [weights], "task_arithmetic"),
        core.merge_deltas(zeros, [ones], strength=weights),
    ):
        assert [tensor.item() for tensor in real_values(merged).values()] == [0.25, 1, 0]
        assert ["blocks.0", "0.25"] in [line.split() for line in merged.report.detail]
    with refused("add up to 0, first at head"):
        core.merge([zeros, ones], [weights, weights])


def test_a_bare_number_means_everything():
    checkpoint = lazy(models.checkpoint())
    assert set(core.BlockWeights("0.25", default=1).resolve(checkpoint).values()) == {0.25}


def test_the_layers_before_and_after_the_blocks():
    flux = lazy(models.flux())
    outside = {key for key in flux.tensors if "_blocks." not in key}
    assert set(core.select_keys(flux, "@exit")) == {key for key in outside if key.startswith("final_layer.")}
    assert set(core.select_keys(flux, "@entry")) == {key for key in outside if not key.startswith("final_layer.")}


@pytest.mark.parametrize("pasted", ["0.1, 0.2, 0.3, 0.4", "[0.1,\n0.2,\n0.3,\n0.4]", "0.1 0.2\n0.3 0.4"])
def test_a_number_above_a_list_is_not_counted_into_it(pasted):
    rules = core.BlockWeights(f"0\n{pasted}").rules
    assert [it.value for it in rules] == [0, (0.1, 0.2, 0.3, 0.4)]


def test_supermergers_names_mean_the_places_in_its_lists():
    checkpoint = lazy(
        models.prefixed("model.diffusion_model.", models.sd15())
        | models.prefixed("cond_stage_model.transformer.", models.clip())
    )
    names = ["BASE", *(f"IN{n:02}" for n in range(12)), "M00", *(f"out{n}" for n in range(12))]
    rules = "\n".join(f"{name} = {number / 100}" for number, name in enumerate(names))
    by_name = core.BlockWeights(rules).resolve(checkpoint)
    assert by_name == core.BlockWeights(", ".join(str(n / 100) for n in range(26))).resolve(checkpoint)
    assert {it for key, it in by_name.items() if ".input_blocks.4." in key} == {0.05}
    for nickname, plain in (("IN04-IN06", "input_blocks.4-6"), ("MID attn2", "middle_block attn2"), ("CLIP", "@text")):
        assert core.select_keys(checkpoint, nickname) == core.select_keys(checkpoint, plain)


def test_they_fit_the_model_in_hand():
    unet, flux = (
        lazy(models.sdxl()),
        lazy(
            models.prefixed("model.diffusion_model.", models.flux())
            | models.prefixed("text_encoders.t5xxl.transformer.", models.t5())
        ),
    )
    assert set(core.BlockWeights("BASE = 0").resolve(unet).values()) == {0.5}
    with refused("no `IN09`", "IN08"):
        core.BlockWeights("IN09 = 1").resolve(unet)
    with refused("`IN04` matches no key"):
        core.BlockWeights("IN04 = 1").resolve(flux)
    assert core.select_keys(flux, "D01, S0-1, T5") == core.select_keys(
        flux, "double_blocks.1, single_blocks.0-1, @text"
    )
