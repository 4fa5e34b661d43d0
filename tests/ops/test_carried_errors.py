"""Rounding by a profile. It is judged by a layer's outputs, on tokens that the profile never saw."""

import re
from functools import cache

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from support.profiles import WIDTH, noise, profile_of, tokens
from support.tensors import assert_same, lazy, real_values, relative_error, scaled
from weightloom import core
from weightloom.core.engine import CHUNK
from weightloom.core.model.tensor import PlainTensor
from weightloom.core.quant import FORMAT_CHOICES
from weightloom.core.quant.nvfp4 import NvFp4
from weightloom.core.steps.rounding import Rounding

KEY, OTHER = "blocks.0.weight", "blocks.1.weight"


@cache
def usual(count=2048, rows=96):
    return profile_of([tokens(count, 0)] * 2, rows)


def model(*shape):
    return lazy({key: 0.02 * noise(*shape or (96, WIDTH), seed=seed) for seed, key in enumerate((KEY, OTHER))})


def error_of(quantized, inputs, original=None):
    before, after = real_values(original or model())[KEY], real_values(quantized)[KEY]
    return relative_error(inputs @ after.T, inputs @ before.T)


@pytest.mark.parametrize("name", FORMAT_CHOICES)
def test_every_format_loses_half_as_much_and_the_report_says_so(name):
    nearest, carried = (core.quantize(model(), name, rounding=it, profile=usual()) for it in ("nearest", "auto"))
    errors = [error_of(it, tokens(500, 7)) for it in (carried, nearest)]
    assert errors[0] < 0.45 * errors[1]
    core.to_tensors(core.cast(carried, "fp32", dequantize=True), report=(report := core.Report()))
    (said,) = (text for _, text in report.rows if "held out" in text)
    assert [float(it) / 100 for it in re.findall(r"([\d.]+)%", said)] == pytest.approx(errors, rel=0.3)


