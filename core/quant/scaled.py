"""Reading codes times scales, in any tool's spelling: one scale for the layer, for each row, or for each tile."""

import math
from functools import partial
from typing import Any

from ..engine import Step
from ..model.dtypes import INT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.casts import widened
from ..steps.scales import MultiplyByScales
from .names import BLOCK_SCALE, FULL_PRECISION, INPUT_SCALE, LEGACY_PARTS, SCALE, TAG_FORMATS
from .stored import StoredLayer

_DEFAULT_BLOCK = (128, 128)
_HARMLESS_FIELDS = {"format", FULL_PRECISION, "per_row", "orig_dtype", "orig_shape", "params", "convrot_groupsize"}
_CURRENT_NAME = {old: new for new, old in LEGACY_PARTS.items()}


def times_scales(tensor: QuantizedTensor, part: str = SCALE, tile: tuple[int, int] = (1, 1)) -> Step:
    """Decode codes times scales. `tile` is the rows and columns that share a scale, where there are several."""
    return MultiplyByScales(widened(tensor.codes.data), tensor.parts[part].values, math.prod(tensor.shape[1:]), tile)


def extra_fields(stored: StoredLayer) -> list[str]:
    """The fields of the tag that may make the layer more than codes times a scale."""
    return [field for field, value in stored.fields.items() if value and field not in _HARMLESS_FIELDS]


def recognise_scaled(stored: StoredLayer) -> LazyTensor | None:
    codes = stored.codes
    formats = [name for dtype, name in TAG_FORMATS.items() if dtype is codes.dtype or codes.dtype.bits > 8]
    if stored.tag is not None and (stored.fields.get("format") not in formats or extra_fields(stored)):
        return None
    parts = {_CURRENT_NAME.get(name, name): part for name, part in stored.parts.items()}
    scale_name = BLOCK_SCALE if BLOCK_SCALE in parts else SCALE
    if len(parts) < len(stored.parts) or parts.keys() - {INPUT_SCALE} != {scale_name}:
        return None
    scale = parts[scale_name]
    tile = _tile(codes, scale, scale_name, stored.settings)
    if tile is None or not scale.dtype.is_real or not (codes.dtype.is_real or codes.dtype is INT8):
        return None
    if codes.dtype.bits > 8:  # a converter widened them, so they may as well be real weights
        return codes.with_values(MultiplyByScales(codes.values, scale.values, math.prod(codes.shape[1:]), tile))

    kind = "scaled" if scale.numel == 1 else "per_row" if tile[0] == 1 and scale.numel == codes.shape[0] else "blocks"
    tag = stored.tag or (_implied_tag(stored, kind) if scale_name == SCALE else None)
    if tag is None:  # it stays in the spelling of the tool that reads it
        scale_name = next(name for name in stored.parts if _CURRENT_NAME.get(name, name) == scale_name)
        parts = dict(stored.parts)
    decode = partial(times_scales, part=scale_name, tile=tile)
    return QuantizedTensor(codes.shape, f"{codes.dtype.name}_{kind}", codes, parts, tag, decode)


def _implied_tag(stored: StoredLayer, kind: str) -> dict[str, Any] | None:
    """The tag for a layer that has none, if ComfyUI could load it with one."""
    dtype = stored.codes.dtype
    comfy_can_load = dtype in TAG_FORMATS and (kind == "scaled" or (kind == "per_row" and dtype is INT8))
    if stored.settings is not None or not comfy_can_load:
        return None
    precision = {} if dtype is INT8 or stored.allows_fp8_products else {FULL_PRECISION: True}
    return {"format": TAG_FORMATS[dtype], **precision}


def _tile(codes: PlainTensor, scale: PlainTensor, scale_name: str, settings: Any) -> tuple[int, int] | None:
    """The rows and columns that share each scale; None if the shapes do not say."""
    if scale.numel == 1:
        return (1, 1)
    if len(codes.shape) != 2 or not codes.numel:
        return None
    rows, columns = codes.shape
    if scale_name == SCALE and scale.shape in ((rows,), (rows, 1)):
        return (1, columns)
    match settings.get("weight_block_size") if isinstance(settings, dict) else None:
        case [int() as height, int() as width] if height > 0 and width > 0:
            block = (height, width)
        case _:
            block = _DEFAULT_BLOCK
    fits = scale.shape == (-(-rows // block[0]), -(-columns // block[1]))
    return block if fits and scale_name == BLOCK_SCALE else None
