import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__, core
from ..core.wording import printable
from ..nodes import host
from .demo import demo
from .graph import run_graph
from .host import FolderHost, default_base
from .workflow import apply_settings, read_workflow


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a Windows pipe cannot show every name
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments.command(arguments)
    except core.WeightloomError as error:
        print(f"weightloom: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("weightloom: cancelled", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("weightloom", description="Checkpoint surgery in one streaming pass.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("demo", help="make two small models, then merge, prune, quantize and save them")
    command.add_argument("--keep", type=Path, metavar="DIR", help="work in this folder and leave the files there")
    command.set_defaults(command=lambda arguments: demo(arguments.keep))

    command = commands.add_parser("run", help="run a workflow without ComfyUI")
    command.add_argument("workflow", type=Path)
    base = default_base()
    command.add_argument("--models", type=Path, default=base / "models", metavar="DIR", help="default: %(default)s")
    command.add_argument("--output", type=Path, default=base / "output", metavar="DIR", help="default: %(default)s")
    command.add_argument("--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="change an input")
    command.set_defaults(command=_run)

    command = commands.add_parser("inspect", help="describe a model")
    command.add_argument("path", type=Path, help="a file, an index, a shard or a folder")
    command.add_argument("--keys", default="", help="list only these tensors")
    command.set_defaults(command=_inspect)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    graph = read_workflow(arguments.workflow)
    apply_settings(graph, arguments.set)
    with host.using(FolderHost(arguments.models, arguments.output)):
        run_graph(graph)


def _inspect(arguments: argparse.Namespace) -> None:
    state_dict = core.load(arguments.path)
    report = core.inspect(state_dict, arguments.keys)
    shown = {label for label, _ in report.rows}
    report.extend(
        core.Report([row for row in state_dict.report.rows if row[0] not in shown], state_dict.report.warnings)
    )
    print(report)
