"""From trial loads to words: what the host takes each component for, what is wrong, and which layers are to blame."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from ....core import Report, StateDict, WeightloomError
from ....core.basics.wording import counted, some
from ....core.families import BY_ID
from ....core.files.layers.spell import fits_legacy, keeps_tags
from ....core.model.loadability import comfy_warnings
from ....core.model.tensor import BlockTensor, LazyTensor, QuantizedTensor
from ....core.quant import is_legacy
from ..versions import READS_TAGS, knows_format
from .diffusion import try_diffusion_model
from .outcome import Outcome, Trial, attempt
from .stand_ins import stand_ins
from .text import try_text_encoders, try_text_in_checkpoint
from .vae import try_vae, try_vae_in_checkpoint

KIND_NAMES = {"diffusion": "diffusion model", "text": "text encoder", "vae": "VAE"}
Layer = tuple[int, str]  # a file's position, and a key in it


@dataclass(frozen=True)
class Check:
    """The trial loads of one kind of component, from the files that one of the host's loaders is given."""

    kind: str
    files: Sequence[StateDict]
    trial: Trial
    quant_layout: str = "auto"

    @property
    def name(self) -> str:
        names = " + ".join(file.name for file in self.files)
        is_part = any(len(file.anatomy.components) > 1 for file in self.files)
        return f"the {KIND_NAMES[self.kind]} of {names}" if is_part and self.kind != "diffusion" else names

    @cached_property
    def outcome(self) -> Outcome:
        """The outcome of a trial with every layer unquantized."""
        return self._attempt(())

    @property
    def fault(self) -> str:
        outcome = self.outcome
        if outcome.missing and self._absent_encoders:
            return f"{self.files[0].name} lacks {' and '.join(self._absent_encoders)}. Add that with another Combine."
        if outcome.faults:
            is_alone = self.kind == "text" and not self.files[0].anatomy.of_kind("diffusion")
            return (
                f"ComfyUI takes {self.name} for {outcome.taken_for}, but {some(outcome.faults)}. "
                f"{'Check `type`. ' if is_alone else ''}If no edit caused that, update ComfyUI, or use the release "
                "that was made for ComfyUI."
            )
        if outcome.error:
            return (
                f"ComfyUI cannot load {self.name}: {outcome.error.rstrip('.')}. It is incomplete, too new for this "
                "ComfyUI, or its `config` metadata is wrong."
            )
        if outcome.taken_for or outcome.unchecked:
            return ""
        if self.kind == "diffusion":
            return (
                f"This ComfyUI does not recognise {self.name}. Update ComfyUI, or use the model's single-file release."
            )
        return (
            f"This ComfyUI does not find or recognise {self.name} as a {KIND_NAMES[self.kind]}. Save it as a file of "
            "its own, or update ComfyUI."
        )

    @property
    def doubt(self) -> str:
        if cause := self.outcome.unchecked or self._as_stored.unchecked:
            return f"{self.name} could not be checked without its data ({cause}). Only loading it will tell."
        halves = " or ".join(self.outcome.absent_halves)
        return halves and f"{self.name} has no {halves}, so that half of it gives noise."

    @cached_property
    def ruined_layers(self) -> list[Layer]:
        """The quantized layers that would make the host load something else than their values."""
        layers = self._quantized_layers
        if not (self.outcome.is_whole and self._is_ruined(self._as_stored)):
            return []
        alike: dict[tuple[int, str], list[Layer]] = defaultdict(list)
        for position, key in layers:
            alike[position, _without_numbers(key)].append((position, key))
        blamed = (group for group in alike.values() if self._is_ruined(self._attempt(group)))
        return [layer for group in blamed for layer in group] or layers

    @property
    def ruin(self) -> str:
        if not self.ruined_layers:
            return ""
        globs = globs_of(key for _, key in self.ruined_layers)
        return (
            f"ComfyUI would load {self.name} wrongly, since it cannot take these layers in their format: "
            f"{some([key for _, key in self.ruined_layers])}. Quantize the unquantized model with "
            f"`{', '.join(f'!{glob}' for glob in globs)}` in `keys`, or use Cast with `dequantize`."
        )

    def require(self, report: Report) -> None:
        """Raise for a fault and warn of a doubt, for a model that goes straight into the host."""
        if problem := self.fault or self.ruin:
            raise WeightloomError(problem)
        if self.doubt:
            report.warn(self.doubt)

    @property
    def _absent_encoders(self) -> list[str]:
        """The missing text encoder of a checkpoint that needs two, as SDXL and Flux do. Any more are alternatives."""
        anatomy = self.files[0].anatomy
        wanted = [id for it in anatomy.of_kind("diffusion")[:1] if self.kind == "text" for id in it.family.encoders]
        present = [it.family for it in anatomy.of_kind("text")]
        absent = [BY_ID[id] for id in wanted if BY_ID[id] not in present]
        has_room = len(wanted) == 2 and not any(it.family.id == "sd" for it in anatomy.components)
        return [it.name for it in absent] if has_room and len(present) == len(absent) == 1 else []

    @cached_property
    def _quantized_layers(self) -> list[Layer]:
        return [
            (position, key)
            for position, file in enumerate(self.files)
            for key, tensor in file.tensors.items()
            if isinstance(tensor, QuantizedTensor)
            and not isinstance(tensor, BlockTensor)
            and (len(file.anatomy.components) == 1 or file.anatomy.component_of[key].kind == self.kind)
        ]

    @cached_property
    def _as_stored(self) -> Outcome:
        return self._attempt(self._quantized_layers) if self._quantized_layers else self.outcome

    def _is_ruined(self, outcome: Outcome) -> bool:
        is_other_model = (outcome.taken_for, outcome.settings) != (self.outcome.taken_for, self.outcome.settings)
        return is_other_model or bool(outcome.error or outcome.misshapen or outcome.drops_scales)

    def _attempt(self, layers: Collection[Layer]) -> Outcome:
        keys = [{key for at, key in layers if at == position} for position in range(len(self.files))]
        pairs = list(zip(self.files, keys, strict=True))
        return attempt(self.trial, lambda: [stand_ins(file, own, self.quant_layout) for file, own in pairs])


