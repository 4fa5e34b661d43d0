"""What ComfyUI-GGUF would make of a saved GGUF. It hands the tensors to ComfyUI's own loader, so that one is asked."""

from dataclasses import replace

from ....core import Report, StateDict, WeightloomError
from ....core.basics.wording import some
from ....core.files.containers.gguf.loader import dtype_in_gguf, loaders_doubt
from ....core.model.dtypes import BF16
from ....core.model.loadability import comfy_warnings
from ....core.model.tensor import BlockTensor, PlainTensor
from .verdict import Check, check_text, checks_for, globs_of, ignored_layers


def gguf_verdict(state_dict: StateDict, stops: bool) -> Report:
    """Report how the file would load. With `stops`, raise if a layer would stay packed where values are needed."""
    report, checks = Report(), checks_for(state_dict)
    if len(checks) != 1 or loaders_doubt(state_dict) or comfy_warnings(state_dict):
        return report
    (check,) = checks
    if undecoded := _undecoded(check):
        problem = (
            f"ComfyUI-GGUF would not decode {some(undecoded)} of {state_dict.name}. Put a Cast to fp32 just before "
            f"Save, with `dequantize` on and `{', '.join(globs_of(undecoded))}` in `keys`."
        )
        if stops:
            raise WeightloomError(f"{problem} Nothing was written.")
        report.warn(problem)
    elif problem := check.fault or check.doubt or ignored_layers(check):
        report.warn(problem)
    elif "config" in state_dict.metadata and _needs_its_config(check):
        report.warn("This model needs its `config` metadata, which old versions of ComfyUI-GGUF ignore. Update that.")
    else:
        report.add("Verdict", f"ComfyUI-GGUF loads this as {check_text(check)}")
    return report


def _undecoded(check: Check) -> list[str]:
    (model,) = check.files
    raw = set(check.outcome.raw_weights if check.kind == "diffusion" else ())
    keys = [key for key in model.tensors if model.anatomy.component_of[key].bare(key) in raw]
    return [key for key in keys if _needs_decoding(model, key)]


def _needs_decoding(model: StateDict, key: str) -> bool:
    if isinstance(tensor := model.tensors[key], PlainTensor):
        return dtype_in_gguf(model, key, tensor.dtype) is BF16
    return isinstance(tensor, BlockTensor)


def _needs_its_config(check: Check) -> bool:
    (without,) = checks_for(replace(check.files[0], metadata={}))
    return without.outcome.settings != check.outcome.settings
