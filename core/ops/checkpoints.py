"""All-in-one checkpoints: each component under the prefix and the names at which ComfyUI looks for it."""

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..families import BY_ID
from ..model.anatomy import Component
from ..model.loadability import comfy_warnings, require_loadable_layers, wrong_encoder
from ..model.matching import pair_components
from ..model.prefixes import DIFFUSION, tokenizer_prefix, with_start_replaced
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor
from .clip_names import with_open_clip_names, with_transformers_names
from .select import standalone


def as_checkpoint(state_dict: StateDict) -> StateDict:
    """The state dict with its diffusion model under the prefix that checkpoints give it."""
    anatomy = state_dict.anatomy
    if not anatomy.of_kind("diffusion"):
        raise WeightloomError(
            f"{state_dict.name} has no diffusion model to build a checkpoint around. "
            "Wire the diffusion model into `state_dict`, and the other components into `addition`."
        )
    model, beside = anatomy.of_kind("diffusion")[0], set(anatomy.beside_diffusion)
    names = {key: DIFFUSION + model.bare(key) for key in model.keys if key not in beside}
    return state_dict.rearranged(Report(), {names.get(key, key): it for key, it in state_dict.tensors.items()})


def with_components(state_dict: StateDict, addition: StateDict, prefix: str, report: Report) -> dict[str, LazyTensor]:
    incoming = [part for part in addition.anatomy.components if part.kind in ("diffusion", "text", "vae")]
    if not incoming:
        raise WeightloomError(
            f"{addition.name} has no diffusion model, text encoder or VAE to put in. "
            "For a LoRA, use Bake LoRA; for loose tensors, another `mode`."
        )
    if prefix and len(incoming) > 1:
        raise WeightloomError(f"{addition.name} has several components, and `prefix` places one. Use Select first.")
    checkpoint = as_checkpoint(state_dict)
    _require_one_purpose(state_dict, addition, incoming)
    tensors = dict(checkpoint.tensors)
    for component in incoming:
        old = _to_replace(checkpoint, addition, component, prefix)
        destination = prefix or (old.model_prefix if old else _usual_prefix(checkpoint, addition, component))
        beside = checkpoint.anatomy.beside_diffusion if component.kind == "diffusion" else ()  # they are the old one's
        for key in (*(old.keys if old else ()), *beside):
            tensors.pop(key, None)
        tensors |= _placed(addition, component, destination)
        report.add("Replaced" if old else "Added", f"{component.kind} ({component.family}) under {destination}")
        if component.kind == "diffusion":
            report.add("Picture model", f"now that of {addition.name}; nothing is left of that of {state_dict.name}")
        if old and not (
            old.family.is_a(component.family.id)
            or component.family.is_a(old.family.id)
            or old.family.name == component.family.name
        ):
            report.warn(f"{component.family} takes the place of {old.family}.")
    result = StateDict(tensors)
    require_loadable_layers(result, state_dict, addition)
    for warning in comfy_warnings(result):
        report.warn(warning)
    return tensors


def _require_one_purpose(state_dict: StateDict, addition: StateDict, incoming: list[Component]) -> None:
    """Refuse a whole checkpoint as `addition`: it is mostly meant for its VAE, but would replace the model too."""
    present = set(state_dict.tensors.values())
    kinds = {part.kind for part in incoming if not present.issuperset(addition.tensors[key] for key in part.keys)}
    if "diffusion" in kinds and len(kinds) > 1:
        choices = ", ".join(f"`@{kind}`" for kind in ("vae", "text", "diffusion") if kind in kinds)
        raise WeightloomError(
            f"{addition.name} is a whole checkpoint, so its diffusion model would replace that of {state_dict.name}. "
            f"Put Select before `addition`, with the part that you want in `keys`: {choices}."
        )


def _to_replace(checkpoint: StateDict, addition: StateDict, component: Component, prefix: str) -> Component | None:
    candidates = checkpoint.anatomy.of_kind(component.kind)
    if prefix:
        return next((it for it in candidates if prefix.startswith(it.prefix)), None)
    if component.kind != "text":
        return next(iter(candidates), None)
    if component.family.variant_of and checkpoint.anatomy.of_kind("diffusion")[0].family.encoders:
        place = _known_prefix(checkpoint, component)
        return next((it for it in candidates if it.family is component.family or it.model_prefix == place), None)
    return next((ours for ours, theirs in pair_components(checkpoint, addition).items() if theirs is component), None)


def _known_prefix(checkpoint: StateDict, encoder: Component) -> str:
    """The family's prefix for this text encoder, if any. One of an unusual size takes the first free one."""
    places = checkpoint.anatomy.of_kind("diffusion")[0].family.encoders
    fitting = [place for id, place in places.items() if BY_ID[id].is_a(encoder.family.id)]
    free = [place for place in fitting if not any(key.startswith(place) for key in checkpoint.tensors)]
    return next(iter(fitting if encoder.family.variant_of else free), "")


def _usual_prefix(checkpoint: StateDict, addition: StateDict, component: Component) -> str:
    family = checkpoint.anatomy.of_kind("diffusion")[0].family
    if component.kind == "vae":
        return family.vae_prefix
    if place := _known_prefix(checkpoint, component):
        return place
    if family.encoders and component.family.variant_of:
        raise WeightloomError(f"{addition.name}: {wrong_encoder(family, component.family)}")
    if component.prefix:
        return component.model_prefix
    if family.is_known and not family.encoders:
        raise WeightloomError(
            f"ComfyUI takes no text encoder from a {family} checkpoint. Keep {addition.name} as a file of its own, "
            "for a CLIP loader."
        )
    raise WeightloomError(
        f"It is not known where a checkpoint of this family keeps {addition.name} ({component.family}). "
        "Give it a `prefix`: Inspect shows it for one that works."
    )


def _placed(source: StateDict, component: Component, destination: str) -> dict[str, LazyTensor]:
    family, beside = component.family, set(source.anatomy.beside_diffusion)
    alone = standalone(source, component)
    tensors = dict(alone.tensors)
    unwrapped = {component.standalone(key) for key in component.keys if not key.startswith(component.model_prefix)}
    if family.is_a("clip") and destination.endswith((".model.", ".transformer.")):
        tensors = with_open_clip_names(alone) if destination.endswith(".model.") else with_transformers_names(alone)
        unwrapped.add("logit_scale")

    def place(name: str) -> str:
        if name in beside:
            return name
        if name == family.tokenizer:
            return tokenizer_prefix(destination) + name
        if name in unwrapped:
            return destination.removesuffix("transformer.") + name
        return destination + with_start_replaced(name, family.in_checkpoints)

    return {place(name): tensor for name, tensor in tensors.items()}
