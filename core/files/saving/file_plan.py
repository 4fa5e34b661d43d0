"""Which files a save makes and where each tensor goes, all settled before anything is computed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...basics.wording import counted, parse_size, some
from ...engine import Step
from ...families.old_diffusers import current_name
from ...lora.strength import self_contained
from ...model.config import read_config, with_config
from ...model.loadability import comfy_warnings, ruin_message, ruined_layers
from ...model.modelspec import borrowed_credit
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..containers.container import Container, Placement, check_keys
from ..shards import write_index
from .sharing import shareable

Tensors = dict[str, LazyTensor]
ONE_TENSOR_A_SHARD = "tensor"


@dataclass
class FilePlan:
    weights: dict[str, tuple[Tensors, Placement]]  # by file name; a lone file has the name ""
    others: dict[str, SourceFile | bytes] = field(default_factory=dict)

    @property
    def outputs(self) -> dict[str, Step]:
        return {key: step for _, placement in self.weights.values() for key, step in placement.data.items()}

    @property
    def sizes(self) -> dict[str, int]:
        others = {name: len(it) if isinstance(it, bytes) else it.size for name, it in self.others.items()}
        return {name: placement.size for name, (_, placement) in self.weights.items()} | others


def shard_limit(shard_size: str) -> int | None:
    """The most tensor bytes in a shard; None for no limit."""
    text = shard_size.strip()
    if not text:
        return None
    return 0 if text.lower() == ONE_TENSOR_A_SHARD else parse_size(text, "`shard_size`")


def plan_files(
    state_dict: StateDict,
    container: Container[Any],
    limit: int | None,
    as_folder: bool,
    quant_layout: str,
    embedded: Mapping[str, str],
    report: Report,
) -> FilePlan:
    if container.stands_alone or not as_folder:  # else its config will be found beside it
        state_dict = self_contained(state_dict, report)
    groups = list(container.spell(state_dict, quant_layout, report).values())
    _check_tensors(state_dict, {key: it for group in groups for key, it in group.items()}, report)
    texts = {"format": "pt", **state_dict.metadata_to_save, **embedded}
    metadata = {**texts, **container.own_entries(state_dict)}
    if overruled := [name for name, text in texts.items() if metadata[name] != text]:
        report.warn(f"A {container.name} file has its own {some(overruled)}, so that metadata is left out.")
    if not container.holds_metadata and (lost := [name for name in metadata if name != "format"]):
        report.warn(f"The {container.name} format has no place for metadata, so {some(lost, 5)} is left out.")
    shards = _fill_shards(groups, limit)
    if len(shards) > 1 and (outdated := [key for key in state_dict.tensors if current_name(key) != key]):
        # diffusers renames these as it loads one file, but from shards it leaves the layers random.
        shards = [{current_name(key): tensor for key, tensor in tensors.items()} for tensors in shards]
        report.add("Renamed", f"{counted(len(outdated), 'old attention key')}, which diffusers cannot read from shards")
    if not as_folder:
        if state_dict.side_files:
            report.add("Not written", f"{some(state_dict.side_files)}; only a model saved as a folder has side files")
        return FilePlan({"": (shards[0], container.place(shards[0], metadata))})

    stem, extension = container.shard_name(re.sub(r'[<>:"|?*\\]', "_", state_dict.provenance.stem))
    plan = FilePlan({}, _side_files(state_dict, report))
    for number, tensors in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}{extension}" if len(shards) > 1 else stem + extension
        own_metadata = metadata if number == 1 else {"format": metadata["format"]}
        plan.weights[name] = tensors, container.place(tensors, own_metadata)
    if len(shards) > 1:
        shard_of = {key: name for name, (tensors, _) in plan.weights.items() for key in tensors}
        nbytes = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
        plan.others[f"{stem}{extension}.index.json"] = write_index(shard_of, nbytes)
        report.add("Shards", f"{len(shards):,} with an index; ComfyUI's own loaders read only single files")
    return plan


def _check_tensors(state_dict: StateDict, tensors: Tensors, report: Report) -> None:
    if not tensors:
        raise WeightloomError(f"{state_dict.name} has no tensors to save.")
    check_keys(list(tensors), state_dict.name)
    for component in state_dict.anatomy.components:
        if layers := [key for key in ruined_layers(state_dict, component) if key in state_dict.newly_quantized]:
            raise WeightloomError(f"{ruin_message(state_dict, layers)} Nothing was written.")
    if grown := sum(isinstance(tensor, PlainTensor) and tensor.has_grown for tensor in tensors.values()):
        report.warn(
            f"The file grew: {counted(grown, 'tensor')} computed from quantized weights went to bf16. "
            "To keep it small, put Quantize or Cast before Save, with `keys` that cover them."
        )
    if any(it.unedited for it in tensors.values()) and not any(it.is_narrow for it in state_dict.tensors.values()):
        report.warn(
            "This is an edit of an 8-bit or 4-bit model, which the file does not record. If you quantize the file "
            "later, set `rounding` to `stochastic`, or the edit may be rounded away. Quantizing before Save is better."
        )
    for warning in (*comfy_warnings(state_dict), *borrowed_credit(state_dict)):
        report.warn(warning)


def _fill_shards(groups: list[Tensors], limit: int | None) -> list[Tensors]:
    """Fill shards in order. A quantized layer stays in one shard, and a tensor above the limit gets its own."""
    shards: list[Tensors] = [{}]
    size = 0
    for group in groups:
        nbytes = sum(tensor.nbytes for tensor in group.values())
        if shards[-1] and limit is not None and (limit == 0 or size + nbytes > limit):
            shards.append({})
            size = 0
        shards[-1] |= group
        size += nbytes
    return shards


def _side_files(state_dict: StateDict, report: Report) -> dict[str, SourceFile | bytes]:
    config = read_config(state_dict)
    tensors = state_dict.tensors.values()
    tags = [tensor.tag for tensor in tensors if isinstance(tensor, QuantizedTensor)]
    if config and any(tag is not None for tag in tags):
        report.warn(
            "Only ComfyUI reads these scales. transformers and diffusers would load this folder without them, and "
            "get ruined weights: for those, use Cast instead of Quantize."
        )
    if "quantization_config" in config:
        if None not in tags and not state_dict.anatomy.integer_matrices:
            del config["quantization_config"]
            report.add("Updated", "config.json: quantization_config no longer applies, and is left out")
        elif any(isinstance(tensor, PlainTensor) and tensor.has_grown for tensor in tensors):
            report.warn(
                "config.json says that every layer is quantized, but some no longer are. Cast with `dequantize`."
            )
    return shareable(with_config(state_dict, config), "auto_map" in config, report)
