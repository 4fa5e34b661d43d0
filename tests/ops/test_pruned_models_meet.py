"""Models of which one or both were pruned: like blocks meet, or the run stops."""

import pytest
import torch

from support import models
from support.loras import wan_lora
from support.models import prefixed
from support.tensors import assert_same, lazy, refused
from weightloom import core
from weightloom.cli.main import main

WAN, TUNED, SHALLOW = models.wan(0, depth=6), models.wan(1, depth=6), models.wan(2, depth=4)
KEY = "blocks.{}.ffn.0.weight".format
MEETINGS = {
    "merge": lambda a, b: core.merge([a, b]),
    "keep_first": lambda a, b: core.merge([a, b], on_mismatch="keep_first"),
    "blend": core.blend,
    "difference": lambda a, b: core.add_difference(a, a, b),
    "deltas": lambda a, b: core.merge_deltas(a, [b]),
    "extract": core.extract_lora,
    "compare": core.compare,
    "combine": lambda a, b: core.combine(a, b, "override_keys"),
}


@pytest.mark.parametrize("meet", MEETINGS)
def test_without_a_record_that_tells_it_stops(meet):
    for one, other, words in (
        (lazy(WAN), lazy(SHALLOW), "blocks has"),
        (core.prune(lazy(WAN), "0-1,4-5"), lazy(SHALLOW), "pruned to 0-1,4-5"),
    ):
        for pair in ((one, other), (other, one)):
            with refused(words, "nothing tells which"):
                MEETINGS[meet](*pair)


def test_the_command_line_merges_no_models_that_kept_other_blocks(tmp_path, capsys):
    paths = [str(core.save(core.prune(lazy(WAN), keep), tmp_path / keep).path) for keep in ("0-3", "1-4")]
    assert main(["merge", "--models", *paths, "--output", str(tmp_path / "out.safetensors")]) == 1
    assert "missing after pruning" in capsys.readouterr().err


def test_the_way_out_that_the_message_gives():
    pruned = core.edit_metadata(core.prune(lazy(WAN), "0-1,4-5"), remove=["weightloom.kept_blocks"])
    assert torch.equal(core.to_tensors(core.merge([lazy(SHALLOW), pruned], [0, 1]))[KEY(2)], WAN[KEY(4)])


def test_what_cannot_meet_the_wrong_block_goes_on():
    outside = core.to_tensors(core.merge([lazy(WAN), lazy(SHALLOW)], [0, 1], keys="head"))
    assert torch.equal(outside["head.modulation"], SHALLOW["head.modulation"])
    piece = core.select(lazy(TUNED), "blocks.0-1")
    for result in (
        core.merge([lazy(WAN), piece], [0, 1], keys="blocks.0-1"),
        core.combine(lazy(WAN), piece, "override_keys"),
    ):
        assert_same(result, WAN | core.to_tensors(piece))


def test_two_different_prunes_meet_in_the_blocks_that_both_kept():
    one, other = core.prune(lazy(WAN), "0,1,4"), core.prune(lazy(TUNED), "0,4,5")
    for result in (
        core.merge([one, other], [0, 1], on_mismatch="keep_first"),
        core.combine(one, other, "override_keys"),
    ):
        found = core.to_tensors(result)
        for number, expected in enumerate((TUNED[KEY(0)], WAN[KEY(1)], TUNED[KEY(4)])):
            assert torch.equal(found[KEY(number)], expected)
        assert result.provenance.renumbered == one.provenance.renumbered and KEY(3) not in found
    comparison = core.compare(one, core.prune(lazy(WAN), "0,4,5"))
    assert comparison.total.largest == 0 and KEY(2) in comparison.tensors and KEY(1) not in comparison.tensors


def test_combine_puts_blocks_where_they_came_from():
    pruned = core.prune(lazy(TUNED), "0,3,5")
    assert_same(core.combine(core.prune(lazy(WAN), "0,3,5"), lazy(TUNED), "override_keys"), core.to_tensors(pruned))
    block = {key: it for key, it in TUNED.items() if key.startswith("blocks.3.")}
    assert_same(core.combine(lazy(WAN), core.select(pruned, "blocks.1"), "override_keys"), WAN | block)
    with refused("only blocks that were pruned"):
        core.combine(core.prune(lazy(WAN), "0-1,4"), core.select(pruned, "blocks.1"), "override_keys")


def test_loras_may_cover_other_blocks_but_not_number_them_otherwise():
    whole, short = wan_lora(WAN), wan_lora(SHALLOW)
    assert_same(core.combine(lazy(whole), lazy(short), "override_keys"), whole | short)
    with refused("pruned to 0,3", "Combine first"):
        core.combine(lazy(whole), core.prune(lazy(whole), "0,3"), "override_keys")


def test_a_gguf_made_from_prefixed_keys_remembers_its_blocks(tmp_path):
    pruned = core.prune(lazy(prefixed("model.diffusion_model.", WAN)), "0,2-3")
    again = core.load(core.save(pruned, tmp_path / "a.gguf").path)
    assert not again.report.warnings and core.compare(again, lazy(WAN)).total.largest == 0
