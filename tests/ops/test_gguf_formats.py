"""GGUF's encoders and mixes. The `gguf` package reads every result."""

from contextlib import nullcontext

import gguf
import pytest
import torch

from support import models
from support.gguf_files import Type, entries_of, stored_in, values_in
from support.layouts import sparse_layout
from support.tensors import lazy, real_values, refused, relative_error
from weightloom import core
from weightloom.core.engine import CHUNK
from weightloom.core.quant.gguf.mixes import MIXES

KEY, OTHER = "blocks.0.a.weight", "blocks.1.a.weight"
# The relative error of llama.cpp b9222's encoder on `weight()`: plain, and weighted with `energy()` as its importance.
LLAMA_CPP = {
    "Q2_K": (0.31898, 0.21643),
    "Q3_K_S": (0.16315, 0.13266),
    "Q4_K_S": (0.07771, 0.06217),
    "Q5_K_S": (0.03938, 0.03263),
    "Q6_K": (0.01960, 0.01656),
    "Q4_0": (0.09630, 0.08138),
    "Q4_1": (0.08485, 0.06077),
    "Q5_0": (0.04798, 0.04055),
    "Q5_1": (0.04103, 0.02963),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weight(seed=0):
    return 0.02 * noise(96, 768, seed=seed) * (0.3 * noise(1, 768, seed=seed + 1)).exp()


def energy():
    return (1.5 * noise(1, 768, seed=9)).exp()


def profile_of(model, energy):
    return core.Profile(
        {key: it.shape for key, it in model.tensors.items()}, {}, dict.fromkeys(model.tensors, (energy, 1))
    )


def through_a_file(state_dict, tmp_path):
    return values_in(core.save(state_dict, tmp_path / "x.gguf").path)


@pytest.mark.parametrize("name", LLAMA_CPP)
def test_the_error_is_less_than_llama_cpps_with_and_without_a_profile(name, tmp_path):
    model, loudness = lazy({KEY: weight()}), energy().sqrt()
    plain, measured = (core.quantize(model, name, profile=it) for it in (None, profile_of(model, energy())))
    assert relative_error(through_a_file(plain, tmp_path)[KEY], weight()) < LLAMA_CPP[name][0]
    assert relative_error(through_a_file(measured, tmp_path)[KEY] * loudness, weight() * loudness) < LLAMA_CPP[name][1]


def test_q8_0_has_the_packages_error(tmp_path):
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight().numpy(), Type.Q8_0), Type.Q8_0))
    ours = through_a_file(core.quantize(lazy({KEY: weight()}), "Q8_0"), tmp_path)[KEY]
    assert relative_error(ours, weight()) <= relative_error(theirs, weight())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*LLAMA_CPP, "Q8_0"])
def test_awkward_weights(name, tmp_path):
    usual, spike = noise(4, 256), torch.zeros(4, 256).index_fill(1, torch.tensor(7), -3)
    cases = [usual, 1e4 * usual, 1e-4 * usual, usual.abs() + 1, -usual.abs() - 1, torch.full((4, 256), 0.3), spike]
    tensors = {
        f"blocks.{n}.a.weight": it for n, it in enumerate([*cases, 0 * usual, 1e-30 * usual, 7e4 * usual.sign()])
    }
    model, extreme = lazy(tensors), torch.zeros(1, 256).index_fill(1, torch.tensor([3, 7, 8]), 1e30)
    saved = core.save(core.quantize(model, name), tmp_path / "a.gguf")
    *found, zeros, tiny, huge = values_in(saved.path).values()
    errors = list(map(relative_error, found, cases))
    assert max(errors) < 1.15 * errors[0] and not zeros.any() and tiny.abs().max() < 1e-6
    assert torch.equal(huge.sign(), usual.sign()) and "1,024 values clamped" in str(saved.report)
    measured = through_a_file(core.quantize(model, name, profile=profile_of(model, extreme)), tmp_path)
    assert (
        all(it.isfinite().all() for it in measured.values()) and relative_error(measured[KEY], usual) < 1.15 * errors[0]
    )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_blocks_bytes_depend_on_its_own_values_and_importance_alone(is_transposed):
    """GPT-2's layers have an input for each row."""
    four = noise(4, 320)
    levels = noise(*((4, 1) if is_transposed else (1, 320)), seed=1).exp()

    def encoded(copies):
        model = lazy({KEY: four.repeat(copies, 1)})
        profile = profile_of(model, levels.repeat(copies if is_transposed else 1, 1))
        return real_values(core.quantize(model, "Q4_K_S", profile=profile))[KEY]

    copies = 3 * CHUNK // four.numel()
    assert torch.equal(encoded(copies), encoded(1).repeat(copies, 1))
    assert not torch.equal(encoded(1), real_values(core.quantize(lazy({KEY: four}), "Q4_K_S"))[KEY])


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: mix.name)
def test_a_file_says_which_mix_it_is(mix, tmp_path):
    saved = core.save(core.quantize(lazy(models.wan(depth=3)), mix.name), tmp_path / "a.gguf").path
    assert gguf.LlamaFileType(entries_of(saved)["general.file_type"]).name == f"MOSTLY_{mix.name}"


