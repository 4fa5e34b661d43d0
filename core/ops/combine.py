import json
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.wording import counted, require_choice, shape_text, some
from ..model.renumbering import Renumbering, are_misaligned, history, renumbering_of
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor
from .checkpoints import with_components

MODES = ("components", "override_keys", "add_keys")


def combine(state_dict: StateDict, addition: StateDict, mode: str = "components", prefix: str = "") -> StateDict:
    """Put `addition` in: whole components in place of the first's, or key by key. Metadata is the first's."""
    require_choice("mode", mode, MODES)
    prefix = f"{prefix.strip().strip('.')}." if prefix.strip() else ""
    report, metadata, sources = Report(), dict(state_dict.metadata), state_dict.sources | addition.sources
    if mode == "components":
        tensors = with_components(state_dict, addition, prefix, report)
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
