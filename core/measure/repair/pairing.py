"""Matching a pruned model's blocks to those of a running network by their weights, whichever tool pruned it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...files.memory import to_tensors
from ...model import rows
from ...model.anatomy import Block
from ...model.dtypes import FP32
from ...model.matching import plain_name
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor
from ..listening import outline_of_network
from .probing import hooked

_ROWS = 16
_EDITED, _ROUNDING, _ANOTHER = 0.01, 0.06, 0.4  # relative errors: above bf16's, above fp8's, below a mix of two blocks'
Sample = tuple[torch.Tensor, torch.Tensor]  # some inputs of a layer, and the first values of its outputs


@dataclass(frozen=True)
class Pair:
    path: str  # of the block in the network
    keys: Mapping[str, str]  # the pruned model's weight for each linear layer, by its path within the block
    transposed: frozenset[str]  # the layers that store their weight as GPT-2's do
    edited: frozenset[str]  # the layers whose weights are not the original's, as after an earlier Repair


def values_of(tensor: LazyTensor) -> torch.Tensor:
    return to_tensors(StateDict({"it": PlainTensor(tensor.shape, FP32, tensor.values)}))["it"]


def path_of(block: Block) -> str:
    return f"{block.stack.name}.{block.number}"


def check_repairable(pruned: StateDict, network: torch.nn.Module) -> None:
    """Raise if the keys alone show that `pruned` is not `network` with some main blocks dropped."""
    if pruned.anatomy.of_kind("lora"):
        raise WeightloomError(f"{pruned.name} is a LoRA. Wire the pruned model into `state_dict`.")
    ours, theirs = _depths(pruned), _depths(outline_of_network(network))
    if not pruned.anatomy.trunk or ours.keys() != theirs.keys():
        raise _not_its_original(pruned, "their blocks have other names")
    if any(ours[it] > theirs[it] for it in ours):
        raise WeightloomError(f"{pruned.name} has more blocks than `original`. Check that the wires are not swapped.")
    trunk = {_name(block) for block in pruned.anatomy.trunk if block.number is not None}
    if others := [name for name in ours if ours[name] < theirs[name] and name not in trunk]:
        raise WeightloomError(f"Repair refits a model's main blocks, not {others[0]}. Prune that after Repair.")
    if ours == theirs:
        raise WeightloomError(
            f"{pruned.name} has all the blocks of `original`, so there is nothing to repair. Take `state_dict` from "
            "after Prune, and `original` from before it."
        )


def find_original_blocks(
    pruned: StateDict, original: StateDict, network: torch.nn.Module, run: Callable[[], object], report: Report
) -> list[Pair]:
    """Pair each kept block with the network's block whose outputs it reproduces. `original` outlines the network."""
    samples = _samples(network, original, run)
    pairs, errors, remaining = [], [], list(original.anatomy.trunk)
    for block in pruned.anatomy.trunk:
        keys = {_layer(block, key): key for key in block.keys if key in pruned.anatomy.matrices}
        candidates = [it for it in remaining if _name(it) == _name(block)]
        first_rows = _FirstRows(pruned)
        by_layer = {
            it: _mismatches(network.get_submodule(path_of(it)), samples[it], keys, first_rows) for it in candidates
        }
        found = {it: median(list(errors.values()) or [1.0]) for it, errors in by_layer.items()}
        nearest = min(found, key=found.__getitem__, default=None)
        if nearest is None or not found[nearest] < _ANOTHER:
            raise _not_its_original(pruned, f"its {block} has the weights of no block there")
        module = network.get_submodule(path_of(nearest))
        remaining = remaining[remaining.index(nearest) + 1 :]
        keys = {layer: keys[layer] for layer in samples[nearest] if layer in keys}
        transposed = frozenset(it for it in keys if _is_transposed(module.get_submodule(it)))
        edited = frozenset(it for it, error in by_layer[nearest].items() if error > found[nearest] + _EDITED)
        pairs.append(Pair(path_of(nearest), keys, transposed, edited))
        errors.append(found[nearest])
    if max(errors) > _ROUNDING:
        report.warn(
            f"The kept blocks differ from those of `original` by up to {max(errors):.0%}, and the errors below leave "
            "that out. The less either is quantized, the better the repair. Add LoRAs after it."
        )
    return pairs


