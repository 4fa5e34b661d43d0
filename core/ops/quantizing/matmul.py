"""How ComfyUI multiplies with an fp8 or fp4 layer: at full precision, or fast, with its inputs rounded too."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from statistics import median

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, require_choice, some
from ...model.dtypes import FP32
from ...model.profile import LayerInputs, Profile
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ...quant import FORMATS
from ...quant.inputs import HEADROOM, InputRounding
from ...quant.names import COLUMN_SCALES, FULL_PRECISION, INPUT_SCALE
from ...steps.functions import Chunked

MATMULS = ("auto", "fast", "full_precision")
_FEW_TOKENS = 1 / 500  # of the busiest layer's. A modulation sees one token a step, and has no speed to gain
_MOST_DELICATE = 1 / 10  # of the layers
_HIGH_CREST = 1.5  # times the median


class Matmul:
    """Decides for each layer of a model. `precedents` are the quantized layers whose settings `auto` keeps."""

    def __init__(
        self, state_dict: StateDict, mode: str, profile: Profile | None, precedents: Mapping[str, QuantizedTensor]
    ) -> None:
        require_choice("matmul", mode, MATMULS)
        self._state_dict, self._mode, self._precedents = state_dict, mode, precedents
        self._measured = profile.measured_inputs(state_dict) if profile and mode == "fast" else {}
        self._kept_precise = _delicate_layers(self._measured)
        if any(map(is_fast, precedents.values())):  # then its publisher had a reason for the others
            self._kept_precise |= {key for key, it in precedents.items() if not is_fast(it)} - self._measured.keys()

    def applied(self, key: str, layer: QuantizedTensor) -> QuantizedTensor:
        """The layer with its tag and its input scale. Its codes stay as they are."""
        rounding, precedent = _optional_rounding(layer), self._precedents.get(key)
        if not rounding or layer.tag is None or (self._mode == "auto" and precedent is layer):
            return layer
        scale = self._measured_scale(key, layer, rounding) or _inherited_scale(precedent, layer, rounding)
        has_its_scale = scale is not None or not rounding.limit
        if self._mode == "auto":
            is_fast_now = precedent and is_fast(precedent) and (has_its_scale or precedent.format == layer.format)
        else:
            is_diffusion = self._state_dict.anatomy.component_of[key].kind == "diffusion"
            is_fast_now = self._mode == "fast" and has_its_scale and is_diffusion and key not in self._kept_precise

        tag = layer.tag
        if not is_fast_now:
            tag = {**tag, FULL_PRECISION: True}
        elif tag.get(FULL_PRECISION):
            tag = {name: value for name, value in tag.items() if name != FULL_PRECISION}
        parts = {name: part for name, part in layer.parts.items() if name != INPUT_SCALE}
        if scale:
            parts[INPUT_SCALE] = scale
        return layer if (tag, parts) == (layer.tag, layer.parts) else replace(layer, tag=tag, parts=parts)

    def check(self, layers: Collection[LazyTensor], report: Report) -> None:
        """If `fast` was asked for, warn where it cannot apply, and raise where it lacks the scales that it needs."""
        if self._mode != "fast" or any(map(is_fast, layers)):
            return
        is_capable = any(map(_optional_rounding, layers))
        if not (is_capable and self._state_dict.anatomy.of_kind("diffusion")):
            report.warn(
                "`matmul` changes nothing here. It is for diffusion models in fp8_e4m3fn_scaled, mxfp8 or nvfp4."
            )
        elif not self._measured:
            raise WeightloomError(
                f"`matmul` is fast, but nothing tells how large the inputs of {self._state_dict.name} get. Wire "
                "Calibrate or a saved profile into `profile`, and run Calibrate again if that is from an older "
                "Weightloom. Or set `matmul` to `auto`."
            )

    def _measured_scale(self, key: str, layer: QuantizedTensor, rounding: InputRounding) -> PlainTensor | None:
        """Calibrate sees an input before any column scales, so it has no scale for a layer with those."""
        if key not in self._measured or not rounding.limit or COLUMN_SCALES in layer.parts:
            return None
        scale = HEADROOM * self._measured[key].peak / rounding.limit or 1.0
        return PlainTensor.of(torch.tensor(scale, dtype=torch.float32), f"the input scale of {key}")


def is_fast(layer: LazyTensor) -> bool:
    """True if the layer's tag lets ComfyUI round its inputs to fp8 or fp4."""
    if not isinstance(layer, QuantizedTensor) or layer.tag is None:
        return False
    return _optional_rounding(layer) is not None and not layer.tag.get(FULL_PRECISION)


