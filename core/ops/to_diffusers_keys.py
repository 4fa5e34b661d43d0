from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, shape_text, some
from ..families import CONVERTIBLE
from ..families.spellings.translation import Piece, Translation
from ..model import rows
from ..model.anatomy import Component
from ..model.anatomy.roles import is_marker
from ..model.config import CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import BlockTensor, LazyTensor, QuantizedTensor
from .cast import report_size

_STEM = "diffusion_pytorch_model"  # the only name that diffusers looks for in a folder


def to_diffusers_keys(state_dict: StateDict) -> StateDict:
    """A model's diffusion model alone, under diffusers' names. Quantized layers give their real values."""
    model = next(iter(state_dict.anatomy.of_kind("diffusion")), None)
    if state_dict.anatomy.of_kind("lora"):
        raise WeightloomError(f"{state_dict.name} is a LoRA. Use Convert LoRA.")
    if model is None or not (model.family.spelling or model.family.diffusers_names):
        found = f"is {model.family}" if model else "has no diffusion model"
        raise WeightloomError(
            f"{state_dict.name} {found}. To Diffusers Keys knows {', '.join(CONVERTIBLE)}; for others, try "
            "diffusers' own `from_single_file`."
        )

    report, side_files = Report(), dict(state_dict.side_files)
    pieces = _pieces(state_dict, model, report)
    tensors = {it.name: _cut(state_dict.tensors[key], it, model) for key, own in pieces.items() for it in own}
    if len(tensors) < sum(map(len, pieces.values())):
        raise WeightloomError(f"{state_dict.name} has a layer twice, under two names. Drop one of them with Select.")
    if model.family.diffusers_names:
        report.add("Kept", f"{model.family.name} already has diffusers' names")
    else:
        report.add("Converted", f"{model.family.name}: {counted(len(pieces), 'tensor')} to {len(tensors):,}")
        report.add("Split", counted(sum(len(own) > 1 for own in pieces.values()), "tensor"))
        side_files.pop(CONFIG, None)  # it is another program's
    result = state_dict.rearranged(report, tensors, side_files=side_files, after="To Diffusers Keys")
    result = result.with_provenance(stem=_STEM)

    _report_left_out(state_dict, model, report)
    if unpacked := sum(_must_unpack(state_dict.tensors[key], model) for key in pieces):
        report.warn(
            f"Undid the quantization of {counted(unpacked, 'layer')}, since diffusers does not read such scales. "
            "What it lost stays lost: to train, start from the unquantized model."
        )
        report_size(report, state_dict, result)
    if CONFIG not in side_files:
        _report_config(result, report)
    return result


def _pieces(state_dict: StateDict, model: Component, report: Report) -> dict[str, list[Piece]]:
    """For each key, the diffusers tensors that it is split into."""
    tensors = {key: state_dict.tensors[key] for key in model.keys if not is_marker(model.bare(key))}
    if model.family.diffusers_names or model.family.spelling is None:
        return {key: [Piece(model.bare(key), range(tensor.rows))] for key, tensor in tensors.items()}

    translation = Translation(model.family.spelling, {model.bare(key): it.shape for key, it in tensors.items()})
    unused = [key for key in tensors if translation.is_unused(model.bare(key))]
    if unused:
        report.add("Not needed", some(unused))
    pieces = {
        key: translation.pieces(model.family.as_loaded(model.bare(key)), it.rows)
        for key, it in tensors.items()
        if key not in unused
    }
    if unknown := [key for key, own in pieces.items() if not _pieces_fit(own, tensors[key].shape)]:
        described = [f"{key} {shape_text(tensors[key].shape)}" for key in unknown]
        raise WeightloomError(
            f"{state_dict.name} is a variant of {model.family.name} with keys that To Diffusers Keys cannot place: "
            f"{some(described)}. Try diffusers' own `from_single_file`, or drop those with Select if they are not "
            "needed."
        )
    return pieces


def _pieces_fit(pieces: list[Piece], shape: tuple[int, ...]) -> bool:
    """Whether the pieces suit the shape. A fused layer begins with a square piece, unless the model is a variant."""
    if len(pieces) > 1 and len(shape) == 2:
        return len(pieces[0].rows) == shape[1]
    return len(pieces) == 1 or (len(shape) == 1 and bool(pieces))


def _cut(tensor: LazyTensor, piece: Piece, model: Component) -> LazyTensor:
    if piece.swaps_halves:
        return rows.swapped(tensor)
    return rows.part(tensor, piece.rows) if len(piece.rows) < tensor.rows or _must_unpack(tensor, model) else tensor


def _must_unpack(tensor: LazyTensor, model: Component) -> bool:
    """Whether a layer's scales are unreadable to diffusers. Those that another tool made for diffusers are not."""
    if isinstance(tensor, BlockTensor):
        return False
    return isinstance(tensor, QuantizedTensor) and (tensor.tag is not None or not model.family.diffusers_names)


def _report_left_out(state_dict: StateDict, model: Component, report: Report) -> None:
    markers = state_dict.anatomy.marker_names
    others = [it for it in state_dict.anatomy.components if it is not model and not markers.issuperset(it.keys)]
    if others:
        report.add("Left out", ", ".join(map(str, others)))
    if markers:
        report.warn(
            f"Left out {', '.join(sorted(markers))}, by which ComfyUI knows how to run this model. diffusers must be "
            "told in its own settings, such as the scheduler's `prediction_type`, or it makes wrong pictures."
        )


def _report_config(result: StateDict, report: Report) -> None:
    report.add(
        "To load it",
        f"no {CONFIG} is made. Save with `as_folder`, copy in the {CONFIG} from the base model's `transformer` or "
        "`unet` folder, and open the folder with `from_pretrained`",
    )
    records = result.provenance.renumbered
    if pruned := sorted(f"{stack} has {counted(len(it.kept), 'block')}" for stack, it in records.items()):
        report.warn(f"This model was pruned, so that {CONFIG} needs the new depths: {some(pruned)}.")