@pytest.mark.parametrize(
    ("layout", "sizes"), [("flux1_dev_bfl", (6.80, 6.93, 12.71)), ("wan21_t2v_14b", (8.76, 9.66, 15.41))]
)
def test_full_size_models_come_to_the_published_sizes(layout, sizes, tmp_path):
    model = core.cast(core.load(sparse_layout(tmp_path, layout)), "bf16")
    found = [
        core.save(core.quantize(model, it), tmp_path / "a.gguf", dry_run=True) for it in ("Q4_K_S", "Q4_K_M", "Q8_0")
    ]
    assert [it.nbytes / 1e9 for it in found] == pytest.approx(sizes, abs=0.011)


def test_odd_shapes(tmp_path):
    shapes = {"blocks.0.a.weight": (64, 320), "blocks.0.b.weight": (12, 40), "blocks.0.c.weight": (7, 9)}
    tensors = models.random_tensors(shapes, dtype=torch.float32)
    result = core.quantize(lazy(tensors), "Q4_K_S")
    saved = core.save(result, tmp_path / "a.gguf").path
    assert [it[:2] for it in stored_in(saved).values()] == [("Q4_K", [80, 256]), ("Q5_0", [15, 32]), ("F32", [7, 9])]
    assert all(relative_error(values_in(saved)[key], it) < 0.08 for key, it in tensors.items())
    assert "Not quantized: 1 layer" in str(result.report)


@pytest.mark.parametrize(("width", "is_portable"), [(256, True), (320, False)])
def test_diffusers_loads_it_unless_the_report_says_not(width, is_portable, tmp_path):
    """With a width of 256, only the small layers that read the text have rows that no K type fits."""
    from diffusers import GGUFQuantizationConfig
    from diffusers.models.model_loading_utils import load_gguf_checkpoint
    from diffusers.quantizers.gguf import GGUFQuantizer
    from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

    shapes = {KEY: (2048, width), OTHER: (2048, width), "blocks.0.text.weight": (64, 320)}
    tensors = models.random_tensors(shapes, dtype=torch.float32)
    saved = core.save(core.quantize(lazy(tensors), "Q4_K_S"), tmp_path / "a.gguf")
    assert ("diffusers and stable-diffusion.cpp" in str(saved.report)) != is_portable
    loaded, quantizer = load_gguf_checkpoint(saved.path), GGUFQuantizer(GGUFQuantizationConfig())
    for key, it in tensors.items():
        with nullcontext() if is_portable else pytest.raises(ValueError, match="expected shape"):
            quantizer.check_quantized_param_shape(key, it, loaded[key])
            assert relative_error(dequantize_gguf_tensor(loaded[key]), it) < 0.08


@pytest.mark.parametrize("layout", ["sd15_single", "sdxl_single"])
def test_the_unets_have_whole_rows(layout, tmp_path):
    model = core.select(core.load(sparse_layout(tmp_path, layout)), "@diffusion")
    assert "Not for" not in str(core.save(core.quantize(model, "Q4_K_M"), tmp_path / "a.gguf", dry_run=True).report)


def baked(model, size):
    before = real_values(model)[KEY]
    up, down = noise(len(before), 8, seed=2), noise(8, before.shape[1], seed=3)
    up *= size * before.norm() / (up @ down).norm()
    lora = lazy({"blocks.0.a.lora_B.weight": up, "blocks.0.a.lora_A.weight": down})
    return core.bake_lora(model, lora), before, up @ down


