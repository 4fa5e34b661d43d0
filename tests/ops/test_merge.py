import pytest
import torch

from support import models
from support.models import prefixed
from support.tensors import E4M3, assert_same, lazy, read_all, refused, written
from weightloom import core


def mean(a, b):
    return (a.float() * 0.5 + b.float() * 0.5).to(a.dtype)


def test_only_the_selected_component_is_merged():
    a, b = models.checkpoint(0), models.checkpoint(1)
    merged = core.merge([lazy(a, {"title": "a"}), lazy(b, {"title": "b"})], keys="@diffusion")
    assert_same(merged, {key: mean(a[key], b[key]) if key.startswith("model.") else a[key] for key in a})
    assert merged.metadata == {"title": "a"}


@pytest.mark.parametrize("prefix", ["vae.", "text_encoders.t5xxl.transformer."])
def test_newer_component_prefixes_stay_with_the_first_too(prefix):
    a, b = (prefixed("model.diffusion_model.", models.flux(n)) | prefixed(prefix, models.t5(n)) for n in (0, 1))
    merged = core.to_tensors(core.merge([lazy(a), lazy(b)], keys="@diffusion"))
    assert_same(merged, {key: a[key] if key.startswith(prefix) else mean(a[key], b[key]) for key in a})


@pytest.mark.parametrize("old_first", [True, False])
def test_old_and_new_text_encoder_keys_line_up(old_first):
    new = {key: torch.ones_like(tensor) for key, tensor in models.checkpoint().items()}
    old = {key.replace("text_model.", ""): tensor for key, tensor in new.items()}
    pair = [old, new] if old_first else [new, old]
    merged = core.merge([lazy(tensors) for tensors in pair])
    assert_same(merged, pair[0])
    assert "Lined up" in str(merged.report) and "Dropped" not in str(merged.report)


@pytest.mark.parametrize(
    "prefixes", [("model.diffusion_model.", ""), ("", "model.diffusion_model."), ("module.", "net.")]
)
def test_prefixes_and_comfys_norm_names_line_up(prefixes):
    a, b = models.flux(0), models.flux(1)
    renamed = {key.replace("_norm.scale", "_norm.weight"): tensor for key, tensor in b.items()}
    merged = core.merge([lazy(prefixed(prefixes[0], a)), lazy(prefixed(prefixes[1], renamed))])
    assert_same(merged, {prefixes[0] + key: mean(a[key], b[key]) for key in a})


def test_a_lone_text_encoder_finds_its_like_among_several():
    small, large, other = models.clip(0), models.clip(1, d=16), models.clip(2)
    first = prefixed("text_encoders.clip_g.transformer.", large) | prefixed("text_encoders.clip_l.transformer.", small)
    merged = core.to_tensors(core.merge([lazy(first), lazy(other)]))
    key = "text_model.final_layer_norm.weight"
    assert torch.equal(merged[f"text_encoders.clip_l.transformer.{key}"], mean(small[key], other[key]))
    assert torch.equal(merged[f"text_encoders.clip_g.transformer.{key}"], large[key])


def test_a_component_that_an_input_lacks_comes_from_the_first():
    a, b = models.checkpoint(0), models.unet(1, c=8)
    merged = core.merge([lazy(a), lazy(b)], [1, 3])
    result = core.to_tensors(merged)
    assert_same(
        {k: result[k] for k in a if not k.startswith("model.")}, {k: a[k] for k in a if not k.startswith("model.")}
    )
    assert "state_dict_2 has no text" in str(merged.report)


@pytest.mark.parametrize("weights", [[1, 0], [0, 1]])
def test_a_model_of_weight_zero_is_not_read(weights, tmp_path):
    good, bad = {"w": torch.tensor([1.0, -0.0])}, {"w": torch.full((2,), torch.nan)}
    paths = [written(tmp_path / f"{n}.safetensors", good if weight else bad) for n, weight in enumerate(weights)]
    merged = core.merge([core.load(path) for path in paths], weights)
    paths[weights.index(0)].unlink()
    assert_same(merged, good)


