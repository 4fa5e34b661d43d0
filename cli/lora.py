"""`weightloom lora`. Its flags are those of kohya's scripts, where they have one for the purpose."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core import WeightloomError
from ..core.ops.loras.convert import LORA_FAMILIES, SPELLINGS
from ..host.links import Link
from .command_graph import CommandGraph, note
from .commands import DTYPE_NAMES, as_dtype, dtype_name

_MOST_LORAS = 8
# kohya's method, as Resize LoRA's `measure` and `keep`.
_DYNAMIC: dict[str, tuple[str, Callable[[float], float]]] = {
    "sv_fro": ("squared_norm", lambda share: share**2),
    "sv_cumulative": ("sum", lambda share: share),
    "sv_ratio": ("ratio", lambda ratio: 1 - 1 / ratio),
}


def add_commands(parser: ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, build: Callable[[CommandGraph, Namespace], Link], text: str) -> Callable[..., object]:
        subparser = subparsers.add_parser(name, help=text, description=text)
        subparser.set_defaults(command=lambda arguments: _run(build, arguments))
        add = subparser.add_argument
        add("--save_to", type=Path, required=True, metavar="OUT")
        dtypes = dict.fromkeys(("float", "fp16", "bf16", *(DTYPE_NAMES if name == "bake" else ())))
        add("--save_precision", type=dtype_name, choices=dtypes, metavar="DTYPE", help="by default that of the input")
        add("--precision", choices=("float", "fp16", "bf16"), help="accepted; arithmetic is always fp32")
        add("--device", help="accepted; only extract uses a GPU")
        add("--force", action="store_true", help="replace the output without asking")
        add("--dry-run", action="store_true", help="give the plan, size and memory; write nothing")
        if name in ("bake", "merge"):
            add("--models", type=Path, nargs="+", required=True, metavar="LORA")
            add("--ratios", type=float, nargs="+", metavar="RATIO", help="their strengths; 1 by default")
        if name in ("resize", "convert"):
            add("--model", type=Path, required=True, metavar="LORA")
        if name in ("merge", "resize"):
            add("--new_rank", type=int, required=name == "resize", help="the highest rank of the result")
            add("--new_conv_rank", type=int, default=0, help="the same for convolutions; by default --new_rank")
            add("--dynamic_method", choices=_DYNAMIC, help="give each layer the lowest rank that will do")
            add("--dynamic_param", type=float, help="such as 0.9 for sv_fro and sv_cumulative, or 4 for sv_ratio")
            add("--verbose", action="store_true", help="accepted; the share that was kept is always reported")
        return add

    add = command("bake", _bake, "apply LoRAs to a model")
    add("--sd_model", "--flux_model", "--model", type=Path, required=True, metavar="MODEL")
    add("--allow_unmatched", action="store_true", help="bake what fits, and report the rest")
    add = command("extract", _extract, "make a LoRA of the difference between two models")
    add("--model_org", type=Path, required=True, metavar="BASE")
    add("--model_tuned", type=Path, required=True, metavar="TUNED")
    add("--dim", "--new_rank", type=int, default=32, help="the rank; default: %(default)s")
    command("merge", _merge, "join LoRAs exactly; with --new_rank, then shrink the result")
    command("resize", lambda graph, it: _resized(graph, graph.load(it.model), it), "lower a LoRA's rank")
    add = command("convert", _convert, "give a LoRA the names that another program reads")
    add("--spelling", choices=SPELLINGS, default=SPELLINGS[0], help="default: %(default)s")
    add("--family", choices=LORA_FAMILIES, default="auto", metavar="FAMILY", help="one of %(choices)s")


def _run(build: Callable[[CommandGraph, Namespace], Link], arguments: Namespace) -> None:
    if arguments.precision not in (None, "float"):
        note("--precision changes nothing: arithmetic is always fp32.")
    graph = CommandGraph()
    result = build(graph, arguments)
    if arguments.save_precision:
        result = as_dtype(graph, result, arguments.save_precision)
    graph.save(result, arguments.save_to, arguments.force)
    graph.run(arguments.dry_run, details=False)


def _with_ratios(graph: CommandGraph, arguments: Namespace) -> list[tuple[Link, float]]:
    ratios = arguments.ratios or [1.0] * len(arguments.models)
    if len(ratios) != len(arguments.models):
        raise WeightloomError("Give one of --ratios for each of --models, or none.")
    return list(zip(map(graph.load, arguments.models), ratios, strict=True))


def _bake(graph: CommandGraph, arguments: Namespace) -> Link:
    model = graph.load(arguments.sd_model)
    for lora, ratio in _with_ratios(graph, arguments):
        options = {"strength": ratio, "allow_unmatched": arguments.allow_unmatched}
        model = graph.add("BakeLora", state_dict=model, lora=lora, **options)
    return model


def _extract(graph: CommandGraph, arguments: Namespace) -> Link:
    device = "auto" if not arguments.device else "cpu" if arguments.device == "cpu" else "gpu"
    models = {"tuned": graph.load(arguments.model_tuned), "base": graph.load(arguments.model_org)}
    return graph.add("ExtractLora", **models, rank=arguments.dim, device=device)


def _merge(graph: CommandGraph, arguments: Namespace) -> Link:
    if len(arguments.models) > _MOST_LORAS:
        raise WeightloomError(f"merge takes up to {_MOST_LORAS} LoRAs. Merge the result with the others.")
    inputs: dict[str, Any] = {}
    for number, (lora, ratio) in enumerate(_with_ratios(graph, arguments), 1):
        inputs |= {f"lora_{number}": lora, f"weight_{number}": ratio}
    merged = graph.add("MergeLoras", **inputs)
    return _resized(graph, merged, arguments) if arguments.new_rank is not None or arguments.dynamic_method else merged


def _resized(graph: CommandGraph, lora: Link, arguments: Namespace) -> Link:
    options: dict[str, Any] = {"conv_rank": arguments.new_conv_rank}
    if arguments.dynamic_method or arguments.dynamic_param is not None:
        method, value = arguments.dynamic_method, arguments.dynamic_param
        if not (method and value and (value > 1 if method == "sv_ratio" else 0 < value <= 1)):
            raise WeightloomError(
                "--dynamic_method and --dynamic_param go together: a share up to 1 for sv_fro and sv_cumulative, "
                "or a number above 1 for sv_ratio."
            )
        options |= {"measure": _DYNAMIC[method][0], "keep": _DYNAMIC[method][1](value)}
    rank = 4096 if arguments.new_rank is None else arguments.new_rank
    return graph.add("ResizeLora", lora=lora, rank=rank, **options)


def _convert(graph: CommandGraph, arguments: Namespace) -> Link:
    lora = graph.load(arguments.model)
    return graph.add("ConvertLora", lora=lora, spelling=arguments.spelling, family=arguments.family)
