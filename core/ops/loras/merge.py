import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, shape_text
from ...lora.adapters import Adapter
from ...model.modelspec import PREFIX, credit_in
from ...model.state_dict import StateDict
from ...ratios import Weight, per_key
from .describe import ranks_text
from .files import adapters_of, as_lora, identity, with_common_names
from .respelling import is_for_linear
from .sums import Summand, shape_of, sum_adapters

_CREDIT = ("author", "license")


def merge_loras(
    loras: Sequence[StateDict] | Mapping[str, StateDict],
    weights: Sequence[Weight] | None = None,
    *,
    label: str = "Merge LoRAs",
) -> StateDict:
    """One LoRA that does exactly what these do together. Its ranks are the sums of theirs."""
    named = loras if isinstance(loras, Mapping) else {f"lora_{n}": it for n, it in enumerate(loras, 1)}
    weights = [1.0] * len(named) if weights is None else weights
    if not named or len(weights) != len(named):
        raise WeightloomError(f"{label} needs one LoRA or more, and one weight for each.")
    report = Report()
    groups = {
        socket: _weighted(lora, socket, weight, report)
        for (socket, lora), weight in zip(named.items(), weights, strict=True)
    }
    used = [named[socket] for socket, group in groups.items() if group]
    if not used:
        raise WeightloomError("Every weight is 0, so nothing is left of these LoRAs. Raise one.")
    lined_up, reading = with_common_names(used, [group for group in groups.values() if group], report, label)

    layers: dict[object, list[tuple[str, Adapter]]] = defaultdict(list)
    owners = Counter(place for group in lined_up for place in set(map(identity, group)))
    for lora, group in zip(used, lined_up, strict=True):
        for adapter in group:
            is_apart = "set_weight" in adapter.parts and owners[identity(adapter)] == 1  # from its own LoRA's factors
            layers[identity(adapter), is_apart].append((lora.name, adapter))
    adapters = [_merged(members, is_for_linear(reading, members[0][1]), label) for members in layers.values()]
    shared = sum(len(members) > 1 for members in layers.values())
    report.rows.insert(0, ("Merged", f"{counted(len(adapters), 'module')}, {shared:,} of them from several LoRAs"))
    if len(used) > 1 and not shared and not all(it.anatomy.lora_readings for it in used):
        report.warn("These LoRAs have no layer in common, and may be for different models. Inspect tells more.")
    is_sd = reading and reading.base.family_id in ("sd", "sd2") and reading.has_its_width
    with_second = [name for members in layers.values() for name, it in members if it.module.encoder == 2]
    if len(used) > 1 and reading and is_sd and with_second:
        raise WeightloomError(
            f"{with_second[0]} changes a second text encoder, which {reading.base.name} does not have. Pick LoRAs "
            "that were made for one model."
        )
    for lora in used[1:]:
        credit = [f"{it} {lora.metadata[PREFIX + it][:60]}" for it in _CREDIT if PREFIX + it in lora.metadata]
        if credit:
            report.add("Not carried over", f"from {lora.name}: {', '.join(credit)}. Its terms may still bind you")
    report.add("Ranks", ranks_text(adapters))
    result = as_lora(adapters, used, report, label)
    if len(used) == 1:
        return result
    return result.with_provenance(name=f"the result of {label}", borrowed=credit_in(result.metadata))


def _weighted(lora: StateDict, socket: str, weight: Weight, report: Report) -> list[Adapter]:
    adapters = adapters_of(lora, socket, report)
    first_keys = [adapter.keys[0] for adapter in adapters]
    values = per_key(weight, lora, socket.replace("lora", "weight"), report, first_keys)
    for adapter in adapters:
        if adapter.needs_base and values[adapter.keys[0]] not in (0, 1):
            raise _needs_base(lora.name, adapter, "at a weight other than 1")
    return [replace(it, scale=it.scale * values[it.keys[0]]) for it in adapters if values[it.keys[0]]]


def _merged(members: list[tuple[str, Adapter]], is_linear: bool, label: str) -> Adapter:
    if len(members) == 1:
        return members[0][1]
    for name, adapter in members:
        if adapter.needs_base:
            raise _needs_base(name, adapter, "together with another LoRA")
    name, longest = max(members, key=lambda member: len(shape_of(member[1])))
    shape = shape_of(longest)
    for other, adapter in members:
        if shape_of(adapter)[:1] != shape[:1] or math.prod(shape_of(adapter)) != math.prod(shape):
            raise WeightloomError(
                f"{adapter.module.spelled} is {shape_text(shape_of(adapter))} in {other}, and {shape_text(shape)} in "
                f"{name}. Pick LoRAs that were made for one model."
            )
    return sum_adapters([Summand(adapter) for _, adapter in members], shape, is_linear, label)


def _needs_base(name: str, adapter: Adapter, how: str) -> WeightloomError:
    return WeightloomError(
        f"{adapter.module.spelled} of {name} is {adapter.kind_name}. What it does {how} depends on the base model. "
        "Bake the LoRAs into the model, then use Extract LoRA."
    )