def test_bookkeeping_is_never_merged_or_cast():
    kept = {
        "ids": torch.arange(77),
        "mask": torch.tensor([True, False]),
        "tokenizer_json": torch.arange(9, dtype=torch.uint8),
        "alphas_cumprod": torch.rand(9),
        "model_sampling.sigmas": torch.rand(9),
        "edm_vpred.sigma_max": torch.tensor(14.6146),
        "text.position_ids": torch.arange(77.0),
        "v_pred": torch.empty(0),
    }
    other = {key: torch.zeros_like(tensor) for key, tensor in kept.items()}
    merged = core.merge([lazy(kept | {"w": torch.ones(2)}), lazy(other | {"w": torch.ones(2)})], [0.25, 0.75], keys="*")
    assert_same(core.cast(merged, "fp16", keys="*"), kept | {"w": torch.ones(2, dtype=torch.float16)})
    with refused("selects no weights"):
        core.cast(merged, keys="ids")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (
            {"embed.weight": torch.ones(32002, 8), "b": torch.ones(2)},
            ["embed.weight is [32002, 8] there, not [32000, 8]"],
        ),
        ({"embed.weight": torch.ones(1, 8), "b": torch.ones(2)}, ["[1, 8]"]),
        ({"embed.weight": torch.ones(8, 32000), "b": torch.ones(2)}, ["[8, 32000]"]),
        ({"embed.weight": torch.ones(32000, 8, dtype=torch.int8), "b": torch.ones(2)}, ["int8"]),
        ({"b": torch.ones(2)}, ["embed.weight is missing", "keep_first"]),
    ],
)
def test_a_mismatch_stops_or_goes_to_the_first(other, words):
    pair = [lazy({"embed.weight": torch.full((32000, 8), 3.0), "b": torch.full((2,), 3.0)}), lazy(other, name="b.pt")]
    with refused("state_dict_2 (b.pt)", *words):
        core.merge(pair)
    merged = core.merge(pair, on_mismatch="keep_first")
    assert_same(merged, {"embed.weight": torch.full((32000, 8), 3.0), "b": torch.full((2,), 2.0)})
    assert "embed.weight" in merged.report.warnings[0]


def test_the_share_of_a_missing_tensor_goes_to_the_first_alone():
    full = [lazy({"a": torch.tensor(value), "b": torch.tensor(value)}) for value in (8.0, 16.0)]
    merged = core.merge([*full, lazy({"a": torch.tensor(0.0)})], [1, 1, 2], on_mismatch="keep_first")
    assert_same(merged, {"a": torch.tensor(6.0), "b": torch.tensor(10.0)})


@pytest.mark.parametrize("on_mismatch", ["stop", "keep_first"])
def test_models_with_no_keys_in_common_stop(on_mismatch):
    with refused("has none of the selected keys", "one architecture"):
        core.merge([lazy(models.wan()), lazy(models.flux())], on_mismatch=on_mismatch)


def test_another_architecture_is_no_absent_component():
    other = prefixed("model.diffusion_model.", models.wan()) | prefixed("first_stage_model.", models.vae())
    with refused("is missing"):
        core.merge([lazy(models.checkpoint()), lazy(other)])


def test_a_one_by_one_convolution_is_reshaped_and_never_broadcast():
    a, b = torch.randn(4, 4), torch.randn(4, 4, 1, 1)
    assert_same(core.merge([lazy({"w": a}), lazy({"w": b})]), {"w": mean(a, b.view(4, 4))})
    assert_same(core.merge([lazy({"w": a}), lazy({"w": b})], [0, 1]), {"w": b.view(4, 4)})


