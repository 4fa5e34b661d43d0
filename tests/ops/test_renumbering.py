"""Whatever pairs blocks by number, after a Prune: like blocks meet, or the user is told."""

import json

import pytest
import torch

from support import models
from support.loras import lora_of, wan_lora
from support.models import prefixed
from support.tensors import assert_same, lazy, metadata_of, read_all, refused, written
from weightloom import core

WAN, TUNED, KEEP, ENTRY = models.wan(0, depth=6), models.wan(1, depth=6), "0-1,4-5", "weightloom.kept_blocks"


def reloaded(state_dict, folder, **options):
    return core.load(core.save(state_dict, folder / "saved", **options).path)


DETOURS = {
    "none": lambda model, folder: model,
    "saved": reloaded,
    "sharded": lambda model, folder: reloaded(model, folder, shard_size="1MB"),
    "saved twice": lambda model, folder: reloaded(core.edit_metadata(reloaded(model, folder), remove=["*"]), folder),
    "renamed": lambda model, folder: reloaded(core.rename(model, replace="model.diffusion_model"), folder),
    "in a checkpoint": lambda model, folder: core.select(
        reloaded(core.combine(model, lazy(models.vae())), folder), "@diffusion"
    ),
}


@pytest.mark.parametrize("detour", DETOURS)
@pytest.mark.parametrize("kohya", [False, True])
def test_a_lora_for_the_whole_model_reaches_its_own_blocks(detour, kohya, tmp_path):
    lora = wan_lora(WAN)
    if kohya:
        lora = {
            "lora_unet_" + key.removeprefix("diffusion_model.").replace(".", "_", 2): it for key, it in lora.items()
        }
    baked = core.bake_lora(DETOURS[detour](core.prune(lazy(WAN), KEEP), tmp_path), lazy(lora))
    expected = core.to_tensors(core.prune(core.bake_lora(lazy(WAN), lazy(lora)), KEEP))
    assert_same(core.select(baked, "@diffusion"), expected)
    assert "20 modules of the dropped blocks" in str(baked.report) and not baked.report.warnings


def test_two_prunes_with_a_save_between_add_up(tmp_path):
    twice = core.prune(reloaded(core.prune(lazy(WAN), KEEP), tmp_path), "0,2-3")
    record = json.loads(metadata_of(core.save(twice, tmp_path / "x").path)[ENTRY])
    assert record == {"format": 1, "stacks": {"blocks": {"kept": [0, 4, 5], "depth": 6}}}


@pytest.mark.parametrize("detour", DETOURS)
def test_merges_and_compare_pair_blocks_by_their_original_numbers(detour, tmp_path):
    pruned = DETOURS[detour](core.prune(lazy(WAN), KEEP), tmp_path)
    merged = core.merge([pruned, lazy(TUNED)])
    expected = core.to_tensors(core.prune(core.merge([lazy(WAN), lazy(TUNED)]), KEEP))
    assert_same(core.select(merged, "@diffusion"), expected)
    for comparison in (core.compare(pruned, lazy(WAN)), core.compare(lazy(WAN), pruned)):
        assert comparison.total.largest == 0 and len(comparison.tensors) == len(expected)


def test_the_whole_model_first_lacks_partners_for_the_dropped_blocks():
    inputs = [lazy(WAN), core.prune(lazy(TUNED), KEEP)]
    with refused("blocks.2.", "is missing", "was pruned"):
        core.merge(inputs)
    found, key = core.to_tensors(core.merge(inputs, [0, 1], on_mismatch="keep_first")), "blocks.{}.ffn.0.weight".format
    assert torch.equal(found[key(2)], WAN[key(2)]) and torch.equal(found[key(5)], TUNED[key(5)])


def test_what_was_pruned_alike_meets_without_a_word(tmp_path):
    pruned, whole_lora = reloaded(core.prune(lazy(WAN), KEEP), tmp_path), lazy(wan_lora(WAN))
    for result in (
        core.bake_lora(core.prune(lazy(WAN), "0-3"), lazy(wan_lora(models.wan(depth=4)))),
        core.bake_lora(pruned, reloaded(core.extract_lora(pruned, pruned, 2), tmp_path)),
        core.bake_lora(pruned, reloaded(core.prune(whole_lora, KEEP), tmp_path)),
        core.merge([pruned, core.prune(lazy(TUNED), KEEP)]),
    ):
        assert not result.report.warnings


