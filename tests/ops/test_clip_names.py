"""CLIP in Combine, beyond the plain case, which `test_spellings.py` puts to ComfyUI."""

import pytest
import torch

from support import models
from support.tensors import E4M3, assert_same, lazy, real_values, refused, scaled, tag, written
from weightloom import core

OPEN_CLIP, TRANSFORMERS = "conditioner.embedders.1.model.", "text_encoders.clip_g.transformer."
PROJECTION = torch.arange(48.0).view(6, 8).half()
CLIP = {key: it for key, it in models.clip().items() if "position_ids" not in key}


def placed(clip, prefix):
    clip = clip if isinstance(clip, core.StateDict) else lazy(clip)
    return core.select(core.combine(lazy(models.unet(c=8)), clip, prefix=prefix), "@text")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, E4M3])
def test_there_and_back_keeps_the_bits(dtype):
    clip = {key: it.to(dtype) for key, it in (CLIP | {"text_projection.weight": PROJECTION}).items()}
    there = placed(clip, OPEN_CLIP)
    assert_same({"it": core.to_tensors(there)["text_projection"]}, {"it": clip["text_projection.weight"].T})
    assert_same(placed(there, TRANSFORMERS), clip)


@pytest.mark.parametrize("prefix", [OPEN_CLIP, TRANSFORMERS])
def test_other_spellings_of_transformers_come_out_alike(prefix):
    usual = CLIP | {"text_projection.weight": PROJECTION}
    other = {key.removeprefix("text_model."): it for key, it in CLIP.items()} | {"text_projection": PROJECTION.T}
    assert_same(placed(other, prefix), core.to_tensors(placed(usual, prefix)))


def test_scaled_layers_give_their_real_values(tmp_path):
    layer = "text_model.encoder.layers.0.self_attn.q_proj"
    codes, scale = scaled(CLIP[f"{layer}.weight"])
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": tag(format="float8_e4m3fn")}
    quantized = core.load(written(tmp_path / "clip.safetensors", CLIP | models.prefixed(f"{layer}.", parts)))
    expected = real_values(placed(real_values(quantized), OPEN_CLIP))
    torch.testing.assert_close(real_values(placed(quantized, OPEN_CLIP)), expected)


def test_what_cannot_be_renamed_stops():
    with refused("vision_model.class_embedding", "Select"):
        placed(CLIP | {"vision_model.class_embedding": torch.ones(8)}, OPEN_CLIP)
    with refused("visual.proj", "Select"):
        placed(core.to_tensors(placed(CLIP, OPEN_CLIP)) | {"visual.proj": torch.ones(8, 8)}, TRANSFORMERS)
    with refused("in_proj_weight is made of 3 tensors"):
        placed({key: it for key, it in CLIP.items() if "0.self_attn.k_proj.weight" not in key}, OPEN_CLIP)
