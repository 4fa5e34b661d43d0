"""One contender doing one job, in a process of its own: `contenders.py NAME JOB FOLDER OUT SIZE`.

Each function imports what it needs and returns the work to be timed.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from jobs import JOBS, KEEP, Workload

Work = Callable[[], object]
_BLOCK_LINEAR = re.compile(r"blocks\.\d+\.(\w+_attn\.[qkvo]|ffn\.\d)\.weight")


def bare_io(job: Workload, folder: Path, out: Path) -> Work:
    """One thread, one buffer: it reads what the job must read, and writes as much as the job writes."""
    size, share = int(sys.argv[5]), 0.8 if "prune" in job.steps else 1.0
    plan = [(file, int(share * file.stat().st_size)) for file in job.files(folder)]
    total, buffer = sum(count for _, count in plan), memoryview(bytearray(2**20))

    def work() -> None:
        read = written = 0
        with (out / "out.safetensors").open("wb", 0) as target:
            for file, count in plan:
                with file.open("rb", 0) as source:
                    for _ in range(0, count, len(buffer)):
                        read += source.readinto(buffer) or 0
                        while written < read * size // total:
                            written += target.write(buffer) or 0

    return work


def weightloom(job: Workload, folder: Path, out: Path, kernels: str = "auto") -> Work:
    from weightloom import host
    from weightloom.cli.command_graph import run_graph
    from weightloom.cli.host import FolderHost

    os.environ["WEIGHTLOOM_KERNELS"] = kernels
    for module in ("edits", "ties", "blocks") if kernels == "auto" else ():
        import_module(f"weightloom.core.fusion.kernels.{module}")

    def work() -> None:
        with host.using(FolderHost(folder.parent, out)):
            run_graph(graph_of(job, folder, "./out"))

    return work


def graph_of(job: Workload, folder: Path, filename: str) -> dict[str, Any]:
    graph: dict[str, Any] = {}

    def add(node: str, **inputs: Any) -> list[Any]:
        graph[str(len(graph))] = {"class_type": f"Weightloom{node}", "inputs": inputs}
        return [str(len(graph) - 1), 0]

    names = [name + "/model.safetensors.index.json" * ("." not in name) for name in job.inputs]
    model, *others = (add("Load", checkpoint=f"{folder.name}/{name}") for name in names)
    for step in job.steps:
        if step == "merge":
            slots = {f"state_dict_{n}": it for n, it in enumerate([model, *others], 1)}
            model = add("Merge", **slots, **{f"weight_{n}": it for n, it in enumerate(job.weights, 1)})
        elif step == "ties":
            model = add("MergeDeltas", base=model, state_dict_1=others[0], state_dict_2=others[1])
        else:
            nodes: dict[str, tuple[str, dict[str, Any]]] = {
                "bake": ("BakeLora", {"lora": others[:1] and others[0]}),
                "prune": ("Prune", {"keep": ",".join(map(str, KEEP))}),
                "cast": ("Cast", {"dtype": "fp8_e4m3fn"}),
                "quantize": ("Quantize", {"format": job.format}),
            }
            model = add(nodes[step][0], state_dict=model, **nodes[step][1])
    add("Save", state_dict=model, filename=filename + ".gguf" * job.format.startswith("Q"), shard_size=job.shard_size)
    return graph


def load_everything(job: Workload, folder: Path, out: Path) -> Work:
    """The usual script: load, compute, `save_file`."""
    import torch
    from huggingface_hub import save_torch_state_dict
    from safetensors.torch import load_file, save_file

    def value(model: dict[str, torch.Tensor], key: str) -> torch.Tensor:
        scale = model.get(key.removesuffix("weight") + "scale_weight")
        return model[key].float() if scale is None else model[key].float() * scale

    def work() -> None:
        models = [
            {k: v for file in Workload("", (name,)).files(folder) for k, v in load_file(file).items()}
            for name in job.inputs
        ]
        result = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)} if "quantize" in job.steps else {}
        for key, tensor in models[0].items():
            name, block = key, re.match(r"blocks\.(\d+)", key)
            if "scale" in key or (block and "prune" in job.steps and int(block[1]) not in KEEP):
                continue
            if block and "prune" in job.steps:
                name = f"blocks.{KEEP.index(int(block[1]))}{key[block.end() :]}"
            if "merge" in job.steps:
                tensor = value(models[0], key) * job.weights[0]
                for model, weight in zip(models[1:], job.weights[1:], strict=True):
                    tensor += value(model, key) * weight
            if "quantize" in job.steps and _BLOCK_LINEAR.match(key):
                scale = result[name.removesuffix("weight") + "scale_weight"] = tensor.abs().max().float() / 448
                tensor = (tensor.float() / scale).clamp(-448, 448)
            is_narrow = {"cast", "quantize"} & set(job.steps) and _BLOCK_LINEAR.match(key)
            result[name] = tensor.to(torch.float8_e4m3fn if is_narrow else models[0][key].dtype)
        if job.shard_size:
            save_torch_state_dict(result, out, max_shard_size=job.shard_size)
        else:
            save_file(result, out / "out.safetensors")

    return work


def mergekit(job: Workload, folder: Path, out: Path) -> Work:
    from mergekit.scripts.merge_raw_pytorch import main

    files = [str(file) for file in job.files(folder)]
    config: dict[str, Any] = {"merge_method": "linear", "dtype": "float32", "out_dtype": "bfloat16"}
    config["models"] = [{"model": it, "parameters": {"weight": w}} for it, w in zip(files, job.weights, strict=True)]
    if "ties" in job.steps:
        tuned = [{"model": file, "parameters": {"weight": 1.0, "density": 0.5}} for file in files[1:]]
        config |= {"merge_method": "ties", "base_model": files[0], "models": tuned}
    (out / "recipe.yml").write_text(json.dumps(config))
    return lambda: main([str(out / "recipe.yml"), str(out)], standalone_mode=False)


def sd_mecha(job: Workload, folder: Path, out: Path) -> Work:
    import sd_mecha as mecha
    import torch

    def work() -> None:
        recipe, *others = map(mecha.model, job.files(folder))
        for count, other in enumerate(others, 2):
            recipe = mecha.weighted_sum(recipe, other, alpha=job.weights[count - 1] / sum(job.weights[:count]))
        mecha.merge(recipe, output=out / "out.safetensors", merge_dtype=torch.float32, output_dtype=torch.bfloat16)

    return work


def convert_to_quant(job: Workload, folder: Path, out: Path) -> Work:
    from convert_to_quant.convert_to_quant import main

    sys.argv[1:] = [
        "-i",
        str(job.files(folder)[0]),
        "-o",
        str(out / "out.safetensors"),
        "--simple",
        "--wan",
        "--comfy_quant",
    ]
    return lambda: main()


def comfyui_nodes(job: Workload, folder: Path, out: Path) -> Work:
    """Runs in ComfyUI's folder, with its Python."""
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = ["--cpu", "--bf16-unet", "--output-directory", str(out)]
    import comfy.options

    comfy.options.enable_args_parsing()
    import comfy.sd
    import folder_paths
    import torch
    from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSave

    folder_paths.set_output_directory(str(out))

    def work() -> None:
        with torch.inference_mode():
            models = [comfy.sd.load_diffusion_model(str(file)) for file in job.files(folder)]
            ModelSave().save(ModelMergeSimple().merge(*models, job.weights[0])[0], "out")

    return work


