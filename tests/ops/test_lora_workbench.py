"""Merging, resizing and converting LoRAs without a model. The judges are torch, and Bake, which the host checks."""

import json
from functools import cache

import pytest
import torch

from support import models
from support.layouts import layout, sparse_file, sparse_layout
from support.loras import block_layers, lora_of, spelled
from support.tensors import assert_same, lazy, refused, relative_error, written
from weightloom import core
from weightloom.cli.main import main

LINEAR_KINDS = ["lora", "peft", "lora tucker", "loha", "loha tucker", "lokr", "lokr factored", "diff"]


@cache
def flux():
    return lazy({key: 0 * tensor for key, tensor in models.flux(dtype=torch.float32).items()})


def flux_lora(style, kind="lora", seed=0):
    native, split = (block_layers(it.tensors) for it in (flux(), core.to_diffusers_keys(flux())))
    last = {"norm_out.linear": (256, 128)}
    modules = {
        "comfy": spelled(native, "diffusion_model."),
        "kohya": spelled(native, "lora_unet_", "_"),
        "diffusers": spelled(split | last, "transformer."),
        "onetrainer": spelled(split | last, "lora_transformer_", "_"),
        "no keys": spelled({name: it for name, it in split.items() if "to_k" not in name}, "transformer."),
    }[style]
    return lazy(lora_of(kind, modules, seed))


def effect(model, *loras):
    for lora, strength in (it if isinstance(it, tuple) else (it, 1.0) for it in loras):
        model = core.bake_lora(model, lora, strength)
    return torch.cat([tensor.flatten() for tensor in core.to_tensors(model).values()])


def one_layer(shape):
    return lazy({"blocks.0.a.weight": torch.zeros(shape), "blocks.0.a.bias": torch.zeros(shape[0])})


def on_it(kind, shape, seed=0):
    return lazy(lora_of(kind, {"lora_unet_blocks_0_a": shape}, seed))


def with_spectrum(values, shape=(96, 64), alpha=4.0):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, len(values))).Q for size in shape)
    mix = torch.randn(len(values), len(values)) + 6 * torch.eye(len(values))
    up, down = left * values * len(values) / alpha @ mix, torch.linalg.solve(mix, right.T)
    parts = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(alpha)}
    return lazy(models.prefixed("lora_unet_blocks_0_a.", parts))


def ranks(lora):
    return {it.shape[0] for key, it in lora.tensors.items() if "lora_down" in key or "lora_A" in key}


@pytest.mark.parametrize("shape", [(8, 12), (16, 4, 3, 3), (8, 8, 1, 1)])
@pytest.mark.parametrize("second", LINEAR_KINDS)
@pytest.mark.parametrize("first", ["lora", "loha", "lokr"])
def test_a_merge_does_what_its_inputs_do(first, second, shape):
    a, b, model = on_it(first, shape), on_it(second, shape, 5), one_layer(shape)
    assert (
        relative_error(effect(model, core.merge_loras([a, b], [0.7, -1.3])), effect(model, (a, 0.7), (b, -1.3))) < 1e-5
    )
    assert relative_error(effect(model, core.merge_loras([b], [-0.4])), effect(model, (b, -0.4))) < 1e-5


@pytest.mark.parametrize("kind", ["lora", "lokr"])
@pytest.mark.parametrize("styles", ["kohya diffusers", "no keys,comfy,onetrainer", "diffusers diffusers"])
def test_any_mix_of_spellings_merges(styles, kind):
    names = styles.split("," if "," in styles else " ")
    loras = [flux_lora(style, kind if seed == 0 else "lora", 100 * seed) for seed, style in enumerate(names)]
    weights = [0.5, -1.0, 2.0][: len(loras)]
    merged = core.merge_loras(loras, weights)
    assert relative_error(effect(flux(), merged), effect(flux(), *zip(loras, weights, strict=True))) < 1e-5
    assert all(key.startswith("diffusion_model." if len(set(names)) > 1 else "transformer.") for key in merged.tensors)


