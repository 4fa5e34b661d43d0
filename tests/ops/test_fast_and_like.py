"""`matmul`, `like`, and a release that is edited and quantized again. The releases are made with torch and kitchen."""

import json

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from support import models
from support.loras import wan_lora
from support.tensors import assert_same, lazy, read_all, real_values, refused, relative_error, scaled, tag, written
from weightloom import core
from weightloom.cli.main import main
from weightloom.core.model.profile import Peaks

WAN, TUNED = models.wan(0, depth=2), models.wan(1, depth=2)
LAYERS = [key.removesuffix(".weight") for key in sorted(lazy(WAN).anatomy.linear, reverse=True)]
SPARED = [it for it in LAYERS if it.endswith("cross_attn.k")]
PRECISE = [it for it in LAYERS if it.endswith("ffn.2")]
FULL = "full_precision_matrix_mult"


def kitchen(layer, layout, fields, **options):
    tensors = QuantizedTensor.from_float(WAN[f"{layer}.weight"].float(), layout, **options).state_dict("weight")
    return tensors | {"comfy_quant": tag(**fields)}


def fp8(layer, **fields):
    codes, scale = scaled(WAN[f"{layer}.weight"])
    return {"weight": codes, "weight_scale": scale.view(1), "comfy_quant": tag(format="float8_e4m3fn", **fields)}


def members_of(kind, layer):
    input_scale = {"input_scale": torch.tensor(0.01 * (1 + LAYERS.index(layer)))}
    if kind == "fp8":
        return fp8(layer, **{FULL: True}) if layer in PRECISE else fp8(layer) | input_scale
    if kind == "all fast":
        return fp8(layer) | input_scale
    if kind == "legacy":
        members = fp8(layer)
        return {
            "weight": members["weight"],
            "scale_weight": members["weight_scale"],
            "scale_input": input_scale["input_scale"],
        }
    if kind in ("nvfp4", "awq"):
        smoothing = {"pre_quant_scale": torch.linspace(0.5, 2, WAN[f"{layer}.weight"].shape[1]).bfloat16()}
        fp4 = kitchen(layer, "TensorCoreNVFP4Layout", {"format": "nvfp4"}) | (smoothing if kind == "awq" else {})
        return (fp8(layer) if layer in PRECISE else fp4) | input_scale
    if kind == "int8":
        fields = {"convrot": True, "convrot_groupsize": 16}
        return kitchen(
            layer, "TensorWiseINT8Layout", {"format": "int8_tensorwise", **fields}, per_channel=True, **fields
        )
    fields = {"group_size": 32, "convrot_groupsize": 64}
    return kitchen(layer, "AsymW4A8Int8Layout", {"format": "w6a8_int8", **fields}, bits=6, **fields)


def release(kind, tmp_path):
    tensors = {key: it.float() if "norm" in key else it for key, it in WAN.items()}
    for layer in LAYERS:
        if layer not in SPARED:
            tensors |= {f"{layer}.{name}": part for name, part in members_of(kind, layer).items()}
    if kind == "legacy":
        tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    return tensors, core.load(written(tmp_path / "release.safetensors", tensors))


def assert_alike(found, wanted):
    """The same keys, dtypes and shapes, and the same tags, input scales and column scales."""
    assert {key: (it.dtype, it.shape) for key, it in found.items()} == {
        key: (it.dtype, it.shape) for key, it in wanted.items()
    }
    kept = [key for key in wanted if key.endswith(("comfy_quant", "input_scale", "scale_input", "pre_quant_scale"))]
    assert_same({key: found[key] for key in kept}, {key: wanted[key] for key in kept})


def settings(state_dict):
    """For each quantized layer: whether it is fast, and its input scale."""
    tensors = core.to_tensors(state_dict, "tagged")
    tags = {
        key.removesuffix(".comfy_quant"): json.loads(bytes(it)) for key, it in tensors.items() if "comfy_quant" in key
    }
    return {layer: (not it.get(FULL), float(tensors.get(f"{layer}.input_scale", 0))) for layer, it in tags.items()}


