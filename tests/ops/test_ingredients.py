"""Merges that plain torch made, of 20 models that differ by 1%."""

import json
from functools import cache

import pytest
import torch

from support import models
from support.tensors import lazy, real_values, refused, written
from weightloom import core
from weightloom.cli.main import main

BLOCKS, SIDE = 4, 1024
KEYS = [f"blocks.{n}.{it}.weight" for n in range(BLOCKS) for it in "ab"]
torch.manual_seed(0)
NOISE = torch.randn(2 * SIDE + 400, SIDE + 400)  # windows of it are as good as independent, and cost nothing


def noise(seed, key):
    return NOISE[SIDE * (seed == 0) + 13 * KEYS.index(key) :, 3 * seed :][:SIDE, :SIDE].roll(KEYS.index(key) * 101, 0)


@cache
def weights(seed):
    """Number 0 is the base."""
    return {key: (0.02 * (noise(0, key) + 0.01 * bool(seed) * noise(seed, key))).bfloat16() for key in KEYS}


@pytest.fixture(scope="module", autouse=True)
def _forgotten():
    yield
    weights.cache_clear()


def listed(seeds=range(1, 21)):
    return [lazy(weights(seed), name=str(seed)) for seed in seeds]


def mixed(shares, format=None, extra=lambda key: 0):
    """A share is a number, or a list with one for each block."""
    tensors = {}
    for key in KEYS:
        own = {seed: it[int(key.split(".")[1])] if isinstance(it, list) else it for seed, it in shares.items()}
        tensors[key] = (sum(it * weights(seed)[key].float() for seed, it in own.items()) + extra(key)).bfloat16()
    model = lazy(tensors, name="mix")
    return core.quantize(model, format) if format else model


def said(found):
    return found.report.rows[0]


@pytest.mark.parametrize("format", [None, "fp8_e4m3fn_scaled"])
@pytest.mark.parametrize("shares", [{3: 0.62, 7: 0.38}, {1: 0.5, 2: 0.3, 9: 0.2}, {4: 1, 5: 0.7, 6: -0.7}])
def test_the_shares_of_a_merge_by_weight_or_by_difference(shares, format):
    found = core.find_ingredients(mixed(shares, format), listed())
    assert found.shares == pytest.approx({str(seed): it for seed, it in shares.items()}, abs=0.05 if format else 0.01)
    assert found.remainder_is == "rounding" and not found.blocks
    assert found.remainder == pytest.approx(0.0265 if format else 0.0015, rel=0.25)


def test_the_shares_of_a_merge_by_block():
    ramp = [0, 0.07, 0.48, 0.9]
    found = core.find_ingredients(mixed({1: ramp, 2: [1 - it for it in ramp]}), listed())
    assert [it["1"] for it in found.blocks.values()] == pytest.approx(ramp, abs=0.01)
    assert list(found.blocks) == found.report.view["shares"]["blocks"] == [f"blocks.{n}" for n in range(BLOCKS)]


def test_a_baked_lora_shows_by_its_rank():
    found = core.find_ingredients(
        mixed({3: 0.62, 7: 0.38}, None, lambda key: 1.4e-5 * noise(30, key)[:, :8] @ noise(31, key)[:8] * 2), listed()
    )
    assert said(found) == ("Made of", "62% 3, 38% 7, and a remainder of 0.42% that has rank 8, as a baked LoRA would")


@pytest.mark.parametrize("format", [None, "fp8_e4m3fn_scaled"])
@pytest.mark.parametrize("seeds", [range(1, 21), range(21), range(1, 3), [0]], ids=str)
def test_an_unrelated_fine_tune_has_no_parent(seeds, format):
    found = core.find_ingredients(mixed({50: 1}, format), listed(seeds))
    assert not found.shares and said(found)[0] == "Not found"


def test_in_four_bits_shares_are_right_or_withheld():
    """So small a model gives too few samples for shares, but enough to tell who is in it."""
    found = core.find_ingredients(mixed({3: 0.62, 7: 0.38}, "Q4_K_S"), listed())
    assert found.shares == pytest.approx({"3": 0.62, "7": 0.38}, abs=0.05) or sorted(found.undecided) == ["3", "7"]
    assert not core.find_ingredients(mixed({50: 1}, "Q4_K_S"), listed()).shares


def test_models_that_are_each_the_base_and_a_lora_are_no_parents():
    def baked(seed):
        model = mixed({0: 1}, None, lambda key: 2e-4 * noise(seed, key)[:, :4] @ noise(seed + 40, key)[:4])
        return model.with_provenance(name=str(seed))

    assert not core.find_ingredients(baked(1), [baked(3), baked(5)]).shares


def test_copies_and_quantized_copies_are_named():
    mix = mixed({3: 0.62, 7: 0.38})
    smaller = [core.quantize(mix, it).with_provenance(name=it) for it in ("fp8_e4m3fn_scaled", "Q8_0")]
    other = core.quantize(listed([5])[0], "nvfp4").with_provenance(name="another")
    twin = lazy(models.prefixed("model.diffusion_model.", real_values(listed([3])[0])), name="twin")
    found = core.find_ingredients(mix, [*listed([3, 5, 7]), *smaller, other, twin])
    assert sorted(found.quantized_copies) == ["Q8_0", "fp8_e4m3fn_scaled"]
    assert found.shares == pytest.approx({"3": 0.62, "7": 0.38}, abs=0.01) and found.stand_ins == {"3": ["twin"]}
    assert said(core.find_ingredients(twin, listed())) == ("A copy of", "3")
    assert said(core.find_ingredients(smaller[0], [*listed(), mix])) == (
        "A copy of",
        "mix, rounded to fp8_e4m3fn_scaled",
    )


