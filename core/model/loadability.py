"""What we know, without ComfyUI, of whether ComfyUI will load a model as it was meant."""

from collections.abc import Iterator

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import ranges_text, some
from ..families import BY_ID, FAMILIES, Family, InComfy
from ..families.lora import unread_kind
from .anatomy import Component
from .anatomy.lora_names import split_part
from .anatomy.roles import is_vocabulary
from .prefixes import PEFT
from .state_dict import StateDict
from .tensor import BlockTensor, QuantizedTensor

_SKIPPED_PARTS = {
    "magnitude": "the lengths of this DoRA",
    "lora_E": "the singular values of this AdaLoRA",
    "oft_R": "this kind of OFT",
    **dict.fromkeys(("ia3_l", "on_input"), "an IA3"),
}


def comfy_warnings(state_dict: StateDict) -> list[str]:
    faults = [fault for component in state_dict.anatomy.components for fault in comfy_faults(state_dict, component)]
    parts = [it for it in state_dict.anatomy.components if it.kind in ("text", "vae")]
    if len(parts) > 1 and not state_dict.anatomy.of_kind("diffusion"):
        names = ", ".join(f"`{'@vae' if it.kind == 'vae' else it.family.id}`" for it in parts)
        faults.append(
            f"With no diffusion model, ComfyUI's loaders take only one part from a file, and this has {len(parts)}. "
            f"To save them, use a Select for each: {names}."
        )
    return faults + list(checkpoint_faults(state_dict))


def names_fault(family: Family) -> str:
    return f"ComfyUI cannot load {family.name} under diffusers names.{_conversion(family)}"


def comfy_faults(state_dict: StateDict, component: Component) -> Iterator[str]:
    family = component.family
    if family.in_comfy is InComfy.FAILS:
        yield names_fault(family)
    if ruined := ruined_layers(state_dict, component):
        yield ruin_message(state_dict, ruined)
    if family.tokenizer and family.tokenizer not in map(component.standalone, component.keys):
        yield (
            f"{family} lacks its tokenizer, which ComfyUI expects as `{family.tokenizer}` among the weights. Use a "
            "release made for ComfyUI, and keep that key."
        )
    if component.kind == "lora" and (skipped := skipped_by_the_loader(state_dict)):
        yield skipped
    if component.kind == "lora" and _is_ignored_lora(state_dict):
        yield "ComfyUI's LoRA loader ignores this LoRA under these names. Convert LoRA gives it names that it reads."
    if component.kind not in ("lora", "vae") and family.is_known:
        yield from _stack_faults(state_dict, component)


def takes_scale(state_dict: StateDict, key: str) -> bool:
    component = state_dict.anatomy.component_of[key]
    models = state_dict.anatomy.of_kind("diffusion") if component.kind == "text" else ()
    is_read = component.family.in_comfy is not InComfy.CONVERTS and all(
        it.family.honours_encoder_scales for it in models
    )
    return is_read and component.family.takes_scale(component.bare(key))


def takes_packing(state_dict: StateDict, key: str) -> bool:
    component = state_dict.anatomy.component_of[key]
    return component.family.takes_packing(component.bare(key))


def takes_blocks(state_dict: StateDict, key: str) -> bool:
    """True if ComfyUI-GGUF decodes this key: only linear, embedding and 2-D conv weights. bf16 needs decoding too."""
    component, tensor = state_dict.anatomy.component_of[key], state_dict.tensors[key]
    family = component.family
    is_decoded = (
        key in state_dict.anatomy.matrices
        or is_vocabulary(key, tensor)
        or (len(tensor.shape) == 4 and family.blocks_in_convolutions)
    )
    is_read = component.kind in ("diffusion", "text") and family.in_comfy is not InComfy.CONVERTS
    return is_decoded and is_read and key.endswith(".weight") and family.takes_blocks(component.bare(key))


def ruined_layers(state_dict: StateDict, component: Component) -> list[str]:
    """The quantized layers that ComfyUI would load with wrong values."""

    def is_loaded(key: str, tensor: QuantizedTensor) -> bool:
        if isinstance(tensor, BlockTensor):
            return takes_blocks(state_dict, key)
        keeps_width = tensor.codes.shape == tensor.shape or tensor.is_foreign  # Quantize has yet to decide that
        return takes_scale(state_dict, key) and (keeps_width or takes_packing(state_dict, key))

    tensors = ((key, state_dict.tensors[key]) for key in component.keys)
    return [key for key, tensor in tensors if isinstance(tensor, QuantizedTensor) and not is_loaded(key, tensor)]


def require_loadable_layers(result: StateDict, *sources: StateDict) -> None:
    """Stop if moving quantized layers has put them where ComfyUI would read their codes as weights."""

    def ruined(model: StateDict) -> list[str]:
        return [key for component in model.anatomy.components for key in ruined_layers(model, component)]

    if layers := ruined(result):
        before = {source.tensors[key] for source in sources for key in ruined(source)}
        if new := [key for key in layers if result.tensors[key] not in before]:
            raise WeightloomError(ruin_message(result, new))


