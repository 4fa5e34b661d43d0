"""Recovering the files and state dicts that a MODEL, CLIP or VAE was loaded from."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...core import Report, StateDict
from ...core.basics.source_file import SourceFile
from ...core.model.tensor import LazyTensor
from ...core.ops.inherit import inherit


def with_ancestry(tensors: Mapping[str, LazyTensor], patcher: Any, report: Report) -> StateDict:
    """A patcher's tensors as a state dict, with its source files and the provenance of any bridge's input."""
    result = StateDict(tensors)
    for argument in _loaders_arguments(patcher):
        if isinstance(argument, StateDict):
            result = inherit(result, argument, report)
        elif isinstance(argument, str) and os.path.isfile(argument):  # so that Save does not replace it
            file = SourceFile.at(Path(os.path.abspath(argument)))
            result = result.with_provenance(sources=result.provenance.sources | {file})
    return result


def _loaders_arguments(patcher: Any) -> Iterator[Any]:
    """The loader's arguments, which the host keeps for reloading. In 0.3.64, a clone leaves them with its parent."""
    while patcher is not None and not getattr(patcher, "cached_patcher_init", None):
        patcher = patcher.parent
    for argument in patcher.cached_patcher_init[1] if patcher else ():
        yield from argument if isinstance(argument, list | tuple) else [argument]
