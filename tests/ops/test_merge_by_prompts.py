"""The oracle is RegMean in plain torch, on the whole inputs."""

import pytest
import torch

from support import models
from support.loras import adapter
from support.profiles import WIDTH, noise, profile_of, tokens
from support.tensors import assert_same, lazy, real_values, refused, relative_error
from weightloom import core
from weightloom.core.model.profile import linear_shapes

KEY, OTHER, BIAS = "blocks.0.weight", "blocks.1.weight", "blocks.0.bias"
SEEN = [tokens(4096, 2 * n, subject=n) for n in range(3)]
UNSEEN = [tokens(300, 50 + 2 * n, subject=n) for n in range(3)]
PROFILES = [profile_of([it] * 2) for it in SEEN]
BASE = {
    KEY: 0.02 * noise(96, WIDTH, seed=0),
    OTHER: 0.02 * noise(96, WIDTH, seed=1),
}
BASE |= {f"blocks.{n}.bias": noise(96, seed=2 + n) for n in range(2)}
TUNED = [{key: it + 0.002 * noise(*it.shape, seed=10 + n) for key, it in BASE.items()} for n in range(3)]


def regmean(changes, weights):
    grams = [weight * it.double().T @ it.double() for it, weight in zip(SEEN, weights, strict=False)]
    return (sum(it.double() @ gram for it, gram in zip(changes, grams, strict=True)) @ sum(grams).inverse()).float()


def misses(merged, changes):
    return torch.tensor(
        [relative_error(x @ merged.T, x @ it.T) for x, it in zip(UNSEEN, changes, strict=False) if it.any()]
    )


def lora(seed, kind="lora", modules=("blocks.0", "blocks.1")):
    return lazy(
        {
            f"diffusion_model.{it}.{part}": tensor
            for it in modules
            for part, tensor in adapter(kind, (96, WIDTH), seed).items()
        }
    )


def change_of(lora, key=KEY):
    return real_values(core.bake_lora(lazy(BASE), lora))[key] - BASE[key]


@pytest.mark.parametrize("weights", [[1, 1], [3, 1], [1, 2, 1]])
def test_models_come_as_near_to_their_parents_as_regmean(weights):
    parents = TUNED[: len(weights)]
    merged = real_values(core.merge_by_prompts(list(map(lazy, parents)), PROFILES[: len(weights)], weights))
    changes = [it[KEY] - BASE[KEY] for it in parents]
    ours, theirs = misses(merged[KEY] - BASE[KEY], changes), misses(regmean(changes, weights), changes)
    assert (ours < 1.15 * theirs).all() and ours.mean() < 0.4 * misses(sum(changes) / len(changes), changes).mean()
    torch.testing.assert_close(
        merged[BIAS], sum(w * it[BIAS] for w, it in zip(weights, parents, strict=True)) / sum(weights)
    )


@pytest.mark.parametrize("kind", ["lora", "peft", "loha"])
def test_loras_give_a_lora_that_acts_like_each(kind):
    loras = [lora(1), lora(2, kind)]
    merged, changes = core.merge_by_prompts(loras, PROFILES[:2]), list(map(change_of, loras))
    assert (misses(change_of(merged), changes) < 1.2 * misses(regmean(changes, [1, 1]), changes)).all()
    assert kind == "loha" or merged.tensors["diffusion_model.blocks.0.lora_down.weight"].shape == (6, WIDTH)


def test_untouched_keeps_one_lora_from_the_other_prompts():
    alone, kept = change_of(lora(1)), change_of(core.merge_by_prompts([lora(1)], PROFILES[:1], None, PROFILES[1]))
    assert misses(kept, [alone]) < 0.2 and (UNSEEN[1] @ kept.T).norm() < 0.2 * (UNSEEN[1] @ alone.T).norm()


def test_a_word_that_calibrate_held_out_still_counts():
    shared, words = noise(7, WIDTH, seed=1), noise(2, 1, WIDTH, seed=2)
    profiles = [profile_of([torch.cat([shared, it]).repeat(64, 1)] * 2) for it in words]
    merged = real_values(core.merge_by_prompts(list(map(lazy, TUNED[:2])), profiles))[KEY]
    for word, parent in zip(words, TUNED, strict=False):
        assert relative_error(word @ (merged - BASE[KEY]).T, word @ (parent[KEY] - BASE[KEY]).T) < 0.05


