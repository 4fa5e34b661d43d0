import pytest
import torch

from support import models
from support.models import prefixed
from support.tensors import assert_same, lazy, refused
from weightloom import core
from weightloom.core.model.dtypes import BF16
from weightloom.core.model.tensor import PlainTensor
from weightloom.nodes import NODE_CLASS_MAPPINGS

MARKERS = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
DIFFUSION = "model.diffusion_model."


def test_select_takes_a_component_out_as_its_own_loader_expects_it():
    checkpoint = lazy(models.checkpoint() | MARKERS)
    assert_same(core.select(checkpoint, "@diffusion"), models.unet(c=8) | MARKERS)
    assert_same(core.select(checkpoint, "@vae"), models.vae())
    assert_same(core.select(checkpoint, "@text"), models.clip())
    assert_same(core.select(checkpoint, "@vae", strip_prefix=False), prefixed("first_stage_model.", models.vae()))
    assert all(key.startswith(DIFFUSION) for key in core.select(checkpoint, "time_embed").tensors)


def test_select_drops_ema_weights():
    with_ema = models.checkpoint() | {
        "model_ema.decay": torch.ones(()),
        "model_ema.diffusion_modelout2bias": torch.ones(4),
    }
    assert_same(core.select(lazy(with_ema), "!model_ema"), models.checkpoint())


@pytest.mark.parametrize(
    ("find", "replace", "match", "expected"),
    [
        ("", "net", "prefix", ["net.a.b.a", "net.ab.a"]),
        ("a.", "", "prefix", ["b.a", "ab.a"]),
        ("a", "x.y", "prefix", ["x.y.b.a", "ab.a"]),
        ("a", "x", "segments", ["x.b.x", "ab.x"]),
        ("b.a", "", "segments", ["a", "ab.a"]),
        ("a", "\\1", "text", ["\\1.b.\\1", "\\1b.\\1"]),
    ],
)
def test_rename(find, replace, match, expected):
    values = [torch.zeros(1), torch.ones(1)]
    renamed = core.rename(lazy(dict(zip(["a.b.a", "ab.a"], values, strict=True))), find, replace, match)
    assert_same(renamed, dict(zip(expected, values, strict=True)))


def test_a_rename_that_collides_or_does_nothing_stops():
    model = lazy({"a.w": torch.ones(1), "b.w": torch.ones(1)})
    with refused("would both be called b.w"):
        core.rename(model, "a", "b")
    with refused("changes no key"):
        core.rename(model, "c", "d")
    with refused("nothing to look for"):
        core.rename(model)


def test_scales_and_their_marker_follow_a_rename():
    quantized = core.quantize(lazy(models.wan()))
    assert_same(core.rename(quantized, "", DIFFUSION), prefixed(DIFFUSION, core.to_tensors(quantized)))
    with refused("no loader would find its scale"):
        core.rename(quantized, "weight", "kernel", "segments")


def test_combine_puts_another_vae_in_and_leaves_nothing_of_the_old():
    old = models.checkpoint() | {"first_stage_model.loss.logvar": torch.ones(())}
    expected = models.checkpoint() | prefixed("first_stage_model.", models.vae(1))
    assert_same(core.combine(lazy(old), lazy(models.vae(1))), expected)
    assert_same(core.combine(lazy(old), core.select(lazy(models.checkpoint(1)), "@vae", strip_prefix=False)), expected)


def test_combine_builds_a_checkpoint_from_its_parts():
    built = core.combine(core.combine(lazy(models.unet(c=8) | MARKERS), lazy(models.vae())), lazy(models.clip()))
    assert_same(built, {key: it for key, it in models.checkpoint().items() if key != "alphas_cumprod"} | MARKERS)

    flux = core.combine(core.combine(lazy(models.flux()), lazy(models.t5())), lazy(models.vae()))
    parts = prefixed(DIFFUSION, models.flux()) | prefixed("vae.", models.vae())
    assert_same(flux, parts | prefixed("text_encoders.t5xxl.transformer.", models.t5()))


def test_prediction_markers_go_with_the_diffusion_model():
    swapped = core.combine(lazy(models.checkpoint() | MARKERS), lazy(models.unet(1, c=8)))
    assert_same(swapped, models.checkpoint() | prefixed(DIFFUSION, models.unet(1, c=8)))


def test_combine_asks_where_it_cannot_know():
    unknown = lazy({"blocks.0.a.weight": torch.ones(2, 2)})
    with refused("Give it a `prefix`"):
        core.combine(unknown, lazy(models.t5()))
    placed = core.combine(unknown, lazy(models.t5()), prefix="text_encoders.mine.transformer")
    assert "text_encoders.mine.transformer.shared.weight" in placed.tensors
    with refused("no diffusion model"):
        core.combine(lazy(models.vae()), lazy(models.wan()))


def test_combine_key_by_key():
    a, b = {"x": torch.zeros(1), "y": torch.zeros(1)}, {"y": torch.ones(1), "z": torch.ones(1)}
    assert_same(core.combine(lazy(a), lazy(b), "override_keys"), a | b)
    assert_same(core.combine(lazy(a), lazy(b), "add_keys", "second"), a | prefixed("second.", b))
    with refused("both have y"):
        core.combine(lazy(a), lazy(b), "add_keys")


