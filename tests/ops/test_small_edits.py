"""An edit of a narrow model arrives at full strength. Strength is the result's change, projected on the edit."""

import pytest
import torch

from support import models
from support.tensors import assert_same, bits, lazy, read_all, real_values, relative_error, scaled
from weightloom import core
from weightloom.core.engine import CHUNK
from weightloom.core.files.containers import DEFAULT
from weightloom.core.quant import FORMATS

KEY, OTHER = "blocks.0.ffn.weight", "blocks.1.ffn.weight"
NARROW = ["fp8_e4m3fn", "fp8_e5m2", *(name for name, format in FORMATS.items() if DEFAULT.holds(format))]


def stored_as(state_dict, name, rounding="auto"):
    if name in FORMATS:
        return core.quantize(state_dict, name, rounding=rounding)
    return core.cast(state_dict, name, dequantize=True, rounding=rounding)


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def narrow_model(name, shape=(320, 512)):
    weights = {key: 0.02 * noise(*shape, seed=seed) for seed, key in enumerate((KEY, OTHER))}
    return core.hold(stored_as(lazy(weights), name))


def lora_for(weight, size, seed=2):
    up, down = noise(len(weight), 8, seed=seed), noise(8, weight.shape[1], seed=seed + 100)
    up *= size * weight.norm() / (up @ down).norm()
    return lazy({"blocks.0.ffn.lora_B.weight": up, "blocks.0.ffn.lora_A.weight": down}), up @ down


def strength(after, before, edit):
    return float(((after - before).double() * edit).sum() / edit.double().square().sum())


def warnings_of(state_dict):
    core.to_tensors(state_dict, report=(report := core.Report()))
    return report.warnings


@pytest.mark.parametrize("size", [0.001, 0.01, 0.1])
@pytest.mark.parametrize("source", NARROW)
def test_a_lora_survives_from_every_format_to_every_other(source, size):
    model = narrow_model(source)
    before = real_values(model)[KEY]
    lora, edit = lora_for(before, size)
    for target in [*NARROW, "bf16", "fp16"]:
        after = real_values(stored_as(core.bake_lora(model, lora), target))[KEY]
        assert strength(after, before, edit) == pytest.approx(1, abs=0.02), target


@pytest.mark.parametrize("name", NARROW)
def test_it_costs_less_than_a_second_quantization_and_untouched_layers_keep_their_bits(name):
    model = narrow_model(name)
    before = real_values(model)[KEY]
    lora, edit = lora_for(before, 0.001)
    result = stored_as(core.bake_lora(model, lora), name)
    first_quantization = relative_error(before, 0.02 * noise(320, 512, seed=0))
    assert relative_error(real_values(result)[KEY], before + edit) < 0.65 * first_quantization
    assert_same(core.select(result, "blocks.1"), core.to_tensors(core.select(model, "blocks.1")))


@pytest.mark.parametrize("name", ["fp8_e4m3fn_scaled", "int8_per_row", "nvfp4"])
def test_each_part_of_an_edit_survives_and_not_only_their_sum(name):
    """A weak LoRA beside a strong change of a few values, which nearest would keep."""
    model = narrow_model(name, (512, 1024))
    before = real_values(model)[KEY]
    lora, edit = lora_for(before, 0.005)
    strong = 0.01 * noise(512, 1024, seed=5) * (noise(512, 1024, seed=6) > 2)
    baked = core.bake_lora(core.bake_lora(model, lazy({"blocks.0.ffn.diff": strong})), lora)
    after = real_values(stored_as(baked, name))[KEY]
    assert strength(after, before + strong, edit) == pytest.approx(1, abs=0.1)