# Each contender, and the jobs that it can do.
CONTENDERS: dict[str, tuple[Callable[[Workload, Path, Path], Work], set[str]]] = {
    "weightloom": (weightloom, set(JOBS)),
    "bare I/O": (bare_io, set(JOBS)),
    "without numba": (partial(weightloom, kernels="never"), set(JOBS)),
    "load everything": (load_everything, set(JOBS) - {"bake", "bake_fp8", "bake_q4", "ties"}),
    "mergekit": (mergekit, {"merge2", "merge8", "ties"}),
    "sd-mecha": (sd_mecha, {"merge2", "merge8"}),
    "convert_to_quant": (convert_to_quant, {"quantize"}),
    "ComfyUI's nodes": (comfyui_nodes, {"merge2"}),
}


if __name__ == "__main__":
    output = Path(sys.argv[4])
    timed = CONTENDERS[sys.argv[1]][0](JOBS[sys.argv[2]], Path(sys.argv[3]), output)
    os.kill(os.getpid(), signal.SIGSTOP)  # until the benchmark is ready to watch
    started, used = time.perf_counter(), time.process_time()
    timed()
    for path in (it for it in output.rglob("*") if it.suffix in (".safetensors", ".gguf")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    (output / "measured.txt").write_text(f"{time.perf_counter() - started} {time.process_time() - used}")
