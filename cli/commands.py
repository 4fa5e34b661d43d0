"""The subcommands. Those that make a model build a graph of the same nodes that ComfyUI shows."""

import os
from argparse import Namespace
from copy import deepcopy
from pathlib import Path
from typing import Any

from .. import host
from ..core import WeightloomError, find_models, load
from ..core.basics.wording import some
from ..core.files.containers import CONTAINERS, read_file, stands_alone
from ..core.files.listing import is_weights, originals
from ..core.files.load import find_entry
from ..core.files.shards import find_set
from ..core.files.side_files import find_side_files
from ..core.ops.cast import CAST_DTYPES
from ..core.quant import FORMAT_CHOICES, format_name
from ..graphs.files import apply_settings, read_workflow
from ..host import candidates
from .command_graph import CommandGraph, container_of_dtype, note, run_graph
from .host import FolderHost
from .many import add_merge
from .moved_models import use_recorded_models

DTYPE_NAMES = {
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp8", "fp8_e4m3fn", "fp8_e4m3", "float8_e4m3fn"), "fp8_e4m3fn"),
    **dict.fromkeys(("fp8_e5m2", "float8_e5m2"), "fp8_e5m2"),
    "fp8_scaled": "fp8_e4m3fn_scaled",
    **{name: name for name in FORMAT_CHOICES},
}


def run(arguments: Namespace) -> None:
    workflow = read_workflow(arguments.workflow)
    as_saved = deepcopy(workflow.graph)
    apply_settings(workflow.graph, arguments.set)
    with host.using(folders := FolderHost(arguments.models, arguments.output)):
        with folders.progress("Checking sources") as progress:
            use_recorded_models(workflow, as_saved, progress)
        run_graph(workflow.graph, workflow.drawing, arguments.dry_run)


def inspect(arguments: Namespace) -> None:
    graph = CommandGraph()
    graph.add("Inspect", state_dict=graph.load(arguments.path), keys=arguments.keys)
    graph.look_for_parents(arguments.models, find_entry(arguments.path).parent)
    graph.run(is_brief=not arguments.all)


def compare(arguments: Namespace) -> None:
    graph = CommandGraph()
    a, b = graph.load(arguments.a), graph.load(arguments.b)
    graph.add("Compare", state_dict_a=a, state_dict_b=b, keys=arguments.keys)
    graph.run()


def ingredients(arguments: Namespace) -> None:
    files = [it for path in arguments.among or [arguments.path.parent] for it in _models_at(path)]
    found = candidates.search(load(arguments.path), {str(it): it for it in files}, None)
    print(found.as_json() if arguments.json else found.report)


def _models_at(path: Path) -> list[Path]:
    if not path.exists():
        raise WeightloomError(f"--among has {path}, which does not exist. Name models, or folders of them.")
    return [path / name for name in find_models(path)] if path.is_dir() else [path]


def merge(arguments: Namespace) -> None:
    ratios = arguments.ratios
    if ratios and len(ratios) != len(arguments.models):
        raise WeightloomError("Give one of --ratios for each of --models, or none.")
    if arguments.precision not in (None, "float"):
        note("--precision changes nothing: arithmetic is always fp32.")
    if arguments.device:
        note("--device changes nothing: a weighted sum always runs on the CPU.")
    if ratios and abs(sum(ratios) - 1) > 1e-3:
        note(f"the ratios add up to {sum(ratios):g}, and are used as given.")
    graph = CommandGraph()
    merged = add_merge(graph, arguments.models, ratios, "@diffusion" if arguments.unet_only else "")
    merged = _diffusion_only_if_gguf(graph, merged, arguments.models[0], arguments.saving_precision, arguments.output)
    graph.save(as_dtype(graph, merged, arguments.saving_precision), arguments.output, arguments.force)
    graph.run(arguments.dry_run, details=arguments.show_skipped)


def convert(arguments: Namespace) -> None:
    if arguments.weights_only == "false":
        note(
            "--weights_only false changes nothing: no code in a file is ever run, and foreign objects are passed over."
        )
    graph = CommandGraph()
    source = arguments.input
    paths = _loose_files(source) if arguments.join else []
    if not arguments.join and len(loose := _loose_files(source)) > 1:
        raise WeightloomError(
            f"{source} holds {len(loose)} separate models: {some([it.name for it in loose], 12)}. Name one, or pass "
            "--join if they are parts of one model."
        )
    model, *others = (graph.load(path) for path in paths or [source])
    for other in others:
        model = graph.add("Combine", state_dict=model, addition=other, mode="add_keys")
    if text := arguments.key_target:
        if any(char in ",*?" or char.isspace() for char in text):
            raise WeightloomError("--key_target is plain text, without spaces, commas or wildcards.")
        model = graph.add("Select", state_dict=model, keys=f"*{text}*", strip_prefix=False)
    elif not paths:
        model = _diffusion_only_if_gguf(graph, model, source, arguments.dtype, arguments.convert)
    if arguments.replace_nan:
        if (dtype := DTYPE_NAMES.get(arguments.dtype)) not in CAST_DTYPES:
            raise WeightloomError(
                "--replace-nan needs a plain --dtype, such as bf16. Quantize the mended file afterwards."
            )
        options = {"dtype": dtype, "rounding": arguments.rounding}
        model = graph.add("Cast", state_dict=model, dequantize=True, replace_nan=True, **options)
    model = _in_its_format(graph, model, arguments)
    if arguments.inspect or not arguments.convert:
        graph.add("Inspect", state_dict=model)
    if arguments.convert:
        graph.save(model, arguments.convert, arguments.force)
    graph.run(arguments.dry_run)


