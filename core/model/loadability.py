"""What we know, without ComfyUI, of whether ComfyUI will load a model as it was meant."""

from ..basics.wording import ranges_text
from ..families import InComfy
from .anatomy import Component
from .state_dict import StateDict
from .tensor import QuantizedTensor


def comfy_warnings(state_dict: StateDict) -> list[str]:
    return [warning for component in state_dict.anatomy.components for warning in comfy_faults(state_dict, component)]


def comfy_faults(state_dict: StateDict, component: Component) -> list[str]:
    family, faults = component.family, []
    remedy = " Put To Comfy Keys before this." if family.is_convertible else ""
    if family.in_comfy is InComfy.FAILS:
        faults.append(f"ComfyUI cannot load {family.name} under diffusers names.{remedy}")
    has_scales = any(isinstance(state_dict.tensors[key], QuantizedTensor) for key in component.keys)
    if has_scales and (family.in_comfy is InComfy.CONVERTS or not family.honours_scales):
        faults.append(f"ComfyUI ignores the scales of {family}.{remedy or ' Use Cast with `dequantize`.'}")
    if component.kind == "lora":
        return faults

    stacks = {stack.bare_name: stack for stack in state_dict.anatomy.stacks if stack.component is component}
    for name, stack in stacks.items():
        # A stack inside a block may skip the positions of layers that have no weights.
        if stack.has_gaps and family.is_known and component.kind != "vae" and "." not in name:
            faults.append(
                f"{name} has only the blocks {ranges_text(stack.blocks)}, and ComfyUI stops counting at the first "
                "gap. Prune renumbers them."
            )
    for side in stacks.values():
        if (main := stacks.get(side.facts.divides)) and main.depth % side.depth:
            faults.append(
                f"{family.name} has {main.depth} {main.bare_name} and {side.depth} {side.bare_name}, which ComfyUI "
                "cannot pair up. Prune until the first number is a multiple of the second."
            )
    return faults
