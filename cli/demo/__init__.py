"""`weightloom demo`: merge, prune, quantize and save small models, and check the result against plain torch."""

import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from ... import core, host
from ...core.basics.wording import size_text
from ...graphs.files import read_workflow
from ...host.links import Graph
from ..command_graph import run_graph
from ..host import FolderHost
from .peak_memory import peak_memory
from .random_wan import random_model, wan_shapes

_WORKFLOW = Path(__file__).with_name("demo.json")


def demo(keep_in: Path | None) -> None:
    with tempfile.TemporaryDirectory(prefix="weightloom-") as scratch:
        base = keep_in or Path(scratch)
        folders = FolderHost(base / "models", base / "output")
        idle_memory = peak_memory()
        print("Making two sharded models with Wan's layout and random weights...\n")
        models = [
            core.save(
                random_model(wan_shapes(16, 768, 3072), seed),
                base / "models" / "diffusion_models" / name,
                "100MB",
                if_exists="replace",
            )
            for seed, name in enumerate("ab")
        ]
        graph = read_workflow(_WORKFLOW).graph
        started = time.perf_counter()
        with host.using(folders):
            saved = folders.output / run_graph(graph)["6"][1][0]
        seconds, peak = time.perf_counter() - started, peak_memory()

        summary = core.Report()
        summary.add("Workflow", str(_WORKFLOW))
        summary.add("Read", " + ".join(size_text(model.nbytes) for model in models))
        summary.add("Wrote", size_text(saved.stat().st_size))
        summary.add("Error", f"{_error(graph, [it.path for it in models], saved):.2%} against plain torch in fp32")
        summary.add("Time", f"{seconds:.2f} s")
        summary.add("Peak memory", f"{size_text(peak)}, {size_text(peak - idle_memory)} above idle Python and torch")
        print(f"\n{summary}")


def _error(graph: Graph, folders: list[Path], saved: Path) -> float:
    """Relative L2 error of the saved file, which is what fp8 costs. None of our code computes either side."""
    first, second = (
        {k: v for shard in it.glob("*.safetensors") for k, v in load_file(shard).items()} for it in folders
    )
    ranges = [[int(end) for end in item.split("-")] for item in graph["4"]["inputs"]["keep"].split(",")]
    kept = [block for ends in ranges for block in range(ends[0], ends[-1] + 1)]
    shares, result = graph["3"]["inputs"], load_file(saved)
    error = norm = 0.0
    for key, tensor in result.items():
        if "scale" not in key:
            source = re.sub(r"^blocks\.(\d+)", lambda match: f"blocks.{kept[int(match[1])]}", key)
            exact = shares["weight_1"] * first[source].float() + shares["weight_2"] * second[source].float()
            scale = result.get(key.removesuffix("weight") + "scale_weight", torch.ones(()))
            error += float((tensor.float() * scale - exact).square().sum())
            norm += float(exact.square().sum())
    return float((error / norm) ** 0.5)
