"""Which layers may be quantized, and which format each one can have."""

from collections.abc import Iterable, Mapping, Sequence

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, some
from ...families import InComfy
from ...files.containers import container_holding
from ...files.containers.container import Loader
from ...model.loadability import takes_packing, warn_if_unknown
from ...model.profile import OLDER_PROFILE, Profile
from ...model.selector import select_weights
from ...model.sketch import Sketch
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, QuantizedTensor
from ...quant import FORMAT_CHOICES, Format
from ..cast import narrow_default, widened_for


def quantizable(state_dict: StateDict, keys: str, loader: Loader, report: Report) -> list[str]:
    """The selected layers that the loader would decode."""
    if not state_dict.anatomy.linear:  # they may be there under another tool's names
        for tensor in state_dict.tensors.values():
            tensor.require_shape()
    default = ", ".join([narrow_default(state_dict), *loader.also_by_default(state_dict)])
    return decodable(state_dict, select_weights(state_dict, keys, default), loader, report)


def decodable(state_dict: StateDict, keys: list[str], loader: Loader, report: Report) -> list[str]:
    anatomy = state_dict.anatomy
    layers: list[str] = []
    spared: list[str] = []
    for key in keys:
        family = anatomy.component_of[key].family
        if family.in_comfy is InComfy.CONVERTS:
            remedy = (
                "Put To Comfy Keys before this node" if family.is_convertible else "Start from its single-file release"
            )
            raise WeightloomError(
                f"{state_dict.name} is {family}. ComfyUI would rename its keys and lose the scales, which ruins "
                f"the model. {remedy}, or use Cast for plain fp8."
            )
        (layers if loader.decodes(state_dict, key) else spared).append(key)
    if not layers:
        cause = loader.why_none.format(f"{state_dict.name} ({some(spared)})")
        raise WeightloomError(f"{cause} Change `keys`, or use Cast.")
    if spared:
        report.add("Spared", f"{counted(len(spared), 'tensor')} {loader.why_spared}: {some(spared, 2)}")
    warn_if_unknown(
        state_dict, {anatomy.component_of[key] for key in layers}, "that ComfyUI takes these layers quantized", report
    )
    return layers


def hides_the_family(format: Format, state_dict: StateDict, key: str) -> bool:
    """True if ComfyUI tells the model by this layer's width, which the format would change."""
    return format.changes_width and not takes_packing(state_dict, key)


def widened_leftovers(
    state_dict: StateDict,
    tensors: Mapping[str, LazyTensor],
    layers: list[str],
    format: Format,
    label: str,
    report: Report,
) -> Mapping[str, LazyTensor]:
    """In bf16, what the models of `layers` still have in a format that cannot share a file with the new one."""
    component_of = state_dict.anatomy.component_of
    components = {component_of[key] for key in layers}
    own = {key: tensor for key, tensor in tensors.items() if component_of[key] in components}
    if leftovers := widened_for(container_holding(format), own, label):
        report.add("To bf16", f"{counted(len(leftovers), 'tensor')} in the old format: {some(leftovers, 2)}")
    return leftovers


def formats_of(state_dict: StateDict, layers: list[str], name: str, report: Report) -> dict[str, Format]:
    """The format of each layer that can have one."""
    choice = FORMAT_CHOICES[name]
    position = {key: index for index, block in enumerate(state_dict.anatomy.blocks) for key in block.keys}
    wanted = choice.assign(sorted(layers, key=lambda key: position.get(key, len(position))))
    formats = {key: format for key in layers if (format := wanted[key].for_layer(state_dict, key))}
    if misfits := [key for key in layers if key not in formats]:
        for key in misfits:
            state_dict.tensors[key].require_shape()
        need = f"{name} needs {choice.base.shape_rule}"
        if not formats:
            raise WeightloomError(f"{need}, which no selected layer of {state_dict.name} has. Choose another format.")
        report.warn(f"Not quantized: {counted(len(misfits), 'layer')}, since {need}: {some(misfits, 2)}.")
    if telling := [key for key, format in formats.items() if hides_the_family(format, state_dict, key)]:
        cause = "by whose width ComfyUI tells the model"
        report.add("Spared", f"{counted(len(telling), 'layer')} {cause}: {some(telling, 2)}")
        formats = {key: format for key, format in formats.items() if key not in telling}
    return formats


def warn_if_rounded_twice(layers: Iterable[LazyTensor], report: Report) -> None:
    """`layers` are about to be quantized. A second rounding costs little only after 8 bits."""
    if twice := sum(isinstance(it, QuantizedTensor) and it.codes.nbytes < it.numel for it in layers):
        report.warn(
            f"{counted(twice, 'layer')} will be rounded a second time, which costs quality. If you can, start from "
            "the unquantized model or an 8-bit one."
        )


def sketches_to_use(
    profile: Profile | None, state_dict: StateDict, keys: Sequence[str], rounding: str, report: Report
) -> dict[str, Sketch]:
    """The sketches by which these layers' errors are carried over. It reports the layers that must do without."""
    if not profile:
        return {}
    if not profile.sketches:
        report.add("Older profile", OLDER_PROFILE)
        return {}
    if rounding != "auto":
        report.add("Not all used", "with `rounding` at `auto`, the profile would take more off the error")
        return {}
    sketches = profile.sketches_for(state_dict)
    edited = {key: None for key in keys if state_dict.tensors[key].unedited}
    if edited:
        report.add(
            "Edits come first",
            f"{counted(len(edited), 'layer')} from a quantized model must keep a LoRA or merge, so the profile "
            "cannot make their errors cancel. Start from the 16-bit model if you have it",
        )
    if others := [key for key in keys if key not in sketches and key not in edited]:
        report.add("Not in the profile", f"{counted(len(others), 'layer')}, rounded to nearest: {some(others, 2)}")
    return {key: sketches[key] for key in keys if key in sketches and key not in edited}