def test_a_model_with_other_small_tensors_or_blocks_is_no_copy():
    one, other = (lazy(weights(1) | {"norm.bias": torch.full((8,), it)}, name=str(it)) for it in (1.0, 1.1))
    assert said(core.find_ingredients(one, [other])) == ("Much like", "1.1, but it differs in norm.bias")
    for keep in ("0-2", "1,0,2,3"):
        found = core.find_ingredients(core.prune(one, keep, as_listed=True), [one])
        assert said(found) == ("Much like", "1.0, but it differs in the number or order of its blocks")


def test_a_pruned_candidate_hides_no_block():
    pruned = core.prune(listed([1])[0], "0-1,3")
    found = core.find_ingredients(mixed({1: [1, 1, 0, 1], 2: [0, 0, 1, 0]}), [*listed([1, 2]), pruned])
    assert found.blocks["blocks.2"] == pytest.approx({"1": 0, "2": 1}, abs=0.01) and "Left out" in dict(
        found.report.rows
    )


@pytest.mark.parametrize("shares", [{1: 1}, {1: 0.7, 60: 0.3}])
def test_a_lora_that_learned_the_same_as_a_candidate_does_not_draw_the_shares(shares):
    def lora(key):
        return 3e-4 * noise(30, key)[:, :8] @ noise(40, key)[:8]

    alike = mixed({60: 1}, None, lambda key: 0.1 * lora(key)).with_provenance(name="60")
    found = core.find_ingredients(mixed(shares, None, lora), [*listed([1]), alike])
    assert found.shares == pytest.approx({str(seed): it for seed, it in shares.items()}, abs=0.02) and found.rank == 8


def test_the_file_of_a_model_counts_only_once_the_model_has_changed(tmp_path):
    loaded = core.load(written(tmp_path / "a.safetensors", weights(1)), name="a")
    assert "no other model" in said(core.find_ingredients(loaded, [loaded]))[1]
    assert core.find_ingredients(core.merge([loaded, *listed([2])]), [loaded, *listed([2])]).shares == {
        "a": 0.5,
        "2": 0.5,
    }


def test_quantized_relatives_do_not_pass_for_ingredients():
    relatives = [core.quantize(it).with_provenance(name=f"fp8 {it.name}") for it in listed([3, 5, 6])]
    found = core.find_ingredients(mixed({3: 0.62, 7: 0.38}, "fp8_e4m3fn_scaled"), [*listed([3, 7, 8]), *relatives])
    assert found.shares == pytest.approx({"3": 0.62, "7": 0.38}, abs=0.05)
    assert not core.find_ingredients(mixed({50: 1}, "fp8_e4m3fn_scaled"), relatives).shares


def test_shares_that_cannot_be_told_apart_are_not_stated():
    exact = core.merge([core.cast(it, "fp32") for it in listed([1, 2])]).with_provenance(name="half")
    found = core.find_ingredients(mixed({1: 0.8, 2: 0.2}), [*listed([1, 2, 3]), exact])
    assert not found.shares and sorted(found.undecided) == ["1", "2", "half"]


def test_a_merge_of_quantized_files_is_found_and_a_damaged_file_is_left_out():
    parents = [core.hold(core.quantize(it)).with_provenance(name=it.name) for it in listed([1, 2, 3])]
    damaged = lazy({key: torch.full_like(it, torch.nan) for key, it in weights(4).items()}, name="damaged")
    found = core.find_ingredients(
        core.cast(core.merge(parents[:2], [0.2, 0.8])), [*parents, damaged, lazy(models.wan())]
    )
    assert found.shares == pytest.approx({"1": 0.2, "2": 0.8}, abs=0.01) and not found.quantized_copies
    assert "damaged" in found.report.warnings[0] and dict(found.report.rows)["Searched"].startswith("3 models")


def test_the_command_reads_under_two_percent_of_each_file(tmp_path, capsys, monkeypatch):
    for seed in (1, 2, 3):
        written(tmp_path / f"{seed}.safetensors", weights(seed))
    (tmp_path / "broken.safetensors").write_text("no model")
    path, read = core.save(mixed({1: 0.7, 2: 0.3}), tmp_path / "mix").path, {}
    source_file = type(next(iter(core.load(path).provenance.sources)))

    def counted(file, handle, offset, out, read_into=source_file.read_into):
        read.setdefault(file.path, set()).add((offset, len(out)))
        read_into(file, handle, offset, out)

    monkeypatch.setattr(source_file, "read_into", counted)
    assert main(["ingredients", str(path), "--json"]) == 0
    shares = json.loads(capsys.readouterr().out)["shares"]
    assert shares == pytest.approx(
        {str(tmp_path / "1.safetensors"): 0.7, str(tmp_path / "2.safetensors"): 0.3}, abs=0.01
    )
    assert len(read) >= 4 and max(sum(size for _, size in it) for it in read.values()) < 0.02 * path.stat().st_size


def test_nothing_to_search_and_a_lora():
    assert said(core.find_ingredients(mixed({1: 1}), []))[0] == "Not found"
    with refused("is a LoRA"):
        core.find_ingredients(lazy({f"blocks.0.lora_{it}.weight": torch.ones(4, 4) for it in "AB"}), [])