def report_fast_layers(layers: Mapping[str, LazyTensor], report: Report) -> None:
    if fast := sum(map(is_fast, layers.values())):
        precise = [key for key, it in layers.items() if _optional_rounding(it) and not is_fast(it)]
        others = f"; {len(precise):,} at full precision: {some(precise, 2)}" if precise else ""
        report.add("Fast", counted(fast, "layer") + others)


def input_rounding_of(layer: LazyTensor) -> InputRounding | None:
    """How ComfyUI will round this layer's inputs, if it will."""
    rounding = _possible_rounding(layer)
    return rounding if rounding and (is_fast(layer) or not rounding.is_optional) else None


def with_largest_input_scale(merged: LazyTensor, parents: Iterable[LazyTensor]) -> LazyTensor:
    """A merged layer, which remembers an input scale with room for each parent's inputs. A smaller one would clip."""
    if not isinstance(merged, PlainTensor) or not isinstance(source := merged.made_from, QuantizedTensor):
        return merged
    if not (rounding := _optional_rounding(source)):
        return merged
    layers = [source, *(it.narrow_source for it in parents if it.narrow_source is not source)]
    own, *others = (_inherited_scale(it, source, rounding) for it in layers if isinstance(it, QuantizedTensor))
    if not (own and any(others)):
        return merged
    scales = [it.values for it in (own, *others) if it]
    largest = PlainTensor(own.shape, FP32, Chunked(lambda *each: torch.cat(each).max(), scales, own.data.origin))
    return replace(merged, made_from=replace(source, parts={**source.parts, INPUT_SCALE: largest}))


def _possible_rounding(layer: LazyTensor) -> InputRounding | None:
    return FORMATS[layer.encoding].input_rounding if layer.encoding in FORMATS else None


def _optional_rounding(layer: LazyTensor) -> InputRounding | None:
    rounding = _possible_rounding(layer)
    return rounding if rounding and rounding.is_optional else None


def _inherited_scale(
    precedent: QuantizedTensor | None, layer: QuantizedTensor, rounding: InputRounding
) -> PlainTensor | None:
    """The precedent's input scale, for the same peak in the layer's format."""
    if (
        precedent is None
        or not (scale := precedent.parts.get(INPUT_SCALE))
        or not (old := _optional_rounding(precedent))
    ):
        return None
    if (
        scale.numel != 1
        or not scale.dtype.is_real
        or precedent.parts.get(COLUMN_SCALES) is not layer.parts.get(COLUMN_SCALES)
    ):
        return None
    if old.limit == rounding.limit and scale.dtype is FP32:
        return scale
    if not (old.limit and rounding.limit):
        return None
    return PlainTensor(
        (), FP32, Chunked(lambda it: it * (old.limit / rounding.limit), [scale.values], scale.data.origin)
    )


def _delicate_layers(measured: Mapping[str, LayerInputs]) -> set[str]:
    """The layers that rounded inputs hurt most, which are those with the highest peaks, and those that gain nothing."""
    if not measured:
        return set()
    usual_crest = median(it.crest for it in measured.values())
    highest = sorted(measured, key=lambda key: -measured[key].crest)[: max(1, int(_MOST_DELICATE * len(measured)))]
    most_tokens = max(it.tokens for it in measured.values())
    idle = {key for key, it in measured.items() if it.tokens < _FEW_TOKENS * most_tokens}
    return idle | {key for key in highest if measured[key].crest > _HIGH_CREST * usual_crest}
