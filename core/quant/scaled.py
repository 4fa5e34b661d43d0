"""Reading codes times scales, in any tool's spelling: one scale for the layer, or for each row, run or tile."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from ..engine import Step
from ..model.dtypes import INT8, DType
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.casts import widened
from ..steps.scales import MultiplyByScales
from .names import BLOCK_SCALE, FULL_PRECISION, GROUP_SIZE, INPUT_SCALE, LEGACY_PARTS, SCALE, TAG_FORMATS
from .stored import StoredLayer, with_foreign_tag
from .tiles import times_run_scales

_DEFAULT_BLOCK = (128, 128)
_HARMLESS_FIELDS = {"format", FULL_PRECISION, "per_row", "orig_dtype", "orig_shape", "params", "convrot_groupsize"}
_CURRENT_NAME = {old: new for new, old in LEGACY_PARTS.items()}


def times_scales(tensor: QuantizedTensor, part: str = SCALE, tile: tuple[int, int] = (1, 1)) -> Step:
    """Decode codes times scales. `tile` is the rows and columns that share a scale, where there are several."""
    return _times(widened(tensor.codes.data), tensor.parts[part].values, tensor.shape, tile)


def _times(codes: Step, scales: Step, shape: tuple[int, ...], tile: tuple[int, int]) -> Step:
    width = math.prod(shape[1:])
    if scales.numel > 1 and tile[0] == 1 and tile[1] < width and width % tile[1] == 0:  # too many scales to hold
        return times_run_scales(codes, scales)
    return MultiplyByScales(codes, scales, width, tile)


def extra_fields(stored: StoredLayer) -> list[str]:
    """The fields of the tag that may make the layer more than codes times a scale."""
    return [field for field, value in stored.fields.items() if value and field not in _HARMLESS_FIELDS]


def recognise_scaled(stored: StoredLayer) -> LazyTensor | None:
    codes = stored.codes
    parts = {_CURRENT_NAME.get(name, name): part for name, part in stored.parts.items()}
    scale_name = BLOCK_SCALE if BLOCK_SCALE in parts else SCALE
    if len(parts) < len(stored.parts) or parts.keys() - {INPUT_SCALE} != {scale_name} or not _has_plain_tag(stored):
        return None
    scale = parts[scale_name]
    tile = _tile(stored, scale, scale_name)
    if tile is None or not scale.dtype.is_real or not (codes.dtype.is_real or codes.dtype is INT8):
        return None
    if codes.dtype.bits > 8:  # a converter widened them, so they may as well be real weights
        return codes.with_values(_times(codes.values, scale.values, codes.shape, tile))

    kind = "scaled" if scale.numel == 1 else "per_row" if tile[0] == 1 and scale.numel == codes.shape[0] else "blocks"
    tag = stored.tag or (_implied_tag(stored) if scale_name == SCALE else None)
    if tag is None:  # it stays in the spelling of the tool that reads it
        scale_name = next(name for name in stored.parts if _CURRENT_NAME.get(name, name) == scale_name)
        parts = dict(stored.parts)
    elif stored.fields.get("format") in _foreign_formats(codes.dtype):
        tag, parts = None, with_foreign_tag(parts, tag)
    elif kind == "per_row" and codes.dtype is INT8:  # flat scales would be spread over the columns
        parts[SCALE] = replace(scale, shape=(codes.rows, 1))
    elif kind != "scaled":  # ComfyUI expects one scale for fp8, and can apply those of rows to the columns
        tag, parts = None, with_foreign_tag(parts, _tag_that_comfy_refuses(codes, tile))
    decode = partial(times_scales, part=scale_name, tile=tile)
    return QuantizedTensor(codes.shape, f"{codes.dtype.name}_{kind}", codes, parts, tag, decode)


def _has_plain_tag(stored: StoredLayer) -> bool:
    """True if the layer has no tag, or one that means codes times scales and nothing more."""
    dtypes = [it for it in TAG_FORMATS if it is stored.codes.dtype or stored.codes.dtype.bits > 8]
    format, extra = stored.fields.get("format"), set(extra_fields(stored))
    if any(format in _foreign_formats(it) for it in dtypes):
        return extra <= {GROUP_SIZE}
    return stored.tag is None or (format in [TAG_FORMATS[it] for it in dtypes] and not extra)


def _foreign_formats(dtype: DType) -> tuple[str, str, str]:
    """What tags call scales by row and by tile, as convert_to_quant does, and by run, for which it has no name."""
    codes = "int8" if dtype is INT8 else TAG_FORMATS.get(dtype, dtype.name)
    return f"{codes}_rowwise", f"{codes}_blockwise", f"{codes}_runwise"


def _implied_tag(stored: StoredLayer) -> dict[str, Any] | None:
    """The tag for a layer that has none, unless it belongs to the library that its config names."""
    dtype = stored.codes.dtype
    if stored.settings is not None or dtype not in TAG_FORMATS:
        return None
    precision = {} if dtype is INT8 or stored.allows_fp8_products else {FULL_PRECISION: True}
    return {"format": TAG_FORMATS[dtype], **precision}


def _tag_that_comfy_refuses(codes: PlainTensor, tile: tuple[int, int]) -> dict[str, Any]:
    """With no tag at all, ComfyUI would skip the scales and take the codes for weights."""
    by_row, by_tile, by_run = _foreign_formats(codes.dtype)
    if tile == (1, codes.shape[1]):
        return {"format": by_row}
    return {"format": by_run if tile[0] == 1 else by_tile, GROUP_SIZE: tile[1]}


def _tile(stored: StoredLayer, scale: PlainTensor, scale_name: str) -> tuple[int, int] | None:
    """The rows and columns that share each scale; None if the shapes do not say."""
    if scale.numel == 1:
        return (1, 1)
    if len(stored.codes.shape) != 2 or not stored.codes.numel or not scale.numel:
        return None
    rows, columns = stored.codes.shape
    if scale_name == BLOCK_SCALE:
        tile = _declared_block(stored.settings)
    elif scale.shape in ((rows,), (rows, 1)):
        return (1, columns)
    elif scale.dtype.bits <= 8:  # such scales may be in the order of a card's tiles
        return None
    elif len(scale.shape) == 3:
        runs = scale.shape[1]
        return (1, columns // runs) if scale.shape == (rows, runs, 1) and columns % runs == 0 else None
    else:
        side = stored.fields.get(GROUP_SIZE) or _exact_side(stored.codes.shape, scale.shape)
        if type(side) is not int or not 1 < side < 2**31:
            return None
        tile = (side, side)
    return tile if scale.shape == (-(-rows // tile[0]), -(-columns // tile[1])) else None


def _exact_side(shape: tuple[int, ...], grid: tuple[int, ...]) -> int | None:
    """The side of square tiles that fill a layer exactly. Only a power of two is believed, since edges may be short."""
    side = shape[0] // grid[0]
    return side if side.bit_count() == 1 and shape == tuple(side * it for it in grid) else None


def _declared_block(settings: Any) -> tuple[int, int]:
    match settings.get("weight_block_size") if isinstance(settings, dict) else None:
        case [int() as height, int() as width] if height > 0 and width > 0:
            return (height, width)
    return _DEFAULT_BLOCK
