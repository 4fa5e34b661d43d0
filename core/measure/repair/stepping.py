"""Running a few blocks of any torch module, by calling the whole of it and letting the others pass their streams on."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ...basics.errors import WeightloomError
from ..listening import influence, streams_among

ForwardCall = tuple[Sequence[Any], Mapping[str, Any]]  # the arguments of one forward pass
Streams = list[torch.Tensor]


@contextmanager
def recording(network: torch.nn.Module) -> Iterator[list[ForwardCall]]:
    """Gives a list that fills with the calls of a module, while something else runs it."""
    calls: list[ForwardCall] = []
    with network.register_forward_pre_hook(lambda _, *call: calls.append(_copied(call)), with_kwargs=True):
        yield calls


def _copied(value: Any) -> Any:
    """A deep copy of tensors and plain containers, since networks change their inputs and samplers their options."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {name: _copied(it) for name, it in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


class Stepper:
    """Runs chosen blocks and skips the rest. Code between blocks, such as Flux's joining of streams, still runs.

    Every pass runs to its end, never cut short by an exception: only there does a network release what it began with.
    """

    def __init__(self, network: torch.nn.Module, paths: Collection[str], call: ForwardCall) -> None:
        self.network, self._paths = network, paths
        self.order: list[str] = []
        self.stream_bytes = 0  # the most that a block gives
        self._sources: dict[str, list[int]] = {}  # for each stream that a block gives, the input that it continues
        self._outputs: dict[str, Any] = {}  # what a block returns, without its streams
        self._pass(call, self._survey)
        for path in self.order:
            if not self._sources[path]:
                raise WeightloomError(
                    f"{path} gives something else than it is given, so this model cannot be refitted. Leave Repair out."
                )
        if sorted(self.order) != sorted(paths):
            raise WeightloomError(
                "Repair needs each block to run once in a step. Take caching and compiling off the model."
            )

    def run(
        self, call: ForwardCall, active: Collection[str], after: tuple[str, Streams] | None = None, until: str = ""
    ) -> Streams:
        """The streams after the block `until`, or else the network's output. `after` resumes from a block's streams."""
        reached: Streams = []

        def forward(path: str, own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            if path in active and not reached:
                output = own(*arguments, **named)
            else:
                given = _inputs(arguments, named)
                streams = [given[index] for index in self._sources[path]]
                if after and after[0] == path:
                    streams = [it.to(like.device, copy=True) for it, like in zip(after[1], streams, strict=True)]
                output = _with_streams(self._outputs[path], streams)
            if path == until:
                reached.extend(it.clone() for it in streams_among(_items(output)))  # what follows may change them
            return output

        output = self._pass(call, forward)
        return reached or [it for it in _items(output) if isinstance(it, torch.Tensor)]

    def _pass(self, call: ForwardCall, forward: Callable[..., Any]) -> Any:
        with ExitStack() as replaced:
            for path in self._paths:
                replaced.enter_context(_around(self.network.get_submodule(path), partial(forward, path)))
            return self.network(*_copied(call[0]), **_copied(call[1]))

    def _survey(self, path: str, own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = [it.clone() for it in _inputs(arguments, named)]
        output = own(*arguments, **named)
        streams = streams_among(_items(output))
        self.stream_bytes = max(self.stream_bytes, sum(it.nbytes for it in streams))
        sources: list[int] = []
        for stream in streams:
            alike = {index: float(influence(it, stream)) for index, it in enumerate(given) if it.shape == stream.shape}
            sources += sorted(alike, key=alike.__getitem__)[:1]
        self._sources[path] = sources if len(sources) == len(streams) else []
        self._outputs[path] = _with_streams(output, [_PLACEHOLDER] * len(streams))
        self.order.append(path)
        return output


_PLACEHOLDER = torch.empty(1, 1, 1, device="meta")


@contextmanager
def _around(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Wrap a module's `forward` for a while. A hook would not do, since it cannot skip the module."""
    patched = vars(module).get("forward")
    vars(module)["forward"] = partial(forward, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if patched:
            vars(module)["forward"] = patched


def _items(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def _inputs(arguments: Sequence[Any], named: Mapping[str, Any]) -> Streams:
    values = (*arguments, *named.values())
    return streams_among(item for value in values for item in (value if isinstance(value, tuple | list) else [value]))


def _with_streams(output: Any, streams: Streams) -> Any:
    remaining = iter(streams)
    items = [next(remaining) if streams_among([it]) else it for it in _items(output)]
    return type(output)(items) if isinstance(output, tuple | list) else items[0]
