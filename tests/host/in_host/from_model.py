"""From Model on what no workflow can reach, in ComfyUI's own Python.

python from_model.py COMFYUI_FOLDER MODELS_FOLDER
"""

# ruff: noqa: E402

import importlib
import json
import sys
from pathlib import Path

import torch

FOLDER, CPU = Path(sys.argv[2]), torch.device("cpu")
sys.path.insert(0, str(Path(__file__).parents[2]))
importlib.import_module("support.in_host").enter_comfy(sys.argv[1], FOLDER)

import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

from support import dynamic_vram
from weightloom import core
from weightloom.host.comfy.from_model import from_model
from weightloom.host.comfy.live_weights import live_tensors
from weightloom.host.comfy.loaders import load_model


def values(state_dict):
    return core.to_tensors(core.cast(state_dict, "fp32"))


def as_bytes(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def taken(layer, patches=None):
    patcher, report = comfy.model_patcher.ModelPatcher(torch.nn.ModuleDict({"it": layer}), CPU, CPU), core.Report()
    patcher.add_patches(patches or {})
    return core.StateDict(live_tensors(patcher, "", "MODEL", report), report=report)


def embeddings_give_their_rows():
    operations, change = comfy.ops.mixed_precision_ops({}, torch.float32), torch.randn(16, 256)
    for format, options in (("float8_e4m3fn", {}), ("int8_tensorwise", {}), ("int8_tensorwise", {"convrot": True})):
        codes = (40 * torch.randn(16, 256)).clamp(-127, 127).to(QUANT_ALGOS[format]["storage_t"])
        scale = torch.rand(16, 1) if format.startswith("int8") else torch.tensor(0.3)
        layer = operations.Embedding(16, 256)
        layer.load_state_dict(
            {"weight": codes, "weight_scale": scale, "comfy_quant": as_bytes(format=format, **options)}
        )
        rows = layer(torch.arange(16))
        torch.testing.assert_close(values(taken(layer)), {"it.weight": rows})
        torch.testing.assert_close(values(taken(layer, {"it.weight": (change,)})), {"it.weight": rows + change})


def each_expert_has_its_own_scale():
    for format in ("float8_e4m3fn", "nvfp4"):
        layout = QUANT_ALGOS[format]["comfy_tensor_layout"]
        experts = [QuantizedTensor.from_float(it * torch.randn(32, 64), layout).state_dict("weight") for it in (1, 9)]
        layer = comfy.ops.mixed_precision_ops({}, torch.float32, True).MoEExperts(2, 64, 32, bias=False)
        bank = {name: torch.stack([it[name] for it in experts]) for name in experts[0]}
        layer.load_state_dict(bank | {"comfy_quant": as_bytes(format=format)})
        expected = torch.stack([layer.expert_linear(torch.eye(64), it).T for it in range(2)])
        torch.testing.assert_close(values(taken(layer)), {"it.weight": expected})


def a_setting_is_kept_if_a_file_can_hold_it():
    class Configured(torch.nn.Module):
        config = {"attention": "int8"}

        def get_extra_state(self):
            return {"steps": 3}

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}config"] = destination[f"{prefix}nowhere.config"] = as_bytes(**self.config)

    result = taken(Configured())
    expected = dict.fromkeys(["it.config", "it.nowhere.config"], as_bytes(attention="int8"))
    torch.testing.assert_close(core.to_tensors(result), expected)
    assert "it._extra_state" in result.report.warnings[0]


def a_lost_file_costs_only_the_memory_of_the_edit():
    narrow = core.save(core.quantize(core.load(FOLDER / "wide.safetensors")), FOLDER / "narrow.safetensors").path
    baked = core.bake_lora(core.load(narrow), core.load(FOLDER / "lora.safetensors"))
    model = load_model(baked, "To Model", core.Report())
    expected = {key: it.float() for key, it in core.to_tensors(core.cast(baked, "bf16", dequantize=True)).items()}
    narrow.unlink()
    result, key = from_model(model, None, None, "From Model"), "blocks.1.ffn.0.weight"
    torch.testing.assert_close(values(result)[key], expected[key], rtol=2**-7, atol=0)
    core.to_tensors(core.quantize(result))
    assert "`stochastic`" in result.report.warnings[0]


def on_its_way_to_the_card(layer, name):
    """The steps of the host's cast, by what its patcher has put on the layer."""
    weight = getattr(layer, name)
    weight = weight.to(getattr(weight, "_model_dtype", weight.dtype)).to(torch.float32, copy=True)
    weight = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
    weight = (getattr(layer, f"{name}_lowvram_function", None) or (lambda it: it))(weight)
    return weight * getattr(layer, "pre_quant_scale", 1) if name == "weight" else weight


def dynamic_vram_gives_the_same_before_and_after_loading():
    lora = comfy.utils.load_torch_file(str(FOLDER / "lora.safetensors"))
    for file, options in (("formats", {}), ("wide", {}), ("wide", {"dtype": torch.float8_e4m3fn})):
        plain = comfy.sd.load_diffusion_model(str(FOLDER / f"{file}.safetensors"), options)
        network = plain.model.diffusion_model
        network.foreign = torch.nn.Linear(8, 8).requires_grad_(False)
        model, _ = comfy.sd.load_lora_for_models(plain, None, lora, 1, 0)
        small = {"foreign.weight": torch.ones(8, 8), "blocks.0.norm3.weight": torch.ones(128)}
        model.add_patches({f"diffusion_model.{key}": (it,) for key, it in small.items()})
        before = [values(from_model(it, None, None, "From Model")) for it in (model, plain)]

        model.register_load_device(CPU)  # there the patcher does all but reserve the card's memory
        model.load_device = CPU
        model.load(CPU)
        assert model.is_dynamic() and "diffusion_model.blocks.0.norm3.weight" in model.backup
        after = [values(from_model(it, None, None, "From Model")) for it in (model, plain)]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        for key, found in after[0].items():
            path, _, name = key.rpartition(".")
            rounding = 2**-8 if key in small else 1e-6  # the host stores a small layer patched, in 16 bits
            expected = on_its_way_to_the_card(network.get_submodule(path), name)
            assert (found - expected).norm() <= rounding * expected.norm(), (file, options, key)


with torch.inference_mode():
    torch.manual_seed(0)
    embeddings_give_their_rows()
    each_expert_has_its_own_scale()
    a_setting_is_kept_if_a_file_can_hold_it()
    a_lost_file_costs_only_the_memory_of_the_edit()
    dynamic_vram.enter()
    dynamic_vram_gives_the_same_before_and_after_loading()
