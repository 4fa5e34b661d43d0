"""The `modelspec` entries: who made a model, and what other programs need before they show any of that."""

from collections.abc import Mapping

from ..basics.wording import some
from ..families.modelspec import SPECS, Spec
from .state_dict import StateDict

PREFIX = "modelspec."
_CREDIT = {
    **{PREFIX + name: name for name in ("title", "author", "license", "thumbnail", "description")},
    "general.name": "title",
    "general.author": "author",
    "general.license": "license",
}


def credit_in(metadata: Mapping[str, str]) -> frozenset[str]:
    return frozenset(name for name in _CREDIT if metadata.get(name, "").strip())


def still_borrowed(state_dict: StateDict, edited: Mapping[str, str]) -> frozenset[str]:
    """The borrowed credits that an edit leaves in place. A new ModelSpec title replaces a GGUF's own title too."""
    words = {_CREDIT[name] for name in edited if name in _CREDIT}
    return frozenset(name for name in state_dict.provenance.borrowed if _CREDIT[name] not in words)


def borrowed_credit(state_dict: StateDict) -> list[str]:
    """A warning if a merge still carries its first model's title, author or other credits."""
    borrowed = state_dict.provenance.borrowed & state_dict.metadata.keys()
    found = {name: state_dict.metadata[name] for name in _CREDIT if name in borrowed}
    shown = [
        _CREDIT[name] + ("" if _CREDIT[name] in ("thumbnail", "description") else f' "{" ".join(text.split())[:60]}"')
        for name, text in found.items()
    ]
    warning = (
        f"This merge goes out under its first model's {some(shown, 5)}. Put Metadata before Save, and fill in your "
        "own or remove them. That model's licence may still bind you."
    )
    return [warning] if found else []


def required_entries(state_dict: StateDict) -> dict[str, str]:
    """The entries that ModelSpec requires. An architecture with no agreed name is left out, as a guess misleads."""
    entries = {"sai_model_spec": "1.0.0", "title": state_dict.provenance.stem}
    if spec := _spec_of(state_dict):
        is_unet = spec.family_id.startswith("sd") and spec.family_id != "sd3"
        entries["architecture"] = spec.architecture + ("/lora" if state_dict.anatomy.of_kind("lora") else "")
        entries["implementation"] = "sgm" if is_unet else "comfyui"
        entries["resolution"] = f"{spec.side}x{spec.side}"
        if "v_pred" in state_dict.anatomy.marker_names:
            entries["prediction_type"] = "v"
    return {PREFIX + name: value for name, value in entries.items()}


def _spec_of(state_dict: StateDict) -> Spec | None:
    anatomy = state_dict.anatomy
    if model := next(iter(anatomy.of_kind("diffusion")), None):
        shapes = {model.bare(key): state_dict.tensors[key].shape for key in model.keys}
        return next((it for it in SPECS if it.family_id == model.family.id and it.fits(shapes)), None)
    bases = [reading.base.name for reading in anatomy.lora_readings if reading.has_its_width]
    return next((it for it in SPECS if [it.base] == bases), None)
