import json
import random
from collections import Counter

import pytest
import torch

from support.tensors import (
    E4M3,
    E5M2,
    assert_same,
    dequantized,
    lazy,
    metadata_of,
    read_all,
    real_values,
    refused,
    scaled,
    tag,
    written,
)
from weightloom import core
from weightloom.core.engine import CHUNK

L = "blocks.1.proj"
NAMES = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2", torch.int8: "int8_tensorwise"}
OTHER = {"blocks.0.proj.weight": torch.ones(4, 6)}


def layer(dtype, seed=0, shape=(4, 6), scale_shape=()):
    torch.manual_seed(seed)
    return (40 * torch.randn(shape)).clamp(-127, 127).to(dtype), torch.rand(scale_shape) / 100


def spelled(layout, codes, scale, prefix=""):
    conf, name = {"format": NAMES[codes.dtype]}, prefix + L
    parts = {
        "legacy": {f"{name}.scale_weight": scale, prefix + "scaled_fp8": torch.zeros(2).to(codes.dtype)},
        "tagged": {f"{name}.weight_scale": scale, f"{name}.comfy_quant": tag(**conf)},
    }.get(layout, {f"{name}.weight_scale": scale})
    metadata = {"_quantization_metadata": json.dumps({"layers": {L: conf}})} if layout == "header" else None
    return {f"{name}.weight": codes} | parts, metadata


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("dtype", NAMES)
@pytest.mark.parametrize("layout", ["legacy", "tagged", "header", "untagged"])
def test_every_layout_is_one_tensor_of_real_values_and_is_copied_bit_for_bit(layout, dtype, prefix, tmp_path):
    codes, scale = layer(dtype)
    loaded = core.load(written(tmp_path / "a.safetensors", *spelled(layout, codes, scale, prefix)))
    key = f"{prefix}{L}.weight"
    assert list(loaded.tensors) == [key] and loaded.parameters == 24
    assert_same(real_values(loaded), {key: codes.float() * scale})

    path = core.save(loaded, tmp_path / "out", quant_layout="tagged").path
    saved = read_all(path)
    assert json.loads(bytes(saved.pop(f"{prefix}{L}.comfy_quant")))["format"] == NAMES[dtype]
    assert_same(saved, {key: codes, key + "_scale": scale})
    assert "_quantization_metadata" not in metadata_of(path)


@pytest.mark.parametrize("marker_size", [0, 2])
def test_a_legacy_file_comes_back_as_it_was_also_by_way_of_tags(marker_size, tmp_path):
    tensors = spelled("legacy", *layer(E4M3, scale_shape=(1,)))[0]
    tensors |= {"scaled_fp8": torch.zeros(marker_size).to(E4M3), f"{L}.scale_input": torch.tensor(0.5)}
    loaded = core.load(written(tmp_path / "a.safetensors", tensors))
    assert_same(loaded, tensors)
    assert_same(core.load(core.save(loaded, tmp_path / "tagged", quant_layout="tagged").path), tensors)


def test_fp8_is_never_widened_without_its_scale(tmp_path):
    tensors = {"a.weight": torch.tensor([[448.0]]).to(E4M3), "a.weight_scale": torch.tensor(0.001)}
    assert_same(
        real_values(core.load(written(tmp_path / "a.safetensors", tensors))),
        {"a.weight": torch.tensor([[448.0]]) * 0.001},
    )


def test_a_merge_reads_real_values_whatever_the_layouts(tmp_path):
    layers = [layer(E4M3, 0), layer(E5M2, 1), layer(torch.int8, 2, scale_shape=(4, 1))]
    loaded = [
        core.load(written(tmp_path / f"{layout}.safetensors", *spelled(layout, *parts)))
        for layout, parts in zip(("legacy", "tagged", "header"), layers, strict=True)
    ]
    exact = sum(codes.float() * scale * share for (codes, scale), share in zip(layers, (0.5, 0.25, 0.25), strict=True))
    merged = core.merge(loaded, [2, 1, 1])
    assert_same(merged, {f"{L}.weight": exact.bfloat16()})
    requantized = core.to_tensors(core.quantize(merged, rounding="nearest"))
    del requantized["scaled_fp8"]
    assert_same(requantized, dict(zip((f"{L}.weight", f"{L}.scale_weight"), scaled(exact), strict=True)))


