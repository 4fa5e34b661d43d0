from collections import defaultdict

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, shape_text, some
from ..families import CONVERTIBLE
from ..families.spellings.translation import Place, Translation
from ..model import rows
from ..model.anatomy import Component
from ..model.anatomy.roles import is_marker
from ..model.config import CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, QuantizedTensor


def to_comfy_keys(state_dict: StateDict, *, label: str = "To Comfy Keys") -> StateDict:
    """Give a diffusion model under diffusers names those that ComfyUI loads. No value changes."""
    model = next(iter(state_dict.anatomy.of_kind("diffusion")), None)
    if state_dict.anatomy.of_kind("lora"):
        raise WeightloomError(f"{state_dict.name} is a LoRA. Use Convert LoRA.")
    if model and model.family.is_known and not model.family.diffusers_names:
        return state_dict.edited(Report([("Unchanged", f"{model.family} already has ComfyUI's names")]))
    if model is None or model.family.spelling is None:
        found = f"is {model.family}" if model else "has no diffusion model"
        raise WeightloomError(
            f"{state_dict.name} {found}. To Comfy Keys knows {', '.join(CONVERTIBLE)}; for others, use the model's "
            "single-file release."
        )

    shapes = {model.bare(key): state_dict.tensors[key].shape for key in model.keys}
    translation = Translation(model.family.spelling, shapes, model.family.norm_leaf)
    places = {key: translation.place(model.bare(key)) for key in model.keys if not is_marker(model.bare(key))}
    if unknown := [key for key, place in places.items() if place is None]:
        raise WeightloomError(
            f"{state_dict.name} is a variant of {model.family.name} with keys that To Comfy Keys cannot place: "
            f"{some(unknown)}. Use its single-file release, or drop those with Select if they are not needed."
        )
    groups: dict[str, list[tuple[Place | None, str]]] = defaultdict(list)
    for key in state_dict.tensors:
        place = places.get(key)
        groups[_prefix(model) + place.name if place else key].append((place, key))

    tensors = {name: assembled(state_dict, name, members, label) for name, members in groups.items()}
    report = Report()
    report.add("Converted", f"{model.family.name}: {counted(len(state_dict.tensors), 'tensor')} to {len(tensors):,}")
    report.add("Fused", counted(sum(len(members) > 1 for members in groups.values()), "tensor"))
    sources = {name: state_dict.tensors[members[0][1]] for name, members in groups.items()}
    was_quantized = [name for name, it in sources.items() if isinstance(it, QuantizedTensor)]
    if widened := [name for name in was_quantized if not isinstance(tensors[name], QuantizedTensor)]:
        report.warn(f"Fusing undid the quantization of {counted(len(widened), 'layer')}. Quantize after this.")
    side_files = {name: file for name, file in state_dict.side_files.items() if name != CONFIG}  # it is diffusers'
    return state_dict.rearranged(report, tensors, side_files=side_files, after="To Comfy Keys")


def _prefix(model: Component) -> str:
    """The prefix to keep. Those of diffusers, such as `transformer.`, go: ComfyUI does not look under them."""
    return model.prefix if model.prefix.startswith("model.") else ""


def assembled(state_dict: StateDict, name: str, members: list[tuple[Place | None, str]], label: str) -> LazyTensor:
    """Fuse the keys that map to `name` into one tensor."""
    members.sort(key=lambda member: member[0].position if member[0] else 0)
    place, pieces = members[0][0], [state_dict.tensors[key] for _, key in members]
    if len(pieces) != (place.pieces if place else 1) or len({piece.shape[1:] for piece in pieces}) > 1:
        found = ", ".join(f"{key} {shape_text(state_dict.tensors[key].shape)}" for _, key in members)
        raise WeightloomError(
            f"{name} is made of {counted(place.pieces if place else 1, 'tensor')} of one width, but "
            f"{state_dict.name} has {found}. Load the complete model."
        )
    if place and place.swaps_halves:
        return rows.swapped(pieces[0])
    return rows.joined(pieces, label) if len(pieces) > 1 else pieces[0]
