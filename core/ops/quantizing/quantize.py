from collections import Counter
from dataclasses import dataclass, field

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, require_choice, some
from ...files.containers import container_holding, container_of
from ...model.dtypes import DType
from ...model.loadability import comfy_warnings
from ...model.profile import OLDER_PROFILE, Profile
from ...model.state_dict import StateDict
from ...model.tensor import BlockTensor, LazyTensor, PlainTensor, QuantizedTensor
from ...quant import FORMAT_CHOICES, Format, format_name
from ...steps.rounding import ROUNDINGS, Rounding
from ..cast import report_size, rounded
from .layers import decodable, formats_of, quantizable, sketches_to_use, warn_if_rounded_twice, widened_leftovers
from .like import Layers, format_like, has_layout_of, own_release, partners_in, sources_of, spelled_like
from .matmul import Matmul, report_fast_layers


@dataclass
class _Plan:
    """What each selected tensor becomes."""

    formats: dict[str, Format]
    patterns: Layers = field(default_factory=dict)  # the layers of a release that these are to be like
    dtypes: dict[str, DType] = field(default_factory=dict)  # of the tensors that stay plain


def quantize(
    state_dict: StateDict,
    format: str = "fp8_e4m3fn_scaled",
    keys: str = "",
    rounding: str = "auto",
    profile: Profile | None = None,
    matmul: str = "auto",
    like: StateDict | None = None,
    *,
    label: str = "Quantize",
) -> StateDict:
    """Store linear layers as codes with scales. Only weights that ComfyUI would decode are touched.

    With `like`, each tensor gets the type or format that it has in that model, and `format` is not used.
    """
    format = format_name(format)
    require_choice("format", format, FORMAT_CHOICES)
    require_choice("rounding", rounding, ROUNDINGS)
    report = Report()
    plan = _plan_like(like, state_dict, keys, report) if like else _plan(state_dict, format, keys, report)
    uses_importance = any(it.uses_importance for it in plan.formats.values())
    if profile and not (uses_importance or matmul == "fast" or (profile.sketches and rounding == "auto")):
        remedy = "set `rounding` to `auto`" if profile.sketches else f"it is an older one, so {OLDER_PROFILE}"
        report.warn(f"`profile` is not used: {remedy}.")
        profile = None
    if profile:
        profile.check(state_dict)
    products = Matmul(state_dict, matmul, profile, sources_of(state_dict) | dict(plan.patterns))

    tensors = dict(state_dict.tensors)
    changed = [key for key, it in plan.formats.items() if not _has_format(tensors[key], it, plan.patterns.get(key))]
    warn_if_rounded_twice([tensors[key] for key in changed], report)
    matrices = [key for key in changed if key in state_dict.anatomy.matrices]
    energies = profile.input_energies(state_dict, matrices, report) if profile and uses_importance else {}
    sketches = sketches_to_use(profile, state_dict, changed, rounding, report)
    if energies or sketches:
        report.add("Rounded by" if sketches else "Scales by", "what your prompts use, from the profile")
    elif profile and not changed and matmul != "fast":
        report.warn("`profile` is not used, since the layers are in this format already. Start from the 16-bit model.")
    for key in changed:
        how = Rounding(rounding, key, label)
        tensors[key] = plan.formats[key].quantize(tensors[key], how, energies.get(key), sketches.get(key))
    for key in plan.formats:
        if isinstance(layer := tensors[key], QuantizedTensor):
            tensors[key] = products.applied(key, spelled_like(layer, plan.patterns.get(key, layer)))
    products.check([tensors[key] for key in plan.formats], report)
    report_fast_layers({key: tensors[key] for key in plan.formats}, report)
    for key, dtype in plan.dtypes.items():
        tensors[key] = rounded(tensors[key], dtype, Rounding(rounding, key, label))
    if plan.formats and not keys.strip():
        one_format = next(iter(plan.formats.values()))
        tensors |= widened_leftovers(state_dict, tensors, list(plan.formats), one_format, label, report)

    result = state_dict.edited(report, profile, like, tensors=tensors, after="Quantize")
    goal = f"like {like.name}" if like else f"to {format}"
    copied = [key for key, tensor in tensors.items() if tensor is state_dict.tensors[key]]
    already = len(plan.formats.keys() & set(copied))
    report.rows[:0] = [
        ("Quantized", f"{counted(len(changed), 'layer')} {goal}"),
        (
            "Copied",
            counted(len(copied), "tensor")
            + (f", {already:,} of them already {'so' if like else format}" if already else ""),
        ),
        ("Needs", container_of(result).loader.needs(result)),
    ]
    counts = Counter(it.name for it in plan.formats.values())
    if like or counts.keys() - {format}:
        counts.update(it.name for it in plan.dtypes.values())
        report.add("Types", ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "unchanged")
    report_size(report, state_dict, result)
    report.warnings += comfy_warnings(result)
    return result


