"""What every merge shares: lining the models up, dealing with mismatches, and reporting both."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, require_choice, shape_text, some
from ...lora.peft import require_readable
from ...model.alignment import Alignment
from ...model.anatomy.roles import is_derived
from ...model.modelspec import credit_in
from ...model.selector import select_keys, select_weights
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ..quantizing.matmul import with_largest_input_scale
from . import inpainting

ON_MISMATCH = ("stop", "keep_first")

# Gets a key, the first model's tensor and the others'. None stands for one that is missing or unused.
MergeTensors = Callable[[str, LazyTensor, list[LazyTensor | None]], LazyTensor]
IsUsed = Callable[[str, int], bool]  # whether a key's result depends on the other model at an index


class Lineup:
    """The models of a merge, by input name. The first gives the key names, the metadata, and all outside `keys`."""

    def __init__(self, models: Mapping[str, StateDict], keys: str, on_mismatch: str | None, label: str) -> None:
        """`on_mismatch` is None for a node without that input: a mismatch then stops the run."""
        require_choice("on_mismatch", "stop" if on_mismatch is None else on_mismatch, ON_MISMATCH)
        for name, model in models.items():
            if model.anatomy.of_kind("lora"):
                require_readable(model)
                raise WeightloomError(
                    f"{name} ({model.name}) is a LoRA. Averaging the factors of LoRAs adds cross terms that none "
                    "of them has: join them with Merge LoRAs, or put one into a model with Bake LoRA."
                )
        (_, self.first), *others = models.items()
        self.keys = select_weights(self.first, keys)
        self.report = Report()
        integers = self.first.anatomy.integer_weights
        if integers and (codes := [key for key in select_keys(self.first, keys) if key in integers]):
            raise WeightloomError(
                f"{self.first.name} holds {some(codes, 2)} as integers, with no scale that Weightloom knows, so "
                f"{label} cannot compute with them. Start from the unquantized model, or leave them out with `!` in "
                "`keys`."
            )
        if packed := self.first.anatomy.integer_matrices:
            self.report.warn(f"Integer matrices, which may be packed weights, are not merged: {some(packed)}.")
        self._partners = [_Partner(self.first, name, model) for name, model in others]
        self._stops, self._can_skip = on_mismatch != "keep_first", on_mismatch is not None
        self._label = label

    def partners(self, is_used: IsUsed = lambda key, index: True) -> dict[str, list[LazyTensor | None]]:
        """The other models' tensors, for each selected key."""
        for index, partner in enumerate(self._partners):
            partner.line_up([key for key in self.keys if is_used(key, index)], self._stops, self._can_skip)
            if partner.found:
                self.report.extend(partner.alignment.report)
        return {key: [partner.found.get(key) for partner in self._partners] for key in self.keys}

    def merged(self, merge: MergeTensors, is_used: IsUsed) -> StateDict:
        tensors = dict(self.first.tensors)
        for key, others in self.partners(is_used).items():
            if any(key in partner.notes["channels"] for partner in self._partners):
                tensors[key] = inpainting.on_shared_channels(tensors[key], others, partial(merge, key), self._label)
            else:
                tensors[key] = merge(key, tensors[key], others)
            if any(others):
                tensors[key] = with_largest_input_scale(tensors[key], [self.first.tensors[key], *filter(None, others)])

        changed = sum(tensors[key] is not self.first.tensors[key] for key in self.keys)
        self.report.add("Merged", counted(changed, "tensor"))
        self.report.add("Copied", f"{counted(len(tensors) - changed, 'tensor')} from the first model")
        if not changed:
            self.report.warn("Nothing was merged: the result is the first model.")
        for partner in self._partners:
            partner.describe(self.report, tensors)
        borrowed = credit_in(self.first.metadata) if changed else self.first.provenance.borrowed
        if changed and borrowed:
            self.report.add("Metadata", "the title, author and so on are the first model's. Metadata changes them")
        result = self.first.edited(self.report, *(partner.model for partner in self._partners), tensors=tensors)
        return result.with_provenance(name=f"the result of {self._label}", borrowed=borrowed)


