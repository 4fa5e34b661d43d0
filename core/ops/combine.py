import json
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.wording import counted, require_choice, shape_text, some
from ..model.anatomy import Component
from ..model.matching import pair_components
from ..model.prefixes import DIFFUSION
from ..model.renumbering import Renumbering, are_misaligned, history, renumbering_of
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor

MODES = ("components", "override_keys", "add_keys")


def combine(state_dict: StateDict, addition: StateDict, mode: str = "components", prefix: str = "") -> StateDict:
    """Put `addition` in: whole components in place of the first's, or key by key. Metadata is the first's."""
    require_choice("mode", mode, MODES)
    prefix = f"{prefix.strip().strip('.')}." if prefix.strip() else ""
    report, metadata, sources = Report(), dict(state_dict.metadata), state_dict.sources | addition.sources
    if mode == "components":
        tensors = _by_component(state_dict, addition, prefix, report)
        if "config" in metadata or "config" in addition.metadata:
            metadata["config"] = _joint_config(state_dict, addition)
        return state_dict.rearranged(report, tensors, addition, metadata=metadata, sources=sources)
    tensors = _by_key(state_dict, addition, prefix, mode == "override_keys", report)
    result = state_dict.edited(report, tensors=tensors, sources=sources)
    return replace(result, renumbered=_joint_numbering(state_dict, addition, prefix, report))


def _joint_numbering(state_dict: StateDict, addition: StateDict, prefix: str, report: Report) -> frozenset[Renumbering]:
    """A stack that both have goes by the first's numbers."""
    records = set(state_dict.renumbered)
    for name, numbers in addition.anatomy.numbers.items() if records or addition.renumbered else ():
        ours, theirs = renumbering_of(records, prefix + name), renumbering_of(addition.renumbered, name)
        if prefix + name not in state_dict.anatomy.numbers:
            records |= {replace(theirs, stack=prefix + name)} if theirs else set()
        elif are_misaligned(ours, theirs, numbers.values()):
            report.warn(
                f"{history(name, {state_dict.name: ours, addition.name: theirs})}. Keys are matched by their new "
                "numbers, so unlike blocks meet: combine first, then prune."
            )
    return frozenset(records)


def _joint_config(state_dict: StateDict, addition: StateDict) -> str:
    """ComfyUI trusts the `config` metadata over the tensors, so each section goes with its component."""
    ours, theirs = (
        parse_object(it.metadata.get("config", "{}"), f"The `config` metadata of {it.name}")
        for it in (state_dict, addition)
    )
    for kind, section in (("diffusion", "transformer"), ("vae", "vae")):
        if addition.anatomy.of_kind(kind):
            ours.pop(section, None)
            ours |= {section: theirs[section]} if section in theirs else {}
    return json.dumps(ours)


def _by_key(
    state_dict: StateDict, addition: StateDict, prefix: str, override: bool, report: Report
) -> dict[str, LazyTensor]:
    added = {prefix + key: tensor for key, tensor in addition.tensors.items()}
    shared = [key for key in added if key in state_dict.tensors]
    if shared and not override:
        raise WeightloomError(
            f"{state_dict.name} and {addition.name} both have {some(shared)}. They may be separate models: "
            "give the second a `prefix`, or choose `override_keys`."
        )
    if override and not shared:
        report.warn("No key was overridden: the two have none in common.")
    if reshaped := [key for key in shared if added[key].shape != state_dict.tensors[key].shape]:
        report.warn(f"Shapes change: {some([f'{key} to {shape_text(added[key].shape)}' for key in reshaped])}.")
    report.add("Overridden", counted(len(shared), "tensor"))
    report.add("Added", counted(len(added) - len(shared), "tensor"))
    return {**state_dict.tensors, **added}


def _by_component(state_dict: StateDict, addition: StateDict, prefix: str, report: Report) -> dict[str, LazyTensor]:
    incoming = [part for part in addition.anatomy.components if part.kind in ("diffusion", "text", "vae")]
    if not incoming:
        raise WeightloomError(
            f"{addition.name} has no diffusion model, text encoder or VAE to put in. "
            "For a LoRA, use Bake LoRA; for loose tensors, another `mode`."
        )
    if prefix and len(incoming) > 1:
        raise WeightloomError(f"{addition.name} has several components, and `prefix` places one. Use Select first.")

    checkpoint = as_checkpoint(state_dict)
    partners = {theirs: ours for ours, theirs in pair_components(checkpoint, addition).items()}
    tensors = dict(checkpoint.tensors)
    for component in incoming:
        rivals = checkpoint.anatomy.of_kind(component.kind)
        if prefix:
            old = next((rival for rival in rivals if prefix.startswith(rival.prefix)), None)
        else:
            old = partners.get(component) if component.kind == "text" else next(iter(rivals), None)
        destination = prefix or (old.model_prefix if old else _usual_prefix(checkpoint, component, addition.name))
        for key in old.keys if old else ():
            del tensors[key]
        if component.kind == "diffusion":  # what a model predicts goes with it
            tensors = {key: tensor for key, tensor in tensors.items() if key not in checkpoint.anatomy.markers}
            tensors |= {key: addition.tensors[key] for key in addition.anatomy.markers}
        for key in component.keys:
            under = destination if key.startswith(component.model_prefix) else destination.removesuffix("transformer.")
            if key not in addition.anatomy.markers:
                tensors[under + component.standalone(key)] = addition.tensors[key]
        report.add("Replaced" if old else "Added", f"{component.kind} ({component.family}) under {destination}")
        if old and old.family.name != component.family.name:
            report.warn(f"{component.family} takes the place of {old.family}.")
    return tensors


def as_checkpoint(state_dict: StateDict) -> StateDict:
    """The same, with the diffusion model under the prefix that checkpoints give it."""
    anatomy = state_dict.anatomy
    if not anatomy.of_kind("diffusion"):
        raise WeightloomError(
            f"{state_dict.name} has no diffusion model to build a checkpoint around. "
            "Wire the diffusion model into `state_dict`, and the other components into `addition`."
        )
    model = anatomy.of_kind("diffusion")[0]
    names = {key: DIFFUSION + model.bare(key) for key in model.keys if key not in anatomy.markers}
    return state_dict.rearranged(Report(), {names.get(key, key): it for key, it in state_dict.tensors.items()})


def _usual_prefix(checkpoint: StateDict, component: Component, name: str) -> str:
    family = checkpoint.anatomy.of_kind("diffusion")[0].family
    destination = family.checkpoint_prefixes.get("vae" if component.kind == "vae" else component.family.id)
    if component.prefix and component.kind == "text":
        return component.model_prefix
    if destination is None or any(key.startswith(destination) for key in checkpoint.tensors):
        raise WeightloomError(
            f"It is not known where a {family} checkpoint keeps {name} ({component.family}). "
            "Give it a `prefix`, such as `text_encoders.t5xxl.transformer.`."
        )
    return destination
