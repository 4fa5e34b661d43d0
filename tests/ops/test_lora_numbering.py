"""LoRAs and pruned models: like blocks meet, or the run stops."""

import pytest
import torch

from support import models
from support.loras import lora_of, wan_lora
from support.tensors import assert_same, lazy, refused
from weightloom import core

WAN, KEEP = models.wan(0, depth=6), "0-1,4-5"
LORA = lazy(wan_lora(WAN))


def reloaded(state_dict, folder, **options):
    return core.load(core.save(state_dict, folder / "saved", **options).path)


def only(blocks):
    return core.select(LORA, ", ".join(f"blocks.{it}" for it in blocks))


@pytest.mark.parametrize("model_keeps", ["0-5", KEEP, "0,2,4-5", "1-3"])
def test_a_pruned_lora_reaches_the_blocks_that_it_was_trained_on(model_keeps, tmp_path):
    baked = core.bake_lora(core.prune(lazy(WAN), model_keeps), reloaded(core.prune(LORA, KEEP), tmp_path))
    assert_same(baked, core.to_tensors(core.prune(core.bake_lora(lazy(WAN), only([0, 1, 4, 5])), model_keeps)))
    assert not baked.report.warnings


def test_a_pruned_lora_fits_a_model_that_lost_its_record_only_at_that_depth(tmp_path):
    lora, pruned = core.prune(LORA, KEEP), core.prune(lazy(WAN), KEEP)
    assert_same(core.bake_lora(lazy(core.to_tensors(pruned)), lora), core.to_tensors(core.bake_lora(pruned, lora)))
    with refused("which numbering"):
        core.bake_lora(lazy(models.wan(depth=5)), lora)


def test_a_lora_that_could_go_by_either_numbering_stops_until_the_user_says():
    pruned, lora = core.prune(lazy(WAN), KEEP), only(range(4))
    with refused(f"pruned to {KEEP}", "bake first", "allow_unmatched"):
        core.bake_lora(pruned, lora)
    as_numbered = core.to_tensors(core.bake_lora(lazy(core.to_tensors(pruned)), lora))
    assert_same(core.bake_lora(pruned, lora, allow_unmatched=True), as_numbered)
    assert not core.bake_lora(pruned, only([0, 1])).report.warnings


def test_a_lora_made_on_a_pruned_model_fits_only_that(tmp_path):
    pruned = core.prune(lazy(WAN), KEEP)
    tuned = core.bake_lora(pruned, core.prune(LORA, KEEP))
    lora = reloaded(core.extract_lora(tuned, pruned, 3, "blocks.0-2", dtype="fp32"), tmp_path)
    key = "blocks.2.ffn.0.weight"
    torch.testing.assert_close(
        *(core.to_tensors(core.cast(it, "fp32"))[key] for it in (core.bake_lora(pruned, lora), tuned))
    )
    for other in (lazy(WAN), core.prune(lazy(WAN), "0,2,4-5")):
        with refused(f"a model pruned to {KEEP}"):
            core.bake_lora(other, lora, allow_unmatched=True)


def test_loras_that_were_pruned_differently_do_not_meet():
    pruned, text = core.prune(LORA, KEEP), lazy(lora_of("lora", {"lora_te_encoder_block_0_a": (4, 4)}))
    for other in (
        LORA,
        core.prune(LORA, "0,2,4-5"),
        core.convert_lora(core.prune(LORA, "0,2,4-5"), "diffusers", "Wan"),
    ):
        for use in (core.merge_loras, lambda it: core.compare(*it)):
            with refused("unlike blocks", "same `keep`"):
                use([pruned, other])
    for other in (pruned, text, only([0, 1])):
        assert core.merge_loras([other, pruned]).provenance.renumbered == pruned.provenance.renumbered
