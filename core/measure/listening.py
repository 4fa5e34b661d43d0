"""Measuring any torch module while something else runs it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..basics.errors import WeightloomError
from ..engine import Step
from ..model.dtypes import FP32
from ..model.matching import plain_name
from ..model.profile import Peaks, Profile, linear_shapes
from ..model.sketch import Sketch
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from .sketching import RunningSketch

_TOKENS_AT_ONCE = 4096  # bounds the fp32 copies of a video's activations


def outline_of_network(network: torch.nn.Module) -> StateDict:
    shapes = {key: tuple(it.shape) for key, it in network.named_parameters()}
    return StateDict(
        {key: PlainTensor(it, FP32, Step(math.prod(it), torch.float32, key)) for key, it in shapes.items()}
    )


@contextmanager
def listening(network: torch.nn.Module) -> Iterator[Callable[[], Profile]]:
    """Gives a function for the profile so far. Only running sums are kept, and every hook goes on the way out."""
    model = outline_of_network(network)
    anatomy, shapes, hooks = model.anatomy, linear_shapes(model), _Hooks()

    def profile() -> Profile:
        if not hooks.influence and not hooks.energy:
            raise WeightloomError("No block of the model ran while it was measured. Calibrate it uncompiled.")
        blocks = {name: (float(total), count) for name, (total, count) in hooks.influence.items()}
        energy = {name: (total.float().cpu(), count) for name, (total, count) in hooks.energy.items()}
        if not all(torch.as_tensor(total).isfinite().all() for total, _ in (*blocks.values(), *energy.values())):
            raise WeightloomError("The model produced NaN or inf while it was measured. Check that it samples at all.")
        peaks = {
            name: Peaks(float(hooks.largest[name]), float(total), count)
            for name, (total, count) in hooks.token_peaks.items()
        }
        return Profile(shapes, blocks, energy, peaks, hooks.sketches())

    with ExitStack() as registered:
        for block in anatomy.blocks:
            component = block.stack.component
            if block.number is not None:
                path = f"{block.stack.name}.{block.number}"
                name, module = plain_name(component, path), network.get_submodule(path)
                registered.enter_context(module.register_forward_pre_hook(partial(hooks.enter, name), with_kwargs=True))
                registered.enter_context(module.register_forward_hook(partial(hooks.leave, name)))
            for key in block.keys:
                if (name := plain_name(component, key)) in shapes and key.endswith(".weight"):
                    layer = network.get_submodule(key.removesuffix(".weight"))
                    registered.enter_context(layer.register_forward_pre_hook(partial(hooks.feed, name)))
        yield profile


class _Hooks:
    def __init__(self) -> None:
        self.influence: dict[str, tuple[torch.Tensor, int]] = {}
        self.energy: dict[str, tuple[torch.Tensor, int]] = {}
        self.token_peaks: dict[str, tuple[torch.Tensor, int]] = {}  # the sums of their squares
        self.largest: dict[str, torch.Tensor] = {}
        self._inputs: dict[str, list[torch.Tensor]] = {}
        self._running: dict[str, RunningSketch] = {}  # by the first layer to get each input
        self._leaders: dict[str, str] = {}  # for each layer, that first one
        self._first_inputs: dict[bytes, str] = {}  # the same, by the squares of its first input

    def enter(self, name: str, block: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        # Copies, since many blocks add to their input in place.
        self._inputs[name] = [stream.detach().clone() for stream in streams_among([*arguments, *named.values()])]

    def leave(self, name: str, block: torch.nn.Module, arguments: Any, output: Any) -> None:
        """Each output stream is paired with the input of its shape that is most like it."""
        inputs, streams = (
            self._inputs.pop(name),
            streams_among(output if isinstance(output, tuple | list) else [output]),
        )
        for stream in streams:
            if stream.ndim == streams[0].ndim and (
                influences := [influence(it, stream) for it in inputs if it.shape == stream.shape]
            ):
                _add(self.influence, name, torch.stack(influences).min(), 1)

    def feed(self, name: str, layer: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and isinstance(arguments[0], torch.Tensor) and arguments[0].numel():
            tokens = arguments[0].detach().reshape(-1, arguments[0].shape[-1])
            squares = torch.stack([piece.float().square().sum(0) for piece in tokens.split(_TOKENS_AT_ONCE)]).sum(0)
            is_transposed = not hasattr(layer, "in_features")  # as GPT-2 stores its layers
            _add(self.energy, name, squares[:, None] if is_transposed else squares[None], len(tokens))
            peaks = torch.maximum(tokens.amax(1), -tokens.amin(1)).float()
            _add(self.token_peaks, name, peaks.square().sum(), len(tokens))
            self.largest[name] = torch.maximum(peaks.max(), self.largest.get(name, peaks[0]))
            if name not in self._leaders:
                self._leaders[name] = self._first_inputs.setdefault(squares.cpu().numpy().tobytes(), name)
                if self._leaders[name] == name:
                    self._running[name] = RunningSketch(tokens.shape[1], tokens.device, is_transposed)
            if name in self._running:
                self._running[name].add(arguments[0].detach())

    def sketches(self) -> dict[str, Sketch]:
        """Layers that began with one input share its sketch. One that went on with other inputs has none."""
        finished = {name: it.finished() for name, it in self._running.items()}
        return {
            name: finished[leader]
            for name, leader in self._leaders.items()
            if torch.equal(self.energy[name][0].cpu(), self.energy[leader][0].cpu())
        }


def streams_among(values: Any) -> list[torch.Tensor]:
    return [
        it for it in values if isinstance(it, torch.Tensor) and it.is_floating_point() and it.ndim >= 3 and it.numel()
    ]


def influence(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The mean over tokens of 1 - cosine, as half the squared distance of unit vectors: that stays exact near 0."""
    pieces = (it.detach().reshape(-1, it.shape[-1]).split(_TOKENS_AT_ONCE) for it in (before, after))
    unit = partial(torch.nn.functional.normalize, dim=-1)
    halves = [(unit(a.float()) - unit(b.float())).square().sum() / 2 for a, b in zip(*pieces, strict=True)]
    return torch.stack(halves).sum() / (before.numel() // before.shape[-1])


def _add(sums: dict[str, tuple[torch.Tensor, int]], name: str, value: torch.Tensor, count: int) -> None:
    if count:
        total, so_far = sums.get(name, (0, 0))
        sums[name] = total + value, so_far + count
