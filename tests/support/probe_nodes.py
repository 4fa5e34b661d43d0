"""Nodes that the tests put into ComfyUI, to feed samplers and to get tensors out."""

import gc
import time
import uuid
from pathlib import Path
from unittest.mock import Mock, patch

import folder_paths
import torch
from safetensors.torch import save_file


def node(outputs, **inputs):
    """Makes a function a node. One with no outputs returns tensors, which go into a file."""

    def register(function):
        def run(self, **arguments):
            result = function(**arguments)
            if outputs:
                return result
            path = Path(folder_paths.get_temp_directory(), f"{uuid.uuid4()}.safetensors")
            path.parent.mkdir(exist_ok=True)
            save_file({key: torch.as_tensor(value).contiguous().clone() for key, value in result.items()}, path)
            return {"ui": {"file": [str(path)]}}

        members = {
            "INPUT_TYPES": classmethod(lambda cls: {"required": {name: (kind, {}) for name, kind in inputs.items()}}),
            "VALIDATE_INPUTS": classmethod(lambda cls, input_types: True),
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "run": run,
        }
        name = "Probe" + function.__name__.title().replace("_", "")
        NODE_CLASS_MAPPINGS[name] = type(name, (), members)

    return register


NODE_CLASS_MAPPINGS = {}


@node(("CONDITIONING", "LATENT"), width="INT", pooled="INT", shape="STRING")
def inputs(width, pooled, shape):
    generator = torch.Generator().manual_seed(1)
    context = torch.randn(1, 8, width, generator=generator)
    extra = {"pooled_output": torch.randn(1, pooled, generator=generator)} if pooled else {}
    return [[context, extra]], {"samples": torch.zeros([int(size) for size in shape.split(",")])}


@node((), value="*")
def keep(value):
    """A latent, a conditioning or an image."""
    return {
        "samples": value["samples"] if isinstance(value, dict) else value[0][0] if isinstance(value, list) else value
    }


@node((), model="MODEL", inputs="STRING")
def forward(model, inputs):
    """One pass through the bare network."""
    import comfy.model_management
    from safetensors.torch import load_file

    comfy.model_management.load_models_gpu([model])
    given = load_file(inputs)
    return {"out": model.model.diffusion_model(given.pop("x"), given.pop("timestep"), **given, transformer_options={})}


@node((), model="MODEL")
def patched_weights(model):
    """What the host itself computes with: the network's weights once the patches are in."""
    import comfy.model_management

    comfy.model_management.load_models_gpu([model], force_full_load=True)
    return (model.model.diffusion_model if hasattr(model.model, "diffusion_model") else model.model).state_dict()


@node((), model="MODEL", key="STRING")
def real_weight(model, key):
    """One weight as the host multiplies with it, whatever its format."""
    import comfy.model_management
    import comfy.model_patcher

    comfy.model_management.load_models_gpu([model], force_full_load=True)
    weight, _, convert = comfy.model_patcher.get_key_weight(model.model, f"diffusion_model.{key}")
    weight = weight.to(dtype=torch.float32, copy=True)
    return {"weight": convert(weight, inplace=True) if convert else weight}


@node((), model="MODEL", layers="STRING")
def multipliers(model, layers):
    """What each of these linear layers multiplies its input by, found by calling it."""
    import comfy.model_management

    comfy.model_management.unload_all_models()  # or a starved model would stay as it was loaded
    comfy.model_management.load_models_gpu([model])
    found = {}
    for name in layers.split():
        layer = model.model.diffusion_model.get_submodule(name)
        units = torch.eye(layer.in_features)
        found[name] = (layer(units) - layer(0 * units)).T
    return found


PASSES = []