def test_equal_profiles_give_the_plain_weighted_mean(tmp_path):
    twins = [PROFILES[0], core.load_profile(core.save_profile(PROFILES[0], tmp_path / "p").path)]
    parents = list(map(lazy, TUNED[:2]))
    merged = core.merge_by_prompts(parents, twins, [1, 3])
    assert_same(merged, core.to_tensors(core.merge(parents, [1, 3])))
    assert "plain mean" in merged.report.warnings[0]
    wanted = 0.25 * change_of(lora(1)) + 0.75 * change_of(lora(2))
    assert relative_error(change_of(core.merge_by_prompts([lora(1), lora(2)], twins, [1, 3])), wanted) < 1e-5


def test_a_weight_of_0_leaves_the_other_as_it_is():
    merged = core.merge_by_prompts([lora(1), lora(2)], [None, PROFILES[1]], [0, 2])
    assert relative_error(change_of(merged), change_of(lora(2))) < 1e-6


def test_quantized_parents_merge_as_their_values():
    narrow = [core.hold(core.quantize(lazy(it), name)) for it, name in zip(TUNED, ("nvfp4", "Q8_0"), strict=False)]
    merged, wanted = (
        core.merge_by_prompts(it, PROFILES[:2]) for it in (narrow, [lazy(real_values(n)) for n in narrow])
    )
    torch.testing.assert_close(real_values(merged), real_values(wanted))


def test_a_lora_under_diffusers_names_finds_its_fused_layers():
    flux = lazy(models.flux())
    shapes = linear_shapes(flux)
    width = shapes["double_blocks.0.img_attn.qkv.weight"][1]
    profiles = [profile_of([tokens(512, n, n, width)] * 2) for n in range(2)]
    profiles = [
        core.Profile(shapes, {}, {}, {}, {"double_blocks.0.img_attn.qkv.weight": it.sketches[KEY]}) for it in profiles
    ]
    parts = adapter("peft", (width, width))
    one = lazy(
        {
            f"transformer.transformer_blocks.0.attn.{it}.{part}": t
            for it in ("to_q", "add_q_proj")
            for part, t in parts.items()
        }
    )
    rows = dict(core.merge_by_prompts([one], profiles[:1], None, profiles[1]).report.rows)
    assert rows["By prompts"] == "1 linear layer" and "add_q_proj" in rows["Plain mean"]


def test_what_cannot_be_merged_stops_with_a_remedy():
    parents, loras = list(map(lazy, TUNED[:2])), [lora(1), lora(2)]
    old, narrow = core.Profile(PROFILES[0].shapes, {}, PROFILES[0].energy), profile_of([noise(16, 64, seed=0)] * 2)
    for inputs, profiles, words in (
        (parents, [PROFILES[0], old], ("profile_2", "Calibrate")),
        (parents, [PROFILES[0], None], ("profile_2", "Calibrate")),
        (parents, [PROFILES[0], narrow], ("another model", "Calibrate")),
        (loras, [narrow, narrow], ("another model", "Calibrate")),
        ([loras[0], lora(2, modules=["blocks.2"])], PROFILES[:2], ("no block 2", "Calibrate")),
        ([loras[0], lora(2, modules=["layers.0"])], PROFILES[:2], ("none of the layers", "Calibrate")),
        ([loras[0], lora(2, "dora rows")], PROFILES[:2], ("DoRA", "Bake")),
        ([loras[0], parents[0]], PROFILES[:2], ("Bake LoRA",)),
        (parents[:1], PROFILES[:1], ("two models",)),
    ):
        with refused(*words):
            core.merge_by_prompts(inputs, profiles)
    with refused("`untouched` is for LoRAs"):
        core.merge_by_prompts(parents, PROFILES[:2], None, PROFILES[2])


@pytest.mark.parametrize("method", ["ties", "dare_ties"])
def test_merge_loras_votes_as_merge_deltas_does(method):
    loras = [lora(1), lora(2)]
    one, other = (weight * change_of(it) for weight, it in zip((1, 0.5), loras, strict=True))
    density = 0.5 if method == "ties" else 1
    trimmed = torch.stack([it * (it.abs() >= it.abs().quantile(1 - density)) for it in (one, other)])
    agrees = trimmed * trimmed.sum(0).sign() > 0
    voted = (trimmed * agrees).sum(0) / (agrees.sum(0).clamp(min=1) if method == "ties" else 1)
    left, values, right = torch.linalg.svd(voted, full_matrices=False)
    merged = change_of(core.merge_loras(loras, [1, 0.5], method, density))
    assert relative_error(merged, left[:, :6] * values[:6] @ right[:6]) < 0.02


def test_dare_of_loras_is_near_their_sum_and_follows_its_seed():
    loras = [lora(1), lora(2)]
    first, again, other = (change_of(core.merge_loras(loras, None, "dare", 0.5, seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert 0.05 < relative_error(first, sum(map(change_of, loras))) < 0.4