def test_keys_and_markers_that_only_another_model_has_are_reported():
    extra = {"lm_head.weight": torch.ones(2), "v_pred": torch.empty(0)}
    merged = core.merge([lazy({"w": torch.ones(2)}), lazy({"w": torch.ones(2)} | extra)])
    assert list(merged.tensors) == ["w"]
    assert "lm_head.weight" in dict(merged.report.rows)["Dropped"] and "v_pred" in merged.report.warnings[0]


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [0.1, 0.2, -0.3], [1, float("nan")]])
def test_weights_that_cannot_be_normalized_stop(weights):
    with refused("weight"):
        core.merge([lazy({"w": torch.ones(2)})] * len(weights), weights)


def test_loras_are_refused():
    lora = lazy({"lora_unet_a.lora_up.weight": torch.ones(4, 2), "lora_unet_a.lora_down.weight": torch.ones(2, 4)})
    with refused("is a LoRA", "Bake LoRA"):
        core.merge([lora, lora])


def test_a_chain_of_fp8_models_is_rounded_once_and_save_says_that_it_grew(tmp_path):
    inputs = [torch.randn(64).to(E4M3) for _ in range(4)]
    pairs = [core.merge([lazy({"w": a}), lazy({"w": b})]) for a, b in (inputs[:2], inputs[2:])]
    saved = core.save(core.merge(pairs), tmp_path / "out")
    found, exact = read_all(saved.path)["w"], sum(tensor.float() for tensor in inputs) / 4
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), exact, rtol=2**-7, atol=0)  # either neighbour, to keep the edit
    assert "The file grew" in str(saved.report)


@pytest.mark.parametrize("channels", [(9, 4), (8, 4), (4, 9), (9, 8)])
def test_inpainting_models_merge_on_the_latent_channels(channels):
    a, b = (models.checkpoint(seed, count) for seed, count in enumerate(channels))
    merged = core.merge([lazy(a), lazy(b)])
    key = "model.diffusion_model.input_blocks.0.0.weight"
    expected = a[key].clone()
    expected[:, :4] = mean(a[key][:, :4], b[key][:, :4])
    assert torch.equal(core.to_tensors(merged)[key], expected)
    assert f"{channels[0]} and {channels[1]} input channels" in str(merged.report)


def test_other_layers_with_such_channel_counts_do_not():
    with refused("[2, 4, 3, 3]"):
        core.merge([lazy({"conv.weight": torch.ones(2, count, 3, 3)}) for count in (9, 4)])


@pytest.mark.parametrize(
    "pair",
    [
        lambda a, b: core.merge([a, b]),
        core.blend,
        lambda a, b: core.add_difference(a, a, b),
        lambda a, b: core.merge_deltas(a, [b]),
        core.extract_lora,
    ],
)
def test_models_that_were_pruned_differently_stop(pair):
    a, b = lazy(models.wan()), lazy(models.wan(1))
    with refused("blocks.0.", "is missing", "was pruned"):
        pair(core.prune(a, "0,3"), core.prune(b, "1-2"))
    assert "pruned" not in str(pair(core.prune(a, "0,3"), core.prune(b, "0,3")).report)


def test_models_of_different_widths_stop_even_with_keep_first():
    narrow, wide = (
        lazy({"a.weight": torch.ones(n, n), "a.bias": torch.ones(n), "b.bias": torch.ones(4)}) for n in (2, 3)
    )
    with refused("[3, 3] there, not [2, 2]", "one architecture and size."):
        core.merge([narrow, wide], on_mismatch="keep_first")


def test_integer_weights_stop_a_merge_unless_they_are_left_out():
    a, b = (models.wan(seed) | {"extra.weight": torch.ones(2, 2, dtype=torch.int8)} for seed in (0, 1))
    with refused("extra.weight", "as integers"):
        core.merge([lazy(a), lazy(b)])
    merged = core.merge([lazy(a), lazy(b)], keys="!extra")
    assert_same(merged, {key: a[key] if key == "extra.weight" else mean(a[key], b[key]) for key in a})


