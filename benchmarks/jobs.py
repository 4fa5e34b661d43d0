"""The inputs and the jobs of the speed benchmark, on the Wan 1.3B layout."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

LAYOUT = (30, 1536, 8960)
_PARAMETERS = 1.419e9
KEEP = [block for block in range(30) if block % 5 != 3]


@dataclass(frozen=True)
class Workload:
    title: str
    inputs: tuple[str, ...]
    steps: tuple[str, ...] = ()  # of merge, ties, bake, prune, cast and quantize
    shard_size: str = ""
    format: str = "fp8_e4m3fn_scaled"

    @property
    def weights(self) -> list[float]:
        """Unequal, so that no contender can take a short cut."""
        return [number / sum(range(1, len(self.inputs) + 1)) for number in range(1, len(self.inputs) + 1)]

    def files(self, folder: Path) -> list[Path]:
        paths = (folder / name for name in self.inputs)
        return [file for path in paths for file in (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])]


_LORA = "lora.safetensors"
_PAIR = ("0.safetensors", "1.safetensors")
JOBS = {
    "join": Workload("join shards", ("shards_0",)),
    "reshard": Workload("reshard", ("shards_0",), shard_size="500MB"),
    "prune": Workload("prune", _PAIR[:1], ("prune",)),
    "cast": Workload("fp32 shards to plain fp8", ("fp32",), ("cast",)),
    "merge2": Workload("merge of 2", _PAIR, ("merge",)),
    "merge8": Workload("merge of 8", tuple(f"{number}.safetensors" for number in range(8)), ("merge",)),
    "quantize": Workload("bf16 to scaled fp8", _PAIR[:1], ("quantize",)),
    "requantize": Workload(
        "two scaled fp8 to scaled fp8", ("fp8_0.safetensors", "fp8_1.safetensors"), ("merge", "quantize")
    ),
    "chain": Workload("shards, merge, prune, scaled fp8", ("shards_0", "shards_1"), ("merge", "prune", "quantize")),
    "bake": Workload("bake a rank-32 LoRA", ("0.safetensors", _LORA), ("bake",)),
    "bake_fp8": Workload("bake into scaled fp8 and back", ("fp8_0.safetensors", _LORA), ("bake", "quantize")),
    "bake_q4": Workload("bake into Q4_K and back", ("q4.gguf", _LORA), ("bake", "quantize"), format="Q4_K_M"),
    "ties": Workload("TIES of 2", ("base.safetensors", *_PAIR), ("ties",)),
}


def values_in(job: Workload) -> float:
    """The values that a job must compute with."""
    models = sum(name != _LORA for name in job.inputs) * (len(KEEP) / LAYOUT[0] if "prune" in job.steps else 1)
    return _PARAMETERS * models if set(job.steps) - {"prune"} else 0


def add_job_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), default="build/benchmark")
    return parser


def make_inputs(base: Path, jobs: list[str]) -> Path:
    """Only those that `jobs` read: all of them together take 23 GB."""
    from weightloom import core
    from weightloom.cli.demo.random_wan import random_model, wan_shapes

    folder, shapes = base / "models" / "checkpoints", wan_shapes(*LAYOUT)
    lora = {
        f"diffusion_model.{key.removesuffix('weight')}lora_{side}.weight": size
        for key, shape in shapes.items()
        if key.startswith("blocks.") and len(shape) == 2
        for side, size in (("up", (shape[0], 32)), ("down", (32, shape[1])))
    }

    needed = {"0.safetensors", "1.safetensors", *(name for job in jobs for name in JOBS[job].inputs)}

    def make(name: str, state_dict: core.StateDict, shard_size: str = "") -> None:
        if name in needed and not (folder / name).exists():
            core.save(state_dict.with_provenance(stem="model"), folder / name, shard_size)

    for seed in (0, 1):
        make(f"{seed}.safetensors", random_model(shapes, seed))
        model = core.load(folder / f"{seed}.safetensors")
        make(f"shards_{seed}", model, "1GB")
        make(f"fp8_{seed}.safetensors", core.quantize(model))
    make("q4.gguf", core.quantize(core.load(folder / "0.safetensors"), "Q4_K_M"))
    make("fp32", random_model(shapes, 2, "fp32"), "2GB")
    make("base.safetensors", random_model(shapes, 3))
    make("lora.safetensors", random_model(lora, 4))
    for number in range(2, 8):  # links, since eight models would not stay in the page cache
        if not (folder / f"{number}.safetensors").exists():
            os.link(folder / f"{number % 2}.safetensors", folder / f"{number}.safetensors")
    return folder
