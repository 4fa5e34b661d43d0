import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from ..basics.report import Report
from ..basics.source_file import SourceFile
from ..basics.wording import counted, size_text
from ..engine import Step
from ..steps.sources import InMemory
from .anatomy import Anatomy
from .renumbering import ENTRY, Renumbering, carried
from .tensor import BlockTensor, LazyTensor, PlainTensor, QuantizedTensor

_LAST_NODE = re.compile(r" \(after [\w ]+\)$")
# Hashes and recipes describe the file that they came from, and no other.
_STALE_METADATA = {
    "modelspec.hash_sha256",
    "sshs_model_hash",
    "sshs_legacy_hash",
    "prompt",
    "workflow",
    "weightloom",
    ENTRY,
    "sd_merge_recipe",
    "sd_merge_models",
    "mecha_recipe",
}


@dataclass(frozen=True, eq=False, repr=False)
class StateDict:
    """Promised tensors with their metadata and side files: what a wire carries.

    It is not a Mapping on purpose: ComfyUI walks the values of those on every run.
    """

    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)
    side_files: Mapping[str, SourceFile | bytes] = field(default_factory=dict)  # by path within the model's folder
    name: str = "the state dict"  # for messages
    stem: str = "model"  # what its shards are called
    sources: frozenset[SourceFile] = frozenset()  # every file that it was made from
    report: Report = field(default_factory=Report)  # of the operation that made it
    renumbered: frozenset[Renumbering] = frozenset()  # one for each stack that was ever pruned
    typed_metadata: Mapping[str, bytes] = field(default_factory=dict)  # what only a GGUF can hold, as it holds it
    borrowed: frozenset[str] = frozenset()  # metadata that names the maker of a model that this one was merged from

    def __post_init__(self) -> None:
        for name in ("tensors", "metadata", "side_files"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None, name: str = "memory"
    ) -> "StateDict":
        """Wrap plain tensors that are already in memory. They are not copied, so leave them unchanged."""
        lazy = {key: PlainTensor.of(tensor, f"{key} in {name}") for key, tensor in tensors.items()}
        return cls(lazy, metadata or {}, name=name)

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.tensors)

    @property
    def parameters(self) -> int:
        """The number of learned values."""
        return sum(self.tensors[key].numel for key in self.anatomy.learned)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def newly_quantized(self) -> frozenset[str]:
        return frozenset(key for key, it in self.tensors.items() if isinstance(it, QuantizedTensor) and it.is_ours)

    @property
    def has_blocks(self) -> bool:
        return any(isinstance(tensor, BlockTensor) for tensor in self.tensors.values())

    @property
    def is_from_llama_cpp(self) -> bool:
        """Then it goes back into a GGUF as it came."""
        entries = self.typed_metadata
        return "general.architecture" in entries and any(name.endswith(".block_count") for name in entries)

    def name_after(self, node: str) -> str:
        """So that no message blames a file for what a node has made of it."""
        return f"{_LAST_NODE.sub('', self.name)} (after {node})"

    def side_file(self, name: str) -> bytes:
        content = self.side_files[name]
        return content if isinstance(content, bytes) else content.read()

    def edited(self, report: Report, **changes: Any) -> "StateDict":
        """The result of an operation on this state dict."""
        metadata = changes.pop("metadata", self.metadata)
        return replace(self, report=report, metadata=without_stale(metadata), **changes)

    def rearranged(
        self, report: Report, tensors: Mapping[str, LazyTensor], *others: "StateDict", **changes: Any
    ) -> "StateDict":
        """The result of moving or dropping tensors of this state dict and of `others`. Pruned stacks stay known."""
        result = self.edited(report, tensors=tensors, renumbered=frozenset(), **changes)
        place = {tensor: key for key, tensor in tensors.items()}
        records: set[Renumbering] = set()
        for source in (it for it in (self, *others) if it.renumbered):
            new_keys = {key: place[tensor] for key, tensor in source.tensors.items() if tensor in place}
            records |= carried(source.renumbered, source.anatomy, result.anatomy, new_keys)
        return replace(result, renumbered=frozenset(records)) if records else result

    def outline(self) -> "StateDict":
        """The same names, shapes and types with nothing behind them. It keeps no model in memory."""

        def hollow(step: Step) -> Step:
            return Step(step.numel, step.dtype, step.origin)

        tensors = {key: replace(tensor.map_data(hollow), rounded_from=None) for key, tensor in self.tensors.items()}
        return replace(self, tensors=tensors)

    def _comfy_cache_tensors(self) -> list[torch.Tensor]:
        """What it holds in RAM. ComfyUI's cache asks for this by name, to choose what to drop when RAM runs short."""
        steps = (step for tensor in self.tensors.values() for step in tensor.data_steps.values())
        return [step.flat for step in steps if isinstance(step, InMemory)]

    def __repr__(self) -> str:
        return f"<StateDict {self.name}: {counted(len(self.tensors), 'tensor')}, {size_text(self.nbytes)}>"


def without_stale(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if key not in _STALE_METADATA}