class _Partner:
    def __init__(self, first: StateDict, name: str, model: StateDict) -> None:
        self.model = model
        self.found: dict[str, LazyTensor] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)
        self._first, self._name, self._title = first, name, f"{name} ({model.name})"
        self.alignment = Alignment(first, model, ("the first model", name))
        self._matches = self.alignment.matches
        pairs = self.alignment.components
        spare_kinds = {part.kind for part in model.anatomy.components if part not in pairs.values()}
        self._absent = {part for part in first.anatomy.components if part not in pairs and part.kind not in spare_kinds}

    def line_up(self, keys: list[str], stops: bool, can_skip: bool) -> None:
        if not keys:
            return
        self._require_one_spelling(keys)
        for key in keys:
            ours, theirs = self._first.tensors[key], self.model.tensors.get(self._matches.get(key, ""))
            if is_derived(key, ours) and (theirs is None or theirs.numel != ours.numel):
                self.notes["derived"].append(key)
            elif theirs is not None:
                self._consider(key, theirs)
            elif self._first.anatomy.component_of[key] in self._absent:
                self.notes["absent"].append(key)
            else:
                cause = " after pruning" if self.model.provenance.renumbered else ""
                self.notes["mismatched"].append(f"{key} is missing{cause}")
        if self.notes["mismatched"]:
            self._require_readable([key for key in keys if key not in self._matches])
        if not any(key in self._matches for key in keys) and not self.alignment.report.rows:
            raise WeightloomError(
                f"{self._title} has none of the selected keys of {self._first.name}. The first has "
                f"{some(keys, 2)}; the other has {some(self.model.tensors, 2)}. Merge models of one architecture."
            )
        # If most of the tensors that both have differ in shape, the rest fit only by chance.
        is_alike = 2 * len(self.found) >= sum(key in self._matches for key in keys) > 0
        if is_alike:
            self.alignment.require_known_blocks(keys, self._title)
        if (faults := self.notes["mismatched"]) and (stops or not is_alike):
            remedy = "Merge models of one architecture and size"
            if self.alignment.report.rows:
                remedy = f"{self._name} was pruned, and lacks those blocks: prune both to the same ones"
            if is_alike:
                remedy += ", narrow `keys`, or set `on_mismatch` to `keep_first`" if can_skip else ", or narrow `keys`"
            listed = "; ".join(faults[:3]) + (f"; and {len(faults) - 3:,} more" if len(faults) > 3 else "")
            raise WeightloomError(f"{self._title} does not line up with {self._first.name}: {listed}. {remedy}.")

    def _consider(self, key: str, tensor: LazyTensor) -> None:
        shape, component = self._first.tensors[key].shape, self._first.anatomy.component_of[key]
        if not self.alignment.meets_weight(key) and tensor.numel:
            self.notes["mismatched"].append(f"{key} is {tensor.encoding} there, not a weight")
            return
        if tensor.shape != shape:
            tensor.require_shape()
            self._first.tensors[key].require_shape()
            is_image_input = component.bare(key) == component.family.image_input
            if self.alignment.shapes_fit(key):
                self.notes["reshaped"].append(key)
            elif is_image_input and inpainting.differ_in_channels(shape, tensor.shape):
                self.notes["channels"].append(key)
            else:
                self.notes["mismatched"].append(f"{key} is {shape_text(tensor.shape)} there, not {shape_text(shape)}")
                return
        self.found[key] = tensor

    def _require_readable(self, unmatched: list[str]) -> None:
        """Layers seem to be missing if one model has them under another tool's names, such as GPTQ's `qweight`."""
        for key in unmatched:
            self._first.tensors[key].require_shape()
        for key in self.alignment.only_in_other if unmatched else ():
            if self.model.anatomy.component_of[key] in self.alignment.components.values():
                self.model.tensors[key].require_shape()

    def _require_one_spelling(self, keys: list[str]) -> None:
        """Refuse two spellings of one family: they may share many keys, so a merge would half work."""
        for ours in {self._first.anatomy.component_of[key] for key in keys}:
            for theirs in self.model.anatomy.of_kind(ours.kind):
                one, other = ours.family, theirs.family
                if one.name == other.name and one.diffusers_names != other.diffusers_names:
                    diffusers = self._first.name if one.diffusers_names else self._title
                    can_convert = one.is_convertible or other.is_convertible
                    remedy = "Put To Comfy Keys after it" if can_convert else "Use its single file"
                    raise WeightloomError(
                        f"Both models are {one.name}, but {diffusers} has diffusers key names. {remedy}."
                    )

    def describe(self, report: Report, merged: Mapping[str, LazyTensor]) -> None:
        if not self.found:
            return
        name, notes, anatomy = self._name, self.notes, self._first.anatomy
        if respelled := [key for key in self.found if self._matches[key] != key]:
            report.add("Lined up", f"{name}: {counted(len(respelled), 'key')}, such as {self._matches[respelled[0]]}")
        if notes["reshaped"]:
            report.add("Reshaped", f"{name}: {some(notes['reshaped'])}")
        if notes["absent"]:
            lacking = ", ".join(dict.fromkeys(str(anatomy.component_of[key]) for key in notes["absent"]))
            if all(merged[key] is self._first.tensors[key] for key in notes["absent"]):
                report.add("From first", f"{name} has no {lacking}")
            else:
                report.add("Mixed", f"{name} has no {lacking}; that is merged from the other models")
        if notes["derived"]:
            report.add("From first", f"tables that loaders make anew: {some(notes['derived'], 2)}")
        if dropped := self.alignment.only_in_other:
            report.add("Dropped", f"{counted(len(dropped), 'key')} that only {name} has: {some(dropped, 2)}")
            report.detail += [f"Only {name} has", *(f"  {key}" for key in dropped)]
        for key in notes["channels"]:
            ours, theirs = self._first.tensors[key].shape[1], self.found[key].shape[1]
            report.add("Inpainting", f"{key}: {ours} and {theirs} input channels; 4 are merged, the result has {ours}")
        if faults := notes["mismatched"]:
            report.warn(f"{counted(len(faults), 'tensor')} of {name} did not line up and were skipped: {some(faults)}.")
            report.detail += [f"Skipped in {name}", *(f"  {fault}" for fault in faults)]
        if differing := sorted(anatomy.marker_names ^ self.model.anatomy.marker_names):
            report.warn(
                f"Only one of the first model and {name} has {', '.join(differing)}: ComfyUI samples the two in "
                "different ways. The result has the first model's markers, so put first the one that counts most."
            )
