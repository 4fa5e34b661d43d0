"""Full-size GGUFs with no data, in the real ComfyUI-GGUF. Any diffusion or text case can be named."""

import importlib
import os
import re
import sys
import tempfile
import types
from pathlib import Path

import comfy.sd
import diffusion_cases
import text_cases
import text_oracle
import torch
from diffusion_oracle import without_data
from files import opened, saved

from weightloom import core
from weightloom.core.families import FAMILIES
from weightloom.core.files.containers import CONTAINERS
from weightloom.core.files.saving.file_plan import plan_files

sys.modules["pack"] = types.ModuleType("pack")
sys.modules["pack"].__path__ = [os.environ["COMFYUI_GGUF_DIR"]]
loader, ops = (importlib.import_module(f"pack.{name}") for name in ("loader", "ops"))

# One for each name that we write, and for each layer that must not be packed.
CASES = [
    "sd15",
    "sdxl",
    "sd35_medium",
    "auraflow",
    "flux1_schnell",
    "z_image",
    "qwen_image",
    "hidream_i1",
    "wan22_s2v",
    "hunyuan_video_15",
    "ltxv_2b",
    "cosmos_predict2_2b",
    "pixeldit",
    "hunyuan3d21",
    "ace_step",
    "sam3",
    "clip_l",
    "umt5xxl",
    "qwen3_06b",
    "gemma4_e2b",
]
if os.environ.get("WEIGHTLOOM_EVERY_GGUF"):
    alone = (
        name for name, case in text_cases.CASES.items() if case.loads and not re.search("gpt_oss|projection", name)
    )
    CASES = [*diffusion_cases.CASES, *alone]
_UNUSED = ("encoder.embed_tokens.weight", "lm_head.weight")


def sparse_gguf(model, path):
    ((tensors, placement),) = plan_files(
        model, CONTAINERS["gguf"], None, False, "auto", {}, core.Report()
    ).weights.values()
    with path.open("wb") as file:
        file.write(placement.frame({})[0][1])
        for key, data in core.to_tensors(
            core.StateDict({k: it for k, it in tensors.items() if it.encoding == "uint8"})
        ).items():
            file.seek(placement.offsets[key])
            file.write(data.numpy().tobytes())
        file.truncate(placement.size)
    return str(path)


def diffusion_network(case, path):
    with torch.inference_mode(), without_data():
        options = {"model_options": {"custom_operations": ops.GGMLOps()}, "metadata": case.metadata}
        model = comfy.sd.load_diffusion_model_state_dict(loader.gguf_sd_loader(path), **options).model
    assert type(model.model_config).__name__ == case.host_class
    return model.diffusion_model


def text_network(case, path):
    clip_type, others = case.loads[0]
    files = [loader.gguf_clip_loader(path), *(saved(opened(text_cases.CASES[it].build())) for it in others)]
    options = {"custom_operations": ops.GGMLOps, "initial_device": torch.device("meta")}
    with torch.inference_mode(), without_data():
        return comfy.sd.load_text_encoder_state_dicts(
            files, None, comfy.sd.CLIPType[clip_type], options
        ).cond_stage_model


def every_packed_weight_lands_in_a_layer_that_decodes_it(name):
    is_text = name not in diffusion_cases.CASES
    case = (text_cases if is_text else diffusion_cases).CASES[name]
    model = core.quantize(opened(case.build(), None if is_text else case.metadata), "Q4_K_M", "*")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = sparse_gguf(model, Path(folder, "a.gguf"))
        try:
            network = (text_network if is_text else diffusion_network)(case, path)
        except Exception as error:
            if text_oracle.lacks_tokenizer_files(error):
                return
            raise
    weights = {it: getattr(it, "weight", None) for it in network.modules() if isinstance(it, ops.GGMLLayer)}
    layers = [it for it, weight in weights.items() if getattr(weight, "tensor_type", 0) not in (0, 1, 30)]  # not plain
    spare = len(model.newly_quantized) - len(layers)
    assert 0 <= spare <= sum(key in _UNUSED for key in model.newly_quantized), spare
    for layer in (it for it in layers if isinstance(it, torch.nn.Linear)):
        assert layer.weight.shape == (layer.out_features, layer.in_features)


CHECKS = (every_packed_weight_lands_in_a_layer_that_decodes_it,)


def uncovered():
    """The names that the pack accepts are those that we write."""
    accepted = {"diffusion": loader.IMG_ARCH_LIST, "text": loader.TXT_ARCH_LIST}
    return {it.id for it in FAMILIES if it.kind in accepted and it.in_gguf not in {"", *accepted[it.kind]}}
