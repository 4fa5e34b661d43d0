"""Probing a block to find the layers that write into its residual streams, and the gates on their outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .stepping import Streams

Run = Callable[[], Streams]  # the block, on one call
Hook = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]  # from a module's input and output
_MISMATCH = 0.1


@dataclass(frozen=True)
class ResidualWriter:
    """A layer whose block returns `stream + gate * tap's output`. The gate may differ for every value."""

    layer: str  # a linear one, by its path within the block
    tap: str  # that layer, or the norm that follows it
    stream: int


@contextmanager
def hooked(block: torch.nn.Module, hooks: Mapping[str, Hook]) -> Iterator[None]:
    def call(hook: Hook, module: Any, arguments: Sequence[Any], output: Any) -> torch.Tensor | None:
        return hook(arguments[0], output) if arguments and isinstance(output, torch.Tensor) else None

    with ExitStack() as registered:
        for path, hook in hooks.items():
            registered.enter_context(block.get_submodule(path).register_forward_hook(partial(call, hook)))
        yield


def find_writers(block: torch.nn.Module, layers: Sequence[str], run: Run) -> list[ResidualWriter]:
    """For each of the block's residual streams, the last linear layer that writes into it."""
    shapes: dict[str, list[torch.Size]] = {}
    feeders: dict[str, str] = {}
    last: list[Any] = ["", None]

    def note(path: str, given: torch.Tensor, output: torch.Tensor) -> None:
        shapes.setdefault(path, []).append(output.shape)
        if path in layers:
            feeders[path] = path
            last[:] = path, output
        elif given is last[1]:
            feeders[path] = last[0]

    weighted = [path for path, it in block.named_modules() if getattr(it, "weight", None) is not None]
    with hooked(block, {path: partial(note, path) for path in weighted}):
        streams = run()
    taps = [path for path in feeders if any(shapes[path] == [it.shape] for it in streams)]
    found: dict[tuple[str, int], ResidualWriter] = {}
    for tap in taps:
        # The layers after it are silenced, so that only its own way into the stream is left.
        later = [it for it in taps[taps.index(tap) + 1 :] if feeders[it] != feeders[tap] and it in layers]
        pattern = torch.rand(shapes[tap][0][-1], generator=torch.Generator().manual_seed(0))
        plain, patterned = (gates(block, run, [tap], later, streams, it) for it in (None, pattern))
        for number, (gate, seen) in enumerate(zip(plain, patterned, strict=True)):
            if gate.shape != shapes[tap][0]:
                continue
            if (seen - gate * pattern.to(gate.device)).norm() < _MISMATCH * seen.norm():
                found.setdefault((feeders[tap], number), ResidualWriter(feeders[tap], tap, number))
    return list({it.stream: it for it in found.values()}.values())


def gates(
    block: torch.nn.Module,
    run: Run,
    taps: Sequence[str],
    silenced: Sequence[str],
    streams: Streams,
    pattern: torch.Tensor | None = None,
) -> Streams:
    """Each stream's derivative by the taps' outputs, from a finite difference large enough to show in 16 bits."""
    peak = max(float(it.abs().max()) for it in streams)
    size = 2 ** int(min(max(peak, 1), torch.finfo(streams[0].dtype).max / 256)).bit_length()

    def with_outputs(level: float) -> Streams:
        def constant(given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
            return torch.full_like(output, level) * (1 if pattern is None else pattern.to(output))

        silence = dict.fromkeys(silenced, lambda given, output: torch.zeros_like(output))
        with hooked(block, silence | dict.fromkeys(taps, constant)):
            return run()

    pairs = zip(with_outputs(size), with_outputs(-size), strict=True)
    return [high.float().sub_(low).div_(2 * size) for high, low in pairs]
