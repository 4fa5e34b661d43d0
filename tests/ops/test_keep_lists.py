"""One Prune for several stacks."""

import pytest

from support import models
from support.loras import lora_of
from support.tensors import assert_same, lazy, refused
from weightloom import core
from weightloom.core.ops.pruning.strips import strips

FLUX = models.flux(double=3, single=4)
NEW_NUMBERS = {"double_blocks": {0: 0, 2: 1}, "single_blocks": {1: 0, 2: 1, 3: 2}}


@pytest.mark.parametrize(
    ("keep", "stack"),
    [
        ("double_blocks: 0,2\nsingle_blocks: 1-3", ""),
        ("single_blocks : 1 - 3; double_blocks:0, 2", "anything"),
        ("\r\n double_blocks\uff1a 0,\r\n2\r\n\r\nmodel.diffusion_model.single_blocks: 1-3,\r\n", ""),
        ("0,2\nsingle_blocks: 1-3", "double_blocks"),
    ],
)
def test_each_line_is_for_its_stack(keep, stack):
    expected = {}
    for key, tensor in FLUX.items():
        name, number, *rest = key.split(".")
        if name not in NEW_NUMBERS:
            expected[key] = tensor
        elif int(number) in NEW_NUMBERS[name]:
            expected[".".join([name, str(NEW_NUMBERS[name][int(number)]), *rest])] = tensor
    assert_same(core.prune(lazy(FLUX), keep, stack), expected)
    assert strips(lazy(FLUX), keep, stack, None, "")["stands_for"] == keep


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        ("double_blocks: 0\ndouble_blocks: 2", "two lists for double_blocks"),
        ("double_blocks: 0\nsingle_blocks:", "`keep` is empty"),
        ("double_block: 0", "no stack `double_block`"),
        ("0,1\nsingle_blocks: 0", "several stacks"),
        ("double_blocks: 0-3", "is numbered 0-2"),
        ("0:2", "names no stack"),
    ],
)
def test_a_line_that_cannot_be_followed_stops(keep, words):
    with refused(words):
        core.prune(lazy(FLUX), keep)
    assert strips(lazy(FLUX), keep, "", None, "")["stands_for"] is None


def test_vace_is_judged_once_both_stacks_are_pruned():
    pruned = core.prune(lazy(models.wan(depth=6, vace=3)), "blocks: 0-3\nvace_blocks: 0-1")
    assert not any("cannot pair" in warning for warning in pruned.report.warnings)


def test_a_lora_takes_the_same_lines_and_may_lack_a_stack():
    keep = "double_blocks: 0,2\nsingle_blocks: 1-3"
    lora = lazy(lora_of("lora", {f"lora_unet_single_blocks_{n}_linear2": (128, 640) for n in range(4)}))
    pruned = core.prune(lora, keep)
    assert "no double_blocks" in pruned.report.warnings[0]
    expected = core.to_tensors(core.prune(core.bake_lora(lazy(FLUX), lora), keep))
    assert_same(core.bake_lora(core.prune(lazy(FLUX), keep), pruned), expected)
