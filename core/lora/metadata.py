"""What trainers write about a LoRA: its trigger words, and kohya's `ss_*` entries."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from .adapters import Adapter
from .noted_scales import ALPHA_ENTRIES, DIFFUSERS_ENTRY

_TRIGGERS = ("modelspec.trigger_phrase", "trigger_words", "trigger_word", "ss_trigger_words", "trigger_phrase")
_TAGS = "ss_tag_frequency"
_BY_DATASET = (_TAGS, "ss_dataset_dirs")
_OUTDATED = (DIFFUSERS_ENTRY, *ALPHA_ENTRIES, "rank", "lora_rank", "network_dim")


def trigger_words(metadata: Mapping[str, str]) -> list[str]:
    words = (word.strip() for name in _TRIGGERS for word in metadata.get(name, "").split(","))
    return list(dict.fromkeys(filter(None, words)))


def common_tags(metadata: Mapping[str, str], count: int) -> list[str]:
    """The most frequent tags in the training captions. The trigger word is usually the first."""
    tags: Counter[str] = Counter()
    for dataset in _object(metadata, _TAGS).values():
        if isinstance(dataset, dict):
            for tag, uses in dataset.items():
                tags[tag.strip()] += uses if isinstance(uses, int) else 0
    return [tag for tag, _ in tags.most_common(count)]


def joint_metadata(sources: Sequence[Mapping[str, str]], adapters: Sequence[Adapter]) -> dict[str, str]:
    """The first source's metadata with the trigger words and training notes of all, and `adapters`' rank and alpha."""
    notes = {name: it for source in reversed(sources) for name, it in source.items() if _is_training_note(name)}
    metadata = {name: it for name, it in (notes | dict(sources[0])).items() if name not in _OUTDATED}
    if len(sources) > 1:
        if words := dict.fromkeys(word for source in sources for word in trigger_words(source)):
            metadata |= {name: ", ".join(words) for name in _TRIGGERS if name in metadata or name == _TRIGGERS[0]}
        for name in (it for it in _BY_DATASET if it in metadata):
            metadata[name] = json.dumps(_side_by_side([_object(source, name) for source in sources]))

    factored = [adapter for adapter in adapters if adapter.rank]
    own_alphas = sum("alpha" in it.parts for it in factored)
    if ranks := {it.rank for it in factored}:
        rank = str(ranks.pop()) if len(ranks) == 1 else "Dynamic"  # kohya's word for several
        is_untouched = len(sources) == 1 and own_alphas == len(factored)
        if not (is_untouched and "ss_network_dim" in metadata):
            metadata["ss_network_dim"] = rank
        alpha = sources[0].get("ss_network_alpha", "") if is_untouched else "Dynamic" if own_alphas else rank
        metadata |= {"ss_network_alpha": alpha} if alpha else {}
        if not is_untouched and "conv_dim" in (arguments := _object(metadata, "ss_network_args")):
            metadata["ss_network_args"] = json.dumps(arguments | {"conv_dim": rank, "conv_alpha": alpha})
    return metadata


def _is_training_note(name: str) -> bool:
    """True for kohya's entries, except the name and the comment, which describe one LoRA alone."""
    return name.startswith("ss_") and name not in ("ss_output_name", "ss_training_comment")


def _side_by_side(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join tables of datasets, and number the names that repeat, as they often do."""
    joint: dict[str, Any] = {}
    for number, table in enumerate(tables, 1):
        joint |= {f"{name} ({number})" if name in joint else name: it for name, it in table.items()}
    return joint


def _object(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return parse_object(metadata.get(name, "{}"), name)
    except WeightloomError:
        return {}
