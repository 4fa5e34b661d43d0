import json
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.wording import counted, require_choice, shape_text, some
from ..lora.strength import self_contained
from ..model.pairing import pair_blocks
from ..model.renumbering import are_misaligned, history, renumbering_of
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor
from .checkpoints import with_components

MODES = ("components", "override_keys", "add_keys")


def combine(state_dict: StateDict, addition: StateDict, mode: str = "components", prefix: str = "") -> StateDict:
    """Put `addition` in: whole components in place of the first's, or key by key. Metadata is the first's."""
    require_choice("mode", mode, MODES)
    prefix = f"{prefix.strip().strip('.')}." if prefix.strip() else ""
    report, metadata, sources = Report(), dict(state_dict.metadata), state_dict.sources | addition.sources
    name = state_dict.name_after("Combine")
    if mode == "components":
        tensors = with_components(state_dict, addition, prefix, report)
        if "config" in metadata or "config" in addition.metadata:
            metadata["config"] = _joint_config(state_dict, addition)
        return state_dict.rearranged(report, tensors, addition, metadata=metadata, sources=sources, name=name)
    state_dict, addition = (self_contained(it, report) for it in (state_dict, addition))  # one config cannot serve both
    added = addition.rearranged(Report(), {prefix + key: tensor for key, tensor in addition.tensors.items()})
    placed = _by_first_numbers(state_dict, added, report)
    tensors = _by_key(state_dict, replace(added, tensors=placed), mode == "override_keys", report)
    records = state_dict.renumbered | {it for it in added.renumbered if it.stack not in state_dict.anatomy.numbers}
    return state_dict.edited(report, tensors=tensors, sources=sources, renumbered=records, name=name)


def _by_first_numbers(state_dict: StateDict, addition: StateDict, report: Report) -> dict[str, LazyTensor]:
    """The addition's tensors. In a stack that both have, each block has the number that it has in the first."""
    if addition.anatomy.of_kind("lora"):
        _require_one_numbering(state_dict, addition)
        return dict(addition.tensors)
    names = {key: key for key in addition.tensors}
    stacks = {stack.name: stack for stack in state_dict.anatomy.stacks}
    for theirs in (it for it in addition.anatomy.stacks if it.name in stacks):
        pairs = pair_blocks(state_dict, stacks[theirs.name], addition, theirs, (state_dict.name, addition.name))
        if pairs.fault:
            raise WeightloomError(f"{addition.name} does not line up with {state_dict.name}: {pairs.fault}")
        if pairs.numbers is None:
            continue
        report.add("Followed", f"{pairs.history}, so blocks are paired by their original numbers")
        ours = {their_number: number for number, their_number in pairs.numbers.items()}
        for key, block in addition.anatomy.numbers[theirs.name].items():
            if block in ours and key in names:
                names[key] = theirs.key(ours[block], theirs.inner(names[key]))
            else:
                names.pop(key, None)
    if not names:
        raise WeightloomError(
            f"{addition.name} has only blocks that were pruned from {state_dict.name}. Combine first, then prune."
        )
    if homeless := [key for key in addition.tensors if key not in names]:
        report.add("Left out", f"{counted(len(homeless), 'tensor')} of blocks that were pruned: {some(homeless, 2)}")
    return {name: addition.tensors[key] for key, name in names.items()}


def _require_one_numbering(state_dict: StateDict, lora: StateDict) -> None:
    for name in lora.anatomy.numbers.keys() & state_dict.anatomy.numbers.keys():
        ours, theirs = renumbering_of(state_dict.renumbered, name), renumbering_of(lora.renumbered, name)
        if are_misaligned(ours, theirs, lora.anatomy.numbers[name].values()):
            raise WeightloomError(
                f"{history(name, {state_dict.name: ours, lora.name: theirs})}, so unlike blocks would meet. "
                "Combine first, then prune."
            )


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


def _by_key(state_dict: StateDict, addition: StateDict, override: bool, report: Report) -> dict[str, LazyTensor]:
    added = addition.tensors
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
