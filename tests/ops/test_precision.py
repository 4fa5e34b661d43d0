import json
from dataclasses import replace

import pytest
import torch

from support import models
from support.models import prefixed
from support.tensors import E4M3, assert_same, lazy, refused
from weightloom import core


def narrowed(state_dict):
    return {key for key, tensor in state_dict.tensors.items() if tensor.encoding.startswith("fp8")}


@pytest.mark.parametrize("to_fp8", [core.quantize, lambda state_dict: core.cast(state_dict, "fp8_e4m3fn")])
def test_fp8_takes_the_diffusion_models_block_linears_and_copies_the_rest(to_fp8):
    tensors = prefixed("model.diffusion_model.", models.wan()) | prefixed("text_encoders.t5.transformer.", models.t5())
    result = to_fp8(lazy(tensors))
    linears = {key for key, it in tensors.items() if ".blocks." in key and it.ndim == 2}
    assert narrowed(result) == linears and len(linears) == 40
    computed = core.to_tensors(result)
    assert_same(
        {k: computed[k] for k in tensors if k not in linears}, {k: tensors[k] for k in tensors if k not in linears}
    )


def test_with_no_diffusion_model_the_default_is_every_block_linear():
    tensors = models.t5()
    assert narrowed(core.quantize(lazy(tensors))) == {
        k for k in tensors if k.split(".")[-2] in ("q", "k", "v", "o", "wi", "wo")
    }


def test_whatever_keys_says_only_honoured_scales_are_written():
    quantized = core.quantize(lazy(models.checkpoint()), keys="*")
    assert all(key.startswith("model.") and len(quantized.tensors[key].shape) == 2 for key in narrowed(quantized))
    assert "model.diffusion_model.time_embed.0.weight" in narrowed(quantized)
    assert "shared.weight" not in narrowed(core.quantize(lazy(models.t5()), keys="*"))
    with refused("would ignore a scale"):
        core.quantize(lazy(models.clip()))


def test_a_dit_that_comfy_would_rename_is_refused():
    pixart = lazy(models.pixart_diffusers(d=8))
    with refused("PixArt (diffusers names)", "To Comfy Keys"):
        core.quantize(pixart)
    assert narrowed(core.quantize(core.to_comfy_keys(pixart))) and narrowed(core.cast(pixart, "fp8_e5m2"))


def test_quantized_layers_pass_through_a_cast_unless_asked():
    quantized = core.quantize(lazy(models.wan()))
    assert narrowed(core.cast(quantized, "fp16")) == narrowed(quantized)
    assert "40 quantized layers passed through" in str(core.cast(quantized, "fp16").report)
    assert {it.dtype for it in core.to_tensors(core.cast(quantized, "fp16", dequantize=True)).values()} == {
        torch.float16
    }


def test_quantizing_twice_changes_nothing():
    once = core.quantize(lazy(models.wan()))
    assert_same(core.quantize(once), core.to_tensors(once))


def test_layouts():
    wan = lazy(
        prefixed("model.diffusion_model.", models.wan()) | prefixed("text_encoders.t5.transformer.", models.t5())
    )
    legacy = core.to_tensors(core.quantize(wan, keys="@linear"))
    for prefix, size in (("model.diffusion_model.", 2), ("text_encoders.t5.transformer.", 0)):
        assert (legacy[prefix + "scaled_fp8"].dtype, legacy[prefix + "scaled_fp8"].shape) == (E4M3, (size,))

    e5m2 = core.quantize(wan, "fp8_e5m2_scaled")
    tagged = core.to_tensors(e5m2)
    assert json.loads(bytes(tagged["model.diffusion_model.blocks.0.ffn.0.comfy_quant"]))["format"] == "float8_e5m2"
    assert not [key for key in tagged if key.endswith(("scaled_fp8", "scale_weight"))]
    with refused("fp8_e5m2_scaled", "`tagged`"):
        core.to_tensors(e5m2, "legacy")


def test_the_configs_dtype_follows_a_complete_cast():
    model = replace(lazy(models.t5()), side_files={"config.json": b'{"torch_dtype": "bfloat16"}'})
    assert json.loads(core.cast(model, "fp16").side_file("config.json")) == {"torch_dtype": "float16"}
    assert core.cast(model, "fp16", keys="shared").side_file("config.json") == b'{"torch_dtype": "bfloat16"}'


def test_an_unknown_name_lists_the_known_ones():
    with refused("'half'", "bf16, fp32, fp16, fp8_e4m3fn, fp8_e5m2"):
        core.cast(lazy(models.t5()), "half")
    with refused("'q4'", "fp8_e4m3fn_scaled"):
        core.quantize(lazy(models.t5()), "q4")
