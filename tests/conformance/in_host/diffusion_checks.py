import re
from functools import lru_cache

import comfy.supported_models
from diffusion_cases import CASES, EXCEPTIONS
from diffusion_cases.case import blank
from diffusion_oracle import load
from files import FORMATS, only_family, opened, quantized, saved
from lora_names import misplaced_in_diffusion_model
from names import BASES, name_of
from shallow import ONLY_TO_KNOWN_DEPTHS, shallow

from weightloom import core
from weightloom.core.files.saving.target import folder_for
from weightloom.host.comfy.admission import check_model

# ComfyUI rebuilds these as it loads: PixelDiT's interleaved modulation, and SAM 3's tracker. Bake calls them unmatched.
BEYOND_OUR_LORAS = re.compile(r"pixel_blocks\.\d+\.adaLN_modulation_m|tracker\.")


@lru_cache(1)
def case(name):
    tensors = CASES[name].build()
    return opened(tensors, CASES[name].metadata), load(tensors, CASES[name].metadata)


@lru_cache(1)
def few_blocks(name):
    model, stock = case(name)
    small = shallow(model)
    return small, stock if small is model else loaded(small, stock)


@lru_cache(len(FORMATS))
def in_format(name, format):
    return quantized(few_blocks(name)[0], format)


def loaded(model, like):
    result = load(saved(model), dict(model.metadata))
    assert not (result.error or result.missing or result.misshapen), (result.error, result.missing, result.misshapen)
    assert (result.host_class, result.unexpected) == (like.host_class, like.unexpected), result
    return result


def it_is_known(name):
    model, stock = case(name)
    assert stock.host_class == CASES[name].host_class
    assert only_family(model, "diffusion").name == name_of(name)
    assert folder_for(model) == "diffusion_models" and not core.inspect(model).warnings


def the_host_honours_every_scale_and_detects_the_same(name):
    _, stock = few_blocks(name)
    for format in FORMATS:
        result = in_format(name, format)
        found = loaded(result, stock)
        assert found.honoured == result.newly_quantized, (format, found.honoured ^ result.newly_quantized)
        assert found.unet_config == stock.unet_config, format


def each_stack_is_pruned_whole_or_refused_by_name(name):
    model, stock = few_blocks(name)
    for stack in {re.sub(r"\d+", "N", it.name): it for it in model.anatomy.stacks if it.depth > 1}.values():
        keep = [block for position, block in enumerate(stack.blocks) if position != stack.depth // 2]
        try:
            pruned = core.prune(model, keep, stack.name)
        except core.WeightloomError as error:
            assert f"{stack.bare_name} of {name_of(name)}" in str(error), error
            continue
        if ONLY_TO_KNOWN_DEPTHS.fullmatch(stack.name):
            assert "only with the inner depths" in str(pruned.report)
        else:
            loaded(pruned, stock)


def the_bridge_accepts_it(name):
    model = in_format(name, "nvfp4")
    check_model(model, report := core.Report())
    assert [label for label, _ in report.rows] == ["Model"], report


def every_name_of_the_stock_lora_loader_reaches_the_same_rows(name):
    wrong = [it for it in misplaced_in_diffusion_model(*case(name)) if not BEYOND_OUR_LORAS.match(it[1])]
    assert not wrong, (len(wrong), wrong[:1], sorted({re.sub(r"\d+", "N", it[0]) for it in wrong})[:6])


def a_lora_for_it_is_read_without_it(name):
    """In kohya's names, which have lost their dots."""
    model, stock = case(name)
    family = model.anatomy.components[0].family
    if name not in BASES:
        return
    layers = {
        key.removesuffix(".weight"): file_key
        for key, file_key in stock.file_keys.items()
        if file_key in model.anatomy.linear
    }
    lora = {}
    for layer, key in layers.items():
        (rows, columns), module = model.tensors[key].shape, f"lora_unet_{layer.replace('.', '_')}"
        lora |= {f"{module}.lora_up.weight": blank(rows, 1), f"{module}.lora_down.weight": blank(1, columns)}
    readings = {it.base.name: it for it in opened(lora).anatomy.lora_readings}
    reading = readings[BASES[name]]
    assert reading.has_its_width and family.is_a(reading.base.family_id) and len(readings) <= 2, list(readings)
    assert {it.name for it in reading.places.values()} == layers.keys(), sorted(
        layers.keys() - {it.name for it in reading.places.values()}
    )[:9]
    assert {it.bare_name: it.depth for it in model.anatomy.stacks}.items() >= reading.base.depths.items()


def its_makers_names_convert_as_the_hosts_do(name):
    model, stock = case(name)
    if name in ("hunyuan_video_tencent", "hunyuan_video_15"):
        renamed = core.StateDict({key: model.tensors[file_key] for key, file_key in stock.file_keys.items()})
        ours, theirs = (core.to_diffusers_keys(it).tensors for it in (model, renamed))
        assert ours.keys() == theirs.keys()
        assert all(tensor.data.origin == theirs[key].data.origin for key, tensor in ours.items())


CHECKS = (
    its_makers_names_convert_as_the_hosts_do,
    every_name_of_the_stock_lora_loader_reaches_the_same_rows,
    a_lora_for_it_is_read_without_it,
    it_is_known,
    the_host_honours_every_scale_and_detects_the_same,
    each_stack_is_pruned_whole_or_refused_by_name,
    the_bridge_accepts_it,
)


def uncovered():
    covered = {it.host_class for it in CASES.values()} | EXCEPTIONS.keys()
    return {it.__name__ for it in comfy.supported_models.models} - covered