def checks_for(state_dict: StateDict, quant_layout: str = "auto") -> list[Check]:
    """The checks that match how the stock loader for its content would open the saved file."""
    anatomy, metadata = state_dict.anatomy, state_dict.metadata
    trials: dict[str, Trial] = {}
    if anatomy.of_kind("diffusion"):
        trials = {
            "diffusion": partial(try_diffusion_model, metadata),
            "text": partial(try_text_in_checkpoint, metadata),
            "vae": partial(try_vae_in_checkpoint, metadata),
        }
        if not any(part.family.is_known for part in anatomy.of_kind("text")):  # such as SVD's image encoder
            del trials["text"]
    elif len(anatomy.components) == 1:
        clip_type = anatomy.components[0].family.clip_type
        trials = {"vae": partial(try_vae, metadata)}
        if clip_type:
            trials["text"] = partial(try_text_encoders, clip_type)
    return [Check(kind, [state_dict], trial, quant_layout) for kind, trial in trials.items() if anatomy.of_kind(kind)]


def verdict(state_dict: StateDict, quant_layout: str = "auto", stops: bool = False) -> Report:
    """Report how ComfyUI would load the file. With `stops`, raise if this graph's Quantize would ruin it."""
    report = Report()
    if unread := unreadable_layers(state_dict, quant_layout):
        if stops and quant_layout == "auto" and fits_legacy(state_dict) and not unreadable_layers(state_dict, "legacy"):
            raise WeightloomError(
                "This ComfyUI would load the file without its scales, and make noise. Set `quant_layout` to `legacy`, "
                "or to `tagged` if the file is for a newer ComfyUI. Nothing was written."
            )
        layers = [state_dict.tensors[key] for key in unread]
        report.warn(
            f"This ComfyUI cannot load {some(dict.fromkeys(it.encoding for it in layers))} as it is stored here, and "
            f"may make noise with no error. {remedy_for(layers[0])}"
        )
        return report
    checks = checks_for(state_dict, quant_layout)
    if stops and state_dict.newly_quantized:
        for check in checks:
            if any(key in state_dict.newly_quantized for _, key in check.ruined_layers):
                raise WeightloomError(f"{check.ruin} Nothing was written.")
    if comfy_warnings(state_dict):  # those say why already
        return report
    for check in checks:
        if problem := check.fault or check.ruin or check.doubt or ignored_layers(check):
            report.warn(problem)
        if check.kind == "diffusion" and not check.outcome.is_whole:
            break  # it tells the host what the other parts are
    if checks and not report.warnings:
        kinds = {check.kind for check in checks}
        absent = [
            f"no {KIND_NAMES[kind]}" for kind in KIND_NAMES if len(kinds) == 2 and not state_dict.anatomy.of_kind(kind)
        ]
        report.add("Verdict", f"ComfyUI loads this as {', with '.join([*map(check_text, checks), *absent])}")
    return report


