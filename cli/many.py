"""A weighted sum of any number of models, from Merge nodes of eight, so that its workflow opens in ComfyUI."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core import WeightloomError, load
from ..host.links import Link
from .command_graph import CommandGraph

_SLOTS = 8


def add_merge(graph: CommandGraph, paths: Sequence[Path], ratios: Sequence[float] | None, keys: str) -> Link:
    """Add the Merge nodes. The first model leads each one, since it stands in wherever another lacks a tensor."""
    first, *others = models = [graph.load(path) for path in paths]
    # A block that one of them lost to Prune would be the first model's alone, among merged ones.
    on_mismatch = "stop" if any(load(path).provenance.renumbered for path in paths) else "keep_first"
    if len(models) <= _SLOTS:
        return _merge(graph, models, ratios or (), normalize=not ratios, keys=keys, on_mismatch=on_mismatch)
    total = math.fsum(ratios) if ratios else 1.0
    if abs(total) < 1e-9:
        raise WeightloomError(f"The ratios of more than {_SLOTS} models must not add up to 0. Change one.")
    shares = [ratio / total for ratio in ratios[1:]] if ratios else [1 / len(models)] * len(others)
    is_scaled = not math.isclose(total, 1)
    result = first
    options = {"normalize": False, "keys": keys, "on_mismatch": "stop" if is_scaled else on_mismatch}
    for start in range(0, len(others), _SLOTS - 2):
        group = slice(start, start + _SLOTS - 2)  # each node adds their differences from the first
        if any(shares[group]) or not any(shares):  # or its node would warn that nothing was merged
            weights = [-math.fsum(shares[group]), 1.0, *shares[group]]
            result = _merge(graph, [first, result, *others[group]], weights, **options)
    return _merge(graph, [result], [total], normalize=False, keys=keys or _shared_parts(paths)) if is_scaled else result


def _merge(graph: CommandGraph, models: Sequence[Link], weights: Sequence[float], **options: Any) -> Link:
    inputs: dict[str, Any] = {f"state_dict_{n}": model for n, model in enumerate(models, 1)}
    return graph.add("Merge", **inputs, **{f"weight_{n}": it for n, it in enumerate(weights, 1)}, **options)


def _shared_parts(paths: Sequence[Path]) -> str:
    """A selector without the components that some model lacks, which the sum of the ratios must not scale."""
    kinds = [{it.kind for it in load(path).anatomy.components} for path in paths]
    return ", ".join(f"!@{kind}" for kind in ("text", "vae") if kind in kinds[0] - set.intersection(*kinds))
