"""Layers that other tools quantized, judged by those tools' own decoders."""

import json
import random

import convert_to_quant
import pytest
import torch
from comfy_kitchen.tensor import TensorCoreAWQW4A16Layout as Awq
from convert_to_quant.comfy import quant_ops
from safetensors.torch import load_file

from support.record_bitsandbytes import FOUR_BITS, RECORD, STRIDE
from support.tensors import E4M3, E5M2, assert_same, lazy, read_all, real_values, refused, relative_error, tag, written
from weightloom import core
from weightloom.core.engine import CHUNK

L = "blocks.0.proj"
KEY = f"{L}.weight"
STATE = "weight.quant_state.bitsandbytes__nf4"
BITSANDBYTES = load_file(RECORD)


def under(layer, parts):
    return {f"{layer}.{name}": it for name, it in parts.items()}


def opened(folder, parts, **others):
    return core.load(written(folder / "a.safetensors", under(L, parts) | others))


def tag_in(tensors, name="comfy_quant"):
    return json.loads(bytes(tensors[f"{L}.{name}"]))


def recorded(name):
    return {key.removeprefix(f"{name}."): it for key, it in BITSANDBYTES.items() if key.startswith(f"{name}.")}


def musubi(shape=(32, 256), run=64, dtype=E4M3):
    """By its formula, since musubi-tuner is no package. With no `run`, a scale for each row."""
    weight = torch.randn(shape).bfloat16() / 50
    runs = weight.unflatten(1, (-1, run)) if run else weight
    scales = runs.abs().amax(-1, keepdim=True) / 448
    codes = (runs.float() / scales.float()).clamp(-448, 448).to(dtype)
    return {"weight": codes.view(shape), "scale_weight": scales}, (codes.float() * scales.float()).view(shape)