def test_a_small_alpha_does_not_drown_in_fp16():
    parts = {"lora_up.weight": 1e-3 * torch.randn(64, 128), "lora_down.weight": 0.02 * torch.randn(128, 64)}
    lora = lazy(
        models.prefixed("lora_unet_blocks_0_a.", {k: it.half() for k, it in parts.items()} | {"alpha": torch.tensor(1)})
    )
    stored, model = lazy(core.to_tensors(core.merge_loras([lora, lora], [0.1, 0.1]))), one_layer((64, 64))
    assert relative_error(effect(model, stored), effect(model, (lora, 0.2))) < 2e-3


@pytest.mark.parametrize("kind", ["dora rows", "oft", "glora", "set"])
def test_what_needs_the_base_says_so_and_else_is_copied(kind):
    lora, other = on_it(kind, (8, 8)), lazy(lora_of("lora", {"lora_unet_blocks_1_a": (8, 8)}))
    for loras, weights in (([lora], [0.5]), ([lora, on_it("lora", (8, 8))], None)):
        with refused("depends on the base model", "Extract LoRA"):
            core.merge_loras(loras, weights)
    assert_same(core.merge_loras([lora, other]), core.to_tensors(lora) | core.to_tensors(other))


def test_wrong_inputs_are_named(tmp_path):
    real = {
        it: core.load(sparse_file(tmp_path / f"{it}.safetensors", layout(f"lora_{it}_kohya")))
        for it in ("flux", "wan14b")
    }
    with refused("is for Flux", "is for Wan 14B"):
        core.merge_loras(list(real.values()))
    with refused("[8, 8]", "[8, 12]"):
        core.merge_loras([on_it("lora", (8, 8)), on_it("lora", (8, 12))])
    with refused("`lora_2` must be a LoRA"):
        core.merge_loras([real["flux"], flux()])
    with refused("incomplete", "blocks_0_a"):
        core.resize_lora(core.select(on_it("lora", (8, 8)), "!lora_down"))
    with refused("Every weight is 0"):
        core.merge_loras([real["flux"]], [0])


@pytest.mark.parametrize("rank", [1, 5, 15])
def test_resizing_reaches_the_least_possible_error(rank):
    values, report = 0.8 ** torch.arange(16.0), core.Report()
    lora, model = with_spectrum(values), one_layer((96, 64))
    small = lazy(core.to_tensors(core.resize_lora(lora, rank), report=report))
    least = float(values[rank:].norm() / values.norm())
    assert ranks(small) == {rank} and relative_error(effect(model, small), effect(model, lora)) == pytest.approx(
        least, rel=1e-3
    )
    assert f"{1 - least**2:.1%} of the factored" in str(report)


@pytest.mark.parametrize("shape", [(256, 320), (128, 16, 3, 3)])
@pytest.mark.parametrize("kind", ["lora tucker", "loha", "lokr", "diff"])
def test_the_other_kinds_resize_to_within_a_percent_of_the_best(kind, shape):
    lora, model = on_it(kind, shape), one_layer(shape)
    small = core.resize_lora(lora, 2)
    wanted, found = (core.to_tensors(core.bake_lora(model, it))["blocks.0.a.weight"].flatten(1) for it in (lora, small))
    assert ranks(small) == {2} and (found - wanted).norm() < 1.01 * torch.linalg.svdvals(wanted)[2:].norm()


@pytest.mark.parametrize(
    ("measure", "keep", "rank"),
    [("squared_norm", 0.9, 2), ("squared_norm", 0.99, 4), ("sum", 0.9, 4), ("ratio", 0.8, 3)],
)
def test_each_module_gets_the_least_rank_that_keeps_enough(measure, keep, rank):
    lora = with_spectrum(0.5 ** torch.arange(8.0))
    assert ranks(core.resize_lora(lora, 32, keep, measure)) == {rank}
    assert ranks(core.resize_lora(lora, 1, keep, measure)) == {1}


def test_what_is_small_enough_keeps_its_bits_and_convolutions_have_their_own_rank():
    lora = lora_of("lora", {"lora_unet_a": (8, 8), "lora_unet_b": (8, 8, 3, 3)})
    assert_same(core.resize_lora(lazy(lora), 3), lora)
    small = core.resize_lora(lazy(lora), 2, conv_rank=1)
    assert [small.tensors[f"lora_unet_{it}.lora_down.weight"].shape for it in "ab"] == [(2, 8), (1, 8, 3, 3)]


