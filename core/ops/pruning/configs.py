"""Making config.json and the `config` metadata describe the pruned stack."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...basics.errors import WeightloomError
from ...basics.json_text import parse_object
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...model.anatomy import Stack
from ...model.block_map import BlockMap
from ...model.config import read_config, with_config
from ...model.state_dict import StateDict

_BLOCK_NUMBERS = ("vace_layers", "mlp_only_layers", "cross_attention_layers", "dual_attention_layers")
_LEADING_BLOCKS = ("max_window_layers", "first_k_dense_replace")
_PERIODIC = re.compile(r"_(pattern|interval|period|sparse_step|layer_freq)$|every_n_layers")
_NEVER_PER_LAYER = re.compile(r"token|_ids?$|mean|std|conv|rope|label|factor")
_SHORTEST_UNNAMED_LIST = 5  # shorter ones may be patch sizes or axes that have the depth's length by chance


def follow_prune(
    state_dict: StateDict, stack: Stack, blocks: BlockMap, report: Report
) -> tuple[dict[str, str], dict[str, SourceFile | bytes]]:
    """The metadata and the side files, with their configs updated for the pruned stack."""
    config, metadata = read_config(state_dict), dict(state_dict.metadata)
    if config:
        _follow(config, "config.json", stack, blocks, report)
    if "config" in metadata:
        embedded = parse_object(metadata["config"], f"The `config` metadata of {state_dict.name}")
        section = embedded.get("transformer", embedded) if stack.component.kind == "diffusion" else {}
        if _follow(section, "config metadata", stack, blocks, report):
            metadata["config"] = json.dumps(embedded)
    return metadata, with_config(state_dict, config)


def _follow(config: Any, where: str, stack: Stack, blocks: BlockMap, report: Report) -> bool:
    fields = stack.facts.depth_fields
    depth = max(stack.blocks) + 1
    sections = list(_sections(config, ""))
    if stack.facts.depth_list:
        return _follow_list(sections, stack.facts.depth_list, depth, blocks, where, report)
    if stack.name.endswith(".block") and "num_layers" in config and config.get("is_encoder_decoder"):
        config.setdefault("num_decoder_layers", config["num_layers"])  # T5 would take it from `num_layers`

    if any("decoder_layers" in section for _, section in sections) and "decoder_layers" in fields:
        fields = ("decoder_layers",)  # there, `num_hidden_layers` is the encoder's
    stating = [(name, section) for name, section in sections if any(section.get(field) == depth for field in fields)]
    if len(stating) > 1:  # as with `text_config` and `vision_config`
        is_vision = "vision" in stack.name or "visual" in stack.name
        stating = [(name, section) for name, section in stating if ("vision" in name) == is_vision]
    if not stating and (where == "config.json" or any(field in it for _, it in sections for field in fields)):
        report.warn(f"The {where} has no field that says {depth} for {stack.bare_name}, and is unchanged. Check it.")
    for _, section in stating:
        changes = dict(_changes(section, fields, depth, blocks))
        section.update(changes)
        if "layer_types" not in section:
            _check_periods({name: it for name, it in section.items() if name not in changes}, where, blocks, report)
        report.add("Updated", f"{where}: {', '.join(changes)}")
    return bool(stating)


def _check_periods(section: dict[str, Any], where: str, blocks: BlockMap, report: Report) -> None:
    """Refuse a pruning that shifts a periodic pattern, such as another kind of attention in every nth block."""
    for name, period in section.items():
        if not _PERIODIC.search(name) or period in (None, 0, 1):
            continue
        if type(period) is not int:
            report.warn(f"{name} in the {where} may give blocks their kind by number, and is unchanged. Check it.")
        elif any(((old + 1) % period == 0) != ((new + 1) % period == 0) for new, old in blocks.old_numbers.items()):
            raise WeightloomError(
                f"{name} in the {where} gives blocks their kind by number, so with these blocks kept, some would be "
                f"run as another kind. Drop blocks in runs of {period}, or from the end, by listing them in `keep`."
            )


def _sections(config: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(config, dict):
        yield name, config
        for inner_name, inner in config.items():
            yield from _sections(inner, inner_name)


def _changes(
    section: dict[str, Any], fields: tuple[str, ...], depth: int, blocks: BlockMap
) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if name in fields and value == depth:
            yield name, len(blocks.old_numbers)
        elif name in _LEADING_BLOCKS and isinstance(value, int):
            yield name, sum(block < value for block in blocks.old_numbers.values())
        elif name in _BLOCK_NUMBERS and isinstance(value, list):
            yield name, [new for block in value for new, old in blocks.old_numbers.items() if old == block]
        elif isinstance(value, list) and len(value) == depth and _may_be_per_layer(name, depth):
            yield name, blocks.pick(value)


def _may_be_per_layer(name: str, depth: int) -> bool:
    return "layer" in name or (depth >= _SHORTEST_UNNAMED_LIST and not _NEVER_PER_LAYER.search(name))


def _follow_list(
    sections: list[tuple[str, dict[str, Any]]], field: str, depth: int, blocks: BlockMap, where: str, report: Report
) -> bool:
    lists = [it[field] for _, it in sections if isinstance(it.get(field), list)]
    lists = [layers for layers in lists if len(layers) == depth]
    for layers in lists:
        layers[:] = blocks.pick(layers)
        report.add("Updated", f"{where}: {field}")
    return bool(lists)
