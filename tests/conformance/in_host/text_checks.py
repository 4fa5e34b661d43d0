from functools import cache

import comfy.sd
from files import FORMATS, only_family, opened, quantized, saved
from text_cases import CASES
from text_oracle import load

from weightloom import core
from weightloom.core.files.saving.target import folder_for
from weightloom.host.comfy.admission import check_clip
from weightloom.host.comfy.trials.verdict import verdict


@cache
def case(name):
    return opened(CASES[name].build())


def it_is_known(name):
    assert only_family(case(name), "text").id not in ("clip", "t5", "language_model")
    assert folder_for(case(name)) == "clip" and not core.inspect(case(name)).warnings


def the_host_honours_every_scale(name):
    """Beside partners that are not quantized, in the first use and the last."""
    uses = CASES[name].loads
    for format, (clip_type, others) in zip(FORMATS, uses[:1] + uses[-1:], strict=False):
        if result := quantized(case(name), format):
            found = load([saved(it) for it in (result, *map(case, others))], clip_type)
            assert not (found.error or found.misshapen), (format, found.error, found.misshapen)
            wanted = result.newly_quantized - set(found.unexpected)
            assert found.honoured[0] == wanted, (format, found.honoured[0] ^ wanted)


def a_pruned_one_is_warned_of(name):
    """It is not refused, since transformers loads it."""
    for stack in [it for it in case(name).anatomy.stacks if it.depth > 1][:1]:
        assert "will load this one wrongly" in str(core.prune(case(name), list(stack.blocks)[:-1], stack.name).report)


def the_bridge_and_the_verdict_accept_it(name):
    for clip_type, others in CASES[name].loads[:1]:
        files, report = [quantized(case(name), FORMATS[0]) or case(name), *map(case, others)], core.Report()
        try:
            check_clip(files, clip_type.lower(), report)
            report.extend(verdict(case(name)))
            assert not report.warnings, report.warnings
        except (core.WeightloomError, AssertionError):
            if not load(list(map(saved, files)), clip_type).tokenizer_absent:  # then the stock loader fails as well
                raise


CHECKS = (it_is_known, the_host_honours_every_scale, a_pruned_one_is_warned_of, the_bridge_and_the_verdict_accept_it)


def uncovered():
    return {kind.name for kind in comfy.sd.TEModel} - {it.host_kind for it in CASES.values()}