def test_it_is_nearly_as_good_as_gptq_with_the_whole_hessian():
    weight, seen = real_values(model())[KEY], tokens(8192, 0).double()
    scale, hessian = scaled(weight)[1], seen.T @ seen
    factor = torch.linalg.cholesky(hessian.inverse(), upper=True).float()
    for column in range(WIDTH):
        code = (weight[:, column] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        weight[:, column:] += torch.outer(
            code * scale - weight[:, column], factor[column, column:] / factor[column, column]
        )
    ours, theirs = (
        error_of(it, tokens(500, 7)) for it in (core.quantize(model(), profile=usual()), lazy({KEY: weight}))
    )
    assert theirs * 0.9 < ours < theirs * 1.2


def test_no_weight_moves_past_a_neighbour_and_zeros_stay():
    weights = {key: it * (noise(96, WIDTH, seed=5) > 0) for key, it in real_values(model()).items()}
    weights[KEY][3] = 0
    rounded, before = real_values(core.quantize(lazy(weights), "int8_per_row", profile=usual()))[KEY], weights[KEY]
    assert ((rounded - before).abs() <= before.abs().amax(1, keepdim=True) / 127).all()
    assert not rounded[before == 0].any()


@pytest.mark.parametrize(("count", "most"), [(1, 1.03), (4, 1.05), (2048, 1.12)])
def test_on_inputs_with_nothing_in_common_it_stays_close_to_nearest(count, most):
    """Nearest is the best for those. What is lost shrinks with the layer's width, and with fewer tokens."""
    errors = [error_of(core.quantize(model(), profile=it), tokens(500, 7, subject=1)) for it in (usual(count), None)]
    assert errors[0] < most * errors[1]


def test_inputs_that_are_all_zero_leave_the_nearest_codes():
    silent = profile_of([torch.zeros(16, WIDTH)] * 2)
    assert_same(core.quantize(model(), profile=silent), core.to_tensors(core.quantize(model())))


@pytest.mark.parametrize(("name", "width"), [("fp8_e4m3fn_scaled", 720), ("int8_rotated", 960), ("Q4_K_S", 960)])
def test_the_codes_depend_on_neither_workers_nor_kernels_nor_chunks(name, width, monkeypatch):
    rows = 32 * (CHUNK // width // 32 + 2)  # a chunk ends within a row, and rows end within GGUF's blocks
    profile, found = profile_of([tokens(512, 0, width=width)] * 2, rows), []
    quantized = core.cast(core.quantize(model(rows, width), name, KEY, profile=profile), "fp32", dequantize=True)
    for workers, kernels, chunk in ((1, "never", CHUNK), (3, "always", CHUNK), (1, "never", CHUNK // 8)):
        monkeypatch.setenv("WEIGHTLOOM_KERNELS", kernels)
        monkeypatch.setattr("weightloom.core.engine.stage.CHUNK", chunk)
        found.append(core.to_tensors(quantized, workers=workers))
    assert_same(found[0], found[1])
    assert_same(found[0], found[2])


@pytest.mark.parametrize("name", ["fp8_e4m3fn_scaled", "int8_rotated", "Q4_0"])
def test_a_layer_with_a_row_for_each_input_gains_too(name):
    profile = profile_of([tokens(2048, 0)] * 2, WIDTH, lambda inputs, outputs: Conv1D(outputs, inputs))
    original, inputs = model(WIDTH, WIDTH), tokens(500, 7)
    versions = (original, core.quantize(original, name, profile=profile), core.quantize(original, name))
    wanted, carried, nearest = (inputs @ real_values(it)[KEY] for it in versions)
    assert relative_error(carried, wanted) < 0.45 * relative_error(nearest, wanted)


def test_the_column_scales_of_an_awq_release_are_allowed_for():
    awq, rounding = NvFp4(PlainTensor.of(noise(WIDTH, seed=3).mul(0.5).exp(), "scales")), Rounding("auto", KEY, "")
    layers = (awq.quantize(model().tensors[KEY], rounding, None, it) for it in (usual().sketches[KEY], None))
    carried, nearest = (error_of(core.StateDict({KEY: it}), tokens(500, 7)) for it in layers)
    assert carried < 0.45 * nearest


def test_an_edit_of_a_narrow_model_is_kept_as_without_a_profile():
    lora = lazy(
        {"blocks.0.lora_B.weight": 1e-4 * noise(96, 4, seed=3), "blocks.0.lora_A.weight": noise(4, WIDTH, seed=4)}
    )
    baked = core.bake_lora(core.hold(core.quantize(model())), lora)
    plain, measured = (core.quantize(baked, "nvfp4", profile=it) for it in (None, usual()))
    assert torch.equal(real_values(plain)[KEY], real_values(measured)[KEY])
    assert not torch.equal(real_values(plain)[OTHER], real_values(measured)[OTHER])
    assert dict(measured.report.rows)["Edits come first"].startswith("1 layer ")


def test_a_budget_spends_on_the_layer_whose_errors_cannot_be_carried():
    related = tokens(2048, 0)
    unrelated = 0.7 * noise(2048, WIDTH, seed=3) * related.square().mean(0).sqrt()
    profile, formats = profile_of([related, unrelated]), ["Q4_0", "Q8_0"]
    for rounding, wider in (("auto", OTHER), ("nearest", KEY)):
        fitted = core.quantize_to_budget(model(), "130kB", profile, formats, rounding=rounding)
        assert [key for key, it in fitted.tensors.items() if it.encoding == "Q8_0"] == [wider]


def test_added_profiles_serve_both_subjects_and_survive_a_file(tmp_path):
    other = profile_of([tokens(2048, 3, subject=1)] * 2)
    both = core.load_profile(core.save_profile(usual() + other, tmp_path / "both").path)
    assert both.sketches[KEY] is both.sketches[OTHER]
    assert_same(*(core.to_tensors(core.quantize(model(), profile=it)) for it in (both, usual() + other)))
    for inputs in (tokens(500, 7), tokens(500, 7, subject=1)):
        assert error_of(core.quantize(model(), profile=both), inputs) < 0.7 * error_of(core.quantize(model()), inputs)


def test_only_layers_with_one_input_share_a_sketch_and_it_follows_a_prune():
    profile = profile_of([tokens(512, 0), tokens(512, 0, subject=1), tokens(512, 0)])
    first, second, third = profile.sketches.values()
    assert first is third and first is not second
    three = lazy({key: torch.ones(shape) for key, shape in profile.shapes.items()})
    assert profile.sketches_for(core.prune(three, "1-2")) == {KEY: second, OTHER: third}
    parting = profile_of([torch.cat([tokens(512, 0), tokens(512, seed)]) for seed in (3, 5)])
    assert list(parting.sketches) == [KEY]
    assert "1 layer" in dict(core.quantize(model(), profile=parting).report.rows)["Not in the profile"]


def test_a_profile_without_sketches_does_what_it_did_and_says_what_is_to_gain():
    old = core.Profile(usual().shapes, {}, usual().energy)
    assert "Calibrate again" in dict(old.report.rows)["Older profile"]
    unused, weighted = (core.quantize(model(), name, profile=old) for name in ("nvfp4", "Q4_K_S"))
    assert "Calibrate again" in " ".join(unused.report.warnings) and "Older profile" in dict(weighted.report.rows)
    assert_same(unused, core.to_tensors(core.quantize(model(), "nvfp4")))
    assert_same(real_values(weighted), real_values(core.quantize(model(), "Q4_K_S", "", "nearest", usual())))
