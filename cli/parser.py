from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from .. import __version__
from ..core.files.containers import CONTAINERS
from ..core.ops.pruning.prune import DROPPED
from ..core.ops.quantizing.matmul import MATMULS
from ..core.steps.rounding import ROUNDINGS
from . import commands, lora
from .demo import demo
from .host import default_base

_MODEL = "a file, an index, a shard, or a folder with one model"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("weightloom", description="Checkpoint surgery that streams, and so needs little memory.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[[Namespace], None], text: str, saves: bool = False
    ) -> Callable[..., object]:
        subparser = subparsers.add_parser(name, help=text, description=text)
        subparser.set_defaults(command=action)
        if saves:
            subparser.add_argument("--force", action="store_true", help="replace the output without asking")
        if saves or name == "run":
            subparser.add_argument(
                "--dry-run", action="store_true", help="give the plan, size and memory; write nothing"
            )
        return subparser.add_argument

    add = command("demo", lambda it: demo(it.keep), "make two small models, then merge, prune, quantize and save them")
    add("--keep", type=Path, metavar="DIR", help="work in this folder and leave the files there")

    add = command("run", commands.run, "run a workflow without ComfyUI")
    add("workflow", type=Path, help="a workflow in either JSON format, or a model that Weightloom saved")
    add("--models", type=Path, default=default_base() / "models", metavar="DIR", help="default: %(default)s")
    add("--output", type=Path, default=default_base() / "output", metavar="DIR", help="default: %(default)s")
    add("--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="NODE is an id, a title or a type")

    add = command("inspect", commands.inspect, "describe a model")
    add("path", type=Path, help=_MODEL)
    add("--keys", default="", help="list these tensors")
    add("--all", action="store_true", help="list every tensor, and all the metadata in full")
    add("--models", type=Path, default=default_base() / "models", metavar="DIR", help="where to look for its parents")

    add = command("compare", commands.compare, "measure how far B is from A")
    add("a", type=Path, metavar="A", help=_MODEL)
    add("b", type=Path, metavar="B")
    add("--keys", default="", help="compare only these tensors")

    add = command("ingredients", commands.ingredients, "find out which other models a model is made of")
    add("path", type=Path, help=_MODEL)
    add("--among", type=Path, nargs="+", metavar="PATH", help="models, or folders of them; by default its own folder")
    add("--json", action="store_true", help="print the findings as JSON")

    add = command("merge", commands.merge, "the weighted sum of models", saves=True)
    add("--models", type=Path, nargs="+", required=True, metavar="MODEL", help=_MODEL)
    add("--ratios", type=float, nargs="+", metavar="RATIO", help="used as given; equal shares by default")
    add("--output", type=Path, required=True, metavar="OUT")
    add("--unet_only", action="store_true", help="take the VAE and text encoders from the first model")
    add(
        "--saving_precision",
        "--dtype",
        type=commands.dtype_name,
        choices=dict.fromkeys(("float", "fp16", "bf16", *commands.DTYPE_NAMES)),
        metavar="DTYPE",
        default="float",
        help="as convert's --dtype; default: %(default)s",
    )
    add("--show_skipped", action="store_true", help="list the keys that not every model has")
    add("--precision", choices=("float", "fp16", "bf16"), help="accepted; arithmetic is always fp32")
    add("--device", help="accepted; a weighted sum runs on the CPU")

    add = command(
        "convert", commands.convert, "join shards, or convert a model to one safetensors or GGUF file", saves=True
    )
    add("--input", type=Path, required=True, metavar="FILE_OR_FOLDER", help=_MODEL)
    add("--convert", type=Path, metavar="OUT", help="the file to write; without it, the model is only described")
    add("--dtype", type=commands.dtype_name, choices=commands.DTYPE_NAMES, metavar="DTYPE", help="one of %(choices)s")
    add("--rounding", choices=ROUNDINGS, default="auto", help="as in Quantize; default: %(default)s")
    add(
        "--profile",
        type=Path,
        metavar="FILE",
        help="from Save Profile; rounds with less error, and allows --matmul fast",
    )
    add("--matmul", choices=MATMULS, default="auto", help="as in Quantize; default: %(default)s")
    add("--like", type=Path, metavar="FILE", help="a release to quantize like, layer for layer, instead of --dtype")
    add("--replace-nan", action="store_true", help="put 0 in place of NaN and inf; needs a plain --dtype")
    add("--key_target", metavar="TEXT", help="keep only the keys that contain this")
    add("--inspect", action="store_true", help="also describe the result")
    add("--join", action="store_true", help="join all the files in the folder, whatever their names")
    add("--weights_only", type=str.lower, choices=("true", "false"), help="accepted; no code is ever run")

    add = command("shard", commands.shard, "split a model into a folder of shards, with its side files", saves=True)
    add("source", type=Path, metavar="SRC", help=_MODEL)
    add("target", type=Path, metavar="DST")
    add("--size", default="tensor", help="such as 5GB; by default one tensor a shard")
    add("--format", choices=CONTAINERS, help="by default the source's")

    add = command("prune", commands.prune, "keep some blocks of a model", saves=True)
    add("source", type=Path, metavar="SRC", help=_MODEL)
    add("target", metavar="DST", help="a folder if it has no extension and the model has side files")
    add("--keep", default="", help="such as 0-2,4,26-27; without it, the stacks are listed")
    add("--stack", default="", help="needed if the model has several")
    add("--as-listed", action="store_true", help="let --keep repeat blocks and change their order")
    add("--dropped", choices=DROPPED, default="remove", help="default: %(default)s")
    add("--size", default="", help="write shards of this size")
    add("--dtype", type=commands.dtype_name, choices=commands.DTYPE_NAMES, metavar="DTYPE", help="as in convert")

    lora.add_commands(subparsers.add_parser("lora", help="bake, extract, merge, resize or convert LoRAs"))
    return parser
