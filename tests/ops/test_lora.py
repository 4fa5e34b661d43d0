import pytest
import torch
from peft import LoraConfig, get_peft_model

from support import models
from support.layouts import layout, sparse_file, sparse_layout
from support.loras import KINDS, lora_of, wan_lora
from support.tensors import assert_same, dequantized, lazy, real_values, refused, relative_error, scaled, written
from weightloom import core
from weightloom.core.engine import CHUNK
from weightloom.core.lora.adapters import read_lora, spell_lora


def delta(lora, module):
    return lora[f"{module}.lora_up.weight"] @ lora[f"{module}.lora_down.weight"] * 2 / 3


@pytest.mark.parametrize("shape", [(3, CHUNK + 5), (CHUNK // 100, 301), (4, 4)])
def test_a_plain_lora_streams_across_chunks(shape):
    weight, lora = torch.randn(shape), lora_of("lora", {"lora_unet_a_b": shape})
    baked = core.bake_lora(lazy({"a.b.weight": weight}), lazy(lora), -0.5)
    torch.testing.assert_close(core.to_tensors(baked)["a.b.weight"], weight - 0.5 * delta(lora, "lora_unet_a_b"))


def test_on_a_scaled_base_it_adds_to_the_real_values_and_rounds_once():
    quantized, lora, key = core.quantize(lazy(models.wan())), wan_lora(models.wan()), "blocks.1.ffn.0.weight"
    exact = dequantized(core.to_tensors(quantized))[key] + delta(lora, "diffusion_model.blocks.1.ffn.0")
    baked = core.bake_lora(quantized, lazy(lora))
    torch.testing.assert_close(real_values(baked)[key], exact)
    codes = core.to_tensors(core.quantize(baked, rounding="nearest"))[key]
    assert (codes.float() != scaled(exact)[0].float()).float().mean() < 1e-3
    assert "40 modules" in str(baked.report)


def test_a_strength_for_each_block():
    wan, lora = models.wan(dtype=torch.float32), wan_lora(models.wan())
    baked = core.to_tensors(core.bake_lora(lazy(wan), lazy(lora), core.BlockWeights("blocks = 0 -> 1.5")))
    for block in range(4):
        module = f"blocks.{block}.self_attn.q"
        expected = wan[f"{module}.weight"] + block / 2 * delta(lora, f"diffusion_model.{module}")
        torch.testing.assert_close(baked[f"{module}.weight"], expected)


@pytest.mark.parametrize(
    ("stray", "words"),
    [
        (lora_of("lora", {"lora_unet_blocks_0_cross_attn_k_img": (128, 128)}), "k_img"),
        (lora_of("lora", {"diffusion_model.head.head": (128, 64)}), "do not make [64, 128]"),
        (lora_of("loha", {"diffusion_model.head.head": (128, 64)}), "do not make [64, 128]"),
        ({"diffusion_model.head.head.lora_up.weight": torch.ones(64, 2)}, "do not make"),
        ({"diffusion_model.head.head.oft_blocks": torch.ones(3, 3, 3)}, "oft_blocks"),
    ],
)
def test_a_module_with_no_matching_layer_stops_unless_allowed(stray, words):
    wan, lora = lazy(models.wan()), wan_lora(models.wan())
    with refused("1 module", words, "allow_unmatched"):
        core.bake_lora(wan, lazy(lora | stray))
    allowed = core.bake_lora(wan, lazy(lora | stray), allow_unmatched=True)
    assert words in allowed.report.warnings[0]
    assert_same(allowed, core.to_tensors(core.bake_lora(wan, lazy(lora))))


def test_a_lora_for_another_model_or_swapped_wires_stop():
    with refused("is for Wan", "is Flux"):
        core.bake_lora(lazy(models.flux()), lazy(wan_lora(models.wan())), allow_unmatched=True)
    with refused("Check the two wires"):
        core.bake_lora(lazy(wan_lora(models.wan())), lazy(models.wan()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {"lora_bias": True},
        {"rank_pattern": {"b": 2}, "alpha_pattern": {"a": 3}},
        {"rank_pattern": {"^a": 5}, "alpha_pattern": {"^b": 1}, "use_rslora": True},
    ],
)
def test_a_peft_folder_is_baked_as_peft_merges_it(options, tmp_path):
    network = torch.nn.ModuleDict({"a": torch.nn.Linear(8, 6), "b": torch.nn.Linear(6, 6)})
    base = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    tuned = get_peft_model(
        network, LoraConfig(r=4, lora_alpha=12, target_modules=["a", "b"], init_lora_weights=False, **options)
    )
    tuned.save_pretrained(tmp_path)
    baked = core.to_tensors(core.bake_lora(lazy(base), core.load(tmp_path)))
    torch.testing.assert_close(baked, dict(tuned.merge_and_unload().state_dict()))


def test_open_clip_takes_split_q_k_v():
    shapes = {"transformer.resblocks.0.attn.in_proj_weight": (24, 8), "token_embedding.weight": (4, 8)}
    encoder = models.prefixed("conditioner.embedders.1.model.", models.random_tensors(shapes, dtype=torch.float32))
    module = "lora_te2_text_model_encoder_layers_0_self_attn_k_proj"
    lora, key = lora_of("lora", {module: (8, 8)}), next(iter(encoder))
    expected = encoder[key].clone()
    expected[8:16] += delta(lora, module)
    checkpoint = lazy(
        encoder | models.prefixed("conditioner.embedders.0.transformer.", models.clip(d=1, words=1, depth=1))
    )
    torch.testing.assert_close(core.to_tensors(core.bake_lora(checkpoint, lazy(lora)))[key], expected)


@pytest.mark.parametrize(
    ("lora", "base"),
    [
        *(
            (f"flux_{name}", "flux1_dev_allinone")
            for name in ("kohya", "kohya_te", "diffusers", "comfy", "onetrainer_dora")
        ),
        *((f"sdxl_{name}", "sdxl_single") for name in ("kohya", "diffusers", "comfy")),
        *((f"wan14b_{name}", "wan21_t2v_14b_fp8_scaled") for name in ("kohya", "diffusers", "comfy")),
        ("flux_diffusers", "flux1_dev_diffusers"),
        ("sdxl_diffusers", "sdxl_unet_diffusers"),
    ],
)
def test_real_loras_map_wholly_onto_their_bases(lora, base, tmp_path):
    keys = layout(f"lora_{lora}")
    baked = core.bake_lora(
        core.load(sparse_layout(tmp_path, base)), core.load(sparse_file(tmp_path / "l.safetensors", keys))
    )
    assert baked.report.rows[0][1].startswith(f"{sum('lora_up' in key or 'lora_B' in key for key in keys):,} modules")


@pytest.mark.parametrize("shape", [(40, 30), (300, 200), (16, 8, 3, 3)])
def test_extraction_is_the_truncated_svd_and_reports_its_share(shape):
    torch.manual_seed(0)
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    size = min(rows, columns)
    values = 0.8 ** torch.arange(size)
    left, right = (torch.linalg.qr(torch.randn(count, size)).Q for count in (rows, columns))
    base = {"blocks.0.a.weight": torch.randn(shape), "blocks.0.a.bias": torch.randn(rows)}
    tuned = {
        "blocks.0.a.weight": base["blocks.0.a.weight"] + (left * values @ right.T).view(shape),
        "blocks.0.a.bias": torch.ones(rows),
    }
    lora, report = core.extract_lora(lazy(tuned), lazy(base), rank=4, dtype="fp32"), core.Report()

    baked = core.to_tensors(core.bake_lora(lazy(base), lora), report=report)
    best = (left[:, :4] * values[:4] @ right[:, :4].T).view(shape)
    assert relative_error(baked["blocks.0.a.weight"] - base["blocks.0.a.weight"], best) < 1e-3
    torch.testing.assert_close(baked["blocks.0.a.bias"], torch.ones(rows))
    assert f"{values[:4].square().sum() / values.square().sum():.1%} of the factored" in str(report)


def test_extraction_from_equal_models_is_zero():
    report = core.Report()
    lora = core.to_tensors(core.extract_lora(lazy(models.wan()), lazy(models.wan()), 2), report=report)
    assert not any(tensor.any() for tensor in lora.values()) and "do not differ" in str(report)


@pytest.mark.parametrize("kohya", [False, True])
def test_a_lora_follows_its_pruned_model(kohya):
    wan = models.wan(depth=12, vace=1)
    lora = {key: tensor for key, tensor in wan_lora(wan).items() if ".blocks.2." not in key}
    if kohya:
        lora = {
            "lora_unet_" + "_".join(key.split(".")[1:5]) + "." + ".".join(key.split(".")[5:]): it
            for key, it in lora.items()
            if "attn" in key
        }
    keep = {"keep": "1-2,10-11", "stack": "blocks"}
    pruned_first = core.bake_lora(core.prune(lazy(wan), **keep), core.prune(lazy(lora), **keep))
    assert_same(pruned_first, core.to_tensors(core.prune(core.bake_lora(lazy(wan), lazy(lora)), **keep)))
    assert not pruned_first.report.warnings
    with refused("cannot be mixed"):
        core.prune(lazy(lora), **keep, dropped="fold")


def test_a_peft_alpha_counts_once_and_one_in_the_metadata_is_told(tmp_path):
    base, factors = (
        lazy({"a.weight": torch.zeros(2, 2)}),
        {"a.lora_A.weight": torch.ones(2, 2), "a.lora_B.weight": torch.ones(2, 2)},
    )
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 8}')
    for tensors in (factors, factors | {"a.alpha": torch.tensor(8.0)}):
        lora = core.load(written(tmp_path / "style.safetensors", tensors))
        assert_same(core.bake_lora(base, lora), {"a.weight": torch.full((2, 2), 8.0)})
    for metadata in ({"alpha": "0.5"}, {"lora_adapter_metadata": '{"lora_alpha": 0.5}'}):
        baked = core.bake_lora(base, lazy(factors, metadata))
        assert "0.25 times as strong" in baked.report.warnings[0]
        assert_same(baked, {"a.weight": torch.full((2, 2), 2.0)})
    assert not core.bake_lora(base, lazy(factors, {"alpha": "2"})).report.warnings
    with refused("a second one"):
        core.bake_lora(base, lazy(factors | {"a.lora_up.weight": torch.ones(2, 2)}))


def test_pruning_a_lora_does_not_take_a_sibling_stack():
    with refused("single_transformer_blocks"):
        core.prune(
            lazy(lora_of("lora", {"transformer.single_transformer_blocks.1.a": (2, 2)})), "1", "transformer_blocks"
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_lora_that_is_read_and_spelled_again_does_the_same(kind):
    model = lazy({"a.b.weight": torch.randn(8, 8, 3, 3), "a.b.bias": torch.randn(8)})
    lora = lazy(lora_of(kind, {"lora_unet_a_b": (8, 8, 3, 3)}))
    again = core.StateDict(spell_lora(read_lora(lora)[0]))
    assert_same(core.bake_lora(model, again), core.to_tensors(core.bake_lora(model, lora)))
    assert again.tensors.keys() == lora.tensors.keys()


@pytest.mark.parametrize("spell", ["diffusion_model.{}".format, lambda name: "lora_unet_" + name.replace(".", "_")])
def test_selectors_find_the_blocks_of_a_lora_with_or_without_dots(spell):
    modules = {n: spell(f"double_blocks.{n}.img_mlp.0") for n in (0, 1, 2, 10)}
    lora = lazy(lora_of("lora", dict.fromkeys([*modules.values(), spell("single_blocks.1.linear1")], (4, 4))))
    for keys, blocks in (("double_blocks.1", [1]), ("double_blocks.0-2", [0, 1, 2])):
        assert core.select_keys(lora, keys) == list(lora_of("lora", {modules[n]: (4, 4) for n in blocks}))


def test_text_modules_are_left_out_with_a_warning_where_there_is_no_text_encoder():
    wan, lora = lazy(models.wan()), wan_lora(models.wan())
    baked = core.bake_lora(wan, lazy(lora | lora_of("lora", {"lora_te_text_model_encoder_layers_0_mlp_fc1": (4, 4)})))
    assert "has no text encoder: 1 module" in baked.report.warnings[0]
    assert_same(baked, core.to_tensors(core.bake_lora(wan, lazy(lora))))


def test_open_clip_takes_its_projection_transposed():
    shapes = {"transformer.resblocks.0.ln_1.weight": (8,), "token_embedding.weight": (4, 8), "text_projection": (8, 8)}
    encoder = models.prefixed("conditioner.embedders.1.model.", models.random_tensors(shapes, dtype=torch.float32))
    lora, key = lora_of("lora", {"lora_te2_text_projection": (8, 8)}), "conditioner.embedders.1.model.text_projection"
    baked = core.to_tensors(core.bake_lora(lazy(encoder), lazy(lora)))
    torch.testing.assert_close(baked[key], encoder[key] + delta(lora, "lora_te2_text_projection").T)


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_is_refused(method, tmp_path):
    network = torch.nn.ModuleDict({"a": torch.nn.Linear(8, 6)})
    base = lazy({key: tensor.clone() for key, tensor in network.state_dict().items()})
    get_peft_model(network, LoraConfig(r=2, target_modules=["a"], init_lora_weights=method)).save_pretrained(tmp_path)
    for use in (lambda it: core.bake_lora(base, it), core.resize_lora):
        with refused(method, "path_initial_model_for_weight_conversion"):
            use(core.load(tmp_path))


def test_diffsynths_rows_are_put_in_order_as_diffusers_does():
    from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_minimax_h3_lora_to_diffusers as convert

    module, name = "blocks.0.attn.qkv_proj", "transformer.transformer_blocks.0.attn.to_{}.lora_{}.weight".format
    model = lazy({f"{module}.weight": torch.zeros(3 * 4 * 128, 16)})
    lora = {
        f"{module}.lora_B.default.weight": torch.randn(1536, 2),
        f"{module}.lora_A.default.weight": torch.randn(2, 16),
    }
    split = convert(dict(lora))
    expected = torch.cat([split[name(it, "B")] @ split[name(it, "A")] for it in "qkv"])
    for given in (lazy(lora), core.convert_lora(lazy(lora))):
        torch.testing.assert_close(core.to_tensors(core.bake_lora(model, given))[f"{module}.weight"], expected)
    unclear = lazy(models.prefixed("diffusion_model.", lora))
    with refused("DiffSynth", "Rename"):
        core.bake_lora(model, unclear)
    up, down = lora.values()
    for renamed, change in (
        (core.rename(unclear, "diffusion_model"), expected),
        (core.rename(unclear, "default", "", "segments"), up @ down),
    ):
        torch.testing.assert_close(core.to_tensors(core.bake_lora(model, renamed))[f"{module}.weight"], change)


def test_a_lora_for_another_size_is_told_and_not_half_baked(tmp_path):
    lora = core.load(sparse_file(tmp_path / "l.safetensors", layout("lora_wan14b_kohya")))
    for base, words in (("wan21_t2v_1_3b", "is Wan 1.3B"), ("flux1_dev_bfl", "is Flux"), ("sdxl_single", "is SDXL")):
        with refused("is for Wan 14B", words):
            core.bake_lora(core.load(sparse_layout(tmp_path, base)), lora, allow_unmatched=True)


def test_extraction_can_leave_out_what_did_not_change():
    base = models.wan(dtype=torch.float32)
    tuned = {key: tensor.clone() for key, tensor in base.items()}
    tuned["blocks.1.ffn.0.weight"][-1, -1] += 1  # beyond the first glance
    tuned["blocks.2.ffn.0.bias"][0] += 1
    lora = core.extract_lora(lazy(tuned), lazy(base), 2, dtype="fp32", skip_unchanged=True)
    assert len(lora.tensors) == 3
    torch.testing.assert_close(core.to_tensors(core.bake_lora(lazy(base), lora)), tuned)
    with refused("do not differ"):
        core.extract_lora(lazy(base), lazy(base), skip_unchanged=True)


def test_extraction_tells_how_much_of_the_whole_change_reaches_comfyui():
    base, changed = models.wan(dtype=torch.float32), ("blocks.0.modulation", "blocks.1.ffn.0.bias", "head.modulation")
    changes = {key: torch.randn(base[key].shape) for key in changed}
    changes["blocks.1.ffn.0.weight"] = torch.randn(256, 1) @ torch.randn(1, 128) / 8
    tuned, report = base | {key: base[key] + it for key, it in changes.items()}, core.Report()
    lora = core.extract_lora(lazy(tuned), lazy(base), 2, dtype="fp32", skip_unchanged=True)
    torch.testing.assert_close(core.to_tensors(core.bake_lora(lazy(base), lora), report=report), tuned)
    squares = {key: it.square().sum() for key, it in changes.items()}
    share = sum(it for key, it in squares.items() if "modulation" not in key) / sum(squares.values())
    assert f"{share:.1%} of the whole change" in str(report) and "skips 2 tensors" in lora.report.warnings[0]


def test_an_alpha_is_a_constant_only_beside_factors():
    gates = [
        lazy({"blocks.0.a.weight": torch.ones(4, 4), "blocks.0.gate.alpha": torch.tensor(it)}) for it in (1.0, 3.0)
    ]
    assert core.to_tensors(core.merge(gates))["blocks.0.gate.alpha"] == 2
    lora = lora_of("lora", {"lora_unet_a": (4, 4)}) | {"lora_unet_a.alpha": torch.tensor([1.001])}
    assert core.to_tensors(core.cast(lazy(lora), "bf16"))["lora_unet_a.alpha"] == lora["lora_unet_a.alpha"]
