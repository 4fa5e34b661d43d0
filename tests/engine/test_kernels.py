"""Fused kernels give the bytes, the figures and the errors of the plain steps, which other files hold against torch."""

import random
from collections import defaultdict

import pytest
import torch

from support.tensors import lazy
from weightloom import core
from weightloom.core.engine import CHUNK, memory, run_steps
from weightloom.core.engine.plan import inputs_first
from weightloom.core.files.containers import DEFAULT
from weightloom.core.fusion.rewrite import fused
from weightloom.core.fusion.terms import DTYPES
from weightloom.core.quant import FORMATS
from weightloom.core.steps.casts import Round, widened
from weightloom.core.steps.rounding import Rounding, rounded_to
from weightloom.core.steps.rounding.grids import SECTION
from weightloom.core.steps.rounding.nearest import NearestFloats
from weightloom.core.steps.scales import MultiplyByScales, TensorScale
from weightloom.core.steps.sources import InMemory
from weightloom.core.steps.sums import WeightedSum

pytest.importorskip("numba")

KEY = "blocks.0.ffn.weight"
NARROWER = DTYPES[1:]


def raw(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def outcome(outputs, rewrite):
    chunks = defaultdict(list)
    try:
        findings = run_steps(outputs, lambda key, start, it: chunks[key].append(raw(it)), None, 1, rewrite)
    except core.WeightloomError as error:
        return str(error)
    return {key: b"".join(it) for key, it in chunks.items()}, str(findings.report)


def both_ways(*steps):
    """What the steps give, once it is shown to be the same with kernels."""
    outputs = {str(number): step for number, step in enumerate(steps)}
    assert any("Fused" in repr([type(it).__mro__, vars(it)]) for it in inputs_first([*fused(outputs).values()]))
    plain, fast = outcome(outputs, dict), outcome(outputs, fused)
    is_same = plain == fast  # pytest would take minutes to show the difference
    assert is_same, [it if isinstance(it, str) else it[1] for it in (plain, fast)]
    return plain


def stored(state_dict):
    tensor = state_dict.tensors[KEY]
    return [tensor.stored] if hasattr(tensor, "stored") else list(tensor.data_steps.values())


def source(tensor):
    return InMemory(tensor, "a.safetensors")


def every_code(dtype):
    half = 1 << 8 * dtype.itemsize - 1
    return torch.arange(-half, half).to(torch.int8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def finite(codes):
    return codes[codes.float().isfinite()]


def around_every_code(dtype):
    """Each value of the type, each tie between two, and the fp32 on either side of those."""
    values = finite(every_code(dtype)).double().unique()
    points = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    tiny = torch.tensor([-0.0, 1e-45, -1e-45, 1e-39, 1.2e-38])
    points = torch.cat([points, points.nextafter(points * 2), points.nextafter(points * 0), tiny])
    return points[points.abs() <= values.max()]


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", NARROWER)
def test_every_code_widens_as_in_torch(dtype):
    codes = finite(every_code(dtype))
    assert both_ways(widened(source(codes)))[0]["0"] == raw(codes.float())


@pytest.mark.parametrize("dtype", NARROWER)
def test_codes_ties_and_subnormals_round_as_in_torch(dtype):
    values = around_every_code(dtype)
    results, report = both_ways(Round(source(values), dtype, "Cast"))
    assert results["0"] == raw(values.to(dtype))
    assert ("flushed to zero" in report) == (dtype != torch.bfloat16)


@pytest.mark.parametrize("target", NARROWER)
@pytest.mark.parametrize("dtype", NARROWER)
def test_every_code_of_one_type_in_every_other(dtype, target):
    codes = finite(every_code(dtype))
    limit = torch.finfo(target).max
    both_ways(Round(widened(source(codes)), target, "Cast"))  # which may stop, but then in the same words
    for given in (codes[codes.float().abs() <= it] for it in (1.1 * limit, limit)):
        results, _ = both_ways(Round(widened(source(given)), target, "Cast"))
        assert results["0"] == raw(given.float().clamp(-limit, limit).to(target))


@pytest.mark.parametrize("target", DTYPES[3:])
@pytest.mark.parametrize("factor", [0, 1e-44, 1e-38, 0.37, 1, 1e33])
def test_scaled_codes(factor, target):
    values = source(around_every_code(target) * factor)
    scale = TensorScale(values, torch.finfo(target).max, "Quantize")
    assert not isinstance(both_ways(NearestFloats(values, scale, target, "Quantize"), scale), str)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_nan_and_inf_stops_the_run_and_names_its_file(dtype):
    codes = every_code(torch.bfloat16).float() if dtype == torch.float32 else every_code(dtype)
    spoiled = codes[~codes.float().isfinite()]
    for code in spoiled.split(1)[:: len(spoiled) // 8 + 1] + spoiled.split(1)[-1:]:
        values = WeightedSum([(widened(source(torch.cat([noise(40, seed=0).to(dtype), code]))), 0.5)], "Merge")
        scale = TensorScale(values, 448, "Quantize")
        ends = [Round(values, it, "Save") for it in NARROWER] + [NearestFloats(values, scale, DTYPES[3], "Quantize")]
        for end in [
            *ends,
            values,
            rounded_to(DTYPES[3], values, source(torch.ones(41)), Rounding("auto", KEY, "Cast")),
        ]:
            assert "a.safetensors holds NaN or inf" in both_ways(end)


@pytest.mark.parametrize("weights", [(4, 1), (4, -4), (1e39, 1)])
def test_an_overflow_names_the_node(weights):
    large = source(torch.full((50,), 2e38))
    total = WeightedSum([(large, weight) for weight in weights], "Merge")
    assert "Merge: 0 went beyond the range of fp32" in both_ways(Round(total, torch.bfloat16, "Save"))


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_of_sums(seed, monkeypatch):
    choose = random.Random(seed)
    monkeypatch.setattr(memory, "MOST_HELD", choose.choice([0, memory.MOST_HELD]))
    count = choose.choice([1, 7, 2048, 2049, 5000, 5000, 5000, CHUNK + 33])
    types = [*DTYPES, torch.int8, torch.float64]
    steps = [
        widened(source((noise(count, seed=seed + it) * choose.choice([1e-6, 0.02, 3])).to(choose.choice(types))))
        for it in range(3)
    ]
    for _ in range(choose.randint(1, 5)):
        if choose.random() < 0.3:
            scale = source(torch.tensor([choose.uniform(0, 2)]))
            steps.append(MultiplyByScales(choose.choice(steps), scale, count, (1, 1)))
        else:
            weights = [choose.choice([1, 1, -1, 0, 1e-38, choose.random()]) for _ in range(choose.randint(1, 4))]
            steps.append(WeightedSum([(choose.choice(steps), it) for it in weights], "Merge"))
    scale = TensorScale(steps[-1], 448, "Quantize")
    ends = [
        steps[-1],
        Round(steps[-1], choose.choice(NARROWER), "Cast"),
        NearestFloats(steps[-1], scale, DTYPES[3], "Quantize"),
        rounded_to(choose.choice(NARROWER), steps[-1], steps[0], Rounding("auto", KEY, "Cast")),
    ]
    assert not isinstance(both_ways(*choose.sample(ends, choose.randint(1, 4))), str)


def stored_as(state_dict, name, rounding="auto"):
    if name in FORMATS:
        return core.quantize(state_dict, name, rounding=rounding)
    return core.cast(state_dict, name, dequantize=True, rounding=rounding)


@pytest.mark.parametrize("rounding", ["auto", "nearest", "stochastic"])
@pytest.mark.parametrize("name", ["fp8_e4m3fn", "fp8_e5m2", *(it.name for it in FORMATS.values() if DEFAULT.holds(it))])
def test_edits_of_a_narrow_model(name, rounding):
    weight = 0.02 * noise(SECTION // 512 + 32, 512, seed=0)
    weight[:2], weight[2] = 0, weight[2] * 1e-36
    model, other = (core.hold(stored_as(lazy({KEY: it}), name)) for it in (weight, weight.flip(0)))
    for share in (0.0003, 0.01, 0.5):
        edited = core.merge([model, other], [1 - share, share])
        for target in (name, "bf16"):
            assert not isinstance(both_ways(*stored(stored_as(edited, target, rounding))), str)


@pytest.mark.parametrize("name", ["fp8_e4m3fn_scaled", "int8_per_row", "mxfp8"])
def test_an_edit_in_several_chunks_and_at_the_ends_of_the_range(name):
    for size in (1e-30, 1, 1e25):
        model = core.hold(stored_as(lazy({KEY: size * noise(1760, 352, seed=0)}), name))
        edited = core.merge([model, lazy({KEY: size * noise(1760, 352, seed=1)})], [0.999, 0.001])
        assert not isinstance(both_ways(*stored(stored_as(edited, name))), str)


@pytest.mark.parametrize("method", ["ties", "dare_ties", "della"])
@pytest.mark.parametrize("density", [1e-9, 0.3, 0.99, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_votes(method, density, dtype):
    rows = 1100 if (method, density) == ("ties", 0.3) else 20
    base = noise(rows, 999, seed=0)
    tuned = [lazy({KEY: (base + 0.01 * noise(rows, 999, seed=seed)).to(dtype)}) for seed in (1, 2, 3)]
    merged = core.merge_deltas(lazy({KEY: base.to(dtype)}), tuned, [0.7, -0.7, 1.3], method, density)
    assert not isinstance(both_ways(*stored(merged)), str)


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_1"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_blocks(name, is_weighted):
    weight = (noise(71, 256, seed=0) ** 3 * torch.logspace(-12, 5, 71)[:, None]).clamp(-7e4, 7e4)
    weight[40], weight[41], weight[42], weight[43, ::2] = 0, -0.0, weight[42].abs(), -1
    tensor, energy = lazy({KEY: weight}).tensors[KEY], noise(1, 256, seed=1) ** 4 if is_weighted else None
    packed = FORMATS[name].quantize(tensor, Rounding("auto", KEY, "Quantize"), energy)
    assert not isinstance(both_ways(packed.codes.data), str)
