from dataclasses import replace

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, require_choice, some
from ...families.bases import BASES
from ...lora.adapters import Adapter
from ...lora.noted_scales import DIFFUSERS_ENTRY, without_notes
from ...model.anatomy.lora_bases import Reading, bases_text, likeliest_readings
from ...model.loadability import skipped_by_the_loader
from ...model.state_dict import StateDict
from .describe import ranks_text
from .files import adapters_of, as_lora
from .respelling import in_comfy_names, in_diffusers_names, in_kohya_names, is_bare
from .sums import as_factors

SPELLINGS = ("comfy", "kohya", "diffusers")
LORA_FAMILIES = ("auto", *dict.fromkeys(base.family.name for base in BASES))


def convert_lora(
    lora: StateDict, spelling: str = "comfy", family: str = "auto", *, label: str = "Convert LoRA"
) -> StateDict:
    """The same LoRA under the names that another program reads."""
    require_choice("spelling", spelling, SPELLINGS)
    require_choice("family", family, LORA_FAMILIES)
    report = Report()
    adapters = adapters_of(lora, "lora", report, for_diffusers=spelling == "diffusers")
    if spelling == "diffusers" and DIFFUSERS_ENTRY in lora.metadata:  # its alphas are in the adapters now
        lora = replace(lora, metadata=without_notes(lora.metadata))
    readings = likeliest_readings(lora.tensors, (it for it in BASES if family in ("auto", it.family.name)))
    if family != "auto" and not readings:
        raise WeightloomError(f"Most layers of {lora.name} are not those of {family}. Set `family` to `auto`.")

    def converted(reading: Reading | None, report: Report) -> list[Adapter]:
        if spelling == "diffusers":
            return _for_diffusers(lora, adapters, reading, report, label)
        return _for_comfy(adapters, reading, spelling == "kohya", report, label)

    result = converted(next(iter(readings), None), report)
    for other in {it.base.family: it for it in readings[1:]}.values():
        if [it.module for it in converted(other, Report())] != [it.module for it in result]:
            raise WeightloomError(f"{lora.name} could be for {bases_text(readings)}. Choose its `family`.")
    report.rows[:0] = [("For", bases_text(readings) or "a model that Weightloom does not know"), ("Spelling", spelling)]
    if family == "auto" and readings and not readings[0].has_its_width:
        report.warn(f"Only its names say that {lora.name} is for {readings[0].base.family.name}. Try the result.")
    report.add("Ranks", f"{ranks_text(adapters)} -> {ranks_text(result)}")
    result = [replace(it, is_peft=spelling == "diffusers") for it in result]
    converted_lora = as_lora(result, [lora], report, label, keeps_extras=spelling != "diffusers")
    if spelling != "diffusers" and (fault := skipped_by_the_loader(converted_lora)):
        report.warn(fault)
    return converted_lora


def _for_comfy(
    adapters: list[Adapter], reading: Reading | None, is_kohya: bool, report: Report, label: str
) -> list[Adapter]:
    modules = [it.module for it in adapters if it.module.text_encoder is None]
    if unknown := [it.spelled for it in modules if not (reading and it.layer in reading.places)]:
        report.warn(
            f"Only the prefix was changed for {counted(len(unknown), 'module')} that Weightloom does not know: "
            f"{some(unknown, 2)}. Bake LoRA tells whether they fit your model."
        )
    if not is_kohya:
        return in_comfy_names(adapters, reading, label)
    # kohya trains SD 1 and 2 on diffusers' network, and all else on the original one.
    is_sd = bool(reading and reading.base.family_id in ("sd", "sd2"))
    result = in_comfy_names(adapters, reading, label)
    if reading and is_sd:
        unet = [it.module.text_encoder is None and in_diffusers_names(it, reading, label) for it in adapters]
        result = [(pieces or [native])[0] for pieces, native in zip(unet, result, strict=True)]
    return [in_kohya_names(it, is_sd) for it in result]


def _for_diffusers(
    lora: StateDict, adapters: list[Adapter], reading: Reading | None, report: Report, label: str
) -> list[Adapter]:
    if reading is None or not reading.base.family.spelling:
        known = ", ".join(dict.fromkeys(it.family.name for it in BASES if it.family.spelling))
        raise WeightloomError(f"Weightloom knows diffusers' names for {known}. {lora.name} is for none of these.")
    result: list[Adapter] = []
    left_out: list[str] = []
    for adapter in adapters:
        if adapter.needs_base and adapter.parts.keys() - {"alpha"} != {"up", "down", "magnitude"}:
            raise WeightloomError(
                f"{adapter.module.spelled} of {lora.name} is {adapter.kind_name} as ComfyUI reads it, which diffusers "
                "does not. Bake it into its model, then use Extract LoRA."
            )
        is_matrix = len(adapter.shape or ()) > 1 and not is_bare(adapter)
        pieces = in_diffusers_names(adapter, reading, label) if is_matrix else []
        result += [it if it.is_plain or it.needs_base else as_factors(it, label) for it in pieces]
        if not pieces:
            left_out += adapter.keys[:1]
    if not result:
        raise WeightloomError(f"diffusers has a place for no part of {lora.name}. Choose another `spelling`.")
    if left_out:
        report.warn(
            f"Left out {counted(len(left_out), 'module')} for which a LoRA in diffusers has no place, such as biases, "
            f"norms and T5: {some(left_out, 2)}. Its pictures will differ a little."
        )
    return result
