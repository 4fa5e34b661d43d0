import json
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.wording import counted, require_choice, shape_text, some
from ..lora.strength import self_contained
from ..model.alignment import pair_blocks
from ..model.renumbering import are_misaligned, history
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor
from .checkpoints import with_components

MODES = ("components", "override_keys", "add_keys")


def combine(state_dict: StateDict, addition: StateDict, mode: str = "components", prefix: str = "") -> StateDict:
    """Put `addition` in: whole components in place of the first's, or key by key. Metadata is the first's."""
    require_choice("mode", mode, MODES)
    prefix = f"{prefix.strip().strip('.')}." if prefix.strip() else ""
    report, metadata = Report(), dict(state_dict.metadata)
    if mode == "components":
        tensors = with_components(state_dict, addition, prefix, report)
        if "config" in metadata or "config" in addition.metadata:
            metadata["config"] = _joint_config(state_dict, addition)
        return state_dict.rearranged(report, tensors, addition, metadata=metadata, after="Combine")
    state_dict, addition = (self_contained(it, report) for it in (state_dict, addition))  # one config cannot serve both
    added = addition.rearranged(Report(), {prefix + key: tensor for key, tensor in addition.tensors.items()})
    placed = _by_first_numbers(state_dict, added, report)
    tensors = _by_key(state_dict, replace(added, tensors=placed), mode == "override_keys", report)
    records = {name: it for name, it in added.provenance.renumbered.items() if name not in state_dict.anatomy.numbers}
    result = state_dict.edited(report, addition, tensors=tensors, after="Combine")
    return result.with_provenance(renumbered={**records, **state_dict.provenance.renumbered})


def _by_first_numbers(state_dict: StateDict, addition: StateDict, report: Report) -> dict[str, LazyTensor]:
    """The addition's tensors, with the blocks of shared stacks renumbered to match the first model's."""
    if addition.anatomy.of_kind("lora"):
        _require_first_numbering(state_dict, addition)
        return dict(addition.tensors)
    names = {key: key for key in addition.tensors}
    stacks = {stack.name: stack for stack in state_dict.anatomy.stacks}
    for theirs in (it for it in addition.anatomy.stacks if it.name in stacks):
        pairs = pair_blocks(state_dict, stacks[theirs.name], addition, theirs, (state_dict.name, addition.name))
        if pairs.fault:
            raise WeightloomError(f"{addition.name} does not line up with {state_dict.name}: {pairs.fault}")
        if pairs.blocks is None:
            continue
        report.add("Followed", pairs.followed)
        for key, block in addition.anatomy.numbers[theirs.name].items():
            if (numbers := pairs.blocks.new_numbers(block)) and key in names:
                names[key] = theirs.key(numbers[0], theirs.inner(names[key]))
            else:
                names.pop(key, None)
    if not names:
        raise WeightloomError(
            f"{addition.name} has only blocks that were pruned from {state_dict.name}. Combine first, then prune."
        )
    if left_out := [key for key in addition.tensors if key not in names]:
        report.add("Left out", f"{counted(len(left_out), 'tensor')} of blocks that were pruned: {some(left_out, 2)}")
    return {name: addition.tensors[key] for key, name in names.items()}


def _require_first_numbering(state_dict: StateDict, lora: StateDict) -> None:
    """The result keeps the first's record of pruning, so each block of the LoRA must be numbered as that says."""
    for name in lora.anatomy.numbers.keys() & state_dict.anatomy.numbers.keys():
        ours, theirs = state_dict.provenance.renumbered.get(name), lora.provenance.renumbered.get(name)
        if are_misaligned(ours, theirs, lora.anatomy.numbers[name].values()):
            raise WeightloomError(
                f"{history(name, {state_dict.name: ours, lora.name: theirs})}, so unlike blocks would meet. "
                "Combine first, then prune."
            )


def _joint_config(state_dict: StateDict, addition: StateDict) -> str:
    """The combined `config` metadata. ComfyUI trusts it over the tensors, so each section follows its component."""
    ours, theirs = (
        parse_object(it.metadata.get("config", "{}"), f"The `config` metadata of {it.name}")
        for it in (state_dict, addition)
    )
    for kind, section in (("diffusion", "transformer"), ("vae", "vae")):
        if addition.anatomy.of_kind(kind):
            ours.pop(section, None)
            if section in theirs:
                ours[section] = theirs[section]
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