def test_what_may_not_belong_together_is_warned_of():
    wan = lazy(models.wan())
    packed = lazy(models.wan() | {"experts.up_blocks": torch.ones(2, 2, dtype=torch.uint8)})
    assert "not merged: experts.up_blocks" in core.merge([packed, packed]).report.warnings[0]
    assert "experts.up_blocks" in str(core.compare(packed, packed).report)
    assert "use `strength`" in core.merge_deltas(wan, [wan], [-1]).report.warnings[0]
    assert not core.merge_deltas(wan, [wan, wan], [1, 2]).report.warnings


@pytest.mark.parametrize("weights", [(1, 0.5), (0, 0.5), (1, -1), (0.3, 0.3)])
def test_what_only_the_first_has_is_copied_whatever_the_weights(weights):
    whole, bare = models.checkpoint(0), models.unet(1, c=8)
    del bare["out.2.bias"]
    merged = core.merge([lazy(whole), lazy(bare)], weights, normalize=False, on_mismatch="keep_first")
    shared = {
        "model.diffusion_model." + key: (
            whole["model.diffusion_model." + key].float() * weights[0] + tensor.float() * weights[1]
        ).half()
        for key, tensor in bare.items()
    }
    assert_same(merged, whole | shared)


def test_a_vae_that_some_models_lack_keeps_its_size():
    a, b, key = models.checkpoint(0), models.checkpoint(1), "first_stage_model.decoder.conv_in.weight"
    merged = core.merge([lazy(a), lazy(b), lazy(models.unet(2, c=8))], [1, 0.5, 0.5], normalize=False)
    assert torch.equal(core.to_tensors(merged)[key], (0.75 * a[key].float() + 0.25 * b[key].float()).half())
    assert "From first" not in str(merged.report) and "merged from the other models" in str(merged.report)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("marker", ["__index_timestep_zero__", "__x0__", "__sequential__"])
def test_a_marker_that_only_one_model_has_is_warned_of(marker, prefix):
    plain, marked = lazy(models.wan(0)), lazy(prefixed(prefix, models.wan(1) | {marker: torch.zeros(0)}))
    for first, other in ((plain, marked), (marked, plain)):
        for merged in (core.merge([first, other], [0.1, 0.9]), core.add_difference(first, other, first)):
            assert marker in merged.report.warnings[0]
            assert (prefix + marker in merged.tensors) == (first is marked)
    assert not core.merge([marked, lazy(models.wan(2) | {marker: torch.zeros(0)})]).report.warnings


@pytest.mark.parametrize(
    ("key", "shape"),
    [("rope.freqs", (8, 4)), ("pos_embed", (1, 16, 8)), ("blocks.0.attn.bias", (1, 1, 4, 4)), ("logit_scale", ())],
)
def test_a_table_that_loaders_make_anew_passes_through(key, shape):
    a, b, table = models.wan(0), models.wan(1), {key: torch.rand(shape)}
    expected = {name: mean(a[name], b[name]) for name in a}
    for other in (b, b | {key: torch.ones(3)}):
        assert_same(core.merge([lazy(a | table), lazy(other)]), expected | table)
    assert_same(core.merge([lazy(a), lazy(b | table)]), expected)
    both = core.merge([lazy(a | table), lazy(b | {key: torch.zeros(shape)})])
    assert_same(both, expected | {key: table[key] / 2})


def test_a_bias_that_one_model_lacks_is_no_such_table():
    with refused("blocks.0.attn.bias is missing"):
        core.merge([lazy(models.wan() | {"blocks.0.attn.bias": torch.ones(4)}), lazy(models.wan())])


def test_t5s_second_name_for_its_embedding_is_merged_like_the_first():
    a, b = models.t5(0), models.t5(1)
    merged = core.to_tensors(core.merge([lazy(a | {"encoder.embed_tokens.weight": a["shared.weight"]}), lazy(b)]))
    assert torch.equal(merged["encoder.embed_tokens.weight"], mean(a["shared.weight"], b["shared.weight"]))