def profile(**peaks):
    """Every input has a root mean square of 1, and unless it is named, a peak of 4 among 1,000 tokens."""
    shapes = {f"{it}.weight": tuple(WAN[f"{it}.weight"].shape) for it in LAYERS}
    energy = {key: (torch.full((1, shape[1]), 1000.0), 1000) for key, shape in shapes.items()}
    return core.Profile(shapes, {}, energy, {f"{it}.weight": peaks.get(it, Peaks(4, 9000, 1000)) for it in LAYERS})


KINDS = {
    "fp8": ("fp8_e4m3fn_scaled", 0.03),
    "all fast": ("fp8_e4m3fn_scaled", 0.03),
    "legacy": ("fp8_e4m3fn_scaled", 0.03),
    "nvfp4": ("nvfp4", 0.1),
    "awq": ("nvfp4", 0.1),
    "int8": ("int8_rotated", 0.01),
    "w6a8": ("w6a8_int8", 0.025),
}


@pytest.mark.parametrize("kind", KINDS)
def test_like_gives_the_releases_keys_types_and_tags_with_the_finetunes_values(kind, tmp_path):
    tensors, like = release(kind, tmp_path)
    saved = core.save(core.quantize(lazy(TUNED), "Q2_K", like=like), tmp_path / "tuned")
    assert_alike(read_all(saved.path), tensors)
    values = real_values(core.load(saved.path))
    assert max(relative_error(values[key], TUNED[key]) for key in TUNED) < KINDS[kind][1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_release_with_a_lora_baked_in_is_quantized_as_it_was(kind, tmp_path):
    tensors, model = release(kind, tmp_path)
    baked = core.bake_lora(model, lazy(wan_lora(WAN)), 0.2)
    saved = core.save(core.quantize(baked, KINDS[kind][0]), tmp_path / "baked")
    assert_alike(read_all(saved.path), tensors)
    before, wanted, found = (
        torch.cat([it[f"{layer}.weight"].flatten() for layer in LAYERS])
        for it in map(real_values, (model, baked, core.load(saved.path)))
    )
    assert float((found - before) @ (wanted - before) / (wanted - before).square().sum()) == pytest.approx(1, abs=0.03)


def test_a_mixed_release_keeps_its_spared_layers_and_those_finer_than_the_format(tmp_path):
    tensors, _ = release("all fast", tmp_path)
    tensors |= {f"{LAYERS[0]}.{name}": part for name, part in members_of("nvfp4", LAYERS[0]).items()}
    baked = core.bake_lora(core.load(written(tmp_path / "mixed.safetensors", tensors)), lazy(wan_lora(WAN)))
    assert_alike(core.to_tensors(core.quantize(baked, "nvfp4")), tensors)
    found = {layer: core.quantize(baked).tensors[f"{layer}.weight"].encoding for layer in LAYERS}
    assert found == {layer: "bf16" if layer in SPARED else "fp8_e4m3fn_scaled" for layer in LAYERS}


@pytest.mark.parametrize("merge", [lambda a, b: core.merge([a, b]), core.blend, lambda a, b: core.merge_deltas(a, [b])])
def test_a_merge_of_fast_releases_takes_the_larger_input_scale_in_either_order(merge, tmp_path):
    tensors, one = release("all fast", tmp_path)
    even = {key: torch.tensor(0.1) for key in tensors if key.endswith("input_scale")}
    other = core.load(written(tmp_path / "other.safetensors", tensors | even))
    wanted = {layer: (True, pytest.approx(max(scale, 0.1))) for layer, (_, scale) in settings(one).items()}
    for merged in (merge(one, other), core.hold(merge(other, one))):
        assert settings(core.quantize(merged)) == wanted


def test_layers_that_the_larger_parent_spared_do_not_count_as_grown(tmp_path):
    _, model = release("fp8", tmp_path)
    merged = core.merge([core.hold(core.quantize(lazy(TUNED))), model], [1, 3])
    assert "grew" not in str(core.save(core.quantize(merged), tmp_path / "merged").report)


def test_gptq_is_refused_by_name_though_its_layers_have_other_keys(tmp_path):
    tensors = {key: it for key, it in WAN.items() if key.removesuffix(".weight") not in LAYERS}
    packed = torch.zeros(4, 4, dtype=torch.int32)
    parts = {"qweight": packed, "qzeros": packed, "scales": torch.ones(1, 4).half()}
    tensors |= {f"{layer}.{name}": part for layer in LAYERS for name, part in parts.items()}
    gptq, plain = core.load(written(tmp_path / "packed.safetensors", tensors)), lazy(WAN)
    for attempt in (
        lambda: core.quantize(gptq),
        lambda: core.quantize(plain, like=gptq),
        lambda: core.merge([gptq, plain], on_mismatch="keep_first"),
        lambda: core.merge([plain, gptq], on_mismatch="keep_first"),
    ):
        with refused("GPTQ"):
            attempt()


def test_keys_can_still_quantize_what_a_release_spared(tmp_path):
    _, model = release("fp8", tmp_path)
    assert "2 layers left unquantized" in str(core.quantize(model).report)
    assert settings(core.quantize(model, keys="@linear")) == settings(model) | dict.fromkeys(SPARED, (False, 0))


def test_like_a_gguf_and_a_gguf_as_it_was(tmp_path):
    def types(path):
        return {key: it.encoding for key, it in core.load(path).tensors.items()}

    mixed = core.quantize(core.quantize(lazy(WAN), "Q4_K_S", "!*cross_attn.k*"), "Q8_0", "blocks.1.ffn.0")
    theirs = core.save(mixed, tmp_path / "release.gguf").path
    baked = core.bake_lora(core.load(theirs), lazy(wan_lora(WAN)))
    for result in (core.quantize(lazy(TUNED), like=core.load(theirs)), core.quantize(baked, "Q4_K_S")):
        assert types(core.save(result, tmp_path / "ours.gguf").path) == types(theirs)


def test_like_follows_prefixes_and_pruning(tmp_path):
    _, like = release("fp8", tmp_path)
    pruned = core.prune(lazy(models.prefixed("model.diffusion_model.", TUNED)), "1")
    wanted = {
        key.replace("blocks.1", "model.diffusion_model.blocks.0"): it
        for key, it in settings(like).items()
        if "blocks.1" in key
    }
    assert settings(core.quantize(pruned, like=like)) == wanted


def test_like_refuses_another_model_and_a_format_that_cannot_be_written(tmp_path):
    tensors, like = release("fp8", tmp_path)
    with refused("release.safetensors", "same model"):
        core.quantize(lazy(models.flux()), like=like)
    with refused("blocks.0.ffn.0.weight is [64, 128]", "same model"):
        core.quantize(lazy(TUNED | {"blocks.0.ffn.0.weight": torch.ones(64, 128)}), like=like)
    with refused("is not quantized", "`state_dict`"):
        core.quantize(like, like=lazy(TUNED))
    with refused("To Comfy Keys"):
        core.quantize(core.to_diffusers_keys(lazy(TUNED)), like=like)
    odd = tensors | {"blocks.0.ffn.0.comfy_quant": tag(format="float8_e4m3fn", secret_sauce=1)}
    with refused("secret_sauce", "cannot write"):
        core.quantize(lazy(TUNED), like=core.load(written(tmp_path / "odd.safetensors", odd)))


@pytest.mark.parametrize("format", ["fp8_e4m3fn_scaled", "fp8_e5m2_scaled", "mxfp8", "nvfp4"])
def test_without_a_precedent_every_layer_is_at_full_precision(format):
    assert settings(core.quantize(lazy(WAN), format)) == dict.fromkeys(LAYERS, (False, 0))


@pytest.mark.parametrize(("format", "limit"), [("fp8_e4m3fn_scaled", 448), ("nvfp4", 448 * 6), ("mxfp8", torch.inf)])
def test_fast_takes_its_scales_from_the_peaks_and_spares_outliers_and_idle_layers(format, limit):
    peaks = {LAYERS[3]: Peaks(80, 9000, 1000), LAYERS[5]: Peaks(4, 9, 1)}
    wanted = {it: (it not in peaks, pytest.approx(2 * (80 if it == LAYERS[3] else 4) / limit)) for it in LAYERS}
    fast = core.quantize(lazy(WAN), format, profile=profile(**peaks), matmul="fast")
    assert settings(fast) == wanted and "18 layers; 2 at full precision" in str(fast.report)
    budget = f"{fast.nbytes + 30_000}B"
    fitted = settings(core.quantize_to_budget(lazy(WAN), budget, profile(**peaks), format, matmul="fast"))
    assert len(fitted) > 15 and fitted == {layer: wanted[layer] for layer in fitted}


def test_fast_without_peaks_stops_and_names_calibrate():
    old = core.Profile(profile().shapes, {}, profile().energy)
    for given in (None, old):
        with refused("Calibrate"):
            core.quantize(lazy(WAN), profile=given, matmul="fast")
        with refused("Calibrate"):
            core.quantize_to_budget(lazy(WAN), "2MB", given, matmul="fast")
    assert "changes nothing" in core.quantize(lazy(WAN), "int8_rotated", matmul="fast").report.warnings[0]


def test_matmul_changes_no_code_and_another_format_gets_scales_for_the_same_peaks(tmp_path):
    _, model = release("fp8", tmp_path)
    theirs = settings(model)
    precise = core.quantize(model, matmul="full_precision")
    assert settings(precise) == {layer: (False, scale) for layer, (_, scale) in theirs.items()}
    assert settings(core.quantize(precise, keys="!*cross_attn.k*", matmul="fast")) == theirs
    assert_same(real_values(precise), real_values(model))
    assert settings(core.quantize(model, "nvfp4", "!*cross_attn.k*")) == {
        layer: (is_fast, pytest.approx(scale / 6)) for layer, (is_fast, scale) in theirs.items()
    }


def test_a_scale_for_smoothed_inputs_is_not_used_without_the_smoothing(tmp_path):
    _, model = release("awq", tmp_path)
    found = settings(core.quantize(model, "fp8_e4m3fn_scaled"))
    assert {layer for layer, it in found.items() if it != (False, 0)} == set(PRECISE)


def test_a_copy_keeps_each_layers_matmul_and_the_legacy_layout_says_what_it_loses(tmp_path):
    tensors, model = release("fp8", tmp_path)
    assert_same(read_all(core.save(model, tmp_path / "copy").path), tensors)
    legacy = core.save(model, tmp_path / "legacy", quant_layout="legacy")
    assert read_all(legacy.path)["scaled_fp8"].numel() == 2 and "now at full precision" in str(legacy.report)


def test_the_command_line(tmp_path):
    tensors, _ = release("nvfp4", tmp_path)
    source, out = written(tmp_path / "tuned.safetensors", TUNED), tmp_path / "out.safetensors"
    command = ["convert", "--input", str(source), "--convert", str(out), "--force"]
    assert main([*command, "--like", str(tmp_path / "release.safetensors")]) == 0
    assert_alike(read_all(out), tensors)
    saved = core.save_profile(profile(), tmp_path / "profile").path
    assert main([*command, "--dtype", "FP8_scaled", "--matmul", "fast", "--profile", str(saved)]) == 0
    assert settings(core.load(out)) == dict.fromkeys(LAYERS, (True, pytest.approx(8 / 448)))