@pytest.mark.parametrize("spelling", ["comfy", "kohya", "diffusers"])
@pytest.mark.parametrize("kind", ["lora", "peft", "loha"])
@pytest.mark.parametrize("style", ["kohya", "onetrainer", "no keys"])
def test_a_converted_lora_does_the_same(style, kind, spelling):
    lora = flux_lora(style, kind)
    converted = core.convert_lora(lora, spelling, "Flux")
    assert relative_error(effect(flux(), converted), effect(flux(), lora)) < 1e-5
    start = {"comfy": "diffusion_model.", "kohya": "lora_unet_", "diffusers": "transformer."}[spelling]
    assert all(key.startswith(start) for key in converted.tensors)


@pytest.mark.parametrize("base", ["flux", "sdxl", "wan14b"])
@pytest.mark.parametrize("source", ["comfy", "kohya", "diffusers"])
def test_real_layouts_convert_into_each_other(base, source, tmp_path):
    def modules(keys):
        return {key.split(".lora_")[0] for key in keys if ".lora_" in key and not key.startswith(("lora_te", "text_"))}

    lora = core.load(sparse_file(tmp_path / "l.safetensors", layout(f"lora_{base}_{source}")))
    model = core.load(
        sparse_layout(tmp_path, {"flux": "flux1_dev_bfl", "sdxl": "sdxl_single"}.get(base, "wan21_t2v_14b"))
    )
    assert {"flux": "for Flux", "sdxl": "for SDXL", "wan14b": "for Wan 14B"}[base] in str(core.inspect(lora))
    for spelling in ("comfy", "kohya", "diffusers"):
        converted = core.convert_lora(lora, spelling)
        assert not converted.report.warnings and not core.bake_lora(model, converted).report.warnings
        assert modules(converted.tensors) == modules(lora.tensors) or spelling != source


def test_convert_asks_where_names_cannot_tell():
    lora = lazy(lora_of("peft", {"transformer.transformer_blocks.0.attn.to_q": (3072, 3072)}))
    with refused("Flux", "Qwen-Image", "Choose its `family`"):
        core.convert_lora(lora)
    assert "diffusion_model.double_blocks.0.img_attn.qkv.alpha" in core.convert_lora(lora, family="Flux").tensors
    with refused("not those of Wan"):
        core.convert_lora(lora, family="Wan")
    with refused("DoRA", "Extract LoRA"):
        core.convert_lora(flux_lora("onetrainer", "dora columns"), family="Flux")


def test_trigger_words_and_kohyas_entries_survive():
    def trained(word, **more):
        tags = json.dumps({"img": {word: 9, "a photo": 3}})
        entries = {"modelspec.trigger_phrase": word, "ss_tag_frequency": tags, "ss_network_dim": "3", **more}
        return lazy(
            lora_of("lora", {"lora_unet_a": (8, 8)}), entries | {"ss_network_alpha": "2", "sshs_model_hash": "x"}
        )

    merged = core.merge_loras([trained("ohwx", ss_seed="1"), trained("sks", ss_seed="2", ss_epoch="4")])
    for lora, rank in ((merged, "6"), (core.convert_lora(core.resize_lora(merged, 2), "kohya"), "2")):
        kept = {"modelspec.trigger_phrase": "ohwx, sks", "ss_seed": "1", "ss_epoch": "4"}
        assert lora.metadata.items() >= (kept | {"ss_network_dim": rank, "ss_network_alpha": rank}).items()
        assert "sshs_model_hash" not in lora.metadata
        rows = dict(core.inspect(lora).rows)
        assert [rows[it] for it in ("Ranks", "Alphas", "Trigger words")] == [rank, rank, "ohwx, sks"]
        assert rows["Common tags"] == "ohwx, sks, a photo"


@pytest.mark.parametrize("style", ["kohya", "diffusers", "onetrainer"])
@pytest.mark.parametrize(
    "rules", ["0 -> 1", "double_blocks.1 = 0\nsingle_blocks = 2 -> 1", "1, 0, 0.5, 0, 2", "img_mlp = 0"]
)
def test_block_weights_mean_the_same_on_a_lora_as_on_its_model(style, rules):
    lora, weights = flux_lora(style), core.BlockWeights(rules)
    assert relative_error(effect(flux(), core.merge_loras([lora], [weights])), effect(flux(), (lora, weights))) < 1e-5


