"""The bridges and the verdict with dynamic VRAM forced, in ComfyUI's own Python. It prints what it saw, as JSON.

python dynamic_bridges.py COMFYUI_FOLDER MODELS_FOLDER
"""

import gc
import importlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

folder = Path(sys.argv[2])
sys.path.insert(0, str(Path(__file__).parents[2]))
importlib.import_module("support.in_host").enter_comfy(sys.argv[1], folder)

import comfy.hooks  # noqa: E402
import comfy.samplers  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.utils  # noqa: E402
import torch  # noqa: E402

from support import dynamic_vram  # noqa: E402
from weightloom import core, host  # noqa: E402
from weightloom.host.comfy import loaders, sampling  # noqa: E402


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def verdicts():
    return {path.stem: str(host.current().verdict(core.load(path))) for path in sorted(folder.glob("faulty/*"))}


def stored(patcher):
    """Each weight's bits, and whether the host can read them from a file by itself."""
    tensors = {key: getattr(it, "_qdata", it.data) for key, it in patcher.model.named_parameters()}
    return {
        key: (it.reshape(-1).view(torch.uint8), hasattr(it.untyped_storage(), "_comfy_tensor_file_slice"))
        for key, it in tensors.items()
    }


def differences(ours, stock):
    ours, stock = (stored(getattr(it, "patcher", it)) for it in (ours, stock))
    assert ours.keys() == stock.keys() and any(is_in_file for _, is_in_file in stock.values())
    unlike = [key for key, (bits, tag) in stock.items() if tag != ours[key][1] or not torch.equal(bits, ours[key][0])]
    return [key for key in unlike if not key.endswith(("logit_scale", "text_projection.weight"))]  # not in the file


def as_the_host_reads_it(weight):
    place = weight.untyped_storage()._comfy_tensor_file_slice
    return os.pread(place.file_ref, place.size, place.offset)


seen = {"classic verdicts": verdicts(), "differences": {}, "ram": {}}
dynamic_vram.enter()
Path("/proc/self/clear_refs").write_text("5")
before = status("VmHWM")
seen["dynamic verdicts"] = verdicts()
seen["ram of verdicts"] = status("VmHWM") - before

a, b = (core.load(folder / f"{name}.safetensors") for name in "ab")
merged = core.prune(core.merge([a, b]), "0,2")
for name, model in {"loaded": a, "merged": merged, "quantized": core.quantize(merged)}.items():
    ours = loaders.load_model(model, "To Model", core.Report())
    assert ours.is_dynamic()
    stock = comfy.sd.load_diffusion_model(str(core.save(model, folder / "saved" / name).path))
    seen["differences"][name] = differences(ours, stock)
classic, other = (it.clone(disable_dynamic=True) for it in (ours, stock))
seen["differences"]["classic clone"] = differences(classic, other)

seen["watches what is sampled"] = []
for prompt in ([[torch.zeros(1), {}]], [[torch.zeros(1), {"hooks": comfy.hooks.HookGroup()}]]):
    guider = comfy.samplers.CFGGuider(watched := sampling.as_sampled(ours, prompt))
    guider.set_conds(prompt, prompt)
    seen["watches what is sampled"].append([guider.model_patcher.model is watched.model, watched.is_dynamic()])

checkpoint = core.cast(core.load(folder / "checkpoint.safetensors"), "bf16", "@diffusion, @vae")
stock = comfy.sd.load_checkpoint_guess_config(str(core.save(checkpoint, folder / "saved" / "checkpoint").path))
ours = loaders.load_checkpoint(checkpoint, "To Checkpoint", core.Report())
ours += (loaders.load_clip([checkpoint], "stable_diffusion", False, "To Clip", core.Report()),)
ours += (loaders.load_vae(checkpoint, "To Vae", core.Report()),)
for name, one, other in zip(
    ("model", "clip", "vae", "To Clip", "To Vae"), ours, (*stock[:3], *stock[1:3]), strict=True
):
    seen["differences"][name] = differences(one, other)

large = core.load(folder / "large.safetensors")
for name, model in {"loaded": large, "cast": core.cast(large, "fp16")}.items():
    gc.collect()
    before = status("RssAnon")
    held = loaders.load_model(model, "To Model", core.Report())
    seen["ram"][name] = (status("RssAnon") - before) / model.nbytes
    del held

weight = loaders.load_model(a, "To Model", core.Report()).model.diffusion_model.blocks[0].ffn[0].weight
values, bits = weight.clone(), as_the_host_reads_it(weight)
shutil.copyfile(folder / "b.safetensors", folder / "a.safetensors")
seen["survives its source"] = weight.equal(values) and as_the_host_reads_it(weight) == bits
print(json.dumps(seen))
