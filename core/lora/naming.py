"""What a LoRA that we make calls the modules of its model."""

from collections.abc import Iterator

from ..model.anatomy import Component
from ..model.state_dict import StateDict
from .targets import Target, targets_in, text_encoders


def lora_modules(state_dict: StateDict) -> Iterator[tuple[str, Target]]:
    """Every module under the name that the stock LoRA loader knows it by."""
    for component in state_dict.anatomy.of_kind("diffusion"):
        for target in _first_per_key(state_dict, component):
            if component.family.diffusers_names:
                yield f"lora_unet_{target.module.replace('.', '_')}", target
            else:
                yield f"diffusion_model.{target.module}", target
    for number, component in enumerate(text_encoders(state_dict), 1):
        if not component.family.is_a("clip"):
            for target in _first_per_key(state_dict, component):
                yield f"{component.prefix or 'text_encoders.'}transformer.{target.module}", target
            continue
        for target in targets_in(state_dict, component):
            module = target.module.removeprefix("text_model.")
            if module.startswith("encoder.layers.") and "norm" not in module:
                yield f"lora_te{number}_text_model_{module.replace('.', '_')}", target


def _first_per_key(state_dict: StateDict, component: Component) -> Iterator[Target]:
    seen = set()
    for target in targets_in(state_dict, component):
        if target.key not in seen:
            seen.add(target.key)
            yield target