def unreadable_layers(state_dict: StateDict, quant_layout: str = "auto") -> list[str]:
    """The quantized layers that this ComfyUI cannot load as a file would hold them."""
    has_tags = quant_layout == "tagged" or (quant_layout == "auto" and keeps_tags(state_dict))

    def can_load(layer: QuantizedTensor) -> bool:
        if layer.tag is None:
            return not layer.is_foreign
        return knows_format(layer.tag.get("format")) if READS_TAGS else is_legacy(layer.format) and not has_tags

    return [key for key, it in state_dict.tensors.items() if isinstance(it, QuantizedTensor) and not can_load(it)]


def remedy_for(unreadable: LazyTensor) -> str:
    if isinstance(unreadable, QuantizedTensor) and not unreadable.decode:
        return "Use the pack that it was made for, or start from the unquantized model."
    update = "" if unreadable.is_foreign else " Or update ComfyUI."
    return f"Quantize it to fp8_e4m3fn_scaled, or Cast it with `dequantize`.{update}"


def ignored_layers(check: Check) -> str:
    """A warning if the host ignores layers, as when an old version takes a new model for its nearest relative."""
    layers = [key for key in unused_keys(check) if key.endswith(".weight")] if check.kind == "diffusion" else []
    if len(layers) < 2:  # some releases have one to spare
        return ""
    return (
        f"ComfyUI takes {check.name} for {check.outcome.taken_for}, and ignores {counted(len(layers), 'layer')}: "
        f"{some(layers)}. If the model needs them, update ComfyUI."
    )


def check_text(check: Check) -> str:
    outcome, anatomy = check.outcome, check.files[0].anatomy
    if check.kind != "diffusion":
        families = [part.family for part in anatomy.of_kind(check.kind)]
        return " and ".join(str(it) if it.is_known else outcome.taken_for for it in families)
    depths = list(map(str, Counter(block.stack for block in anatomy.trunk).values()))
    blocks = f", {' + '.join(depths)} {'block' if depths == ['1'] else 'blocks'}" if depths else ""
    unused = unused_keys(check)
    return f"{outcome.taken_for}{blocks}" + (f" (it ignores {some(unused)})" if unused else "")


def unused_keys(check: Check) -> list[str]:
    return [key for key in check.outcome.unused if key not in check.files[0].anatomy.markers]


def globs_of(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(_without_numbers, keys)))


def _without_numbers(key: str) -> str:
    return re.sub(r"(?<=\.)[0-9]+(?=\.)", "*", key)
