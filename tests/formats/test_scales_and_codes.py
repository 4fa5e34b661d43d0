"""A scale is applied only to codes, and codes are never read without their scale, in any container."""

import json

import gguf
import pytest
import torch

from support import models
from support.gguf_files import packed, values_in, write_gguf
from support.tensors import (
    E4M3,
    E5M2,
    assert_same,
    lazy,
    read_all,
    real_values,
    refused,
    relative_error,
    scaled,
    sharded,
    tag,
    written,
)
from weightloom import core

WAN = {key: it for key, it in models.wan(depth=1).items() if not key.startswith("text_embedding")}
UP, DOWN = "blocks.0.ffn.0", "blocks.0.ffn.2"
FORMATS = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2", torch.int8: "int8_tensorwise"}
LAYOUTS = ("untagged", "no marker", "legacy", "tagged", "header")


def quantized(weight, dtype):
    if dtype is not torch.int8:
        return scaled(weight, dtype)
    scales = weight.float().abs().amax(1, keepdim=True) / 127
    return (weight / scales).round().to(dtype), scales


def spelled(layout, layer, scale, dtype=E4M3):
    """What lies beside a layer's weight, and the file's metadata."""
    fields = {"format": FORMATS[dtype]}
    beside = {
        "no marker": {f"{layer}.scale_weight": scale},
        "legacy": {
            f"{layer}.scale_weight": scale,
            f"{layer}.scale_input": torch.ones(()),
            "scaled_fp8": torch.zeros(2),
        },
        "tagged": {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": tag(**fields).bfloat16()},
    }.get(layout, {f"{layer}.weight_scale": scale})
    return beside, {"_quantization_metadata": json.dumps({"layers": {layer: fields}})} if layout == "header" else {}


def in_container(container, folder, tensors, metadata=None):
    if container == "gguf":
        wide = {key: it.half() if getattr(it, "dtype", None) in (E4M3, E5M2) else it for key, it in tensors.items()}
        return write_gguf(folder / "a.gguf", wide, "wan", metadata)
    if container == "pickle":
        torch.save(tensors, folder / "a.pt")
        return folder / "a.pt"
    return sharded(folder, tensors) if container == "shards" else written(folder / "a.safetensors", tensors, metadata)


def as_floats(tensors):
    return {key: it.float() for key, it in tensors.items()}


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_real_weights_lose_their_old_scale_and_widened_codes_get_theirs(container, layout, dtype, tmp_path):
    stale, metadata = spelled(layout, UP, quantized(WAN[f"{UP}.weight"], dtype)[1], dtype)
    codes, scale = quantized(WAN[f"{DOWN}.weight"], dtype)
    live = spelled(layout, DOWN, scale, dtype)[0] | {f"{DOWN}.weight": codes.to(torch.bfloat16)}
    loaded = core.load(in_container(container, tmp_path, WAN | stale | live, metadata))
    assert_same(real_values(loaded), as_floats(WAN) | {f"{DOWN}.weight": codes.float() * scale})
    assert "old scales of 1 layer" in str(loaded.report) and not loaded.report.warnings


@pytest.mark.parametrize("container", ["safetensors", "pickle", "shards"])
@pytest.mark.parametrize("peak", [1e-4, 0.3, 8, 200])
def test_a_copy_keeps_real_weights_of_any_size(peak, container, tmp_path):
    model = WAN | {f"{UP}.weight": WAN[f"{UP}.weight"] * (peak / WAN[f"{UP}.weight"].abs().max())}
    stale = spelled("legacy", UP, scaled(model[f"{UP}.weight"])[1])[0]
    loaded = core.load(in_container(container, tmp_path, model | stale))
    assert_same(read_all(core.save(loaded, tmp_path / "out" / "copy").path), model)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "int8_rotated", "convrot_w4a4", "asym_w4a8_int8"])
def test_what_any_format_leaves_beside_real_weights(format, tmp_path):
    leftovers = core.to_tensors(core.quantize(lazy(WAN), format, DOWN))
    assert_same(core.load(written(tmp_path / "a.safetensors", leftovers | WAN)), WAN)


def test_real_weights_in_plain_fp8_lose_their_old_scale(tmp_path):
    model = WAN | {f"{UP}.weight": WAN[f"{UP}.weight"].to(E4M3)}
    stale = {f"{UP}.weight_scale": scaled(WAN[f"{UP}.weight"])[1]}
    assert_same(core.load(written(tmp_path / "a.safetensors", model | stale)), model)


