import math
from collections import Counter
from collections.abc import Callable

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, shape_text, some
from ..engine import Step
from ..lora import kinds
from ..lora.adapters import Adapter, peft_scale, read_lora
from ..lora.numbering import renumbered_for
from ..lora.targets import Target, Targets
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor
from ..ratios import Weight, per_key
from ..steps.functions import RowWise, Whole
from ..steps.pieces import Pieces, halves_swapped, part_of
from ..steps.rounding import widened

Delta = Callable[[kinds.Parts], torch.Tensor]


def bake_lora(
    state_dict: StateDict,
    lora: StateDict,
    strength: Weight = 1.0,
    allow_unmatched: bool = False,
    *,
    label: str = "Bake LoRA",
) -> StateDict:
    """Add a LoRA, LoHa, LoKr or DoRA to the real values of a model's weights."""
    if not lora.anatomy.of_kind("lora") or state_dict.anatomy.of_kind("lora"):
        raise WeightloomError(
            f"`lora` must be a LoRA and `state_dict` a model, but they are {lora.name} "
            f"({lora.anatomy.components[0].kind}) and {state_dict.name} ({state_dict.anatomy.components[0].kind}). "
            "Check the two wires."
        )
    report = Report()
    strengths, scale = per_key(strength, state_dict, "strength", report), peft_scale(lora, report)
    adapters, unmatched = read_lora(lora)
    targets, tensors = Targets(state_dict), dict(state_dict.tensors)
    numbering = Report()
    adapters = renumbered_for(state_dict, lora, adapters, targets, numbering)
    report.extend(numbering)
    applied: Counter[str] = Counter()
    for adapter in adapters:
        kind, candidates = adapter.kind, targets.find(adapter.module, adapter.is_for_bias)
        target = next((it for it in candidates if kind and _fits(adapter, kind.delta, it.shape)), None)
        if target is None or kind is None:
            unmatched.append(adapter.module.spelled + (_misfit(adapter, candidates[0]) if candidates else ""))
        elif strengths[target.key] == 0:
            applied["at strength 0"] += 1
        else:
            tensors[target.key] = _baked(
                tensors[target.key], target, adapter, kind.delta, scale, strengths[target.key], label
            )
            applied["DoRA" if adapter.parts.keys() & {"dora_scale", "magnitude"} else kind.name] += 1

    if not adapters and numbering.rows:
        raise WeightloomError(f"{lora.name} changes only blocks that were pruned from {state_dict.name}. Leave it out.")
    if not applied or (unmatched and not allow_unmatched):
        raise WeightloomError(
            f"{state_dict.name} has no matching layer for {counted(len(unmatched), 'module')} of {lora.name}: "
            f"{some(unmatched)}. {' '.join(numbering.warnings) or _remedy(state_dict, bool(applied))}"
        )
    kinds_text = ", ".join(f"{count:,} {kind}" for kind, count in applied.most_common())
    report.rows.insert(0, ("Applied", f"{counted(applied.total(), 'module')} of {lora.name}: {kinds_text}"))
    if unmatched:
        report.warn(
            f"Left out, since the model has no matching layer: {counted(len(unmatched), 'module')}, {some(unmatched)}."
        )
    return state_dict.edited(report, tensors=tensors, sources=state_dict.sources | lora.sources)


def _misfit(adapter: Adapter, target: Target) -> str:
    parts = ", ".join(f"{name} {shape_text(part.shape)}" for name, part in adapter.parts.items() if name != "alpha")
    return f" ({parts} do not make {shape_text(target.shape)})"


def _remedy(state_dict: StateDict, some_fit: bool) -> str:
    remedy = "Check that the LoRA is for this model and that neither was pruned without the other"
    if any(part.family.is_convertible for part in state_dict.anatomy.components):
        remedy += ", put To Comfy Keys before this node"
    return remedy + (", or turn `allow_unmatched` on to bake the rest." if some_fit else ".")


def _fits(adapter: Adapter, delta: Delta, shape: tuple[int, ...]) -> bool:
    if adapter.is_plain:  # by far the commonest, and meta tensors are slow
        up, down = adapter.parts["up"].shape, adapter.parts["down"].shape
        alpha = adapter.parts.get("alpha")
        is_sound = min(len(up), len(down)) > 1 and math.prod(up[1:]) == down[0] > 0 and (not alpha or alpha.numel == 1)
        return is_sound and up[:1] == shape[:1] and math.prod(down[1:]) == math.prod(shape[1:])
    parts = {name: torch.empty(part.shape, device="meta") for name, part in adapter.parts.items()}
    try:
        change = delta(parts)
        kinds.applied(torch.empty(shape, device="meta"), change.reshape(shape), parts, 1.0)
    except (RuntimeError, LookupError, TypeError, ValueError):
        return False
    return change.squeeze().shape[:1] == torch.empty(shape, device="meta").squeeze().shape[:1]


def _baked(
    tensor: LazyTensor, target: Target, adapter: Adapter, delta: Delta, scale: float, strength: float, label: str
) -> LazyTensor:
    steps = [widened(part.data) if isinstance(part, PlainTensor) else part.values for part in adapter.parts.values()]

    def shaped(flats: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        return {name: flat.view(part.shape) for (name, part), flat in zip(adapter.parts.items(), flats, strict=True)}

    def add_to_rows(rows: slice, weight: torch.Tensor, *flats: torch.Tensor) -> torch.Tensor:
        parts = shaped(flats)
        return delta(parts | {"up": parts["up"][rows] * (scale * strength)}).add_(weight)

    def add_to_all(weight: torch.Tensor, *flats: torch.Tensor) -> torch.Tensor:
        parts = shaped(flats)
        change = delta(parts).reshape(target.shape) * (1.0 if "diff" in parts else scale)
        return kinds.applied(weight.view(target.shape), change, parts, strength)

    (start, stop), values = target.span, tensor.values
    before = halves_swapped(values) if target.swaps_halves else part_of(values, start, stop)
    after: Step
    if adapter.is_plain:
        after = RowWise(add_to_rows, before, math.prod(target.shape[1:]), label, steps)
    else:
        after = Whole(add_to_all, [before, *steps], before.numel, label, copies=4)
    if target.swaps_halves:
        after = halves_swapped(after)
    elif after.numel < values.numel:
        after = Pieces([(values, 0, start), (after, 0, after.numel), (values, stop, values.numel)], label)
    return tensor.with_values(after)
