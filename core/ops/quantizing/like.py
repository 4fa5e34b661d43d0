"""Quantizing layer for layer as a release did: another file, or the one that the model was made from."""

from collections.abc import Mapping
from dataclasses import replace

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, some
from ...model.alignment import Alignment
from ...model.selector import select_weights
from ...model.state_dict import StateDict
from ...model.tensor import BlockTensor, LazyTensor, QuantizedTensor
from ...quant import FORMATS, Format
from ...quant.gguf.mixes import Mix, nearest_mix
from ...quant.names import COLUMN_SCALES, INPUT_SCALE
from ...quant.rotation import GROUP_FIELD, USUAL_GROUP
from ...quant.stored import fields_of

Layers = Mapping[str, QuantizedTensor]
_STAND_INS = {"int8_scaled": "int8_per_row"}  # for formats that we read and do not write


def sources_of(state_dict: StateDict) -> dict[str, QuantizedTensor]:
    """For each key that is a quantized layer or was made from one, that layer."""
    sources = {key: tensor.narrow_source for key, tensor in state_dict.tensors.items()}
    return {key: source for key, source in sources.items() if isinstance(source, QuantizedTensor)}


def own_release(state_dict: StateDict, layers: list[str], choice: Format | Mix) -> Layers:
    """The quantized layers of the file behind `layers`, if that file has the chosen format or mix."""
    component_of = state_dict.anatomy.component_of
    components = {component_of[key] for key in layers}
    sources = {
        key: source
        for key, source in sources_of(state_dict).items()
        if component_of[key] in components and not source.is_ours
    }
    formats = {key: source.format for key, source in sources.items()}
    if isinstance(choice, Mix):
        is_chosen = any(isinstance(it, BlockTensor) for it in sources.values()) and nearest_mix(formats) is choice
    else:
        is_chosen = choice.name in formats.values()
    return sources if is_chosen else {}


def partners_in(like: StateDict, state_dict: StateDict, keys: str, report: Report) -> dict[str, LazyTensor]:
    """For each selected weight, the tensor of `like` that stands in its place."""
    alignment = Alignment(state_dict, like, ("`state_dict`", "`like`"))
    selected = select_weights(state_dict, keys, "*")
    paired = [key for key in selected if key in alignment.matches]
    if not paired:
        raise WeightloomError(
            f"{like.name} has none of the layers of {state_dict.name}, such as {selected[0]}. Wire a release of the "
            "same model into `like`."
        )
    alignment.require_known_blocks(paired, like.name)
    for key in paired:
        if not alignment.shapes_fit(key):
            alignment.partner(key).require_shape()
            raise WeightloomError(
                f"{key} is {state_dict.tensors[key].shape_text} in {state_dict.name} and "
                f"{alignment.partner(key).shape_text} in {like.name}. Wire a release of the same model into `like`, "
                "or leave that tensor out with `!` in `keys`."
            )
    _require_narrow_partner(like, state_dict, [alignment.partner(key) for key in paired])
    report.extend(alignment.report)
    component_of = state_dict.anatomy.component_of
    components = {component_of[key] for key in paired}
    if absent := [key for key in selected if key not in alignment.matches and component_of[key] in components]:
        report.warn(f"Left as they are: {counted(len(absent), 'tensor')} that {like.name} lacks: {some(absent, 2)}.")
    return {key: alignment.partner(key) for key in paired}


def _require_narrow_partner(like: StateDict, state_dict: StateDict, partners: list[LazyTensor]) -> None:
    if any(it.is_narrow for it in partners):
        return
    if not (narrow := [key for key, it in like.tensors.items() if it.is_narrow]):
        raise WeightloomError(
            f"{like.name} is not quantized. Wire the quantized release into `like`, and your model into `state_dict`."
        )
    raise WeightloomError(
        f"No selected layer of {state_dict.name} pairs with a quantized one of {like.name}, such as {narrow[0]} in "
        f"{like.tensors[narrow[0]].encoding}. Wire a release for ComfyUI into `like`, put To Comfy Keys after a model "
        "with diffusers names, or widen `keys`."
    )


def format_like(precedent: QuantizedTensor) -> Format | None:
    """The format that writes layers like this one, if we have it."""
    format = FORMATS.get(_STAND_INS.get(precedent.format, precedent.format))
    return format.like(precedent) if format and precedent.decode else None


def has_layout_of(layer: LazyTensor, precedent: QuantizedTensor) -> bool:
    """True if both have the same format, with the same sizes of runs and groups."""

    def layout(it: QuantizedTensor) -> object:
        sizes = {name: part.numel for name, part in it.parts.items() if name != INPUT_SCALE}
        group = fields_of(it.tag).get(GROUP_FIELD, USUAL_GROUP)
        return it.format, it.is_foreign, sizes, group, it.parts.get(COLUMN_SCALES)

    return isinstance(layer, QuantizedTensor) and layout(layer) == layout(precedent)


def spelled_like(layer: QuantizedTensor, precedent: QuantizedTensor) -> QuantizedTensor:
    """The layer with the precedent's tag, and the shapes and byte types of its parts."""
    if layer is precedent or not has_layout_of(layer, precedent):
        return layer
    if isinstance(layer, BlockTensor) and isinstance(precedent, BlockTensor):
        return replace(layer, file_type=precedent.file_type)
    parts = dict(layer.parts)
    for name in parts.keys() & precedent.parts.keys():
        ours, theirs = parts[name], precedent.parts[name]
        if ours.dtype is not theirs.dtype and ours.dtype.bits == theirs.dtype.bits == 8:
            ours = ours.viewed_as(theirs.dtype)
        parts[name] = ours if ours.shape == theirs.shape else replace(ours, shape=theirs.shape)
    return replace(layer, parts=parts, tag=precedent.tag, was_tagged=precedent.was_tagged, is_ours=True)
