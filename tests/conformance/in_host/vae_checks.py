from functools import cache

from files import only_family, opened, quantized, saved
from vae_cases import CASES, EXCEPTIONS
from vae_oracle import branches, load

from weightloom import core
from weightloom.core.files.saving.target import folder_for
from weightloom.host.comfy.admission import check_vae


@cache
def tensors_of(name):
    return CASES[name].build()


@cache
def case(name):
    return opened(tensors_of(name), CASES[name].metadata), load(tensors_of(name), CASES[name].metadata)


def it_is_known(name):
    vae, stock = case(name)
    assert stock.host_class == CASES[name].host_class and not stock.error
    assert only_family(vae, "vae").id != "vae" and folder_for(vae) == "vae"


def it_is_neither_quantized_nor_pruned(name):
    vae, _ = case(name)
    if vae.anatomy.learned and (result := quantized(vae, "fp8_e4m3fn_scaled")):
        assert name == "minimax_h3" and load(saved(result)).honoured == result.newly_quantized
    assert all(stack.facts.fixed_because for stack in vae.anatomy.stacks)


def the_bridge_accepts_it(name):
    vae, _ = case(name)
    assert check_vae(vae, report := core.Report()).tensors.keys() == vae.tensors.keys()
    assert [it.partition(" has no ")[2].split(",")[0] + "." for it in report.warnings] == list(CASES[name].lacks), (
        report
    )


CHECKS = (it_is_known, it_is_neither_quantized_nor_pruned, the_bridge_accepts_it)


def uncovered():
    reached = {case(name)[1].branch for name in CASES}
    return {call for line, call in branches().items() if line not in reached} - EXCEPTIONS.keys()