@pytest.mark.parametrize("spelling", ["kohya", "diffusers"])
def test_the_lists_of_lora_block_weight(spelling, tmp_path):
    lora = core.convert_lora(core.load(sparse_file(tmp_path / "l.safetensors", layout("lora_sdxl_kohya"))), spelling)
    blocks = ["input_blocks.4", "input_blocks.5", "input_blocks.7", "input_blocks.8", "middle_block"]
    selectors = ["@text", *blocks, *(f"output_blocks.{n}" for n in range(6))]
    values = core.BlockWeights(",".join(str(n / 2) for n in range(12))).resolve(lora)
    assert [{values[key] for key in core.select_keys(lora, it)} for it in selectors] == [{n / 2} for n in range(12)]

    sd15 = core.load(sparse_layout(tmp_path, "sd15_single"))
    layers = {
        key[22:]: it for key, it in sd15.tensors.items() if key.endswith(("attn2.to_k.weight", "attn1.to_q.weight"))
    }
    lora = core.convert_lora(lazy(lora_of("lora", spelled(block_layers(layers), "diffusion_model."))), spelling)
    blocks = [
        *(f"input_blocks.{n}" for n in (1, 2, 4, 5, 7, 8)),
        "middle_block",
        *(f"output_blocks.{n}" for n in range(3, 12)),
    ]
    values = core.BlockWeights(",".join(str(n / 2) for n in range(17))).resolve(lora)
    assert [{values[key] for key in core.select_keys(lora, it)} for it in blocks] == [{n / 2} for n in range(1, 17)]
    assert any("down_blocks" in key for key in lora.tensors)


def test_prune_knows_a_loras_stacks_by_the_models_names():
    lora, keep = flux_lora("diffusers"), "double_blocks: 1\nsingle_blocks: 0,2"
    pruned = core.convert_lora(core.prune(lora, keep), "kohya", "Flux")
    baked = core.bake_lora(core.prune(flux(), keep), pruned)
    assert not baked.report.warnings
    assert relative_error(effect(baked), effect(core.prune(core.bake_lora(flux(), lora), keep))) < 1e-5


def test_compare_measures_what_two_loras_do():
    lora = flux_lora("diffusers")
    assert core.compare(lora, core.convert_lora(lora, "kohya", "Flux")).total.relative_error < 1e-6
    small = core.resize_lora(core.merge_loras([lora, flux_lora("kohya", seed=7)]), 2)
    compared = core.compare(lora, small)
    assert compared.total.relative_error == pytest.approx(
        relative_error(effect(flux(), small), effect(flux(), lora)), rel=1e-4
    )
    assert compared.report.view["heat_map"]["blocks"][:2] == ["double_blocks.0", "double_blocks.1"]


def test_the_command_line_takes_kohyas_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, loras = models.wan(dtype=torch.float32), []
    written(tmp_path / "base.safetensors", base)
    for seed, name in enumerate("ab"):
        tensors = lora_of("lora", spelled(block_layers(base), "lora_unet_", "_"), 100 * seed)
        loras.append(core.load(written(tmp_path / f"{name}.safetensors", tensors)))
    for line in (
        "merge --models a.* b.* --ratios 0.5 -1 --new_rank 8 --save_to merged.*",
        "bake --sd_model base.* --models a.* b.* --ratios 0.5 -1 --save_to baked.*",
        "extract --model_org base.* --model_tuned baked.* --dim 6 --save_to extracted.*",
        "convert --model extracted.* --spelling diffusers --family Wan --save_precision float --save_to converted.*",
        "resize --model converted.* --new_rank 6 --dynamic_method sv_fro --dynamic_param 0.5 --save_to resized.*",
    ):
        assert main(["lora", *line.replace("*", "safetensors").split()]) == 0
    zero = lazy({key: 0 * tensor for key, tensor in base.items()})
    expected = effect(zero, (loras[0], 0.5), (loras[1], -1))
    errors = [
        relative_error(effect(zero, core.load(f"{it}.safetensors")), expected)
        for it in ("merged", "converted", "resized")
    ]
    assert errors[0] < 1e-5 and errors[1] < 1e-3 and 0.1 < errors[2] < 0.75**0.5