@node(("MODEL",), model="MODEL", cancel_in="INT")
def watched(model, cancel_in):
    """Notes each forward pass, and cancels the run within one. It adds the compiler's flag, which later hosts have."""
    import comfy.model_management
    from comfy.cli_args import args

    def begin(network, arguments, named):
        cache = named["transformer_options"].get("qwen_image21_cache", {})
        is_plain = args.disable_comfy_compiler and cache.get("device") == "off"
        PASSES.append({"size": arguments[0].shape[-3:], "is_plain": is_plain, "has_ended": False})
        if len(PASSES) == cancel_in:
            comfy.model_management.interrupt_current_processing()

    PASSES.clear()
    args.disable_comfy_compiler = False
    model.model.diffusion_model.register_forward_pre_hook(begin, with_kwargs=True)
    model.model.diffusion_model.register_forward_hook(lambda *_: PASSES[-1].update(has_ended=True))
    return (model,)


@node((), round="STRING")
def passes(round):
    """Those since the last time."""
    noted = {name: [it[name] for it in PASSES] for name in PASSES[0]}
    PASSES.clear()
    return noted


@node(("LATENT",), latent="LATENT", spacial="INT", temporal="INT")
def made_for(latent, spacial, temporal):
    """An empty latent says what it was sized for, and KSampler resizes it for any other model."""
    return (latent | {"downscale_ratio_spacial": spacial, "downscale_ratio_temporal": temporal},)


@node(("MODEL",), clip="CLIP")
def patcher_of(clip):
    return (clip.patcher,)


@node(("MODEL",), model="MODEL")
def deep_clone(model):
    return (model.clone(force_deepcopy=True),)


@node(("MODEL",), model="MODEL")
def own_block(model):
    """A patch that holds a part of its model, as those of attention packs do."""
    clone = model.clone()
    clone.add_object_patch("diffusion_model.blocks.0.forward", model.model.diffusion_model.blocks[0].forward)
    return (clone,)


@node(("IMAGE",), text="STRING")
def picture_of(text):
    return (torch.zeros(1, 8, 8, 3),)


@node(("MODEL",), model="MODEL", latent="LATENT")
def after(model, latent):
    """Makes what follows wait for a sampler."""
    return (model,)


@node(("MODEL",), model="MODEL", path="STRING")
def opened_for_writing(model, path):
    """While every drive seems full."""
    with patch("shutil.disk_usage", return_value=Mock(free=0)), Path(path).open("r+b"):
        return (model,)


@node((), after="*", round="INT")
def memory(after, round):
    import gc

    import psutil

    gc.collect()
    return {"bytes": psutil.Process().memory_info().rss}


@node((), model="MODEL")
def hooks(model):
    return {"count": sum(len(it._forward_hooks) + len(it._forward_pre_hooks) for it in model.model.modules())}


@node(("MODEL",), model="MODEL")
def starved(model):
    """Gives the host's loader the budget that `--novram` gives on a GPU. On the CPU it always allows a full load."""
    clone = model.clone()
    load = clone.partially_load
    clone.partially_load = lambda device, budget, **options: load(device, 0.1, **options)
    return (clone,)


@node(("WEIGHTLOOM_STATE_DICT",), value="WEIGHTLOOM_STATE_DICT", until="STRING")
def wait(value, until):
    """Holds the run until that file is there."""
    deadline = time.monotonic() + 60
    while not Path(until).exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return (value,)


@node(
    ("WEIGHTLOOM_STATE_DICT",),
    value="WEIGHTLOOM_STATE_DICT",
    seed="INT",
    api_key="STRING",
    folder="STRING",
    url="STRING",
)
def service(value, seed, api_key, folder, url):
    """Stands for a node that knows private things. It reaches nothing."""
    return (value,)


def count_models():
    import comfy.model_base

    return sum(issubclass(type(it), comfy.model_base.BaseModel) for it in gc.get_objects())


@node((), round="INT")
def models_alive(round):
    return {"count": count_models()}


@node(("VAE",))
def vae():
    """It enlarges three channels of a video's latent."""

    class Vae:
        def decode(self, samples):
            print(f"\nProbeVae sees {count_models()} models", flush=True)
            return samples[:, :3].sigmoid().repeat_interleave(16, -1).repeat_interleave(16, -2).movedim(1, -1)

    return (Vae(),)


@node(("WEIGHTLOOM_STATE_DICT",), first="*", second="*")
def list_(first, second):
    return ([first, second],)


NODE_CLASS_MAPPINGS["ProbeList"].OUTPUT_IS_LIST = (True,)