def shard(arguments: Namespace) -> None:
    graph = CommandGraph()
    first = next(iter(find_set(find_entry(arguments.source)).shards.values()))
    format = arguments.format or read_file(first).container
    if CONTAINERS[format].stands_alone:
        raise WeightloomError("A GGUF is not written in parts. For shards, run `convert --dtype bf16` on it first.")
    model = graph.load(arguments.source)
    graph.save(model, arguments.target, arguments.force, shard_size=arguments.size, format=format)
    graph.run(arguments.dry_run)


def prune(arguments: Namespace) -> None:
    graph = CommandGraph()
    target = Path(arguments.target)
    options = {name: getattr(arguments, name) for name in ("keep", "stack", "dropped", "as_listed")}
    pruned = graph.add("Prune", state_dict=graph.load(arguments.source), **options)
    if arguments.dtype:
        pruned = _diffusion_only_if_gguf(graph, pruned, arguments.source, arguments.dtype, target)
        pruned = as_dtype(graph, pruned, arguments.dtype)
    has_side_files = bool(find_side_files(find_entry(arguments.source)))
    is_one_file = container_of_dtype(arguments.dtype).stands_alone
    needs_folder = has_side_files and not is_weights(target.name) and not is_one_file
    as_folder = needs_folder or arguments.target.endswith(("/", os.sep))
    graph.save(pruned, target, arguments.force, as_folder=as_folder, shard_size=arguments.size)
    graph.run(arguments.dry_run)


def _in_its_format(graph: CommandGraph, model: list[Any], arguments: Namespace) -> list[Any]:
    """What `convert` does for --dtype or --like."""
    if arguments.like and arguments.dtype:
        raise WeightloomError("--like gives every layer its type. Leave --dtype out.")
    options = {"matmul": arguments.matmul}
    if arguments.profile:
        options["profile"] = graph.load_profile(arguments.profile)
    if arguments.like:
        return graph.add(
            "Quantize", state_dict=model, like=graph.load(arguments.like), rounding=arguments.rounding, **options
        )
    format = FORMAT_CHOICES.get(DTYPE_NAMES.get(arguments.dtype, ""))
    if arguments.matmul != "auto" and not format:
        raise WeightloomError("--matmul goes with --dtype fp8_scaled, mxfp8 or nvfp4.")
    if arguments.profile and not format:
        raise WeightloomError("--profile goes with a quantized format, such as --dtype fp8_scaled or Q4_K_M.")
    return as_dtype(graph, model, arguments.dtype, arguments.rounding, **options) if arguments.dtype else model


def as_dtype(graph: CommandGraph, model: list[Any], name: str, rounding: str = "auto", **options: Any) -> list[Any]:
    """Add a Quantize, which gets the `options`, or a Cast."""
    if DTYPE_NAMES[name] in FORMAT_CHOICES:
        return graph.add("Quantize", state_dict=model, format=DTYPE_NAMES[name], rounding=rounding, **options)
    if name == "fp8":
        note("`fp8` is the plain kind, with no scales. For the kind that keeps small weights, pass `fp8_scaled`.")
    return graph.add("Cast", state_dict=model, dtype=DTYPE_NAMES[name], dequantize=True, rounding=rounding)


def dtype_name(text: str) -> str:
    """The known dtype that `text` names in any letter case, or else `text`."""
    return next((name for name in DTYPE_NAMES if name.lower() == text.lower()), format_name(text))


def _diffusion_only_if_gguf(
    graph: CommandGraph, model: list[Any], source: Path, dtype: str | None, target: Path | None
) -> list[Any]:
    if container_of_dtype(dtype).stands_alone or (target and stands_alone(target.name)):
        kinds = {component.kind for component in load(source).anatomy.components} - {"other"}
        if "diffusion" in kinds and len(kinds) > 1:
            note("a GGUF holds one model, so only the diffusion model is taken.")
            return graph.add("Select", state_dict=model, keys="@diffusion")
    return model


def _loose_files(folder: Path) -> list[Path]:
    return [folder / name for name in originals([name for name in find_models(folder) if "/" not in name])]
