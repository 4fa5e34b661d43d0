"""Full-size GGUFs with no data, in the real ComfyUI-GGUF. Any diffusion or text case can be named."""

import importlib
import os
import sys
import tempfile
import types
from pathlib import Path

import comfy.sd
import diffusion_cases
import text_cases
import text_oracle
import torch
from diffusion_oracle import WithoutData
from files import opened, saved

from weightloom import core
from weightloom.core.files.containers import CONTAINERS
from weightloom.core.files.saving.file_plan import plan_files

sys.modules["pack"] = types.ModuleType("pack")
sys.modules["pack"].__path__ = [os.environ["COMFYUI_GGUF_DIR"]]
loader, ops = (importlib.import_module(f"pack.{name}") for name in ("loader", "ops"))

# The others are held true against the stock networks, which is quicker.
CASES = []
if os.environ.get("WEIGHTLOOM_EVERY_GGUF"):
    CASES = [*diffusion_cases.CASES, *text_cases.CASES]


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
    with torch.inference_mode(), WithoutData():
        options = {"model_options": {"custom_operations": ops.GGMLOps()}, "metadata": case.metadata}
        model = comfy.sd.load_diffusion_model_state_dict(loader.gguf_sd_loader(path), **options).model
    assert type(model.model_config).__name__ == case.host_class
    return model.diffusion_model


def text_network(case, path):
    clip_type, others = case.loads[0]
    files = [loader.gguf_clip_loader(path), *(saved(opened(text_cases.CASES[it].build())) for it in others)]
    options = {"custom_operations": ops.GGMLOps, "initial_device": torch.device("meta")}
    with torch.inference_mode(), WithoutData():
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
    layers = [it for it in network.modules() if isinstance(it, ops.GGMLLayer) and it.is_ggml_quantized()]
    assert len(layers) == len(model.newly_quantized), (len(layers), len(model.newly_quantized))
    for layer in (it for it in layers if isinstance(it, torch.nn.Linear)):
        assert layer.weight.shape == (layer.out_features, layer.in_features)


CHECKS = (every_packed_weight_lands_in_a_layer_that_decodes_it,)


def uncovered():
    """The names that the pack accepts are those that we write."""
    from weightloom.core.families import FAMILIES

    accepted = {"diffusion": loader.IMG_ARCH_LIST, "text": loader.TXT_ARCH_LIST}
    return {it.id for it in FAMILIES if it.kind in accepted and it.in_gguf not in accepted[it.kind]}
