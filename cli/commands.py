"""What each subcommand does. Those that make a model build a graph of the same nodes as ComfyUI shows."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from .. import host
from ..core import WeightloomError, find_models, load
from ..core.toolkit import (
    FORMATS,
    Mix,
    find_entry,
    find_set,
    find_side_files,
    is_gguf,
    is_weights,
    originals,
    read_file,
)
from ..graphs.files import apply_settings, read_workflow
from ..host.recipes.recipe import differing_sources
from .host import FolderHost
from .jobs import Job, note, run_graph

DTYPE_NAMES = {
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp8", "fp8_e4m3fn", "fp8_e4m3", "float8_e4m3fn"), "fp8_e4m3fn"),
    **dict.fromkeys(("fp8_e5m2", "float8_e5m2"), "fp8_e5m2"),
    "fp8_scaled": "fp8_e4m3fn_scaled",
    **{name: name for name in FORMATS},
}
_MOST_MODELS = 8


def run(arguments: Namespace) -> None:
    workflow = read_workflow(arguments.workflow)
    apply_settings(workflow.graph, arguments.set)
    with host.using(folders := FolderHost(arguments.models, arguments.output)):
        with folders.progress("Checking sources") as progress:
            for name in differing_sources(workflow.recipe or {}, progress):
                note(f"{name} differs from the file that this recipe was made with, so the result will too.")
        # The drawing would show the values from before --set.
        run_graph(workflow.graph, None if arguments.set else workflow.drawing, arguments.dry_run)


def inspect(arguments: Namespace) -> None:
    job = Job()
    job.add("Inspect", state_dict=job.load(arguments.path), keys=arguments.keys)
    job.run()


def merge(arguments: Namespace) -> None:
    count, ratios = len(arguments.models), arguments.ratios
    if count > _MOST_MODELS or len(ratios or arguments.models) != count:
        raise WeightloomError(f"merge takes up to {_MOST_MODELS} models, and one ratio for each or none.")
    if arguments.precision not in (None, "float"):
        note("--precision changes nothing: arithmetic is always fp32.")
    if arguments.device:
        note("--device changes nothing: a weighted sum always runs on the CPU.")
    if ratios and abs(sum(ratios) - 1) > 1e-3:
        note(f"the ratios add up to {sum(ratios):g}, and are used as given.")
    job = Job()
    inputs: dict[str, Any] = {f"state_dict_{n}": job.load(path) for n, path in enumerate(arguments.models, 1)}
    inputs |= {f"weight_{n}": ratio for n, ratio in enumerate(ratios or (), 1)}
    keys = "@diffusion" if arguments.unet_only else ""
    merged = job.add("Merge", **inputs, normalize=not ratios, keys=keys, on_mismatch="keep_first")
    job.save(as_dtype(job, merged, arguments.saving_precision), arguments.output, arguments.force)
    job.run(arguments.dry_run, details=arguments.show_skipped)


def convert(arguments: Namespace) -> None:
    if arguments.weights_only == "false":
        note(
            "--weights_only false changes nothing: no code in a file is ever run, and foreign objects are passed over."
        )
    job, source = Job(), arguments.input
    paths = (
        [source / name for name in originals([it for it in find_models(source) if "/" not in it])]
        if arguments.join
        else []
    )
    model, *others = (job.load(path) for path in paths or [source])
    for other in others:
        model = job.add("Combine", state_dict=model, addition=other, mode="add_keys")
    if text := arguments.key_target:
        if any(char in ",*?" or char.isspace() for char in text):
            raise WeightloomError("--key_target is plain text, without spaces, commas or wildcards.")
        model = job.add("Select", state_dict=model, keys=f"*{text}*", strip_prefix=False)
    elif not paths and _is_for_gguf(arguments.dtype, arguments.convert) and _is_checkpoint(source):
        note("a GGUF holds one model, so only the diffusion model is taken.")
        model = job.add("Select", state_dict=model, keys="@diffusion")
    if arguments.profile and not isinstance(FORMATS.get(arguments.dtype), Mix):
        raise WeightloomError("--profile goes with one of GGUF's formats, such as --dtype Q4_K_M.")
    if arguments.dtype:
        model = as_dtype(job, model, arguments.dtype, arguments.rounding, arguments.profile)
    if arguments.inspect or not arguments.convert:
        job.add("Inspect", state_dict=model)
    if arguments.convert:
        job.save(model, arguments.convert, arguments.force)
    job.run(arguments.dry_run)


def shard(arguments: Namespace) -> None:
    job, first = Job(), next(iter(find_set(find_entry(arguments.source)).shards.values()))
    format = arguments.format or read_file(first).container
    job.save(job.load(arguments.source), arguments.target, arguments.force, shard_size=arguments.size, format=format)
    job.run(arguments.dry_run)


def prune(arguments: Namespace) -> None:
    job, target = Job(), Path(arguments.target)
    options = {name: getattr(arguments, name) for name in ("keep", "stack", "dropped")}
    pruned = job.add("Prune", state_dict=job.load(arguments.source), **options)
    has_side_files = bool(find_side_files(find_entry(arguments.source)))
    as_folder = arguments.target.endswith(("/", os.sep)) or (has_side_files and not is_weights(target.name))
    job.save(pruned, target, arguments.force, as_folder=as_folder, shard_size=arguments.size)
    job.run(arguments.dry_run)


def as_dtype(job: Job, model: list[Any], name: str, rounding: str = "auto", profile: Path | None = None) -> list[Any]:
    if DTYPE_NAMES[name] in FORMATS:
        measured = {"profile": job.load_profile(profile)} if profile else {}
        return job.add("Quantize", state_dict=model, format=DTYPE_NAMES[name], rounding=rounding, **measured)
    return job.add("Cast", state_dict=model, dtype=DTYPE_NAMES[name], dequantize=True, rounding=rounding)


def _is_for_gguf(dtype: str | None, target: Path | None) -> bool:
    return isinstance(FORMATS.get(dtype or ""), Mix) or bool(target and is_gguf(target.name))


def _is_checkpoint(path: Path) -> bool:
    kinds = {component.kind for component in load(path).anatomy.components} - {"other"}
    return "diffusion" in kinds and len(kinds) > 1
