import math
from collections import Counter
from collections.abc import Callable

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, shape_text, some
from ..engine import Step
from ..lora import kinds
from ..lora.adapters import Adapter, peft_scale, read_adapters
from ..lora.numbering import renumbered_for
from ..lora.targets import Home, Homes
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
    adapters, homeless = read_adapters(lora)
    homes, tensors = Homes(state_dict), dict(state_dict.tensors)
    numbering = Report()
    adapters = renumbered_for(state_dict, lora, adapters, homes, numbering)
    report.extend(numbering)
    applied: Counter[str] = Counter()
    for adapter in adapters:
        kind, delta = next(
            (it for sign, it in kinds.KINDS.items() if any(p.startswith(sign) for p in adapter.parts)), ("", None)
        )
        candidates = homes.find(adapter.module, adapter.is_for_bias)
        home = next((home for home in candidates if delta and _fits(adapter, delta, home.shape)), None)
        if home is None or delta is None:
            homeless.append(adapter.module + (_misfit(adapter, candidates[0]) if candidates else ""))
        elif strengths[home.key] == 0:
            applied["at strength 0"] += 1
        else:
            tensors[home.key] = _baked(tensors[home.key], home, adapter, delta, scale, strengths[home.key], label)
            applied["DoRA" if adapter.parts.keys() & {"dora_scale", "magnitude"} else kind] += 1

    if not adapters and numbering.rows:
        raise WeightloomError(f"{lora.name} changes only blocks that were pruned from {state_dict.name}. Leave it out.")
    if not applied or (homeless and not allow_unmatched):
        raise WeightloomError(
            f"{counted(len(homeless), 'module')} of {lora.name} found no home in {state_dict.name}: "
            f"{some(homeless)}. {' '.join(numbering.warnings) or _remedy(state_dict, bool(applied))}"
        )
    kinds_text = ", ".join(f"{count:,} {kind}" for kind, count in applied.most_common())
    report.rows.insert(0, ("Applied", f"{counted(applied.total(), 'module')} of {lora.name}: {kinds_text}"))
    if homeless:
        report.warn(f"{counted(len(homeless), 'module')} found no home and were left out: {some(homeless)}.")
    return state_dict.edited(report, tensors=tensors, sources=state_dict.sources | lora.sources)


def _misfit(adapter: Adapter, home: Home) -> str:
    parts = ", ".join(f"{name} {shape_text(part.shape)}" for name, part in adapter.parts.items() if name != "alpha")
    return f" ({parts} do not make {shape_text(home.shape)})"


def _remedy(state_dict: StateDict, some_fit: bool) -> str:
    remedy = "Check that the LoRA is for this model and that neither was pruned without the other"
    if any(part.family.diffusers_names and part.family.spelling for part in state_dict.anatomy.components):
        remedy += ", put To Comfy Keys before this node"
    return remedy + (", or turn `allow_unmatched` on to bake the rest." if some_fit else ".")


def _is_plain(adapter: Adapter) -> bool:
    return adapter.parts.keys() - {"alpha"} == {"up", "down"}


def _fits(adapter: Adapter, delta: Delta, shape: tuple[int, ...]) -> bool:
    if _is_plain(adapter):  # by far the commonest, and meta tensors are slow
        up, down = adapter.parts["up"].shape, adapter.parts["down"].shape
        alpha = adapter.parts.get("alpha")
        is_sound = min(len(up), len(down)) > 1 and math.prod(up[1:]) == down[0] > 0 and (not alpha or alpha.numel == 1)
        return is_sound and (up[0], math.prod(down[1:])) == (sum(shape[:1]), math.prod(shape[1:]))
    parts = {name: torch.empty(part.shape, device="meta") for name, part in adapter.parts.items()}
    try:
        change = delta(parts)
        kinds.applied(torch.empty(shape, device="meta"), change.reshape(shape), parts, 1.0)
    except (RuntimeError, LookupError, TypeError, ValueError):
        return False
    return change.squeeze().shape[:1] == torch.empty(shape, device="meta").squeeze().shape[:1]


def _baked(
    tensor: LazyTensor, home: Home, adapter: Adapter, delta: Delta, scale: float, strength: float, label: str
) -> LazyTensor:
    steps = [widened(part.data) if isinstance(part, PlainTensor) else part.values for part in adapter.parts.values()]

    def shaped(flats: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        return {name: flat.view(part.shape) for (name, part), flat in zip(adapter.parts.items(), flats, strict=True)}

    def add_to_rows(rows: slice, weight: torch.Tensor, *flats: torch.Tensor) -> torch.Tensor:
        parts = shaped(flats)
        return delta(parts | {"up": parts["up"][rows] * (scale * strength)}).add_(weight)

    def add_to_all(weight: torch.Tensor, *flats: torch.Tensor) -> torch.Tensor:
        parts = shaped(flats)
        change = delta(parts).reshape(home.shape) * (1.0 if "diff" in parts else scale)
        return kinds.applied(weight.view(home.shape), change, parts, strength)

    (start, stop), values = home.span, tensor.values
    before = halves_swapped(values) if home.swaps_halves else part_of(values, start, stop)
    after: Step
    if _is_plain(adapter):
        after = RowWise(add_to_rows, before, math.prod(home.shape[1:]), label, steps)
    else:
        after = Whole(add_to_all, [before, *steps], before.numel, label, copies=4)
    if home.swaps_halves:
        after = halves_swapped(after)
    elif after.numel < values.numel:
        after = Pieces([(values, 0, start), (after, 0, after.numel), (values, stop, values.numel)], label)
    return tensor.with_values(after)