def strength(after, before, edit):
    return float(((after - before).double() * edit).sum() / edit.double().square().sum())


def narrow(name):
    return core.hold(core.quantize(lazy({KEY: 0.02 * noise(400, 512), OTHER: weight()}), name))


@pytest.mark.parametrize("size", [0.001, 0.01, 0.1, 0.5])
@pytest.mark.parametrize("source", [*LLAMA_CPP, "Q8_0", "fp8_e4m3fn_scaled"])
def test_a_lora_survives(source, size, tmp_path):
    edited, before, edit = baked(narrow(source), size)
    for target in dict.fromkeys([source if source[0] == "Q" else "Q8_0", "Q4_K_S"]):
        after = through_a_file(core.quantize(edited, target), tmp_path)[KEY]
        assert strength(after, before, edit) == pytest.approx(1, abs=0.03), target


def test_at_little_cost_and_other_layers_keep_their_bits_while_nearest_warns(tmp_path):
    model = narrow("Q4_K_M")
    edited, before, edit = baked(model, 0.003)
    paths = [core.save(it, tmp_path / "a.gguf").path for it in (model, core.quantize(edited, "Q4_K_M"))]
    assert stored_in(paths[0])[OTHER] == stored_in(paths[1])[OTHER]
    assert relative_error(values_in(paths[1])[KEY], before + edit) < 0.03
    nearest = core.save(core.quantize(edited, "Q4_K_M", rounding="nearest"), tmp_path / "b.gguf")
    assert strength(values_in(nearest.path)[KEY], before, edit) < 0.5 and "of its strength" in str(nearest.report)


def test_stochastic_keeps_an_edit_that_went_through_a_wide_file():
    edited, before, edit = baked(narrow("Q4_K_M"), 0.02)
    after = real_values(core.quantize(lazy(real_values(edited)), "Q4_K_M", rounding="stochastic"))[KEY]
    assert strength(after, before, edit) == pytest.approx(1, abs=0.1)


def test_an_edit_of_a_fine_model_costs_no_more_than_quantizing_it():
    edited, before, edit = baked(narrow("Q8_0"), 0.02)
    ours, fresh = (real_values(core.quantize(it, "Q4_K_M"))[KEY] for it in (edited, lazy({KEY: before + edit})))
    assert relative_error(ours, before + edit) < 1.02 * relative_error(fresh, before + edit)


def test_fusing_and_cutting_rows_keeps_blocks():
    flux = core.quantize(lazy(models.flux()), "Q8_0")
    there = core.to_diffusers_keys(flux)
    assert there.tensors["transformer_blocks.0.attn.to_k.weight"].encoding == "Q8_0"
    back = core.to_comfy_keys(there)
    assert {key: it.encoding for key, it in back.tensors.items()} == {
        key: it.encoding for key, it in flux.tensors.items()
    }
    assert core.compare(flux, back).total.relative_error == 0


def test_a_gguf_fits_its_budget_and_more_bytes_lose_less(tmp_path):
    wan, errors = lazy(models.wan()), []
    for budget in (2_000_000, 2_150_000, 2_300_000):
        fitted = core.quantize_to_budget(wan, f"{budget}B", formats=["Q2_K", "Q4_K_M", "Q6_K"])
        assert budget - 60_000 < core.save(fitted, tmp_path / "x.gguf").nbytes <= budget
        errors.append(core.compare(wan, fitted).total.relative_error)
    assert errors == sorted(errors, reverse=True) and ".gguf" in str(fitted.report)
    with refused("No file can hold both"):
        core.quantize_to_budget(wan, "2MB", formats=["Q4_K", "nvfp4"])


def test_a_large_layer_is_judged_by_some_of_its_rows():
    even = noise(2048, 640)
    coarse = even.round().clamp(-1, 1)  # two bits hold it exactly
    for wanted, layers in (("Q2_K", (coarse, even)), ("Q4_K", (even, coarse))):
        fitted = core.quantize_to_budget(
            lazy(dict(zip((KEY, OTHER), layers, strict=True))), "1.2MB", None, ["Q2_K", "Q4_K"]
        )
        assert fitted.tensors[KEY].encoding == wanted
