from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted
from ..model.anatomy import Component
from ..model.selector import select_keys
from ..model.state_dict import StateDict
from .cast import report_size


def select(state_dict: StateDict, keys: str = "", strip_prefix: bool = True) -> StateDict:
    """Keep only `keys`. If that is one whole component, `strip_prefix` spells it as a file of its own."""
    kept = select_keys(state_dict, keys)
    report = Report([("Kept", f"{len(kept):,} of {counted(len(state_dict.tensors), 'tensor')}")])
    members = set(kept) - set(state_dict.anatomy.beside_diffusion)
    names = {key: key for key in kept}
    for component in state_dict.anatomy.components:
        if strip_prefix and component.prefix and members == set(component.keys):
            names |= {key: component.standalone(key) for key in component.keys}
            report.add("Stripped", component.model_prefix)
    after = "Select" if len(kept) < len(state_dict.tensors) else ""
    result = state_dict.rearranged(report, {names[key]: state_dict.tensors[key] for key in kept}, after=after)
    if len(result.tensors) < len(kept):
        raise WeightloomError(f"Two keys of {state_dict.name} are alike without their prefix. Turn `strip_prefix` off.")
    report_size(report, state_dict, result)
    return result


def standalone(state_dict: StateDict, component: Component) -> StateDict:
    """One component as a file of its own would hold it."""
    beside = state_dict.anatomy.beside_diffusion if component.kind == "diffusion" else ()
    names = {key: component.standalone(key) for key in component.keys} | {key: key for key in beside}
    return state_dict.rearranged(Report(), {name: state_dict.tensors[key] for key, name in names.items()})