@pytest.mark.parametrize(
    "module", ["diffusion_model.single_blocks.{}.linear2", "transformer.single_transformer_blocks.{}.proj_out"]
)
def test_each_stack_has_its_own_numbering(module):
    flux = lazy(models.flux(double=3, single=3))
    lora = lazy(lora_of("lora", {module.format(n): (128, 640) for n in range(3)}))
    pruned = core.prune(flux, "0,2", "double_blocks")
    without_one = core.bake_lora(pruned, core.select(lora, "!single_blocks.1"))
    assert_same(core.bake_lora(pruned, core.prune(lora, "0,2")), core.to_tensors(without_one))
    assert not core.bake_lora(pruned, lora).report.warnings

    both = core.bake_lora(core.prune(pruned, "0,2", "single_blocks"), lora)
    expected = core.prune(core.prune(core.bake_lora(flux, lora), "0,2", "double_blocks"), "0,2", "single_blocks")
    assert_same(both, core.to_tensors(expected))


def test_it_follows_a_stack_through_to_comfy_keys():
    pixart = lazy(models.pixart_diffusers(depth=3, d=8))
    pruned = core.to_comfy_keys(core.prune(pixart, "0,2"))
    assert core.compare(pruned, core.to_comfy_keys(pixart)).total.largest == 0


def test_a_stack_inside_a_block():
    unet, inner = models.unet(c=8), "input_blocks.1.1.transformer_blocks"
    first = {key.removeprefix(f"{inner}.0."): it for key, it in unet.items() if key.startswith(inner)}
    unet |= prefixed(f"{inner}.1.", first) | prefixed(f"{inner}.2.", first)
    name = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_{}_attn1_to_q".format
    lora = lazy(lora_of("lora", {name(n): (8, 8) for n in range(3)}))
    expected = core.prune(core.bake_lora(lazy(unet), lora), "0,2", inner)
    assert_same(core.bake_lora(core.prune(lazy(unet), "0,2", inner), lora), core.to_tensors(expected))


def test_a_replaced_model_takes_its_record_with_it():
    checkpoint = core.combine(core.prune(lazy(WAN), KEEP), lazy(models.vae()))
    assert checkpoint.provenance.renumbered and not core.combine(checkpoint, lazy(TUNED)).provenance.renumbered


@pytest.mark.parametrize(
    "entry",
    [
        "{",
        '{"format": 3, "stacks": {}}',
        '{"format": 1, "stacks": {"blocks": []}}',
        '{"format": 1, "stacks": {"other": {"kept": [0], "depth": 2}}}',
        json.dumps({"format": 1, "stacks": {"blocks": {"kept": list(range(6)), "depth": 10**30}}}),
        *(
            json.dumps({"format": 1, "stacks": {"blocks": {"kept": kept, "depth": 9}}})
            for kept in ([], [0, 1], [5, 4, 3, 2, 1, 0], [0, 1, 2, 3, 4, "5"], [0, 1, 2, 3, 4, 99], list(range(8)))
        ),
    ],
)
def test_a_record_that_does_not_fit_is_warned_of_and_not_used(entry, tmp_path):
    loaded = core.load(written(tmp_path / "a.safetensors", WAN, {ENTRY: entry}))
    assert "list of kept blocks" in loaded.report.warnings[0] and not loaded.provenance.renumbered
    saved = core.save(loaded, tmp_path / "b").path
    assert_same(read_all(saved), WAN)
    assert ENTRY not in metadata_of(saved)


def test_the_record_follows_a_select_of_the_first_blocks(tmp_path):
    shorter = reloaded(core.select(core.prune(lazy(WAN), KEEP), "!blocks.3"), tmp_path)
    assert [record.kept for record in shorter.provenance.renumbered.values()] == [
        (0, 1, 4)
    ] and not shorter.report.warnings
