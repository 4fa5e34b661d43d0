import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Protocol

import torch

from ..basics.report import Report
from ..basics.source_file import SourceFile
from ..basics.wording import counted, size_text
from ..engine import Step
from ..steps.sources import InMemory
from .anatomy import Anatomy
from .provenance import Provenance
from .renumbering import ENTRY, as_metadata, carried
from .tensor import LazyTensor, PlainTensor, QuantizedTensor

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


class HasProvenance(Protocol):
    """An input of an operation: a state dict or a profile."""

    @property
    def provenance(self) -> Provenance: ...


@dataclass(frozen=True, eq=False, repr=False)
class StateDict:
    """Lazy tensors with their metadata and side files: the value that passes between nodes.

    It is not a Mapping on purpose: ComfyUI walks the values of those on every run.
    """

    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)
    side_files: Mapping[str, SourceFile | bytes] = field(default_factory=dict)  # by path within the model's folder
    provenance: Provenance = field(default_factory=Provenance)
    report: Report = field(default_factory=Report)  # of the operation that made it

    def __post_init__(self) -> None:
        for name in ("tensors", "metadata", "side_files"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None, name: str = "memory"
    ) -> "StateDict":
        """Wrap plain tensors that are already in memory. They are not copied, so leave them unchanged."""
        lazy = {key: PlainTensor.of(tensor, f"{key} in {name}") for key, tensor in tensors.items()}
        return cls(lazy, metadata or {}, provenance=Provenance(name))

    @property
    def name(self) -> str:
        return self.provenance.name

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
    def is_from_llama_cpp(self) -> bool:
        """True for a language model from llama.cpp's tools, which is saved to GGUF under llama.cpp's names again."""
        entries = self.provenance.typed_metadata
        return "general.architecture" in entries and any(name.endswith(".block_count") for name in entries)

    @property
    def metadata_to_save(self) -> dict[str, str]:
        return without_stale(self.metadata) | as_metadata(self.provenance.renumbered)

    def side_file(self, name: str) -> bytes:
        content = self.side_files[name]
        return content if isinstance(content, bytes) else content.read()

    def edited(self, report: Report, *others: HasProvenance | None, after: str = "", **changes: Any) -> "StateDict":
        """The result of an operation whose first input is this state dict, and whose other inputs are `others`.

        `after` adds a node to the name, so that no message blames a file for what that node has made of it.
        """
        provenance = self.provenance.joined(*(other.provenance for other in others if other))
        if after:
            provenance = replace(provenance, name=f"{_LAST_NODE.sub('', self.name)} (after {after})")
        metadata = without_stale(changes.pop("metadata", self.metadata))
        return replace(self, report=report, metadata=metadata, provenance=provenance, **changes)

    def rearranged(
        self, report: Report, tensors: Mapping[str, LazyTensor], *others: "StateDict", **changes: Any
    ) -> "StateDict":
        """Like `edited`, for an operation that moves or drops tensors. It carries the records of pruning over."""
        place = {tensor: key for key, tensor in tensors.items()}
        new_keys = {
            source: {key: place[tensor] for key, tensor in source.tensors.items() if tensor in place}
            for source in (self, *others)
            if source.provenance.renumbered
        }
        return self.edited(report, *others, tensors=tensors, **changes).numbered_as(new_keys)

    def numbered_as(self, new_keys: Mapping["StateDict", Mapping[str, str]]) -> "StateDict":
        """Take over the inputs' records of pruning. `new_keys` gives, for each input, what became of its keys."""
        records = [
            record
            for source, keys in new_keys.items()
            for record in carried(source.provenance.renumbered, source.anatomy, self.anatomy, keys).items()
        ]
        records.sort(key=lambda it: (it[1].depth, len(it[1].kept)))  # of two for one stack, the fuller one counts
        return self.with_provenance(renumbered=dict(records))

    def with_provenance(self, **changes: Any) -> "StateDict":
        return replace(self, provenance=replace(self.provenance, **changes))

    def outline(self) -> "StateDict":
        """A copy with the same names, shapes and types but no data, which keeps no model in memory."""

        def hollow(step: Step) -> Step:
            return Step(step.numel, step.dtype, step.origin)

        tensors = {key: replace(tensor.map_data(hollow), rounded_from=None) for key, tensor in self.tensors.items()}
        return replace(self, tensors=tensors)

    def _comfy_cache_tensors(self) -> list[torch.Tensor]:
        """The tensors held in RAM. ComfyUI's cache calls this by name, to choose what to drop when RAM runs short."""
        steps = (step for tensor in self.tensors.values() for step in tensor.data_steps.values())
        return [step.flat for step in steps if isinstance(step, InMemory)]

    def __repr__(self) -> str:
        return f"<StateDict {self.name}: {counted(len(self.tensors), 'tensor')}, {size_text(self.nbytes)}>"


def without_stale(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if key not in _STALE_METADATA}
