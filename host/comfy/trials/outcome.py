import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ....core.basics.wording import counted, shape_text, some
from ....core.quant.names import SCALE_NAMES
from ..versions import TorchTensors
from .stand_ins import without_data

_DECODED = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Embedding)
_MISMATCH = re.compile(r"size mismatch for (\S+):.*?Size\((\[.*?\])\).*?Size\((\[.*?\])\)")


@dataclass
class Outcome:
    """What the host made of one component."""

    taken_for: str = ""  # empty if it does not recognise it
    settings: dict[str, Any] = field(default_factory=dict)  # that it told from the shapes
    error: str = ""  # that it raised
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    raw_weights: list[str] = field(default_factory=list)  # that belong to no layer which another pack could decode
    absent_halves: list[str] = field(default_factory=list)  # of a VAE
    unchecked: str = ""  # why the trial could not tell

    @property
    def faults(self) -> list[str]:
        lacking = [f"it lacks {counted(len(self.missing), 'weight')}: {some(self.missing, 5)}"] if self.missing else []
        return [*lacking, *self.misshapen]

    @property
    def is_whole(self) -> bool:
        return bool(self.taken_for) and not (self.error or self.unchecked or self.faults)

    @property
    def drops_scales(self) -> bool:
        """Whether the host ignores the scale of a weight that it uses."""
        unused, members = set(self.unused), (key.rpartition(".") for key in self.unused)
        return any(name in SCALE_NAMES and f"{layer}.weight" not in unused for layer, _, name in members)

    def note(self, network: torch.nn.Module, missing: Collection[str], unused: Collection[str]) -> None:
        """Record the result of `load_state_dict`, and check the layers that take their shape from the file."""
        buffers = tuple(f".{name}" for name, _ in network.named_buffers(remove_duplicate=False))
        self.missing += [key for key in missing if not any(name.endswith(f".{key}") for name in buffers)]
        self.unused += unused
        for name, layer in network.named_modules():
            if not (hasattr(layer, "comfy_cast_weights") and isinstance(layer, _DECODED)):
                self.raw_weights += [key for key, _ in layer.named_parameters(name, recurse=False)]
            if wanted := _declared_shape(layer):
                if layer.weight is None:
                    self.missing.append(f"{name}.weight")
                elif (found := tuple(getattr(layer.weight, "shape", ()))) != wanted:
                    self.misshapen.append(f"{name}.weight is {shape_text(found)}, not {shape_text(wanted)}")


Trial = Callable[[list[TorchTensors], Outcome], None]  # loads one file or several, and fills the outcome in as it goes


def attempt(trial: Trial, files: Callable[[], list[TorchTensors]]) -> Outcome:
    outcome = Outcome()
    try:
        given = files()
        with without_data():
            trial(given, outcome)
    except Exception as error:
        text = " ".join(str(error).split())
        if mismatches := _MISMATCH.findall(text):
            outcome.misshapen += [f"{key} is {found}, not {wanted}" for key, found, wanted in mismatches]
        elif isinstance(error, AttributeError | TypeError | NotImplementedError) or re.search(r"\bmeta\b", text):
            outcome.unchecked = f"{type(error).__name__}: {text[:200]}"  # it needs data, or this host is unlike ours
        else:
            outcome.error = f"{type(error).__name__}: {text[:500]}"
    return outcome


def _declared_shape(layer: torch.nn.Module) -> tuple[int, ...] | None:
    if isinstance(layer, torch.nn.Linear):
        return layer.out_features, layer.in_features
    if isinstance(layer, torch.nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return getattr(layer, "_orig_shape", None)  # the host's layers for quantized weights
