"""What Inspect tells of a LoRA."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import some
from ...files.memory import to_tensors
from ...lora.adapters import Adapter, extra_keys
from ...lora.metadata import common_tags, trigger_words
from ...lora.trainers import read_as_trained
from ...model.state_dict import StateDict


def describe_lora(lora: StateDict, report: Report) -> None:
    try:
        adapters, _ = read_as_trained(lora, report)
    except WeightloomError as error:
        report.warn(str(error))
        return
    texts = sum(it.module.text_encoder is not None for it in adapters)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(it.kind_name for it in adapters).most_common())
    report.add("Modules", kinds + (f"; {texts:,} of them for text encoders" if texts else ""))
    report.add("Ranks", ranks_text(adapters))
    alphas = {it.keys[0]: it.parts["alpha"] for it in adapters if "alpha" in it.parts and it.parts["alpha"].numel == 1}
    if alphas:
        report.add("Alphas", _tally(float(it) for it in to_tensors(StateDict(alphas)).values()))
    if words := trigger_words(lora.metadata):
        report.add("Trigger words", some(words, 12))
    if tags := common_tags(lora.metadata, 8):
        report.add("Common tags", ", ".join(tags))
    if extras := extra_keys(lora):
        report.add("Ignored by ComfyUI", some(extras))


def ranks_text(adapters: Sequence[Adapter]) -> str:
    return _tally(adapter.rank for adapter in adapters if adapter.rank) or "full"


def _tally(numbers: Iterable[float]) -> str:
    found = sorted(set(numbers))
    return ", ".join(f"{it:g}" for it in found) if len(found) < 5 else f"{found[0]:g} to {found[-1]:g}"