@pytest.mark.parametrize("shape", [(3, CHUNK + 7), (CHUNK // 100, 301)])
def test_scales_by_row_across_chunks(shape, tmp_path):
    codes, scale = layer(torch.int8, shape=shape, scale_shape=(shape[0], 1))
    loaded = core.load(written(tmp_path / "a.safetensors", *spelled("tagged", codes, scale)))
    assert_same(real_values(loaded), {f"{L}.weight": codes.float() * scale})


@pytest.mark.parametrize("block", [None, [64, 32]])
def test_block_scales_are_decoded_and_keep_their_own_spelling(block, tmp_path):
    (rows, columns), (height, width) = (CHUNK // 900, 1000), block or (128, 128)
    codes, scale = layer(E4M3, shape=(rows, columns), scale_shape=(-(-rows // height), -(-columns // width)))
    tensors = {f"{L}.weight": codes, f"{L}.weight_scale_inv": scale}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = core.load(written(tmp_path / "model.safetensors", tensors))
    factors = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    assert_same(real_values(loaded), {f"{L}.weight": codes.float() * factors})

    copy = core.save(loaded, tmp_path / "copy", as_folder=True).path
    assert_same(read_all(copy), tensors)
    assert json.loads((copy / "config.json").read_text()) == config
    wide = core.save(core.cast(loaded, dequantize=True), tmp_path / "wide", as_folder=True).path
    assert json.loads((wide / "config.json").read_text()) == {}


def test_a_wide_weight_with_a_scale_is_multiplied_out(tmp_path):
    tensors = {
        "a.weight": torch.ones(2, 2).bfloat16(),
        "a.scale_weight": torch.tensor(2.0),
        "scaled_fp8": torch.zeros(2).to(E4M3),
    }
    assert_same(
        core.load(written(tmp_path / "a.safetensors", tensors)), {"a.weight": torch.full((2, 2), 2.0).bfloat16()}
    )


def u8(*shape):
    return torch.ones(shape, dtype=torch.uint8)


I8, ROWS = torch.ones(4, 6, dtype=torch.int8), torch.ones(4, 1)
UNDECODABLE = {
    "int8_rotated": {"weight": I8, "weight_scale": ROWS, "comfy_quant": tag(format="int8_tensorwise", convrot=True)},
    "int8_rotated ": {
        "weight": I8,
        "weight_scale": ROWS,
        "comfy_quant": tag(format="int8_tensorwise", params={"convrot": True}),
    },
    "nvfp4": {
        "weight": u8(4, 3),
        "weight_scale": u8(4, 1),
        "weight_scale_2": torch.ones(()),
        "comfy_quant": tag(format="nvfp4"),
    },
    "convrot_w4a4": {"weight": I8[:, :3], "weight_scale": ROWS[:, 0], "comfy_quant": tag(format="convrot_w4a4")},
    "future_format": {"weight": I8, "weight_scale": ROWS, "comfy_quant": tag(format="future_format")},
    "with shuffled": {"weight": I8, "weight_scale": ROWS, "comfy_quant": tag(format="int8_tensorwise", shuffled=1)},
    "unreadable tag": {"weight": I8, "weight_scale": ROWS, "comfy_quant": u8(9)},
    "uint8 codes with weight_scale": {"weight": u8(4, 6), "weight_scale": ROWS},
    "weight_zero_point": {"weight": I8, "weight_scale": ROWS, "weight_zero_point": ROWS},
    "int8 codes with weight_scale": {"weight": I8, "weight_scale": torch.ones(4, 2)},
    "bitsandbytes 4-bit": {"weight": u8(12, 1), "weight.absmax": ROWS, "weight.quant_state.bitsandbytes__nf4": u8(5)},
    "bitsandbytes int8": {"weight": I8, "SCB": ROWS[:, 0], "weight_format": u8()},
    "torchao": {"_weight_qdata": I8.to(E4M3), "_weight_scale": ROWS},
    "GPTQ or AWQ": {"qweight": I8.int(), "qzeros": I8.int(), "scales": ROWS.half(), "g_idx": torch.arange(4)},
    "MLX": {"weight": I8.to(torch.uint32), "scales": ROWS, "biases": ROWS},
    "quanto": {"weight._data": I8, "weight._scale": ROWS, "input_scale": torch.ones(())},
    "compressed-tensors": {"weight_packed": I8.int(), "weight_scale": ROWS, "weight_shape": torch.tensor([4, 6])},
}


@pytest.mark.parametrize("name", UNDECODABLE)
def test_other_formats_are_named_copied_and_pruned_but_never_taken_for_weights(name, tmp_path):
    parts = {f"{L}.{part}": tensor for part, tensor in UNDECODABLE[name].items()}
    loaded = core.load(written(tmp_path / "a.safetensors", parts | OTHER))
    assert name.strip() in str(core.inspect(loaded)) and len(loaded.tensors) == 2
    assert_same(core.cast(loaded, "fp16"), parts | {key: tensor.half() for key, tensor in OTHER.items()})
    assert_same(core.prune(loaded, "1"), {key.replace("blocks.1", "blocks.0"): it for key, it in parts.items()})
    for arithmetic in (lambda: core.merge([loaded, loaded]), lambda: core.cast(loaded, dequantize=True)):
        with refused(name.strip(), "a.safetensors", "not compute with"):
            arithmetic()


def test_ordinary_weights_called_scale_are_left_alone(tmp_path):
    tensors = {"norm.scale": torch.ones(2).to(E4M3), "mix.scale": torch.ones(2), "mix.weight": torch.ones(2, 2)}
    assert set(core.load(written(tmp_path / "a.safetensors", tensors)).tensors) == set(tensors)


def test_a_layer_may_straddle_two_shards_but_is_saved_in_one(tmp_path):
    codes, scale = layer(E4M3)
    written(tmp_path / "m-00001-of-00002.safetensors", {f"{L}.weight": codes} | OTHER)
    second = written(tmp_path / "m-00002-of-00002.safetensors", {f"{L}.scale_weight": scale})
    saved = core.save(core.load(second), tmp_path / "out", "tensor").path
    shard_of = json.loads((saved / "m.safetensors.index.json").read_text())["weight_map"]
    assert shard_of[f"{L}.weight"] == shard_of[f"{L}.scale_weight"] != shard_of["blocks.0.proj.weight"]
    with refused(f"no {L}.weight"):
        core.load(second.rename(tmp_path / "alone.safetensors"))


def test_a_scale_cannot_collide_with_another_key():
    with refused("need the name"):
        core.to_tensors(core.quantize(lazy(OTHER | {"blocks.0.proj.scale_weight": torch.ones(1)})))


def test_a_folders_config_does_not_mislead_its_library(tmp_path):
    (tmp_path / "config.json").write_text('{"a": 1, "quantization_config": {}}')
    loaded = core.load(written(tmp_path / "model.safetensors", *spelled("untagged", *layer(E4M3, shape=(4, 8)))))
    plain = core.save(core.cast(loaded, "fp8_e4m3fn", dequantize=True), tmp_path / "plain", as_folder=True)
    assert json.loads((plain.path / "config.json").read_text()) == {"a": 1} and not plain.report.warnings
    ours = core.save(core.quantize(loaded, "int8_per_row"), tmp_path / "ours", as_folder=True)
    assert "Only ComfyUI reads these scales" in ours.report.warnings[0]


@pytest.mark.parametrize(
    ("dtype", "scale_name", "scale_shape", "format"),
    [
        (E4M3, "weight_scale", (1,), "fp8_e4m3fn_scaled"),
        (E4M3, "weight_scale_inv", (), "fp8_e4m3fn_scaled"),
        (torch.int8, "weight_scale", (4, 1), "int8_per_row"),
    ],
)
def test_another_tools_layers_are_respelled_for_comfy(dtype, scale_name, scale_shape, format, tmp_path):
    codes, scale = layer(dtype, shape=(4, 8), scale_shape=scale_shape)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "compressed-tensors"}}')
    parts = {f"{L}.weight": codes, f"{L}.{scale_name}": scale.bfloat16(), f"{L}.input_scale": torch.ones(1)}
    loaded = core.load(written(tmp_path / "model.safetensors", parts))
    for result in (core.quantize(loaded, format), core.quantize_to_budget(loaded, "1MB")):
        saved = core.save(result, tmp_path / "out" / "x", quant_layout="tagged")
        found = read_all(saved.path)
        assert json.loads(bytes(found.pop(f"{L}.comfy_quant")))["format"] == NAMES[dtype] and not saved.report.warnings
        if dtype is not torch.int8:  # only a float format has a use for the source's input scale
            assert found.pop(f"{L}.input_scale").tolist() == [1]
        assert_same(found, {f"{L}.weight": codes, f"{L}.weight_scale": scale.bfloat16().float().squeeze(0)})


@pytest.mark.slow
def test_any_few_parts_of_a_layer_load_or_get_our_own_error(tmp_path):
    pool = [(name, part) for parts in UNDECODABLE.values() for name, part in parts.items()]
    pool += [("comfy_quant", tag(format=name)) for name in (*NAMES.values(), "mxfp8", None, [1])]
    pool += [("weight", torch.ones(shape).to(E4M3)) for shape in ((), (0,), (4, 6), (32, 32))]
    pool += [(name, torch.ones(())) for name in ("scale_weight", "weight_scale", "weight_scale_inv", "scaled_fp8")]
    rng, outcomes = random.Random(0), Counter()
    for number in range(400):
        parts = {f"{L}.{name}": part for name, part in rng.sample(pool, rng.randint(1, 4))}
        try:
            loaded = core.load(written(tmp_path / f"{number}.safetensors", parts | OTHER))
            outcomes["loaded"] += 1
            core.to_tensors(loaded)
            core.to_tensors(core.quantize(loaded))
        except core.WeightloomError:
            outcomes["refused"] += 1
    assert min(outcomes["loaded"], outcomes["refused"]) > 50
    with refused(f"{L}.comfy_quant but no {L}.weight"):
        core.load(written(tmp_path / "a.safetensors", {f"{L}.comfy_quant": tag(format="float8_e4m3fn")}))


def test_scales_in_a_second_file_are_applied_and_missed_when_it_is_not_there(tmp_path):
    weights = {f"double_blocks.{n}.mlp.fc1": 0.02 * torch.randn(96, 32) for n in range(3)}
    codes, scales = ({name: scaled(weight)[part] for name, weight in weights.items()} for part in (0, 1))
    model = tmp_path / "states_fp8.pt"
    torch.save({"module": {f"{name}.weight": it for name, it in codes.items()}}, model)
    assert "`_map`" in core.load(model).report.warnings[0]
    with refused("states_fp8.pt", "`_map`"):
        real_values(core.load(model))

    torch.save(scales, tmp_path / "states_fp8_map.pt")
    loaded = core.load(model)
    expected = {f"{name}.weight": codes[name].float() * scales[name] for name in weights}
    assert_same(real_values(loaded), expected)
    assert_same(dequantized(core.to_tensors(loaded)), expected)
    assert not loaded.report.warnings and tmp_path / "states_fp8_map.pt" in {
        it.path for it in loaded.provenance.sources
    }

    torch.save(dict(list(scales.items())[1:]), tmp_path / "states_fp8_map.pt")
    with refused("states_fp8_map.pt", "none for double_blocks.0.mlp.fc1"):
        core.load(model)


def test_plain_fp8_with_one_clamped_layer_is_not_taken_for_scaled(tmp_path):
    tensors = {f"blocks.{n}.a.weight": torch.full((4, 4), value).to(E4M3) for n, value in enumerate((448, 0.5))}
    assert not core.load(written(tmp_path / "a.safetensors", tensors)).report.warnings