def edit_metadata(metadata, **inputs):
    node = NODE_CLASS_MAPPINGS["WeightloomMetadata"]()
    return node.execute(state_dict=lazy({"w": torch.ones(1)}, metadata), **inputs)["result"][0].metadata


def test_the_metadata_node():
    before = {"modelspec.title": "old", "modelspec.author": "kept", "ss_a": "1", "ss_b": "2"}
    after = edit_metadata(before, title="new", license="MIT", entries="a = b = c\r\n\r\nempty=", remove="ss_*")
    assert after == {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.title": "new",
        "modelspec.author": "kept",
        "modelspec.license": "MIT",
        "a": "b = c",
        "empty": "",
    }


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"entries": "a = 1\njust words"}, "Line 2"),
        ({"entries": "config = not json"}, "`config` is not valid JSON"),
        ({"entries": "sshs_model_hash = 0"}, "only Save may write"),
        ({"entries": "_quantization_metadata = {}"}, "only Save may write"),
        ({"remove": "titel"}, "matches no metadata"),
    ],
)
def test_bad_metadata_stops_before_any_work(inputs, words):
    with refused(words):
        edit_metadata({"title": "x"}, **inputs)


@pytest.mark.parametrize(
    "edit",
    [
        core.cast,
        core.quantize,
        core.edit_metadata,
        lambda model: core.prune(model, "0"),
        lambda model: core.merge([model, model]),
        lambda model: core.select(model, "blocks"),
        lambda model: core.rename(model, "", "net"),
        lambda model: core.combine(model, lazy(models.vae())),
    ],
)
def test_stale_hashes_and_recipes_never_survive_an_edit(edit):
    stale = dict.fromkeys(
        ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256", "prompt", "workflow", "sd_merge_recipe"), "x"
    )
    assert edit(lazy(models.wan(), stale | {"title": "kept"})).metadata == {"title": "kept"}


def test_the_config_metadata_goes_with_its_component():
    whole = lazy(models.wan(), {"config": '{"transformer": {"num_layers": 4}, "vae": {"a": 1}}'})
    config = core.combine(whole, core.prune(whole, "0-1")).metadata["config"]
    assert config == '{"vae": {"a": 1}, "transformer": {"num_layers": 2}}'


def test_combine_names_the_encoder_and_the_vae_that_a_model_needs():
    def shapes(**sizes):
        return lazy({key.replace("__", "."): torch.zeros(1).expand(size) for key, size in sizes.items()})

    klein = shapes(img_in__weight=(1, 1), txt_in__weight=(1, 7680), double_stream_modulation_img__lin__weight=(1, 1))
    qwen = core.StateDict(
        {
            "model.embed_tokens.weight": PlainTensor((151936, 4096), BF16, None),
            "model.layers.0.q_norm.weight": PlainTensor((1,), BF16, None),
        }
    )
    with refused("Qwen 3 8B is no text encoder of this Flux.2, which takes: Qwen 3 4B."):
        core.combine(klein, qwen)
    tiny = shapes(taesd_decoder__1__weight=(64, 16, 3, 3))
    assert "needs the SD or SDXL VAE" in core.combine(lazy(models.sd15()), tiny).report.warnings[0]


def test_a_whole_checkpoint_does_not_replace_the_diffusion_model_by_the_way():
    ours, donor = lazy(models.checkpoint()), lazy(models.checkpoint(1), name="donor")
    with refused("donor is a whole checkpoint", "Select", "`@vae`"):
        core.combine(ours, donor)
    assert_same(
        core.combine(ours, core.cast(ours, "fp32", "@diffusion")),
        core.to_tensors(core.cast(ours, "fp32", "@diffusion")),
    )
    assert "now that of donor (after Select)" in str(core.combine(ours, core.select(donor, "@diffusion")).report)


def test_an_encoder_is_not_put_where_its_scales_would_be_ignored(tmp_path):
    pixart = core.to_comfy_keys(lazy(models.pixart_diffusers(d=8)))
    encoder = core.load(core.save(core.quantize(lazy(models.t5())), tmp_path / "t5").path)
    with refused("ignores the scales", "`dequantize`"):
        core.combine(pixart, encoder)
    assert not core.combine(pixart, core.cast(encoder, dequantize=True)).report.warnings


def test_what_an_edit_did_is_not_blamed_on_the_file():
    wan = lazy(models.wan(), name="wan.safetensors")
    assert "family of wan.safetensors (after Select)" in core.quantize(core.select(wan, "blocks")).report.warnings[0]
    assert "wan.safetensors (after Rename)" in core.quantize(core.rename(wan, "head", "top")).report.warnings[0]


def test_moving_values_is_no_edit(tmp_path):
    narrow = core.load(core.save(core.quantize(lazy(models.flux())), tmp_path / "fp8").path)
    for result in (core.to_diffusers_keys(narrow), core.merge([lazy(models.flux(1)), narrow], [0, 1])):
        assert not [it for it in core.save(result, tmp_path / "out").report.warnings if "edit" in it]
