"""Blocks as listed, a model that is scaled or zeroed, and one with NaN."""

import pytest
import torch

from support import models
from support.loras import wan_lora
from support.profiles import profile_of, tokens
from support.tensors import assert_same, lazy, read_all, real_values, refused, written
from weightloom import core
from weightloom.cli.main import main

WAN = models.wan()


def stacked(tensors, order):
    result = {key: it for key, it in tensors.items() if not key.startswith("blocks.")}
    for new, old in enumerate(order):
        start = f"blocks.{old}."
        result |= {f"blocks.{new}.{key[len(start) :]}": it for key, it in tensors.items() if key.startswith(start)}
    return result


@pytest.mark.parametrize(
    ("keep", "order"), [("0-2, 1-3", [0, 1, 2, 1, 2, 3]), ("3,0,0", [3, 0, 0]), ("1,0,2-3", [1, 0, 2, 3])]
)
def test_blocks_come_as_listed_and_loras_and_merges_follow_through_a_file(keep, order, tmp_path):
    listed = core.load(core.save(core.prune(lazy(WAN), keep, as_listed=True), tmp_path / "listed").path)
    assert_same(listed, stacked(WAN, order))
    other, lora = lazy(models.wan(1)), lazy(wan_lora(WAN))
    assert_same(core.merge([listed, other]), stacked(core.to_tensors(core.merge([lazy(WAN), other])), order))
    wanted = stacked(core.to_tensors(core.bake_lora(lazy(WAN), lora)), order)
    assert_same(core.bake_lora(listed, core.prune(lora, keep, as_listed=True)), wanted)
    if len(order) == 4:
        with refused("nothing tells which numbering"):
            core.bake_lora(listed, lora)
    else:
        assert_same(core.bake_lora(listed, lora), wanted)


def test_two_models_that_repeat_a_block_are_paired_copy_by_copy():
    first, second = (core.prune(lazy(WAN), keep, as_listed=True) for keep in ("1,1,0", "0,1,1"))
    second = core.merge([second], [0], normalize=False, keys="blocks.2")
    merged = real_values(core.merge([first, second], [0, 1]))
    assert [bool(merged[f"blocks.{n}.ffn.0.weight"].any()) for n in range(3)] == [True, False, True]


def test_a_profile_follows_repeated_blocks():
    profile = profile_of([tokens(64, 2 * n) for n in range(3)])
    model = core.prune(lazy({key: torch.ones(it) for key, it in profile.shapes.items()}), "0-2,1", as_listed=True)
    wanted = {f"blocks.{new}.weight": profile.sketches[f"blocks.{old}.weight"] for new, old in enumerate((0, 1, 2, 1))}
    assert profile.sketches_for(model) == wanted


def test_lists_that_cannot_work():
    for model, keep, options, words in (
        (WAN, "0,0", {}, "turn `as_listed` on"),
        (WAN, "1,0", {"as_listed": True, "dropped": "average"}, "in order"),
        (WAN, "0-3," * 300, {"as_listed": True}, "more than 1,000"),
        (models.t5(), "0-2,0", {"as_listed": True}, "only as the first"),
    ):
        with refused(words):
            core.prune(lazy(model), keep, **options)


@pytest.mark.parametrize("factor", [0, 0.5])
def test_one_model_is_scaled_or_zeroed_where_selected(factor):
    merged = core.to_tensors(core.merge([lazy(WAN)], [factor], normalize=False, keys="blocks.1 ffn"))
    torch.testing.assert_close(merged, {key: it * factor if "blocks.1.ffn" in key else it for key, it in WAN.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_nan_and_inf_become_zeros_and_the_error_names_the_way(dtype, tmp_path):
    sound = torch.randn(64, 64).to(dtype).float()
    damaged = sound.clone()
    damaged[0, :3], sound[0, :3] = (
        torch.tensor([torch.nan, torch.inf, -torch.inf] if dtype.itemsize > 1 else torch.nan),
        0,
    )
    model = core.load(written(tmp_path / "a.safetensors", {"blocks.0.a.weight": damaged.to(dtype)}))
    with refused("Cast with `replace_nan`"):
        real_values(core.merge([model, model], [0.3, 0.7]))
    mended = core.cast(model, "fp32", replace_nan=True)
    found = core.to_tensors(core.merge([mended, mended]), report=(report := core.Report()))
    assert torch.equal(found["blocks.0.a.weight"], sound) and "3 values of NaN or inf became 0" in str(report)
    with refused("NaN or inf"):
        real_values(core.merge([mended, core.load(tmp_path / "a.safetensors")]))


@pytest.mark.parametrize("dequantize", [False, True])
def test_nan_in_the_codes_of_a_quantized_layer_and_a_layer_that_is_lost(dequantize, tmp_path):
    stored = core.to_tensors(core.quantize(lazy({"blocks.0.a.weight": torch.randn(64, 64)})))
    wanted = real_values(core.load(written(tmp_path / "sound.safetensors", stored)))["blocks.0.a.weight"]
    stored["blocks.0.a.weight"].view(torch.uint8)[5], wanted[5] = 0x7F, 0
    mended = core.cast(core.load(written(tmp_path / "a.safetensors", stored)), "fp32", "", dequantize, replace_nan=True)
    found = core.to_tensors(core.cast(mended, "fp32", dequantize=True), report=(report := core.Report()))
    assert torch.equal(found["blocks.0.a.weight"], wanted) and "may still be spoilt" in report.warnings[0]


def test_the_command_replaces_nan_and_changes_no_other_type(tmp_path, capsys):
    weight, norm = torch.tensor([[1.0, torch.nan]] * 2).half(), torch.tensor([1.001, torch.inf]).half()
    path = written(tmp_path / "a.safetensors", {f"blocks.{n}.a.weight": weight for n in range(2)} | {"norm.bias": norm})
    command = [
        "convert",
        "--input",
        str(path),
        "--convert",
        str(tmp_path / "b.safetensors"),
        "--replace-nan",
        "--dtype",
    ]
    assert main([*command, "fp8_scaled"]) != 0 and "plain --dtype" in capsys.readouterr().err
    assert main([*command, "fp8"]) == 0
    wanted = {f"blocks.{n}.a.weight": weight.nan_to_num(0).to(torch.float8_e4m3fn) for n in range(2)}
    assert_same(read_all(tmp_path / "b.safetensors"), wanted | {"norm.bias": norm.nan_to_num(0, 0)})
