"""Quantizing to a size: measure what each format would cost each layer, then spend the bytes where they help most."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, parse_size, require_choice, size_text
from ..engine import Progress, estimate_memory
from ..model.loadability import comfy_warnings
from ..model.profile import Profile
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, QuantizedTensor
from ..ops.cast import report_size
from ..ops.file_size import metadata_bytes, recipe_room
from ..ops.quantizing.layers import quantizable, sketches_to_use, warn_if_rounded_twice, widened_leftovers
from ..ops.quantizing.like import sources_of
from ..ops.quantizing.matmul import Matmul, report_fast_layers
from ..steps.rounding import ROUNDINGS, Rounding
from .losses import losses_of, measure
from .options import Menu, Option

DEFAULT_FORMATS = ("int8_rotated", "nvfp4")


def quantize_to_budget(
    state_dict: StateDict,
    budget: str,
    profile: Profile | None = None,
    formats: Sequence[str] = DEFAULT_FORMATS,
    keys: str = "",
    rounding: str = "auto",
    matmul: str = "auto",
    *,
    added_bytes: int = 0,
    label: str = "Quantize to Budget",
    progress: Progress | None = None,
    workers: int | None = None,
    dry_run: bool = False,
) -> StateDict:
    """Give each layer the format that loses least for the bytes. It reads the layers once, and keeps only figures.

    `added_bytes` are kept free for what will join the file's metadata, on top of the usual share for a recipe.
    """
    report = Report()
    limit = parse_size(budget.strip().removeprefix("fit "), "`budget`")
    if isinstance(formats, str):
        formats = formats.replace(",", " ").split()
    products = Matmul(state_dict, matmul, profile, sources_of(state_dict))
    menu = Menu(state_dict, formats, products)
    require_choice("rounding", rounding, ROUNDINGS)
    if profile:
        profile.check(state_dict)
    layers = quantizable(state_dict, keys, menu.container.loader, report)
    matrices = [key for key in layers if key in state_dict.anatomy.matrices]
    energies = profile.input_energies(state_dict, matrices, report) if profile else {}
    carrying = sketches_to_use(profile, state_dict, layers, rounding, report)
    options = {
        key: menu.options(key, Rounding(rounding, key, label), energies.get(key), carrying.get(key)) for key in layers
    }
    others = {key: tensor for key, tensor in state_dict.tensors.items() if key not in options}
    if not keys.strip():
        others |= widened_leftovers(state_dict, others, layers, menu.formats[0], label, report)
    reserved = recipe_room(state_dict.nbytes // 20)  # also in the tightest budget
    fixed = reserved + added_bytes + metadata_bytes(state_dict)
    fixed += sum(menu.file_bytes(key, tensor) for key, tensor in others.items())
    if (least := fixed + sum(choices[0].nbytes for choices in options.values())) > limit:
        raise WeightloomError(
            f"{state_dict.name} cannot fit {size_text(limit)}: with {', '.join(formats)} the least is "
            f"{size_text(least)} ({least:,} bytes). Raise `budget`, add a smaller format, widen `keys`, or Prune first."
        )
    products.check([option.tensor for choices in options.values() for option in choices], report)
    measured = profile.measured_inputs(state_dict) if profile else {}
    losses = losses_of(options, energies, measured, profile.sketches_for(state_dict) if profile else {})
    if dry_run:
        report.add("Memory", f"about {size_text(estimate_memory(losses, workers))} while it measures")
        report.warn("Nothing was measured: the real choice of formats will differ, at about this size.")
    else:
        measure(losses, bool(energies), progress, workers)
    spare = limit - least - max(recipe_room(limit) - reserved, 0)
    chosen = _spend(options, max(spare, 0))

    counts = Counter(tensor.encoding for tensor in chosen.values())
    report.rows[:0] = [(encoding, counted(count, "layer")) for encoding, count in counts.most_common()]
    report.add("Chosen by", "output error, from the profile" if profile and profile.energy else "weight error alone")
    report_fast_layers(chosen, report)
    width = max(map(len, chosen))
    report.detail = [f"{key:<{width}}  {tensor.encoding}" for key, tensor in chosen.items()]
    tensors = {**state_dict.tensors, **others, **chosen}
    result = state_dict.edited(report, profile, tensors=tensors, after="Quantize to Budget")
    if any(isinstance(it, QuantizedTensor) for it in chosen.values()):
        report.add("Needs", menu.container.loader.needs(result))
    report_size(report, state_dict, result)
    before = state_dict.tensors
    quantized = (key for key, it in chosen.items() if isinstance(it, QuantizedTensor) and it is not before[key])
    warn_if_rounded_twice([before[key] for key in quantized], report)
    if result.nbytes > state_dict.nbytes:
        report.warn(
            f"{state_dict.name} grows and gains nothing, since it is quantized already in a format that this kind of "
            "file cannot hold. Use it as it is, or start from the unquantized model."
        )
    report.warnings += comfy_warnings(result)
    return result


def _spend(options: Mapping[str, list[Option]], spare: int) -> dict[str, LazyTensor]:
    """From the smallest of everything, keep taking the upgrade that saves most loss per byte and still fits."""
    chosen = {key: choices[0] for key, choices in options.items()}
    offers: list[tuple[float, str, int, int]] = []

    def offer(key: str) -> None:
        now = chosen[key]
        for index, better in enumerate(options[key]):
            if better is not now and better.nbytes >= now.nbytes and better.loss <= now.loss:
                gain = (now.loss - better.loss) / max(better.nbytes - now.nbytes, 1)
                if gain or better.nbytes > now.nbytes:
                    heapq.heappush(offers, (-gain, key, index, id(now)))

    for key in options:
        offer(key)
    while offers:
        _, key, index, made_from = heapq.heappop(offers)
        cost = options[key][index].nbytes - chosen[key].nbytes
        if made_from == id(chosen[key]) and cost <= spare:
            chosen[key], spare = options[key][index], spare - cost
            offer(key)
    return {key: option.tensor for key, option in chosen.items()}