MERGES = {
    "a tenth": lambda base, tuned: core.merge([base, tuned], [0.9, 0.1]),
    "a tenth, put first": lambda base, tuned: core.merge([tuned, base], [0.1, 0.9]),
    "slerp": lambda base, tuned: core.blend(tuned, base, 0.9, "slerp"),
    "a difference": lambda base, tuned: core.add_difference(base, tuned, base, 0.1),
    "task arithmetic": lambda base, tuned: core.merge_deltas(base, [tuned], [0.1], "task_arithmetic"),
    "on a base that cancels": lambda base, tuned: core.merge_deltas(
        lazy(real_values(tuned)), [base], [0.9], "task_arithmetic"
    ),
    "a difference that cancels": lambda base, tuned: core.add_difference(tuned, base, tuned, 0.9),
    "held": lambda base, tuned: core.hold(core.merge([base, tuned], [0.9, 0.1])),
    "by way of bf16": lambda base, tuned: core.cast(core.merge([base, tuned], [0.9, 0.1])),
    "widened first": lambda base, tuned: core.merge([core.cast(base, "fp32", dequantize=True), tuned], [0.9, 0.1]),
}


@pytest.mark.parametrize("name", ["fp8_e4m3fn", "fp8_e4m3fn_scaled", "nvfp4"])
@pytest.mark.parametrize("how", MERGES)
def test_a_small_share_of_a_close_fine_tune_survives(how, name):
    base = narrow_model(name)
    before = real_values(base)
    tuned = {key: it + 0.001 * noise(*it.shape, seed=7) for key, it in before.items()}
    after = real_values(stored_as(MERGES[how](base, lazy(tuned)), name))
    assert strength(after[KEY], before[KEY], 0.1 * (tuned[KEY] - before[KEY])) == pytest.approx(1, abs=0.05)


def test_the_rounding_that_save_does_by_itself_keeps_it_too(tmp_path):
    """Every fp8 value is also a bf16 value."""
    model = narrow_model("fp8_e4m3fn")
    before = real_values(model)[KEY]
    lora, edit = lora_for(before, 0.001)
    assert strength((before + edit).bfloat16().float(), before, edit) < 0.9
    saved = core.save(core.bake_lora(model, lora), tmp_path / "x")
    assert strength(read_all(saved.path)[KEY].float(), before, edit) == pytest.approx(1, abs=0.02)
    assert "% of the edit is kept" in str(saved.report)


def test_a_file_that_will_need_stochastic_rounding_says_so(tmp_path):
    model = core.select(narrow_model("fp8_e4m3fn_scaled", (1024, 1024)), "blocks.0")
    before = real_values(model)[KEY]
    lora, edit = lora_for(before, 0.005)
    saved = core.save(core.cast(core.bake_lora(model, lora), "fp32"), tmp_path / "x")
    assert "`stochastic`" in saved.report.warnings[0]
    after = real_values(core.quantize(core.load(saved.path), rounding="stochastic"))[KEY]
    assert strength(after, before, edit) == pytest.approx(1, abs=0.05)


def test_it_survives_the_fusing_of_q_k_and_v():
    model = core.hold(core.cast(lazy(models.pixart_diffusers(d=256)), "fp8_e4m3fn"))
    key, fused = "transformer_blocks.0.attn1.to_k", "blocks.0.attn.qkv.weight"
    edit = 0.0002 * noise(256, 256, seed=3)
    baked = core.to_comfy_keys(core.bake_lora(model, lazy({f"{key}.diff": edit})))
    before, after = (real_values(it)[fused] for it in (core.to_comfy_keys(model), stored_as(baked, "fp8_e4m3fn")))
    assert strength(after[256:512], before[256:512], edit) == pytest.approx(1, abs=0.02)
    assert torch.equal(after[:256], before[:256])


def test_a_budget_keeps_it():
    model = narrow_model("int8_rotated")
    before = real_values(model)[KEY]
    lora, edit = lora_for(before, 0.002)
    baked = core.bake_lora(model, lora)
    for budget, format in (("190kB", "nvfp4"), ("340kB", "int8_rotated")):
        fitted = core.quantize_to_budget(baked, budget)
        assert fitted.tensors[KEY].encoding == format
        assert strength(real_values(fitted)[KEY], before, edit) == pytest.approx(1, abs=0.02)
    assert "`auto`" in warnings_of(core.quantize_to_budget(baked, "340kB", rounding="nearest"))[0]