def _samples(
    network: torch.nn.Module, original: StateDict, run: Callable[[], object]
) -> dict[Block, dict[str, Sample]]:
    samples: dict[Block, dict[str, Sample]] = {block: {} for block in original.anatomy.trunk}

    def note(block: Block, layer: str, given: torch.Tensor, output: torch.Tensor) -> None:
        inputs, outputs = given.flatten(0, -2)[:_ROWS], output.flatten(0, -2)[:_ROWS, :_ROWS]
        samples[block][layer] = inputs.to("cpu", torch.float32, copy=True), outputs.to("cpu", torch.float32, copy=True)

    with ExitStack() as registered:
        for block in samples:
            weights = [key for key in block.keys if key in original.anatomy.matrices and key.endswith(".weight")]
            layers = [_layer(block, key) for key in weights]
            hooks = {layer: partial(note, block, layer) for layer in layers}
            registered.enter_context(hooked(network.get_submodule(path_of(block)), hooks))
        run()
    return samples


class _FirstRows:
    """Computes a layer's first few outputs from the pruned model's weights, reading only those rows, once."""

    def __init__(self, pruned: StateDict) -> None:
        self._tensors, self._read = pruned.tensors, dict[str, torch.Tensor]()

    def output(self, key: str, is_transposed: bool, inputs: torch.Tensor) -> torch.Tensor | None:
        weight = self._rows(key, rows.transposed(self._tensors[key]) if is_transposed else self._tensors[key])
        if weight.shape[1] != inputs.shape[1]:
            return None
        name = key.removesuffix("weight") + "bias"
        return inputs @ weight.T + (self._rows(name, self._tensors[name]) if name in self._tensors else 0)

    def _rows(self, key: str, tensor: LazyTensor) -> torch.Tensor:
        if key not in self._read:
            part = rows.part(tensor, range(min(_ROWS, tensor.shape[0])))
            self._read[key] = values_of(part)
        return self._read[key]


def _mismatches(
    module: torch.nn.Module, samples: Mapping[str, Sample], keys: Mapping[str, str], ours: _FirstRows
) -> dict[str, float]:
    errors = {}
    for layer, (inputs, seen) in samples.items():
        if layer in keys and seen.any():
            found = ours.output(keys[layer], _is_transposed(module.get_submodule(layer)), inputs)
            errors[layer] = 1.0
            if found is not None and found.shape == seen.shape:
                errors[layer] = float((found - seen).norm() / seen.norm())
    return errors


def _is_transposed(layer: torch.nn.Module) -> bool:
    return not hasattr(layer, "in_features")


def _depths(model: StateDict) -> dict[str, int]:
    main = [block.stack.component for block in model.anatomy.blocks[:1]]
    return {_name(block): block.stack.depth for block in model.anatomy.blocks if block.stack.component in main}


def _name(block: Block) -> str:
    component = block.stack.component
    return component.family.as_loaded(plain_name(component, f"{block.stack.name}.")).removesuffix(".")


def _layer(block: Block, key: str) -> str:
    return block.stack.inner(block.stack.component.family.as_loaded(key)).removesuffix(".weight")


def _not_its_original(pruned: StateDict, cause: str) -> WeightloomError:
    is_convertible = any(it.family.is_convertible for it in pruned.anatomy.components)
    return WeightloomError(
        f"{pruned.name} does not match `original`: {cause}. Connect the model that went into Prune, with "
        f"`dropped` at `remove`{', and put To Comfy Keys before both' if is_convertible else ''}."
    )
