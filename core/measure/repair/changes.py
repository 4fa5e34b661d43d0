from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import torch

from ...lora.adapters import Adapter, spell_lora
from ...lora.naming import lora_modules
from ...model import rows
from ...model.anatomy.lora_names import ModuleName
from ...model.dtypes import BF16
from ...model.provenance import Provenance
from ...model.state_dict import StateDict
from ...model.tensor import PlainTensor
from ...steps.scratch import Scratch
from .fitting import Correction
from .pairing import Pair, values_of
from .probing import Hook


class Changes:
    """The corrections fitted so far. They are kept on disk, since together they are a good part of the model."""

    def __init__(self, pruned: StateDict, folder: Path | None, label: str) -> None:
        self._pruned, self._label, self._scratch = pruned, label, Scratch(folder)
        self._modules = {target.key: (name, target) for name, target in lora_modules(pruned)}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._transposed: set[str] = set()
        self._starts: dict[str, dict[str, Hook]] = {}
        self.layers = self.blocks = 0

    def has_bias(self, key: str) -> bool:
        return _bias(key) in self._modules

    def start_from_pruned(self, pair: Pair, layers: Iterable[str]) -> None:
        """Make edited layers run with the pruned model's own weights, which their corrections will be added to."""

        def own(key: str, given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
            bias = self._scratch.get(("own", _bias(key))) if self.has_bias(key) else None
            return Correction(self._scratch.get(("own", key)), bias).added(given, torch.zeros_like(output))

        for layer in pair.edited.intersection(layers):
            weight = values_of(self._pruned.tensors[key := pair.keys[layer]])
            self._scratch.put(("own", key), weight.T if layer in pair.transposed else weight)
            if self.has_bias(key):
                self._scratch.put(("own", _bias(key)), values_of(self._pruned.tensors[_bias(key)]))
            self._starts.setdefault(pair.path, {})[layer] = partial(own, key)

    def starts(self, pair: Pair) -> dict[str, Hook]:
        return self._starts.get(pair.path, {})

    def add(self, pair: Pair, fits: Mapping[str, Correction]) -> None:
        for layer, fit in fits.items():
            key = pair.keys[layer]
            for name, value in {key: fit.weight, _bias(key): fit.bias}.items():
                if value is not None:
                    self._scratch.put(name, value)
                    self._shapes[name] = tuple(value.shape)
        self._transposed |= {pair.keys[layer] for layer in pair.transposed}
        self.layers += len(fits)
        self.blocks += 1 if fits else 0

    def hooks(self, pair: Pair) -> dict[str, Hook]:
        def added(key: str, given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
            bias = self._scratch.get(_bias(key)) if _bias(key) in self._shapes else None
            return Correction(self._scratch.get(key), bias).added(given, output)

        return {layer: partial(added, key) for layer, key in pair.keys.items() if key in self._shapes}

    def as_lora(self) -> StateDict:
        adapters = {}
        for key, shape in self._shapes.items():
            name, target = self._modules[key]
            diff = PlainTensor(shape, BF16, self._scratch.step(key, self._label))
            adapters[key] = Adapter(
                ModuleName.of(name),
                {"diff": rows.transposed(diff) if key in self._transposed else diff},
                target.is_bias,
            )
        provenance = Provenance(f"the LoRA of {self._label}").joined(self._pruned.provenance)
        lora = StateDict(spell_lora(list(adapters.values())), provenance=provenance)
        new_keys = {key: next(iter(spell_lora([adapter]))) for key, adapter in adapters.items()}
        return lora.numbered_as({self._pruned: new_keys})


def _bias(key: str) -> str:
    return key.removesuffix("weight") + "bias"
