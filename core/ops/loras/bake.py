import math
from collections import Counter
from dataclasses import replace

import torch
from torch.nn.functional import pad

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, shape_text, some
from ...engine import Step
from ...lora import changes
from ...lora.adapters import Adapter, extra_keys, unread_parts
from ...lora.numbering import renumbered_for
from ...lora.targets import Target, Targets
from ...lora.trainers import read_as_trained
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ...ratios import Weight, per_key
from ...steps.functions import Whole
from ...steps.pieces import Pieces, Transposed, halves_swapped, part_of
from .mismatch import other_base


def bake_lora(
    state_dict: StateDict,
    lora: StateDict,
    strength: Weight = 1.0,
    allow_unmatched: bool = False,
    *,
    label: str = "Bake LoRA",
) -> StateDict:
    """Apply a LoRA, or an adapter such as a LoHa or LoKr, to the real values of a model's weights."""
    if not lora.anatomy.of_kind("lora") or state_dict.anatomy.of_kind("lora"):
        raise WeightloomError(
            f"`lora` must be a LoRA and `state_dict` a model, but they are {lora.name} "
            f"({lora.anatomy.components[0].kind}) and {state_dict.name} ({state_dict.anatomy.components[0].kind}). "
            "Check the two wires. To join LoRAs, use Merge LoRAs."
        )
    report, numbering = Report(), Report()
    strengths = per_key(strength, state_dict, "strength", report)
    adapters, doubled = read_as_trained(lora, report)
    unread = unread_parts(lora, adapters)
    unmatched = [f"{key} (a second one for its module)" for key in doubled]
    unmatched += [f"{key} (a part that Weightloom cannot read)" for key in unread]
    targets, tensors = Targets(state_dict), dict(state_dict.tensors)
    adapters = renumbered_for(state_dict, lora, adapters, targets, allow_unmatched, numbering)
    if not adapters and numbering.rows:
        raise WeightloomError(f"{lora.name} changes only blocks that were pruned from {state_dict.name}. Leave it out.")
    report.extend(numbering)
    for_text = [it.module.spelled for it in adapters if not targets.has_place_for(it.module)]
    applied: Counter[str] = Counter()
    fitting = []
    adapters.sort(key=lambda it: "set_weight" not in it.parts)  # a change goes on top of a replacement
    for adapter in (it for it in adapters if targets.has_place_for(it.module)):
        candidates = [_widened(adapter, it, tensors) for it in targets.find(adapter.module, adapter.is_for_bias)]
        if (target := next((it for it in candidates if _fits(adapter, it.shape)), None)) is None:
            for candidate in candidates:
                tensors[candidate.key].require_shape()
            unmatched.append(adapter.module.spelled + (_misfit(adapter, candidates[0]) if candidates else ""))
            continue
        fitting.append(adapter)
        applied[adapter.kind_name if strengths[target.key] else "at strength 0"] += 1
        if strengths[target.key]:
            tensors[target.key] = _baked(tensors[target.key], target, adapter, strengths[target.key], label)
            _warn_of_quirks(adapter, strengths[target.key], report)
            if "ia3_l" in adapter.parts and adapter.parts["ia3_l"].rows > 1:  # it scales the outputs
                biases = (it for it in targets.find(adapter.module, True) if it.shape == target.shape[:1])
                if bias := next(biases, None):
                    tensors[bias.key] = _baked(tensors[bias.key], bias, adapter, strengths[target.key], label)

    if unmatched and (cause := other_base(state_dict, lora, adapters, fitting)):
        raise WeightloomError(cause)
    if not applied or (unmatched and not allow_unmatched):
        unmatched = unmatched or for_text
        remedy = _remedy(state_dict, applied.total() > len(unmatched))
        raise WeightloomError(
            f"{state_dict.name} has no matching layer for {counted(len(unmatched), 'module')} of {lora.name}: "
            f"{some(unmatched)}. {remedy}"
        )
    kinds_text = ", ".join(f"{count:,} {kind}" for kind, count in applied.most_common())
    report.rows.insert(0, ("Applied", f"{counted(applied.total(), 'module')} of {lora.name}: {kinds_text}"))
    for modules, cause in ((unmatched, "has no matching layer"), (for_text, "has no text encoder")):
        if modules:
            report.warn(f"Left out, since the model {cause}: {counted(len(modules), 'module')}, {some(modules)}.")
    if extras := [key for key in extra_keys(lora) if key not in unread]:
        report.warn(f"Left out, as by ComfyUI, since they belong to no kind of LoRA: {some(extras)}.")
    return state_dict.edited(report, lora, tensors=tensors)


