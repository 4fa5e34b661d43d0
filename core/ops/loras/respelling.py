"""A LoRA's modules under other names, fused or split as those names need."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ...basics.errors import WeightloomError
from ...families.bases import Base
from ...families.spellings.translation import Place, Translation
from ...lora.adapters import Adapter
from ...model.anatomy.lora_bases import Reading
from ...model.anatomy.lora_names import ModuleName
from .sums import Summand, cut, shape_of, sum_adapters

# Parameters that are no layer's weight. The stock loader knows them under ComfyUI's names alone.
_BARE = re.compile(r"(modulation|scale_shift_table\w*|_token|_tokens|pos_embed|emb_pos|y_embedding)$")
_ANY_ROWS = 5040  # for an adapter that does not tell its own: every share divides it
_CLIP_LAYER = re.compile(r"encoder_layers_([0-9]+)_(self_attn|mlp)_(\w+)")


def with_name(adapter: Adapter, name: str) -> Adapter:
    return replace(adapter, module=ModuleName.of(name))


def is_bare(adapter: Adapter) -> bool:
    return "diff" in adapter.parts and bool(_BARE.search(adapter.module.layer))


def is_for_linear(reading: Reading | None, adapter: Adapter) -> bool:
    """Whether the adapter's layer is known to be linear, not a convolution."""
    in_transformer = bool(reading and not reading.base.family.is_a("sd") and adapter.module.block_numbers)
    return in_transformer or adapter.module.text_encoder is not None


def in_comfy_names(adapters: Sequence[Adapter], reading: Reading | None, label: str) -> list[Adapter]:
    """The adapters under ComfyUI's names. One that `reading` cannot place only has its prefix changed."""
    groups: dict[object, list[tuple[Place, Adapter]]] = defaultdict(list)
    for number, adapter in enumerate(adapters):
        module = adapter.module
        place = reading.places.get(module.layer) if reading and module.text_encoder is None else None
        place = place or Place("", 0, (1,), False)
        groups[(place.name, adapter.is_for_bias) if place.pieces > 1 else number].append((place, adapter))
    result = []
    for members in groups.values():
        place, adapter = members[0]
        if place.pieces > 1 or place.swaps_halves:
            adapter = _fused(members, is_for_linear(reading, adapter), label)
        name = f"diffusion_model.{place.name}" if place.name else _stock_name(adapter.module)
        result.append(with_name(adapter, name))
    return result


def in_kohya_names(adapter: Adapter, is_sd: bool) -> Adapter:
    """The adapter under kohya's name, given ComfyUI's or diffusers'."""
    module = adapter.module
    if module.text_encoder is not None:
        return with_name(adapter, module.spelled.replace("lora_te1_", "lora_te_")) if is_sd else adapter
    return adapter if is_bare(adapter) else with_name(adapter, f"lora_unet_{module.canonical}")


def in_diffusers_names(adapter: Adapter, reading: Reading, label: str) -> list[Adapter]:
    """The adapter split into diffusers' layers. Empty if diffusers has no such layer."""
    module, base = adapter.module, reading.base
    if module.text_encoder is not None:
        layer = _CLIP_LAYER.fullmatch(module.layer)
        encoder = "text_encoder_2" if module.encoder == 2 else "text_encoder"
        return [with_name(adapter, f"{encoder}.text_model.encoder.layers.{'.'.join(layer.groups())}")] if layer else []
    if not (base.family.spelling and (place := reading.places.get(module.layer))):
        return []
    count = adapter.shape[0] if adapter.shape else _ANY_ROWS
    unit = count // place.shares[place.position]
    first, total = unit * sum(place.shares[: place.position]), unit * sum(place.shares)
    root = "unet" if base.family.is_a("sd") else "transformer"
    result = []
    for piece in _translation(base).pieces(place.name, total):
        span = range(max(piece.rows.start - first, 0), min(piece.rows.stop - first, count))
        swaps = piece.swaps_halves != place.swaps_halves
        if not span:
            continue
        if len(span) != len(piece.rows):
            return []
        is_whole = len(span) == count and not swaps
        part = adapter if is_whole else cut(_separable(adapter), span, swaps, is_for_linear(reading, adapter), label)
        result.append(with_name(part, f"{root}.{piece.name}"))
    return result


@cache
def _translation(base: Base) -> Translation:
    assert base.family.spelling
    return Translation(base.family.spelling, base.shapes)


def _stock_name(module: ModuleName) -> str:
    if module.text_encoder is None:
        rest = module.spelled.removeprefix(module.prefix)
        return f"diffusion_model.{rest}" if "." in rest else f"lora_unet_{rest}"
    if module.spelled.startswith(("lora_", "text_encoders.")):
        return module.spelled
    wrapper = "text_model_" if _CLIP_LAYER.fullmatch(module.layer) else ""
    return f"lora_te{module.encoder}_{wrapper}{module.layer}"


def _fused(members: Sequence[tuple[Place, Adapter]], is_linear: bool, label: str) -> Adapter:
    terms, shapes = [], set()
    for place, adapter in members:
        count, *rest = shape_of(_separable(adapter))
        if place.swaps_halves:
            adapter = cut(adapter, range(count), True, is_linear, label)
        unit, remainder = divmod(count, place.shares[place.position])
        terms.append(Summand(adapter, unit * sum(place.shares[: place.position])))
        shapes.add((unit * sum(place.shares) + remainder, *rest))
    if len(shapes) > 1:
        raise WeightloomError(
            f"The sizes of {', '.join(it.module.spelled for _, it in members)} do not make one {members[0][0].name}. "
            "The LoRA is for another model than it was taken for: choose its `family` in Convert LoRA."
        )
    return sum_adapters(terms, shapes.pop(), is_linear, label)


def _separable(adapter: Adapter) -> Adapter:
    if adapter.needs_base:
        raise WeightloomError(
            f"{adapter.module.spelled} is {adapter.kind_name}, whose effect depends on the base model, and the other "
            "spelling joins or splits that layer. Bake it into the model, then use Extract LoRA."
        )
    return adapter
