"""The families that came after ComfyUI 0.33, and the one VAE that takes scales."""

import pytest
import torch

from support import models
from support.layouts import newer, sparse_file
from support.tensors import assert_same, lazy, read_all, refused, tag, written
from weightloom import core
from weightloom.core import families

NAMES = {
    newer.qwen_image21: "Qwen-Image 2.1",
    newer.flux3: "Flux 3",
    newer.moss_image: "MOSS-Image",
    newer.fibo2: "Fibo 2",
    newer.ming_image: "Ming-Image",
    newer.sensenova: "SenseNova U1.5",
    newer.yue2: "YuE2",
    newer.trellis2: "Trellis 2",
    newer.yue2_encoder: "YuE2's encoder",
    newer.ming_encoder: "Ming-Image's encoder",
    newer.qwen_image21_vae: "Qwen-Image 2.1 VAE",
    newer.yue2_vae: "YuE2 VAE",
    newer.trellis2_vae: "Trellis 2 VAE",
}
each_that_fuses = pytest.mark.parametrize("build", newer.FUSED)


@pytest.fixture
def load(tmp_path):
    def sparse(build):
        tensors = {key: ("U8" if "tokenizer" in key else "BF16", list(shape)) for key, shape in build().items()}
        return core.load(sparse_file(tmp_path / f"{build.__name__}.safetensors", tensors))

    return sparse


def names(model):
    return [component.family.name for component in model.anatomy.components]


@pytest.mark.parametrize("build", NAMES)
def test_each_is_of_one_family(build, load):
    model = load(build)
    assert names(model) == [NAMES[build]] and not core.inspect(model).warnings
    assert len(families.matching_families(build(), None)) == 1


@pytest.mark.parametrize(
    "build",
    [newer.qwen_image21, newer.flux3, newer.moss_image, newer.fibo2, newer.sensenova, newer.yue2, newer.trellis2],
)
def test_without_its_entry_it_gets_no_other_name(build, load, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [it for it in families.FAMILIES if not it.is_untried])
    (component,) = load(build).anatomy.components
    assert (component.kind, component.family.name) == ("diffusion", "unknown")


@pytest.mark.parametrize(
    ("added", "name"), [(["cap_pad_token"], "Z-Image"), (["cap_pad_token", "__ming_image__"], "Ming-Image")]
)
def test_pad_tokens_make_ming_image_a_z_image_unless_it_is_marked(added, name):
    (family,) = families.matching_families(newer.ming_image() | dict.fromkeys(added, (1,)), None)
    assert family.name == name


def lora_on(shapes, pieces, prefix="diffusion_model."):
    """The LoRA, and its change of each weight."""
    lora, changes = {}, {}
    for key in (key for key in shapes if any(f".{piece}." in key for piece in pieces)):
        (rows, columns), module = shapes[key], prefix + key.removesuffix(".weight")
        up, down = torch.randn(rows, 2), torch.randn(2, columns)
        lora |= {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down}
        changes[key] = up @ down
    return lazy(lora), changes


@each_that_fuses
@pytest.mark.parametrize("spelling", ["", "comfy", "kohya"])
def test_a_lora_of_the_pieces_bakes_into_fused_and_unfused_files(build, spelling):
    pieces, whole = newer.FUSED[build]
    lora, changes = lora_on(build(), pieces)
    lora = core.convert_lora(lora, spelling, NAMES[build]) if spelling else lora
    for key in [key for key in changes if f".{pieces[0]}." in key]:
        rows = [changes[key.replace(pieces[0], piece)] for piece in pieces]
        changes[key.replace(pieces[0], whole)] = torch.cat(rows)
    for shapes in (build(), newer.fused(build)):
        tensors = models.random_tensors(shapes, dtype=torch.float32)
        expected = {key: tensor + changes.get(key, 0) for key, tensor in tensors.items()}
        torch.testing.assert_close(core.to_tensors(core.bake_lora(lazy(tensors), lora)), expected)


@pytest.mark.parametrize("build", [*newer.FUSED, newer.fibo2])
def test_convert_lora_puts_the_dots_back_into_kohyas_names(build):
    layers = [key.removesuffix(".weight") for key, it in build().items() if len(it) == 2 and key.endswith(".weight")]
    factors = {"lora_up.weight": torch.ones(4, 1), "lora_down.weight": torch.ones(1, 4)}
    lora = {f"lora_unet_{it.replace('.', '_')}.{part}": factors[part] for it in layers for part in factors}
    modules = {key.rpartition(".lora_")[0] for key in core.convert_lora(lazy(lora)).tensors if ".lora_" in key}
    assert modules == {f"diffusion_model.{layer}" for layer in layers}