def _misfit(adapter: Adapter, target: Target) -> str:
    parts = ", ".join(f"{name} {shape_text(part.shape)}" for name, part in adapter.parts.items() if name != "alpha")
    return f" ({parts} do not make {shape_text(target.shape)})"


def _remedy(state_dict: StateDict, most_fit: bool) -> str:
    remedy = "Check that the LoRA is for this model and that neither was pruned without the other"
    if any(part.family.is_convertible for part in state_dict.anatomy.components):
        remedy += ", put To Comfy Keys before this node"
    return remedy + (", or turn `allow_unmatched` on to bake the rest." if most_fit else ".")


def _warn_of_quirks(adapter: Adapter, strength: float, report: Report) -> None:
    if "oft_blocks" in adapter.parts and strength != 1 and not any("OFT" in it for it in report.warnings):
        report.warn(f"As in ComfyUI, OFT counts the strength twice: {strength:.4g} acts as about {strength**2:.4g}.")


def _widened(adapter: Adapter, target: Target, tensors: dict[str, LazyTensor]) -> Target:
    """The target, enlarged if a control LoRA gives the layer more inputs. The new weights begin at zero."""
    shape, is_whole = adapter.shape, target.shape == tensors[target.key].shape
    if "reshape_weight" in adapter.parts and shape and is_whole and len(shape) == len(target.shape):
        return replace(target, shape=tuple(map(max, shape, target.shape)))
    return target


def _fits(adapter: Adapter, shape: tuple[int, ...]) -> bool:
    if adapter.is_plain:
        own = adapter.shape or ()
        return bool(own) and own[:1] == shape[:1] and math.prod(own) == math.prod(shape)
    if adapter.kind is None or "lora_E" in adapter.parts or (adapter.shape is None and not adapter.kind.needs_base):
        return False
    if "set_weight" in adapter.parts and adapter.parts["set_weight"].numel != math.prod(shape):
        return False
    weight = torch.empty(shape, device="meta")
    parts = adapter.hollow_parts | {"base": weight, "strength": torch.ones((), device="meta")}
    try:
        change = adapter.delta(parts)
        change.reshape(shape)
        if adapter.lengths and adapter.lengths.numel != shape[changes.length_axis(adapter, shape)]:
            return False
    except (RuntimeError, LookupError, TypeError, ValueError):
        return False
    return change.squeeze().shape[:1] == weight.squeeze().shape[:1]


def _baked(tensor: LazyTensor, target: Target, adapter: Adapter, strength: float, label: str) -> LazyTensor:
    def changed(before: Step) -> Step:
        return changes.applied(adapter, before, target.shape, strength, label)

    start, stop = target.span
    values = tensor.values
    if stop > tensor.numel:
        padded = _padded(tensor, target.shape, label)
        return replace(tensor.with_values(changed(padded)), shape=target.shape)
    if target.is_transposed:
        after = changed(Transposed(values, tensor.rows))
        return tensor.with_values(Transposed(after, target.shape[0]))
    if target.swaps_halves:
        return tensor.with_values(halves_swapped(changed(halves_swapped(values))))
    after = changed(part_of(values, start, stop))
    if after.numel < values.numel:
        after = Pieces([(values, 0, start), (after, 0, after.numel), (values, stop, values.numel)], label)
    return tensor.with_values(after)


def _padded(tensor: LazyTensor, shape: tuple[int, ...], label: str) -> Step:
    padding = [side for old, new in reversed(list(zip(tensor.shape, shape, strict=True))) for side in (0, new - old)]
    return Whole(lambda it: pad(it.view(tensor.shape), padding), [tensor.values], math.prod(shape), label)