def awq(shape=(32, 256), run=64, offsets="weight_zeros"):
    codes = torch.randint(-128, 128, (shape[0], shape[1] // 2), dtype=torch.int8)
    scales, zeros = (torch.randn(2, shape[1] // run, shape[0]) / 100).bfloat16()
    params = Awq.Params(
        scale=scales.float(), zeros=zeros.float(), group_size=run, orig_dtype=torch.float32, orig_shape=shape
    )
    parts = {"weight": codes, "weight_scale": scales, offsets: zeros}
    return parts | {"comfy_quant": tag(format="awq_w4a16", group_size=run)}, Awq.dequantize(codes, params)


@pytest.mark.parametrize("name", [*FOUR_BITS, "int8"])
def test_bitsandbytes_has_its_true_shape_and_values_and_is_copied(name, tmp_path):
    model = opened(tmp_path, recorded(name))
    assert model.tensors[KEY].shape == FOUR_BITS.get(name, [(16, 128)])[0]
    found = real_values(model)[KEY].flatten()[::STRIDE]
    torch.testing.assert_close(found, BITSANDBYTES[f"decoded.{name}"], rtol=1e-6, atol=0)
    assert_same(model, under(L, recorded(name)))


def test_bitsandbytes_across_chunks(tmp_path):
    parts, times = recorded("nf4_nested"), 70
    state = tag_in(under(L, parts), STATE)
    whole = real_values(opened(tmp_path / "one", parts))[KEY].flatten()[: 256 * 64]
    for name, size in (("weight", 256 * 32), ("weight.absmax", 256), ("weight.nested_absmax", 1)):
        parts[name] = torch.cat([parts[name][:size]] * times)
    parts[STATE] = tag(**state | {"shape": [256 * 64, times]})
    assert_same(real_values(opened(tmp_path, parts)), {KEY: whole.repeat(times).view(-1, times)})


@pytest.mark.parametrize(("run", "offsets"), [(64, "weight_zeros"), (32, "weight_zero")])
def test_awq_is_what_comfy_kitchen_decodes_and_is_copied(run, offsets, tmp_path):
    parts, expected = awq((CHUNK // 150, 192), run, offsets)
    model = opened(tmp_path, parts)
    assert_same(real_values(model), {KEY: expected})
    assert_same(model, under(L, parts))


@pytest.mark.parametrize(("run", "dtype"), [(64, E4M3), (16, E5M2), (192, E4M3), (None, E4M3)])
def test_musubis_scales_by_run_and_by_row(run, dtype, tmp_path):
    parts, expected = musubi((CHUNK // 150, 192), run, dtype)
    model = opened(tmp_path, parts)
    assert_same(real_values(model), {KEY: expected})
    assert_same(real_values(core.load(core.save(model, tmp_path / "copy").path)), {KEY: expected})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("float8_e4m3fn_rowwise", {"scaling_mode": "row"}),
        ("float8_e4m3fn_blockwise", {"scaling_mode": "block", "block_size": 64}),
        ("int8_blockwise", {"int8": True, "scaling_mode": "block", "block_size": 128}),
    ],
)
def test_convert_to_quants_rows_and_tiles(name, options, tmp_path):
    source, path = written(tmp_path / "wide.safetensors", {KEY: torch.randn(256, 384) / 50}), tmp_path / "a.safetensors"
    convert_to_quant.quantize(str(source), str(path), comfy_quant=True, simple=True, optimizer="original", **options)
    stored = load_file(path)
    scales = stored[f"{L}.weight_scale"]
    layout = getattr(quant_ops, quant_ops.QUANT_ALGOS[name]["comfy_tensor_layout"])
    how = {"block_size": options.get("block_size"), "is_weight": True, "orig_dtype": torch.float32}
    untagged = opened(tmp_path / "untagged", {"weight": stored[KEY], "scale_weight": scales})
    for model in (core.load(path), untagged):
        assert_same(real_values(model), {KEY: layout.dequantize(stored[KEY], scales, **how)})
        assert model.tensors[KEY].is_foreign and tag_in(core.to_tensors(model))["format"] == name
    assert_same(core.load(path), stored)


@pytest.mark.parametrize("layout", ["auto", "legacy", "tagged"])
@pytest.mark.parametrize("run", [64, None])
def test_beside_plain_scaled_layers_a_copy_has_a_tag_that_comfy_refuses(run, layout, tmp_path):
    """ComfyUI would take `scale_weight` under a marker for one scale, and skip it under none."""
    plain = under("blocks.1.proj", {"weight": torch.full((4, 4), 448.0).to(E4M3), "scale_weight": torch.tensor(0.01)})
    saved = core.save(opened(tmp_path, musubi(run=run)[0], **plain), tmp_path / "copy", quant_layout=layout)
    found = read_all(saved.path)
    assert tag_in(found)["format"] in ("float8_e4m3fn_runwise", "float8_e4m3fn_rowwise")
    assert f"{L}.scale_weight" not in found and "stock ComfyUI does not decode" in saved.report.warnings[0]


def test_comfys_own_tag_does_not_stay_on_fp8_with_a_scale_for_each_row(tmp_path):
    parts = musubi(run=None)[0] | {"comfy_quant": tag(format="float8_e4m3fn")}
    assert tag_in(core.to_tensors(opened(tmp_path, parts)))["format"] == "float8_e4m3fn_rowwise"


KINDS = {"musubi": lambda: musubi()[0], "awq": lambda: awq()[0], "nf4": lambda: recorded("nf4")}
KINDS["int8"] = lambda: recorded("int8")


@pytest.mark.parametrize("kind", KINDS)
def test_every_operation_takes_them_and_quantize_leaves_none_foreign(kind, tmp_path):
    parts = KINDS[kind]()
    model = opened(tmp_path, parts, **under("blocks.1.proj", parts), **under("head", parts))
    values = real_values(model)
    rows, columns = values[KEY].shape
    up, down = torch.randn(rows, 2) / 10, torch.randn(2, columns) / 10
    baked = core.bake_lora(model, lazy({f"{L}.lora_up.weight": up, f"{L}.lora_down.weight": down}))
    torch.testing.assert_close(real_values(baked)[KEY], values[KEY] + up @ down)
    other = {key: it.flip(0) for key, it in values.items()}
    torch.testing.assert_close(real_values(core.merge([model, lazy(other)]))[KEY], (values[KEY] + other[KEY]) / 2)
    core.compare(model, lazy(values))
    for result in (core.quantize(model), core.quantize(model, "Q8_0"), core.quantize_to_budget(model, "1MB")):
        assert not any(it.is_foreign for it in result.tensors.values())
        assert all(relative_error(it, values[key]) < 0.04 for key, it in real_values(result).items())


@pytest.mark.parametrize(
    ("kind", "change", "name"),
    [
        ("nf4", {STATE: tag(shape=[2**40, 2**40], blocksize=64)}, "bitsandbytes 4-bit"),
        ("nf4", {STATE: tag(shape=[16, 128], blocksize=0)}, "bitsandbytes 4-bit"),
        ("nf4", {"weight": torch.ones(512, 1).bfloat16()}, "bitsandbytes 4-bit"),
        ("int8", {"weight_format": torch.tensor(2, dtype=torch.uint8)}, "bitsandbytes int8"),
        ("awq", {"comfy_quant": tag(format="awq_w4a16", group_size=32)}, "awq_w4a16"),
        ("awq", {"comfy_quant": tag(format="awq_w4a16", layout="tiled")}, "awq_w4a16"),
        ("musubi", {"scale_weight_tensor": torch.ones(())}, "scale_weight_tensor"),
        ("musubi", {"scale_weight": torch.ones(32, 3, 1)}, "scale_weight"),
    ],
)
def test_what_does_not_add_up_is_refused_by_name(kind, change, name, tmp_path):
    with refused(name, "not compute with"):
        real_values(opened(tmp_path, KINDS[kind]() | change))


def test_a_config_names_an_unknown_packing(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "sdnq"}}')
    with refused("sdnq"):
        real_values(opened(tmp_path, {"weight": torch.ones(4, 4, dtype=torch.uint8), "scale": torch.ones(4, 1)}))


def test_a_damaged_part_gives_values_or_our_own_error(tmp_path):
    rng = random.Random(0)
    kinds = [*(make() for make in KINDS.values()), recorded("nf4_nested")]
    kinds.append(musubi()[0] | {"scale_weight": torch.ones(1, 8), "comfy_quant": tag(format="float8_e4m3fn_blockwise")})
    odd = [
        torch.ones(shape).to(dtype)
        for shape in ((), (0,), (0, 2), (16,), (1, 8))
        for dtype in (torch.uint8, E4M3, float)
    ]
    for number in range(150):
        parts = dict(rng.choice(kinds))
        name = rng.choice(list(parts))
        if name in (STATE, "comfy_quant"):
            fields = tag_in(under(L, parts), name)
            field = rng.choice([*fields, "group_size"])
            parts[name] = tag(**fields | {field: rng.choice([None, -1, 64.0, 10**30, "a", [], [0], [[1]], {}])})
        else:
            parts[name] = rng.choice(odd)
        try:
            real_values(opened(tmp_path / str(number), parts))
        except core.WeightloomError:
            continue
