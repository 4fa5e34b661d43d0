from ..basics.report import Report
from ..basics.wording import counted, size_text
from ..families.lora import unread_kind
from .anatomy.lora_bases import bases_text
from .loadability import comfy_warnings
from .state_dict import StateDict
from .tensor import QuantizedTensor


def summary(state_dict: StateDict) -> Report:
    report = Report(warnings=comfy_warnings(state_dict))
    anatomy = state_dict.anatomy
    for component in anatomy.components:
        size = size_text(sum(state_dict.tensors[key].nbytes for key in component.keys))
        family = "" if component.kind in ("other", "ema") else f"{component.family}, "
        if component.kind == "lora":
            family = f"for {bases_text(anatomy.lora_readings)}, " if anatomy.lora_readings else ""
            family = f"an adapter of the kind {kind}, " if (kind := unread_kind(component.keys)) else family
        under = f", under {component.prefix}" if component.prefix else ""
        label = {"vae": "VAE", "lora": "LoRA", "ema": "EMA"}.get(component.kind, component.kind.capitalize())
        report.add(label, f"{family}{counted(len(component.keys), 'tensor')}, {size}{under}")
    packed = [it for it in state_dict.tensors.values() if isinstance(it, QuantizedTensor) and not it.has_true_shape]
    doubt = f" or more: {counted(len(packed), 'layer')} in {packed[0].format} cannot be counted" if packed else ""
    report.add("Parameters", f"{state_dict.parameters:,}{doubt}")
    return report