def test_codes_that_an_outlier_keeps_small_are_still_codes(tmp_path):
    codes, scale = scaled(
        WAN[f"{UP}.weight"].clone().index_put((torch.tensor(240), torch.tensor(3)), torch.tensor(40.0).bfloat16())
    )
    off_the_grid = codes.float() * 0.999
    path = written(tmp_path / "a.safetensors", WAN | {f"{UP}.weight": off_the_grid, f"{UP}.weight_scale": scale})
    assert torch.equal(real_values(core.load(path))[f"{UP}.weight"], off_the_grid * scale)


def in_blocks(format, weight, folder):
    """The bytes and their type. The gguf package decodes K types, but has no encoder for them."""
    if not format.endswith("K"):
        return packed(format, weight)
    path = core.save(core.quantize(lazy({f"{UP}.weight": weight.float()}), format), folder / "blocks.gguf").path
    (tensor,) = gguf.GGUFReader(path).tensors
    return tensor.data.copy(), tensor.tensor_type


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q6_K", "Q2_K"])
def test_blocks_may_hold_codes_or_real_weights(format, tmp_path):
    key, weight = f"{DOWN}.weight", WAN[f"{DOWN}.weight"]
    (codes, scale), other = scaled(weight), "blocks.0.other"
    tensors = WAN | {key: in_blocks(format, codes, tmp_path), f"{other}.weight": in_blocks(format, weight, tmp_path)}
    beside = spelled("legacy", DOWN, scale)[0] | spelled("legacy", other, scale)[0]
    path = in_container("gguf", tmp_path, tensors | beside)
    stored, loaded = values_in(path), core.load(path)
    expected = {name: stored[name] for name in tensors} | {key: stored[key] * scale}
    assert_same(real_values(loaded), expected)
    assert loaded.tensors[f"{other}.weight"].encoding == format
    again = values_in(core.save(core.quantize(loaded, "Q8_0"), tmp_path / "again.gguf").path)
    assert again.keys() == expected.keys() and relative_error(again[key], expected[key]) < 0.01

    with refused("lost the scales", key):
        real_values(core.load(in_container("gguf", tmp_path, tensors)))


def test_int8_codes_in_a_gguf_get_their_scales(tmp_path):
    codes, scales = quantized(WAN[f"{UP}.weight"], torch.int8)
    path = in_container("gguf", tmp_path, WAN | {f"{UP}.weight": codes, f"{UP}.weight_scale": scales})
    assert_same(real_values(core.load(path)), as_floats(WAN) | {f"{UP}.weight": codes * scales})


@pytest.mark.parametrize(("dtype", "stored"), [(E4M3, E4M3), (E5M2, E5M2), (E4M3, torch.bfloat16), (torch.int8,) * 2])
@pytest.mark.parametrize("container", ["safetensors", "gguf", "pickle", "shards"])
def test_codes_that_lost_their_scales_are_never_read(container, dtype, stored, tmp_path):
    codes = quantized(WAN[f"{UP}.weight"], dtype)[0].to(stored)
    loaded = core.load(in_container(container, tmp_path, WAN | {f"{UP}.weight": codes}))
    assert "lost the scales" in str(loaded.report) and str(core.inspect(loaded))
    for job in (real_values, lambda it: core.save(it, tmp_path / "out" / "copy")):
        with refused("lost the scales", UP, "another release"):
            job(loaded)
    with refused(UP):
        core.to_tensors(core.merge([lazy(WAN), loaded]))
    rest = {key: it for key, it in as_floats(WAN).items() if not key.startswith(UP)}
    assert_same(real_values(core.select(loaded, f"!{UP}")), rest)


@pytest.mark.parametrize("peak", [224, 400])
def test_codes_that_leave_room_below_their_limit_are_lost_too(peak, tmp_path):
    codes = {key: (it / it.abs().max() * peak).to(E4M3) if it.ndim == 2 else it for key, it in models.wan().items()}
    with refused("lost the scales"):
        core.to_tensors(core.load(written(tmp_path / "codes.safetensors", codes)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_large_real_weights_are_not_taken_for_codes(dtype, tmp_path):
    model = WAN | {f"{UP}.weight": (200 * WAN[f"{UP}.weight"]).to(dtype)}
    assert_same(core.load(written(tmp_path / "a.safetensors", model)), model)


def test_one_layer_among_many_may_have_lost_its_scale(tmp_path):
    codes, scale = scaled(WAN[f"{UP}.weight"][:8, :8])
    tensors = {f"blocks.{n}.a.weight": (codes.float() * scale).to(E4M3) for n in range(100)}
    tensors |= {"blocks.0.a.weight": codes, "blocks.0.a.scale_weight": scale, "blocks.11.a.weight": codes}
    with refused("lost the scales", "layers blocks.11.a.weight."):
        real_values(core.load(written(tmp_path / "a.safetensors", tensors)))
