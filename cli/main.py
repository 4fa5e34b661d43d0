import os
import sys
from collections.abc import Sequence

from .. import core
from ..core.basics.printable import printable
from .parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a Windows pipe cannot show every name
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments.command(arguments)
    except core.WeightloomError as error:
        print(f"weightloom: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as cancel:  # it tells what was written before
        text = f"weightloom: cancelled. {cancel}" if str(cancel) else "weightloom: cancelled"
        print(printable(text), file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
