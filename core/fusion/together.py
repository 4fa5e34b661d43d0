"""Several sinks in one run, so that what their outputs share is read and computed once."""

from collections.abc import Mapping, Sequence

import torch

from ..engine import Findings, Progress, Step
from ..engine.worker import Consume
from .choice import stream

Sink = tuple[Mapping[str, Step], Consume]


def stream_together(sinks: Sequence[Sink], progress: Progress | None, workers: int | None = None) -> list[Findings]:
    """Each sink's own findings."""
    if len(sinks) == 1:
        return [stream(*sinks[0], progress, workers)]
    names = [{f"{number}: {key}": key for key in outputs} for number, (outputs, _) in enumerate(sinks, 1)]
    routes = {name: (sink, key) for sink, own in zip(sinks, names, strict=True) for name, key in own.items()}

    def consume(name: str, start: int, chunk: torch.Tensor) -> None:
        (_, own), key = routes[name]
        own(key, start, chunk)

    findings = stream({name: outputs[key] for name, ((outputs, _), key) in routes.items()}, consume, progress, workers)
    return [findings.of(own) for own in names]
