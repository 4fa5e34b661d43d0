"""Each operation against plain torch, over shapes, dtypes and worker counts."""

import random

import pytest
import torch

from support.tensors import E4M3, E5M2, assert_same, lazy, read_all, real_values, refused, scaled, written
from weightloom import core
from weightloom.core.engine import CHUNK

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8_e4m3fn": E4M3, "fp8_e5m2": E5M2}
SHAPES = [(), (1,), (0,), (3, 0), (7, 5), (2, 3, 4, 5), (1, CHUNK), (3, CHUNK // 2 + 1)]


def model(seed, dtypes, spread=1.0):
    torch.manual_seed(seed)
    return {
        f"blocks.{index}.proj.weight": (spread * torch.randn(shape)).to(dtype)
        for index, (shape, dtype) in enumerate(zip(SHAPES, dtypes, strict=True))
    }


def rounded(values, dtype):
    limit = torch.finfo(dtype).max
    return values.clamp(-limit, limit).to(dtype)


@pytest.mark.parametrize("seed", range(8))
def test_merge_is_fp32_rounded_once_to_the_first_dtype(seed, tmp_path):
    rng = random.Random(seed)
    inputs = [model(10 * seed + n, rng.choices(list(DTYPES.values()), k=len(SHAPES))) for n in range(2 + seed % 7)]
    weights, normalize = [rng.uniform(0.2, 2) * rng.choice([1, 1, 1, -0.1]) for _ in inputs], seed % 2 == 0
    shares = [weight / sum(weights) if normalize else weight for weight in weights]
    loaded = [core.load(written(tmp_path / f"{n}.safetensors", tensors)) for n, tensors in enumerate(inputs)]

    saved = core.save(core.merge(loaded, weights, normalize), tmp_path / "out", workers=1 + seed % 4)

    expected, found, largest = {}, read_all(saved.path), inputs[shares.index(max(shares))]
    for key, first in inputs[0].items():
        exact = sum(tensors[key].float() * share for tensors, share in zip(inputs, shares, strict=True))
        expected[key] = (
            rounded(exact, first.dtype if first.itemsize > 1 else torch.bfloat16) if first.numel() else first
        )
        if largest[key].itemsize == 1 and first.numel() and first.itemsize < 4:  # an edit of fp8: either neighbour
            info = torch.finfo(expected[key].dtype)
            assert ((found[key].float() - exact).abs() <= info.eps * exact.abs().clamp(min=info.tiny)).all()
            expected[key] = found[key].to(expected[key].dtype)
    assert_same(found, expected)


@pytest.mark.parametrize("source", [*DTYPES.values(), torch.float64])
@pytest.mark.parametrize("target", DTYPES)
def test_cast(source, target):
    tensors = model(1, [source] * len(SHAPES), spread=50)
    result = core.to_tensors(core.cast(lazy(tensors), target, keys="*"), workers=3)
    assert_same(result, {k: rounded(v.float(), DTYPES[target]) if v.numel() else v for k, v in tensors.items()})


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float16])
def test_every_finite_code_widens_exactly(dtype):
    codes = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    finite = codes.float().isfinite()
    assert_same(core.cast(lazy({"w": codes[finite]}), "fp32"), {"w": codes[finite].float()})
    for bad in codes[~finite][:8].split(1):
        with refused("w in memory", "NaN or inf"):
            core.to_tensors(core.cast(lazy({"w": bad}), "fp32"))


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16, E5M2])
@pytest.mark.parametrize(("name", "dtype"), [("fp8_e4m3fn_scaled", E4M3), ("fp8_e5m2_scaled", E5M2)])
def test_quantize(source, name, dtype):
    tensors = model(2, [source] * len(SHAPES), spread=0.002)
    result = core.to_tensors(core.quantize(lazy(tensors), name, rounding="nearest"), "tagged", workers=2)
    for key, weight in tensors.items():
        expected = {key: weight}
        if weight.ndim == 2 and weight.numel():
            expected = dict(zip((key, key + "_scale"), scaled(weight, dtype), strict=True))
        assert_same({name: result[name] for name in expected}, expected)


@pytest.mark.parametrize("value", [0.0, 1e-44])
def test_a_layer_of_zeros_gets_a_usable_scale(value):
    quantized = core.quantize(lazy({"blocks.0.a.weight": torch.full((2, 2), value)}))
    assert core.to_tensors(quantized)["blocks.0.a.scale_weight"] > 0
    assert real_values(quantized)["blocks.0.a.weight"].abs().max() <= 2 * value


def test_a_wider_cast_after_a_merge_sees_the_unrounded_sum():
    a, b = torch.tensor([1.0], dtype=torch.bfloat16), torch.tensor([1.0078125], dtype=torch.bfloat16)
    merged = core.merge([lazy({"w": a}), lazy({"w": b})])
    for state_dict in (merged, core.hold(merged)):
        assert core.to_tensors(core.cast(state_dict, "fp32"))["w"].item() == 1.00390625
        assert core.to_tensors(state_dict)["w"].dtype == torch.bfloat16
    assert core.to_tensors(core.cast(core.cast(merged, "bf16"), "fp32"))["w"].item() == 1.0


@pytest.mark.parametrize(("dtype", "limit"), [("fp16", 65504), ("fp8_e4m3fn", 448), ("fp8_e5m2", 57344)])
def test_rounding_clamps_and_counts(dtype, limit):
    report = core.Report()
    values = lazy({"w": torch.tensor([1.05 * limit, -1.05 * limit, 1.0, 1e-9, 0.0, -0.0])})
    result = core.to_tensors(core.cast(values, dtype, keys="w", label="Cast #7"), report=report)
    assert result["w"].float().tolist() == [limit, -limit, 1, 0, 0, 0]
    assert report.rows == [("Cast #7", "2 values clamped"), ("Cast #7", "1 value flushed to zero")]


def test_an_overflow_of_our_own_stops_and_names_its_node():
    huge = lazy({"blocks.0.a.weight": torch.full((2, 2), 3e38)})
    merged = core.merge([huge, huge], normalize=False, label="Merge #3")
    for result in (merged, core.quantize(merged), core.cast(merged, "fp16")):
        with refused("Merge #3", "blocks.0.a.weight", "range of fp32"):
            core.to_tensors(result)


def test_the_worker_count_changes_no_byte(tmp_path):
    a, b = (lazy(model(seed, [torch.bfloat16] * len(SHAPES))) for seed in (1, 2))
    graph = core.quantize(core.merge([a, b], [0.3, 0.9]))
    assert len({core.save(graph, tmp_path / "out", workers=count).path.read_bytes() for count in (1, 2, 5)}) == 1