def test_ten_bakes_in_a_row_add_up_and_their_noise_does_not():
    model = narrow_model("int8_per_row")
    before, errors = real_values(model)[KEY], []
    lora, edit = lora_for(before, 0.0005)
    for count in range(1, 11):
        model = core.hold(core.quantize(core.bake_lora(model, lora), "int8_per_row"))
        errors.append(relative_error(real_values(model)[KEY], before + count * edit))
    assert strength(real_values(model)[KEY], before, 10 * edit) == pytest.approx(1, abs=0.02)
    assert errors[-1] < 3.6 * errors[0]  # as independent noise grows; repeated noise would be 10 times


@pytest.mark.parametrize("name", NARROW)
def test_nearest_warns_where_it_loses_an_edit_and_only_there(name):
    model = narrow_model(name)
    before = real_values(model)[KEY]
    for size in (0.001, 0.5):
        lora, edit = lora_for(before, size)
        result = stored_as(core.bake_lora(model, lora), name, "nearest")
        kept, warnings = strength(real_values(result)[KEY], before, edit), warnings_of(result)
        assert (kept < 0.8) == (size < 0.5)
        assert bool(warnings) != (0.945 <= kept <= 1.055)
        assert all(f"has {kept:.0%} of its strength. Set `rounding` to `auto`" in it for it in warnings)
        assert not warnings_of(stored_as(core.bake_lora(model, lora), name))


def test_nearest_is_plain_torchs_and_auto_uses_it_where_it_is_enough():
    model = narrow_model("fp8_e4m3fn")
    edit = 0.01 * noise(320, 512, seed=4)
    exact, baked = real_values(model)[KEY] + edit, core.bake_lora(model, lazy({"blocks.0.ffn.diff": edit}))
    assert torch.equal(bits(core.to_tensors(core.quantize(baked, rounding="nearest"))[KEY]), bits(scaled(exact)[0]))
    assert torch.equal(bits(core.to_tensors(core.cast(baked, "fp8_e4m3fn"))[KEY]), bits(exact.to(torch.float8_e4m3fn)))


@pytest.mark.parametrize("name", [*NARROW, "bf16"])
def test_auto_is_nearest_for_a_wide_model(name):
    model = lazy({KEY: 0.02 * noise(64, 256, seed=0).bfloat16()})
    baked = core.bake_lora(model, lora_for(real_values(model)[KEY], 0.001)[0])
    assert_same(stored_as(baked, name), core.to_tensors(stored_as(baked, name, "nearest")))


@pytest.mark.parametrize("name", [*NARROW, "bf16"])
def test_stochastic_has_no_bias_and_differs_by_key(name):
    weight = noise(32, 256, seed=0)
    copies = lazy({f"blocks.{n}.a.weight": weight for n in range(100)})
    results = list(real_values(stored_as(copies, name, "stochastic")).values())
    assert relative_error(torch.stack(results).mean(0), weight) < 0.12 * relative_error(results[0], weight)


@pytest.mark.parametrize("name", ["fp8_e4m3fn_scaled", "int8_rotated", "nvfp4"])
def test_the_result_does_not_depend_on_who_reads_it(name, tmp_path):
    model = narrow_model(name, (CHUNK // 768 // 16 * 16 + 32, 768))
    lora, _ = lora_for(real_values(model)[KEY], 0.003)
    result = stored_as(core.bake_lora(model, lora), name)
    saved = core.load(core.save(result, tmp_path / "x", workers=1).path)
    assert_same(result, core.to_tensors(saved, workers=3))
    by_rows = (real_values(core.bake_lora(it, lora)) for it in (result, saved))  # ranges that are no whole chunks
    assert_same(*by_rows)


def test_plain_fp8_gains_a_scale_without_a_second_rounding():
    model = narrow_model("fp8_e4m3fn")
    assert torch.equal(bits(core.to_tensors(core.quantize(model))[KEY]), bits(core.to_tensors(model)[KEY]))
    assert_same(real_values(core.quantize(model)), real_values(model))