def _plan(state_dict: StateDict, name: str, keys: str, report: Report) -> _Plan:
    choice = FORMAT_CHOICES[name]
    loader = container_holding(choice.base).loader
    layers = quantizable(state_dict, keys, loader, report)
    release = {} if keys.strip() else own_release(state_dict, layers, choice)
    if not release:
        return _Plan(formats_of(state_dict, layers, name, report))

    if spared := [key for key in layers if key not in release]:
        report.add(
            "As in its source",
            f"{counted(len(spared), 'layer')} left unquantized: {some(spared, 2)}. `keys` can select them",
        )
    # What is coarser than the chosen format gets that: fp8 must not leave nvfp4 behind, which fewer loaders read.
    chosen_bits = max((_code_bits(it) for it in release.values() if it.format == name), default=0)
    formats = {}
    for key, source in release.items():
        format = format_like(source)
        is_coarser = not isinstance(source, BlockTensor) and _code_bits(source) < chosen_bits
        if is_coarser or (format is None and state_dict.tensors[key] is not source):
            format = choice.base.for_layer(state_dict, key)
        if format and loader.decodes(state_dict, key):
            formats[key] = format
    plain = {key: it for key in spared if isinstance(it := state_dict.tensors[key], PlainTensor)}
    return _Plan(formats, release, {key: it.dtype for key, it in plain.items() if it.has_grown})


def _code_bits(layer: QuantizedTensor) -> float:
    return 8 * layer.codes.nbytes / max(layer.numel, 1)


def _plan_like(like: StateDict, state_dict: StateDict, keys: str, report: Report) -> _Plan:
    partners = partners_in(like, state_dict, keys, report)
    patterns = {key: it for key, it in partners.items() if isinstance(it, QuantizedTensor)}
    formats = {}
    for key in decodable(state_dict, list(patterns), container_of(like).loader, report) if patterns else []:
        if not (format := format_like(patterns[key])):
            raise WeightloomError(
                f"{key} is {patterns[key].format} in {like.name}, which Weightloom cannot write. Wire another release "
                "into `like`, or leave such layers out with `!` in `keys`."
            )
        formats[key] = format
    dtypes = {
        key: it.dtype
        for key, it in partners.items()
        if isinstance(it, PlainTensor) and it.dtype.is_real and not _has_dtype(state_dict.tensors[key], it.dtype)
    }
    return _Plan(formats, patterns, dtypes)


def _has_format(tensor: LazyTensor, format: Format, pattern: QuantizedTensor | None) -> bool:
    if tensor.encoding != format.name or tensor.is_foreign:
        return False
    return pattern is None or pattern.is_foreign or has_layout_of(tensor, pattern)


def _has_dtype(tensor: LazyTensor, dtype: DType) -> bool:
    return isinstance(tensor, PlainTensor) and tensor.dtype is dtype and tensor.is_rounded
