import math
from dataclasses import replace

import torch

from ...basics.errors import WeightloomError
from ...basics.wording import counted, require_choice, some
from ...engine import Progress, Step, run_steps
from ...lora.adapters import Adapter, spell_lora
from ...lora.naming import lora_modules
from ...lora.targets import Target
from ...model.anatomy.lora_names import ModuleName
from ...model.dtypes import BY_NAME, DType
from ...model.provenance import Provenance
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor
from ...steps.devices import choose_device
from ...steps.functions import Chunked
from ...steps.pieces import part_of
from ...steps.sums import difference
from ..merging.lineup import Lineup
from . import svd
from .captured import Unfactored

LORA_DTYPES = ("fp16", "bf16", "fp32")
_FIRST_VALUES = 4096


def extract_lora(
    tuned: StateDict,
    base: StateDict,
    rank: int = 32,
    keys: str = "",
    diffs: bool = True,
    dtype: str = "fp16",
    device: str = "auto",
    *,
    label: str = "Extract LoRA",
    skip_unchanged: bool = False,
    progress: Progress | None = None,
) -> StateDict:
    """A LoRA of `tuned - base`. With `diffs`, biases and norms go in whole. The sink reports the share captured.

    With `skip_unchanged`, it reads both models at once, to leave out the layers in which they agree.
    """
    require_choice("dtype", dtype, LORA_DTYPES)
    if rank < 1:
        raise WeightloomError(f"`rank` is {rank}. It must be 1 or more.")
    lineup = Lineup({"tuned": tuned, "base": base}, keys, None, label)
    where = choose_device(device)
    pairs = {key: (tuned.tensors[key], others[0]) for key, others in lineup.partners().items()}
    deltas = {
        key: difference(new.values, old.values, label)
        for key, (new, old) in pairs.items()
        if old is not None and old.numel == new.numel
    }
    unchanged: set[str] = set()
    if skip_unchanged:
        suspects = {key: delta for key, delta in deltas.items() if pairs[key][0] is not pairs[key][1]}
        unchanged = deltas.keys() - _differing(suspects, progress)
        if deltas and len(unchanged) == len(deltas):
            raise WeightloomError(f"{tuned.name} and {base.name} do not differ in any selected layer. Check the wires.")
    for component in tuned.anatomy.of_kind("diffusion"):
        is_unet = any(component.bare(key).startswith("down_blocks.") for key in component.keys)
        if component.family.is_convertible and not is_unet:  # the loader knows a UNet's modules under both spellings
            raise WeightloomError(f"{tuned.name} is {component.family}. Put To Comfy Keys after both models.")
    adapters: list[Adapter] = []
    whole: list[str] = []
    covered: dict[str, str] = {}  # each weight, with a key that the LoRA has for it
    for name, target in lora_modules(tuned):
        if target.key not in deltas or target.key in unchanged:
            continue
        delta = part_of(deltas[target.key], *target.span)
        if target.key in tuned.anatomy.matrices or (len(target.shape) > 2 and target.key.endswith(".weight")):
            parts = _factors(delta, target, rank, BY_NAME[dtype], where, label)
        elif diffs and (len(target.shape) < 2 or not target.key.endswith(".weight")):
            parts = {"diff": PlainTensor(target.shape, BY_NAME[dtype], delta, is_rounded=False)}
        else:
            continue
        adapters.append(Adapter(ModuleName.of(name), parts, target.is_bias))
        covered[target.key] = next(iter(spell_lora(adapters[-1:])))
        if "diff" in parts:
            whole.append(target.key)
    if not adapters:
        raise WeightloomError(f"No selected tensor of {tuned.name} is one that a LoRA can change. Change `keys`.")

    report = lineup.report
    factored = sum(adapter.is_plain for adapter in adapters)
    report.add("Factored", f"{counted(factored, 'layer')} at rank {rank}")
    report.add("Whole diffs", counted(len(adapters) - factored, "tensor"))
    if unchanged:
        report.add("Unchanged", f"{counted(len(unchanged), 'tensor')}, which the LoRA does not need")
    if left_out := [key for key in lineup.keys if key not in covered and key not in unchanged]:
        report.add("Left out", some(left_out, 2))
    if skipped := _never_patched(tuned, whole):
        report.warn(
            f"ComfyUI's LoRA loader skips {counted(len(skipped), 'tensor')} of this LoRA, such as {some(skipped, 2)}. "
            "Bake LoRA applies them too."
        )
    if lost := [key for key in (*skipped, *left_out) if key in deltas]:
        arriving = [deltas[key] for key in whole if key not in skipped]
        adapters[0] = _counting(adapters[0], Unfactored(arriving, [deltas[key] for key in lost], label))
    provenance = Provenance(f"the result of {label}").joined(tuned.provenance, base.provenance)
    return StateDict(spell_lora(adapters), provenance=provenance, report=report).numbered_as({tuned: covered})


def _never_patched(model: StateDict, keys: list[str]) -> list[str]:
    """The keys that ComfyUI does not patch, since their module's children have weights, as with Wan's `modulation`."""
    modules = {key.rpartition(".")[0] for key in model.anatomy.learned}
    parents = {module.rsplit(".", up)[0] for module in modules for up in range(1, module.count(".") + 1)} | {""}
    return [key for key in keys if key.rpartition(".")[0] in parents]


def _counting(adapter: Adapter, tally: Step) -> Adapter:
    """Make the adapter depend on `tally`, since a step runs only if an output needs it."""
    name, part = next(iter(adapter.parts.items()))
    assert isinstance(part, PlainTensor)
    data = Chunked(lambda values, _: values, [part.data], tally.origin, [tally])
    return replace(adapter, parts={**adapter.parts, name: replace(part, data=data)})


def _factors(
    delta: Step, target: Target, rank: int, dtype: DType, device: torch.device, label: str
) -> dict[str, LazyTensor]:
    shape = target.shape
    rank = min(rank, shape[0], math.prod(shape[1:]))
    return svd.truncated(
        lambda it: svd.of_matrix(it.view(shape[0], -1), rank, target.key), [delta], shape, rank, dtype, label, device
    )


def _differing(deltas: dict[str, Step], progress: Progress | None) -> set[str]:
    """The keys whose delta is not zero. Most show that in their first values, so only the rest are read whole."""
    found: set[str] = set()

    def note(key: str, start: int, chunk: torch.Tensor) -> None:
        if chunk.any():
            found.add(key)

    run_steps({key: part_of(it, 0, min(it.numel, _FIRST_VALUES)) for key, it in deltas.items()}, note)
    run_steps({key: it for key, it in deltas.items() if key not in found and it.numel > _FIRST_VALUES}, note, progress)
    return found
