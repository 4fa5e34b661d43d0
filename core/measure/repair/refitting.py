"""Refitting the kept blocks in order, each on the streams that the repaired blocks before it give."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ...steps.scratch import Scratch
from .fitting import Correction, Tokens, fit
from .probing import ResidualWriter, gates, hooked
from .stepping import ForwardCall, Stepper, Streams

_SAMPLE_BYTES = 2**30  # for one block's tokens
_MOST_TOKENS = 2**15


@dataclass(frozen=True)
class Calls:
    fitting: Sequence[ForwardCall]
    held_out: Sequence[ForwardCall]  # they decide which fits are kept

    @property
    def all(self) -> list[ForwardCall]:
        return [*self.fitting, *self.held_out]


class Track:
    """One model's residual streams after some block, for every call. They are kept on disk: a video's are large."""

    def __init__(
        self, stepper: Stepper, calls: Sequence[ForwardCall], folder: Path | None, poll: Callable[[], None]
    ) -> None:
        self._stepper, self._calls, self._poll = stepper, calls, poll
        self._scratch, self._after, self._count = Scratch(folder), "", 0

    def streams(self, number: int) -> Streams:
        return [self._scratch.get((number, index)) for index in range(self._count)]

    def run(self, number: int, active: Collection[str], until: str = "") -> Streams:
        self._poll()
        return self._stepper.run(self._calls[number], active, (self._after, self.streams(number)), until)

    def advance(self, active: Collection[str], until: str) -> None:
        for number in range(len(self._calls)):
            streams = self.run(number, active, until)
            for index, stream in enumerate(streams):
                self._scratch.put((number, index), stream)
        self._after, self._count = until, len(streams)


class Refitter:
    """Refits one block. The `pruned` track holds its inputs, and the `original` track the outputs it should give."""

    def __init__(
        self, block: torch.nn.Module, path: str, original: Track, pruned: Track, calls: Calls, poll: Callable[[], None]
    ) -> None:
        self._block, self._path, self._poll = block, path, poll
        self._original, self._pruned = original, pruned
        self._fitting = range(len(calls.fitting))
        self._held_out = range(len(calls.fitting), len(calls.fitting) + len(calls.held_out))
        self.fits: dict[str, Correction] = {}

    def run(self, number: int = 0) -> Streams:
        return self._pruned.run(number, [self._path], self._path)

    def refit(self, writers: Sequence[ResidualWriter], biased: Collection[str]) -> None:
        """Fit a correction to each writer, and keep those that lower the error on the held-out calls."""
        before = self._errors()
        tokens, held_out = (self._tokens(writers, numbers) for numbers in (self._fitting, self._held_out))
        device = self.run()[0].device
        for writer in writers:
            has_bias = writer.layer in biased
            self.fits[writer.layer] = fit(tokens.pop(writer), held_out.pop(writer), has_bias, device, self._poll)
        after = self._errors()
        for writer in writers:
            if not after[writer.stream] < before[writer.stream]:
                del self.fits[writer.layer]

    def repaired(self) -> AbstractContextManager[None]:
        return hooked(self._block, {layer: it.added for layer, it in self.fits.items()})

    def _errors(self) -> list[float]:
        def errors(number: int) -> Iterator[float]:
            for found, wanted in zip(self.run(number), self._original.streams(number), strict=True):
                pieces = zip(_rows(found).split(4096), _rows(wanted).split(4096), strict=True)
                yield sum(float(((a.float().cpu() - b) * _weights(b)).square().sum()) for a, b in pieces)

        with self.repaired():
            return [math.fsum(column) for column in zip(*map(errors, self._held_out), strict=True)]

    def _tokens(self, writers: Sequence[ResidualWriter], numbers: range) -> dict[ResidualWriter, Tokens]:
        found: dict[ResidualWriter, list[tuple[torch.Tensor, ...]]] = {writer: [] for writer in writers}
        for number in numbers:
            for writer, sample in self._sample(writers, number).items():
                found[writer].append(sample)
        return {
            it: Tokens(*(torch.cat(column).float() for column in zip(*found.pop(it), strict=True))) for it in writers
        }

    def _sample(self, writers: Sequence[ResidualWriter], number: int) -> dict[ResidualWriter, tuple[torch.Tensor, ...]]:
        """A random sample of one call's tokens for each writer, each weighted by the inverse of its norm."""
        picks: dict[str, torch.Tensor] = {}
        seen: dict[tuple[str, str], torch.Tensor] = {}

        def note(layer: str, name: str, given: torch.Tensor, output: torch.Tensor) -> None:
            if layer not in picks:
                width = (given.shape[-1] + 2 * output.shape[-1]) * len(writers)
                most = max(1, min(_MOST_TOKENS, _SAMPLE_BYTES // (4 * width)) // self._held_out.stop)
                generator = torch.Generator().manual_seed(number)
                picks[layer] = torch.randperm(len(_rows(output)), generator=generator)[:most]
            seen[name, "in"], seen[name, "out"] = (_rows(it)[picks[layer]].float().cpu() for it in (given, output))

        hooks = {name: partial(note, it.layer, name) for it in writers for name in (it.layer, it.tap)}
        with hooked(self._block, hooks):
            streams = self.run(number)
        moved = gates(self._block, partial(self.run, number), [it.tap for it in writers], [], streams)
        targets = self._original.streams(number)
        samples: dict[ResidualWriter, tuple[torch.Tensor, ...]] = {}
        for it in writers:
            given, gate, wanted = (
                _rows(its[it.stream])[picks[it.layer]].float().cpu() for its in (streams, moved, targets)
            )
            if it.tap != it.layer:  # a norm scales each value, and hardly otherwise for a small change
                gate *= (seen[it.tap, "out"] / seen[it.tap, "in"]).nan_to_num(0, 0, 0)
            samples[it] = seen[it.layer, "in"], gate * _weights(wanted), (wanted - given) * _weights(wanted)
        return samples


def _rows(stream: torch.Tensor) -> torch.Tensor:
    return stream.reshape(-1, stream.shape[-1])


def _weights(tokens: torch.Tensor) -> torch.Tensor:
    """Inverse norms. Unweighted, a few tokens hundreds of times longer than the rest would decide the fit."""
    weights: torch.Tensor = 1 / tokens.float().norm(dim=1, keepdim=True).clamp(min=1e-6)
    return weights
