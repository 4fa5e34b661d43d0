import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, require_choice, shape_text
from ...lora.adapters import Adapter
from ...lora.changes import Shape, change_of
from ...model.anatomy.lora_bases import Reading
from ...model.modelspec import PREFIX, credit_in
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor
from ...ratios import Weight, per_key
from ...steps.devices import CPU
from ..merging.methods import DELTAS, Method
from ..merging.methods.sparsifiers import Thinning
from . import svd
from .describe import ranks_text
from .files import adapters_of, as_lora, identity, with_common_names
from .respelling import is_for_linear
from .sums import Summand, dtype_of, shape_of, sum_adapters

LORA_METHODS = ("sum", "ties", "dare", "dare_ties")
_CREDIT = ("author", "license")


@dataclass(frozen=True)
class Member:
    """One LoRA's adapter for a layer."""

    socket: str
    name: str  # the LoRA's
    adapter: Adapter


Combine = Callable[[list[Member], Reading | None], Adapter]


def merge_loras(
    loras: Sequence[StateDict] | Mapping[str, StateDict],
    weights: Sequence[Weight] | None = None,
    method: str = "sum",
    density: float = 0.5,
    mask_seed: int = 0,
    *,
    label: str = "Merge LoRAs",
) -> StateDict:
    """One LoRA that does exactly what these do together, or their merge by `method`. Their ranks add up."""
    require_choice("method", method, LORA_METHODS)
    named = loras if isinstance(loras, Mapping) else {f"lora_{n}": it for n, it in enumerate(loras, 1)}
    weights = [1.0] * len(named) if weights is None else weights
    if not named or len(weights) != len(named):
        raise WeightloomError(f"{label} needs one LoRA or more, and one weight for each.")
    if method == "sum":
        return joined_loras(named, weights, partial(added, label=label), label)
    if not 0 < density <= 1:
        raise WeightloomError(f"{method} needs a `density` above 0 and at most 1. It has {density:g}.")
    result = joined_loras(named, weights, partial(_thinned, DELTAS[method], density, mask_seed, label), label)
    result.report.add("Method", f"{method}, density {density:g}")
    return result


def joined_loras(
    named: Mapping[str, StateDict], weights: Sequence[Weight] | None, combine: Combine, label: str
) -> StateDict:
    """One LoRA, in which `combine` makes each layer's adapter from those that these have for it."""
    report = Report()
    groups = {
        socket: _weighted(lora, socket, weights[number], report) if weights else adapters_of(lora, socket, report)
        for number, (socket, lora) in enumerate(named.items())
    }
    sockets = [socket for socket, group in groups.items() if group]
    used = [named[socket] for socket in sockets]
    if not used:
        raise WeightloomError("Every weight is 0, so nothing is left of these LoRAs. Raise one.")
    lined_up, reading = with_common_names(used, [group for group in groups.values() if group], report, label)

    layers: dict[object, list[Member]] = defaultdict(list)
    owners = Counter(place for group in lined_up for place in set(map(identity, group)))
    for socket, group in zip(sockets, lined_up, strict=True):
        for adapter in group:
            is_apart = "set_weight" in adapter.parts and owners[identity(adapter)] == 1  # from its own LoRA's factors
            layers[identity(adapter), is_apart].append(Member(socket, named[socket].name, adapter))
    adapters = [combine(members, reading) for members in layers.values()]
    shared = sum(len(members) > 1 for members in layers.values())
    report.rows.insert(0, ("Merged", f"{counted(len(adapters), 'module')}, {shared:,} of them from several LoRAs"))
    if len(used) > 1 and not shared and not all(it.anatomy.lora_readings for it in used):
        report.warn("These LoRAs have no layer in common, and may be for different models. Inspect tells more.")
    is_sd = reading and reading.base.family_id in ("sd", "sd2") and reading.has_its_width
    with_second = [it.name for members in layers.values() for it in members if it.adapter.module.encoder == 2]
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


def added(members: list[Member], reading: Reading | None, label: str) -> Adapter:
    """The exact sum."""
    if len(members) == 1:
        return members[0].adapter
    require_no_base(members, "together with another LoRA")
    terms = [Summand(it.adapter) for it in members]
    return sum_adapters(terms, _common_shape(members), is_for_linear(reading, members[0].adapter), label)


def _thinned(
    method: Method, density: float, seed: int, label: str, members: list[Member], reading: Reading | None
) -> Adapter:
    """Their full changes, merged as Merge Deltas does, and cut back to the sum of their ranks."""
    require_no_base(members, f"under {method.name}")
    shape, adapters = _common_shape(members), [it.adapter for it in members]
    name, dtype, changes = adapters[0].module.spelled, dtype_of(adapters), []
    for member in members:
        thinning = Thinning(shape, density, f"{seed} {member.socket} {name}", CPU, label)
        changes.append(method.thinned(change_of(member.adapter, label), thinning))
    merged = method.step(changes, shape, label, weights=[1.0] * len(members))
    parts: Mapping[str, LazyTensor] = {"diff": PlainTensor(shape, dtype, merged, is_rounded=False)}
    if not any("diff" in it.parts for it in adapters):
        most = min(shape[0], math.prod(shape[1:]))
        rank = min(most, sum(it.parts["down"].rows if it.is_plain else most for it in adapters))
        parts = svd.truncated(
            lambda it: svd.of_matrix(it.view(shape[0], -1), rank, name), [merged], shape, rank, dtype, label
        )
    return replace(adapters[0], parts=parts, scale=1.0, keys=tuple(key for it in adapters for key in it.keys))


def _common_shape(members: list[Member]) -> Shape:
    longest = max(members, key=lambda member: len(shape_of(member.adapter)))
    shape = shape_of(longest.adapter)
    for member in members:
        own = shape_of(member.adapter)
        if own[:1] != shape[:1] or math.prod(own) != math.prod(shape):
            raise WeightloomError(
                f"{member.adapter.module.spelled} is {shape_text(own)} in {member.name}, and {shape_text(shape)} in "
                f"{longest.name}. Pick LoRAs that were made for one model."
            )
    return shape


def require_no_base(members: list[Member], how: str) -> None:
    for member in members:
        if member.adapter.needs_base:
            raise _needs_base(member.name, member.adapter, how)


def _needs_base(name: str, adapter: Adapter, how: str) -> WeightloomError:
    return WeightloomError(
        f"{adapter.module.spelled} of {name} is {adapter.kind_name}. What it does {how} depends on the base model. "
        "Bake the LoRAs into the model, then use Extract LoRA."
    )