@pytest.mark.parametrize(
    ("build", "stack", "warning"),
    [
        (newer.qwen_image21, "transformer_blocks", ""),
        (newer.moss_image, "layers", ""),
        (newer.flux3, "single_blocks", ""),
        (newer.flux3, "txt_mode_blocks", "at one depth"),
        (newer.fibo2, "layers", "cross_attention"),
    ],
)
def test_the_stacks_that_comfyui_counts_are_pruned(build, stack, warning, load):
    pruned = core.prune(load(build), "0-1", stack)
    assert names(pruned) == [NAMES[build]]
    assert warning in str(pruned.report) and bool(pruned.report.warnings) == bool(warning)


@pytest.mark.parametrize(
    ("build", "stack"),
    [
        (newer.sensenova, "language_model.model.layers"),
        (newer.yue2, "model.layers"),
        (newer.trellis2, "img2shape.blocks"),
        (newer.moss_image, "text_embedder.blocks"),
    ],
)
def test_the_others_are_refused(build, stack, load):
    with refused(NAMES[build], "cannot be pruned"):
        core.prune(load(build), "0", stack)


def test_four_bits_spare_the_layer_whose_width_tells_qwen_image21(load):
    quantized = core.quantize(load(newer.qwen_image21), "nvfp4", "*").newly_quantized
    assert "img_in.weight" not in quantized and "proj_out.weight" in quantized


def test_a_yue2_checkpoint_keeps_its_encoder_right_under_the_prefix(load):
    encoder = load(newer.yue2_encoder)
    checkpoint = core.combine(core.combine(load(newer.yue2), encoder), load(newer.yue2_vae))
    assert names(checkpoint) == ["YuE2", "YuE2's encoder", "YuE2 VAE"] and not core.inspect(checkpoint).warnings
    assert {f"text_encoders.{key}" for key in encoder.tensors} <= checkpoint.tensors.keys()
    assert core.select(checkpoint, "@text").tensors.keys() == encoder.tensors.keys()


def h3_vae():
    shapes = models.layers(encoder__conv_in=(8, 3, 3, 3, 3), decoder__x_embedder=(32, 32))
    for block in ("decoder.transformer_blocks.0.", "decoder.transformer_blocks.1."):
        shapes |= models.layers(block, attn__to_qkv=(96, 32), ff__w2=(32, 128)) | {f"{block}scale1": (32,)}
    return models.random_tensors(shapes, dtype=torch.float16)


def in_int8(layer, shape):
    return {
        f"{layer}.weight": torch.randint(-127, 128, shape, dtype=torch.int8),
        f"{layer}.weight_scale": torch.rand(shape[0], 1),
        f"{layer}.comfy_quant": tag(format="int8_tensorwise"),
    }


def test_an_h3_vae_in_int8_is_copied_bit_for_bit(tmp_path):
    tensors = h3_vae() | in_int8("decoder.transformer_blocks.0.attn.to_qkv", (96, 32))
    vae = core.load(written(tmp_path / "vae.safetensors", tensors))
    assert not core.inspect(vae).warnings
    assert_same(read_all(core.save(vae, tmp_path / "copy.safetensors").path), tensors)


def test_outside_its_blocks_a_scale_is_warned_of(tmp_path):
    vae = core.load(written(tmp_path / "vae.safetensors", h3_vae() | in_int8("decoder.x_embedder", (32, 32))))
    assert "ignores the scales" in core.inspect(vae).warnings[0]


def test_it_is_quantized_only_by_name_and_saved_with_tags(tmp_path):
    checkpoint = core.combine(lazy(models.wan()), lazy(h3_vae()))
    assert not [key for key in core.quantize(checkpoint, keys="@linear").newly_quantized if key.startswith("vae.")]
    quantized = core.quantize(lazy(h3_vae()), keys="decoder.transformer_blocks")
    saved = read_all(core.save(quantized, tmp_path / "vae.safetensors").path)
    assert sum(key.endswith(".comfy_quant") for key in saved) == 4 and "scaled_fp8" not in saved
