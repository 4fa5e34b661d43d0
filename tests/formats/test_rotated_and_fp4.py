"""Other tools' rotated int8 and nvfp4, against comfy-kitchen."""

import json

import pytest
import torch
from comfy_kitchen.float_utils import from_blocked
from comfy_kitchen.tensor import QuantizedTensor

from support.tensors import assert_same, read_all, real_values, refused, relative_error, tag, written
from weightloom import core

LAYER = "blocks.0.a"
KEY, TAG = f"{LAYER}.weight", f"{LAYER}.comfy_quant"


def weight(rows=256, columns=1024, spread=0.3):
    """Its rows and columns differ in size, as a real one's do."""
    torch.manual_seed(0)
    return (
        0.02
        * torch.randn(rows, columns)
        * (spread * torch.randn(rows, 1)).exp()
        * (spread * torch.randn(columns)).exp()
    )


def values_of(tmp_path, tensors):
    return real_values(core.load(written(tmp_path / "model.safetensors", tensors)))[KEY]


@pytest.mark.parametrize("has_format", [True, False])
@pytest.mark.parametrize("group", [0, 16, 64, 256, 1024])
def test_int8_in_any_group_with_or_without_its_format(group, has_format, tmp_path):
    options = {"convrot": bool(group), "convrot_groupsize": group or 256}
    theirs = QuantizedTensor.from_float(weight(), "TensorWiseINT8Layout", per_channel=True, **options)
    fields = options | ({"format": "int8_tensorwise"} if has_format else {"per_row": True})
    assert (
        relative_error(values_of(tmp_path, theirs.state_dict(KEY) | {TAG: tag(**fields)}), theirs.dequantize()) < 1e-6
    )
    copied = read_all(core.save(core.load(tmp_path / "model.safetensors"), tmp_path / "copy").path)
    assert json.loads(bytes(copied[TAG])) == fields | {"format": "int8_tensorwise"}


@pytest.mark.parametrize("group", [0, 32, 2048, "256", [256], True])
def test_a_group_that_cannot_be_is_refused_by_name(group, tmp_path):
    theirs = QuantizedTensor.from_float(weight(), "TensorWiseINT8Layout", per_channel=True)
    with refused("int8_rotated in groups of"):
        values_of(
            tmp_path,
            theirs.state_dict(KEY) | {TAG: tag(format="int8_tensorwise", convrot=True, convrot_groupsize=group)},
        )


def test_a_width_that_is_no_multiple_of_256_is_rotated_in_groups_of_64():
    wide = weight(8, 320)
    ours = core.to_tensors(core.quantize(core.StateDict.from_tensors({KEY: wide}), "int8_rotated"))
    assert json.loads(bytes(ours.pop(TAG)))["convrot_groupsize"] == 64
    options = {"per_channel": True, "convrot": True, "convrot_groupsize": 64}
    assert_same(ours, QuantizedTensor.from_float(wide, "TensorWiseINT8Layout", **options).state_dict(KEY))


@pytest.mark.parametrize("spread", [0, 0.3])
@pytest.mark.parametrize("rows", [256, 48])
def test_nvfp4_with_no_tag_is_read_and_gets_one(rows, spread, tmp_path):
    theirs = QuantizedTensor.from_float(weight(rows, spread=spread), "TensorCoreNVFP4Layout")
    assert torch.equal(values_of(tmp_path, theirs.state_dict(KEY)), theirs.dequantize())
    copied = core.to_tensors(core.load(tmp_path / "model.safetensors"))
    assert_same(copied, theirs.state_dict(KEY) | {TAG: tag(format="nvfp4")})


@pytest.mark.parametrize(("rows", "spread", "has_config"), [(256, 0, True), (256, 0.3, False), (48, 0, False)])
def test_modelopts_nvfp4_is_told_by_its_config_its_scales_or_their_number(rows, spread, has_config, tmp_path):
    theirs = QuantizedTensor.from_float(weight(rows, spread=spread), "TensorCoreNVFP4Layout")
    tensors = theirs.state_dict(KEY)
    tensors[KEY] = tensors[KEY] << 4 | tensors[KEY] >> 4
    tensors[f"{KEY}_scale"] = from_blocked(tensors[f"{KEY}_scale"], rows, 64)
    if has_config:
        (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "modelopt"}}')
    assert torch.equal(values_of(tmp_path, tensors), theirs.dequantize())
    model = core.load(tmp_path / "model.safetensors")
    assert_same(core.to_tensors(model), tensors)
    for_comfy = core.quantize(model, "nvfp4")
    assert TAG in core.to_tensors(for_comfy) and relative_error(real_values(for_comfy)[KEY], theirs.dequantize()) < 1e-6


def test_a_pre_quant_scale_multiplies_the_columns(tmp_path):
    theirs, smoothing = QuantizedTensor.from_float(weight(), "TensorCoreNVFP4Layout"), torch.rand(1024).bfloat16() + 0.5
    tensors = theirs.state_dict(KEY) | {TAG: tag(format="nvfp4"), f"{LAYER}.pre_quant_scale": smoothing}
    assert torch.equal(values_of(tmp_path, tensors), theirs.dequantize() * smoothing)