def test_models_of_one_width_are_told_apart_by_their_depth():
    def attention(module, depth):
        return lazy(lora_of("peft", {module.format(n): (3072, 3072) for n in range(depth)}))

    flux = attention("transformer.transformer_blocks.{}.attn.to_q", 19)
    flux = lazy(
        core.to_tensors(flux) | core.to_tensors(attention("transformer.single_transformer_blocks.{}.attn.to_q", 38))
    )
    with refused("is for Qwen-Image", "is for Flux"):
        core.merge_loras([attention("transformer.transformer_blocks.{}.attn.to_q", 60), flux])
    few = attention("lora_unet_double_blocks_{}_img_attn_proj", 5)
    assert not core.merge_loras([few, flux]).report.warnings


def test_with_no_known_base_the_names_that_work_win():
    a, b = (
        lazy(lora_of("peft", {f"{prefix}odd.0.layer": (8, 8)})) for prefix in ("base_model.model.", "diffusion_model.")
    )
    assert all(key.startswith("diffusion_model.") for key in core.merge_loras([a, b]).tensors)


def test_loras_of_two_families_are_told_apart_by_their_names():
    wan = lazy(lora_of("peft", spelled(block_layers(models.wan()), "diffusion_model.")))
    unknown = lazy(lora_of("peft", {"diffusion_model.odd_layers.0.mixer": (8, 8)}))
    for other, words in ((wan, "is for Wan"), (unknown, "another model")):
        for use in (core.merge_loras, lambda it: core.merge_loras(it[::-1]), lambda it: core.compare(*it)):
            with refused("Flux", words):
                use([flux_lora("kohya"), other])
    halves = [core.select(flux_lora("comfy"), it) for it in ("double_blocks", "single_blocks")]
    assert relative_error(effect(flux(), core.merge_loras(halves)), effect(flux(), flux_lora("comfy"))) < 1e-5


def test_a_merge_credits_its_first_lora_with_nothing_of_the_others():
    theirs = {"modelspec.author": "B", "modelspec.license": "cc-by-nc", "author": "B", "ss_output_name": "b"}
    loras = [lazy(lora_of("lora", {"lora_unet_a": (8, 8)}), it) for it in ({"modelspec.title": "A"}, theirs)]
    merged = core.merge_loras(loras)
    assert merged.metadata["modelspec.title"] == "A" and not merged.metadata.keys() & theirs
    assert "license cc-by-nc" in str(merged.report)


def test_a_share_of_the_sum_counts_every_singular_value():
    left, right = (torch.linalg.qr(torch.randn(256, 256)).Q for _ in range(2))
    values = 1 / torch.arange(1, 257)
    small = core.resize_lora(lazy({"lora_unet_a.diff": left * values @ right}), 32, 0.6, "sum")
    assert ranks(small) == {int((values.cumsum(0) < 0.6 * values.sum()).sum()) + 1}


def test_bundled_embeddings_stop_nothing_and_are_kept():
    bundle = {"bundle_emb.word.emb_params": torch.randn(2, 8)}
    lora = lazy(core.to_tensors(on_it("lora", (8, 8))) | bundle)
    assert "bundle_emb" in core.bake_lora(one_layer((8, 8)), lora).report.warnings[0]
    assert_same(core.select(core.resize_lora(core.merge_loras([lora], [2]), 1), "bundle_emb"), bundle)


def test_diffusers_gets_the_alpha_of_its_own_metadata():
    plain = flux_lora("diffusers", "peft")
    lora = core.edit_metadata(plain, {"lora_adapter_metadata": '{"transformer.lora_alpha": 6}'})
    converted = core.convert_lora(lora, "diffusers", "Flux")
    assert relative_error(effect(flux(), converted), effect(flux(), (plain, 2))) < 1e-5 and not converted.metadata.get(
        "lora_adapter_metadata"
    )


@pytest.mark.parametrize("module", ["lora_unet__blocks_3_cross_attn_k", "transformer.blocks.3.ffn.net.2"])
def test_names_that_the_stock_loader_ignores_are_warned_of(module):
    lora = lazy(lora_of("lora", {module: (1536, 1536)}))
    assert "Convert LoRA" in core.inspect(lora).warnings[0]
    assert not core.inspect(core.convert_lora(lora)).warnings
