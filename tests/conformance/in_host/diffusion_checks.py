import re
from functools import lru_cache

import comfy.supported_models
from diffusion_cases import CASES, EXCEPTIONS
from diffusion_oracle import load
from files import FORMATS, only_family, opened, quantized, saved
from names import name_of

from weightloom import core
from weightloom.core.files.saving.target import folder_for
from weightloom.host.comfy.admission import check_model

# These are pruned with a warning: some other depths, though not the one tried here, are those of a known model.
ONLY_TO_KNOWN_DEPTHS = re.compile(r"input_blocks\.\d+\.1\.transformer_blocks")


@lru_cache(1)
def case(name):
    tensors = CASES[name].build()
    return opened(tensors, CASES[name].metadata), load(tensors, CASES[name].metadata)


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
    model, stock = case(name)
    for format in FORMATS:
        result = quantized(model, format)
        found = loaded(result, stock)
        assert found.honoured == result.newly_quantized, (format, found.honoured ^ result.newly_quantized)
        assert found.unet_config == stock.unet_config, format


def each_stack_is_pruned_whole_or_refused_by_name(name):
    model, stock = case(name)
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
    model = quantized(case(name)[0], "nvfp4")
    check_model(model, report := core.Report())
    assert [label for label, _ in report.rows] == ["Model"], report


CHECKS = (
    it_is_known,
    the_host_honours_every_scale_and_detects_the_same,
    each_stack_is_pruned_whole_or_refused_by_name,
    the_bridge_accepts_it,
)


def uncovered():
    covered = {it.host_class for it in CASES.values()} | EXCEPTIONS.keys()
    return {it.__name__ for it in comfy.supported_models.models} - covered