def ruin_message(state_dict: StateDict, layers: list[str]) -> str:
    family = state_dict.anatomy.component_of[layers[0]].family
    if isinstance(state_dict.tensors[layers[0]], BlockTensor):
        remedy = _conversion(family) or " Cast those with `dequantize`."
        return f"ComfyUI-GGUF would not decode {some(layers, 2)} of {family}.{remedy}"
    if takes_scale(state_dict, layers[0]):
        return (
            f"ComfyUI tells {family} by the width of {some(layers)}, which 4 bits halve. Make Quantize the last step "
            "before Save, or Cast those with `dequantize`."
        )
    remedy = _conversion(family) or " Use Cast with `dequantize`."
    return f"ComfyUI ignores the scales of {family} here, as on {some(layers, 2)}.{remedy}"


def checkpoint_faults(state_dict: StateDict) -> Iterator[str]:
    """Warnings about a VAE or text encoder that is for another family, or that ComfyUI would not look for."""
    anatomy = state_dict.anatomy
    if models := anatomy.of_kind("diffusion"):
        model = models[0].family
        if model.in_comfy is InComfy.CONVERTS and (anatomy.of_kind("vae") or anatomy.of_kind("text")):
            yield f"Load Checkpoint finds no VAE or text encoder beside {model}.{_conversion(model)}"
        for vae in (it.family for it in anatomy.of_kind("vae") if it.prefix == model.vae_prefix):
            if model.latents and vae.latents and vae.latents != model.latents:
                right = next(it for it in FAMILIES if it.kind == "vae" and it.latents == model.latents)
                yield (
                    f"{model.name} needs the {right}, and this checkpoint has the {vae}. Put the right one in with "
                    "Combine."
                )
        for text in (it.family for it in anatomy.of_kind("text") if it.family.variant_of):
            if model.encoders and text.id not in model.encoders:
                yield wrong_encoder(model, text)


def wrong_encoder(model: Family, text: Family) -> str:
    names = ", ".join(BY_ID[id].name for id in model.encoders)
    return f"{text} is no text encoder of this {model.name}, which takes: {names}. Put the right one in with Combine."


def warn_if_unknown(state_dict: StateDict, components: set[Component], what: str, report: Report) -> None:
    if any(not component.family.is_known for component in components):
        report.warn(
            f"Weightloom does not know the family of {state_dict.name}, so it could not check {what}. "
            "In ComfyUI, Save asks ComfyUI itself. Try the result before you rely on it."
        )


def skipped_by_the_loader(lora: StateDict) -> str:
    """A warning about what ComfyUI's LoRA loader skips however the adapter is spelled, or ""."""
    if kind := unread_kind(lora.tensors):
        return f"This is an adapter of the kind {kind}, which neither ComfyUI nor Weightloom can apply."
    parts = {found[1] for key in lora.tensors if (found := split_part(key))}
    skipped = next((what for part, what in _SKIPPED_PARTS.items() if part in parts), "")
    return skipped and f"ComfyUI's LoRA loader skips {skipped}. Bake LoRA applies all of it."


def _is_ignored_lora(lora: StateDict) -> bool:
    keys, readings = lora.tensors, lora.anatomy.lora_readings
    if any(key.startswith("lora_unet__") for key in keys):  # Wan Fun's names, which it knows by this one key
        return "lora_unet__blocks_0_cross_attn_k.lora_down.weight" not in keys
    if readings and all(key.startswith(PEFT) for key in keys):  # known for these two alone
        return not any(it.has_diffusers_names and it.base.family_id in ("sd3", "pixart") for it in readings)
    if any(key.startswith("unet.") and ".to_" in key and ".processor." not in key for key in keys):
        return any(it.base.family.is_a("sd") for it in readings)
    return bool(readings) and all(it.has_diffusers_names and not it.base.loads_diffusers_names for it in readings)


def _conversion(family: Family) -> str:
    return " Put To Comfy Keys before this." if family.is_convertible else ""


def _stack_faults(state_dict: StateDict, component: Component) -> Iterator[str]:
    stacks = {stack.bare_name: stack for stack in state_dict.anatomy.stacks if stack.component is component}
    for name, stack in stacks.items():
        # A stack that ComfyUI does not count, or one inside a block, may skip the positions of layers without weights.
        if stack.has_gaps and "." not in name and not stack.facts.fixed_because:
            yield (
                f"{name} has only the blocks {ranges_text(stack.blocks)}, and ComfyUI stops counting at the first "
                "gap. Prune renumbers them."
            )
        if (main := stacks.get(stack.facts.divides)) and main.depth % stack.depth:
            yield (
                f"{component.family.name} has {main.depth} {main.bare_name} and {stack.depth} {name}, which ComfyUI "
                "cannot pair up. Prune until the first number is a multiple of the second."
            )
