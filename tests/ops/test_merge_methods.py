"""Against the mergekit and sd-mecha wheels."""

from functools import partial

import pytest
import torch
from mergekit.merge_methods import merge_tensors
from mergekit.sparsify import della_magprune
from sd_mecha.extensions.builtin.merge_methods import linear as mecha

from support import models
from support.hub import downloaded
from support.tensors import lazy, read_all, real_values, refused
from weightloom import core
from weightloom.core.engine import CHUNK, Step

SHAPES = {"a.weight": (33, 20), "a.bias": (33,), "conv.weight": (4, 6, 3, 3), "big.weight": (3, CHUNK // 2 + 7)}
DELTA_METHODS = ["ties", "task_arithmetic", "dare", "dare_ties", "della", "model_stock"]


@pytest.fixture(scope="module", params=["random", "SmolLM2"])
def family(request):
    """A base and two fine-tunes. Real bf16 differences are full of ties and zeros."""
    if request.param == "random":
        base, shared, own, other = (models.random_tensors(SHAPES, seed, torch.float32) for seed in range(4))
        return [base, *({key: base[key] + shared[key] / 4 + it[key] / 2 for key in base} for it in (own, other))]
    base, tuned = (read_all(downloaded(f"HuggingFaceTB/SmolLM2-135M{suffix}")) for suffix in ("", "-Instruct"))
    keys = [key for key in base if ".layers.7." in key]
    other = {key: base[key] + (tuned[key.replace(".7.", ".8.")] - base[key.replace(".7.", ".8.")]) for key in keys}
    return [{key: tensors[key] for key in keys} for tensors in (base, tuned, other)]


def assert_like(ours, oracle, family):
    values = real_values(ours)
    for key in family[0]:
        torch.testing.assert_close(values[key], oracle(*(model[key].float() for model in family)), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("method", ["linear", "slerp"])
@pytest.mark.parametrize("share", [0.3, 1.2])
def test_blend(family, method, share):
    def oracle(a, b, _):
        if method == "linear":
            return merge_tensors([a, b], "linear", parameters={"weight": [1 - share, share]})
        return merge_tensors([a.double(), b.double()], "slerp", base_index=0, parameters={"t": share}).float()

    assert_like(core.blend(lazy(family[0]), lazy(family[1]), share, method), oracle, family)


@pytest.mark.parametrize("method", ["add", "train_difference", "perpendicular"])
def test_add_difference(family, method):
    def oracle(c, a, b):
        if method == "perpendicular" and not torch.equal(a, c):
            return a + 0.7 * mecha.perpendicular_component.__wrapped__((a - c).double(), (b - c).double()).float()
        return a + (b - c) * (
            mecha.train_difference_mask.__wrapped__(a, b, c, 0.7) if method == "train_difference" else 0.7
        )

    c, a, b = map(lazy, family)
    assert_like(core.add_difference(a, b, c, 0.7, method), oracle, family)


@pytest.mark.parametrize(
    ("method", "density"),
    [
        ("ties", 0.2),
        ("ties", 0.95),
        ("ties", 1e-9),
        ("task_arithmetic", 1),
        ("model_stock", 1),
        ("dare", 1),
        ("dare_ties", 1),
        ("della", 1),
    ],
)
def test_deterministic_deltas(family, method, density, monkeypatch):
    # Among equal magnitudes, mergekit keeps whichever its unstable sort puts first. We keep the earliest.
    monkeypatch.setattr(torch, "argsort", partial(torch.argsort, stable=True))
    parameters = {} if method == "model_stock" else {"weight": [1.0, 0.6], "density": density, "lambda": 0.8}

    def oracle(*tensors):
        return merge_tensors(
            list(tensors), {"dare": "dare_linear"}.get(method, method), base_index=0, parameters=parameters
        )

    base, *tuned = map(lazy, family)
    ours = core.merge_deltas(base, tuned, parameters.get("weight"), method, density, parameters.get("lambda", 1.0))
    assert_like(ours, oracle, family)


@pytest.mark.parametrize("method", ["dare", "dare_ties", "della"])
def test_random_deltas_have_mergekits_statistics(method):
    torch.manual_seed(0)
    base, tuned = torch.zeros(600, 500), [torch.randn(600, 500) + 0.3 for _ in range(2)]
    ours = real_values(core.merge_deltas(lazy({"w": base}), [lazy({"w": it}) for it in tuned], None, method, 0.3))["w"]
    theirs = merge_tensors(
        [base, *tuned],
        {"dare": "dare_linear"}.get(method, method),
        base_index=0,
        parameters={"weight": 1.0, "density": 0.3},
    )
    for statistic in (torch.mean, torch.std, torch.count_nonzero, lambda it: (it * tuned[0]).mean()):
        assert float(statistic(ours)) == pytest.approx(float(statistic(theirs)), rel=0.03)


@pytest.mark.parametrize("shape", [(4000, 10), (500, 10, 3, 3)])
def test_della_keeps_by_rank_along_the_second_dimension(shape):
    delta = torch.arange(1.0, 11).view(1, 10, *[1] * (len(shape) - 2)).expand(shape).contiguous()
    ours = real_values(core.merge_deltas(lazy({"w": 0 * delta}), [lazy({"w": delta})], None, "della"))["w"]
    rates = [(it != 0).transpose(0, 1).flatten(1).float().mean(1) for it in (ours, della_magprune(delta, 0.5, 0.15))]
    torch.testing.assert_close(*rates, rtol=0, atol=0.05)


@pytest.mark.parametrize("method", ["dare", "della"])
def test_masks_differ_by_tensor_model_seed_and_position_and_by_nothing_else(method):
    ones = lazy({key: torch.ones(2, CHUNK) for key in "ab"})
    zeros = core.merge([ones, ones], [1, -1], normalize=False)

    def masks(weights=(1, 0), seed=0, workers=1):
        merged = core.merge_deltas(zeros, [ones, ones], weights, method, mask_seed=seed)
        return [tensor != 0 for tensor in core.to_tensors(merged, workers=workers).values()]

    a, b = masks()
    assert torch.equal(a, masks(workers=3)[0])
    for one, other in ((a, b), (a[0], a[1]), (a, masks((0, 1))[0]), (a, masks(seed=1)[0])):
        assert 0.48 < (one == other).float().mean() < 0.53


def every_merge(a, b, c):
    yield from (core.blend(a, b, 0.5, method) for method in ("linear", "slerp"))
    yield from (core.add_difference(a, b, c, 1, method) for method in ("add", "train_difference", "perpendicular"))
    yield from (core.merge_deltas(c, [a, b], None, method) for method in DELTA_METHODS)


@pytest.mark.parametrize("shape", [(), (1,), (4, 1), (4, 5)])
@pytest.mark.parametrize(
    "factors", [(1, 1, 1), (0, 0, 0), (1, -1, 0), (0, 1, 0), (1, 1, 0), (1e-30, 1e-30, 0), (1e25, 2e25, 0)]
)
def test_degenerate_inputs_give_no_nan(factors, shape):
    x = torch.rand(shape) + 1
    for merged in every_merge(*(lazy({"w": x * factor}) for factor in factors)):
        result = real_values(merged)["w"]
        assert result.isfinite().all()
        if len(set(factors)) == 1:
            torch.testing.assert_close(result, x * factors[0])


def test_the_limits_are_the_sensible_ones():
    x = torch.randn(9)
    zero, plus, minus = (lazy({"w": x * factor}) for factor in (0, 1, -1))
    for merged, factor in (
        (core.blend(plus, minus, 0.25, "slerp"), 0.5),
        (core.blend(zero, plus, 0.25, "slerp"), 0.25),
        (core.add_difference(zero, plus, zero, 1, "perpendicular"), 1),
        (core.merge_deltas(zero, [plus, minus], None, "model_stock"), 0),
        (core.merge_deltas(zero, [plus, plus], None, "model_stock"), 1),
    ):
        torch.testing.assert_close(real_values(merged)["w"], x * factor)


def test_every_method_takes_quantized_inputs_under_other_prefixes():
    quantized = [core.quantize(lazy(models.wan(seed, depth=1))) for seed in range(3)]
    wide = [lazy(real_values(model)) for model in quantized]
    quantized[1] = core.rename(quantized[1], "", "model.diffusion_model")
    for ours, expected in zip(every_merge(*quantized), every_merge(*wide), strict=True):
        torch.testing.assert_close(real_values(ours), real_values(expected), rtol=0, atol=0)


def test_a_difference_with_a_side_missing_adds_nothing():
    a, b = ({"x": torch.full((1,), value), "y": torch.full((1,), value)} for value in (1.0, 5.0))
    merged = core.add_difference(lazy(a), lazy(b), lazy({"x": torch.full((1,), 2.0)}), on_mismatch="keep_first")
    assert {key: tensor.item() for key, tensor in real_values(merged).items()} == {"x": 4, "y": 1}


def test_a_graph_that_uses_each_level_twice_does_linear_work(monkeypatch):
    def steps_run(depth):
        level, other, fills = lazy({"w": torch.randn(50)}), lazy({"w": torch.randn(50)}), []
        for index in range(depth):
            level = core.blend(level, core.merge([level, other], [1, -0.5]), 0.3, ("slerp", "linear")[index % 2])
        with monkeypatch.context() as patch:
            patch.setattr(Step, "needs", lambda *it, needs=Step.needs: fills.append(1) or needs(*it))
            assert real_values(level)["w"].isfinite().all()
        return len(fills)

    assert steps_run(30) <= 3 * steps_run(10)


@pytest.mark.parametrize("density", [1e-9, 0.01, 0.3, 0.95])
@pytest.mark.parametrize("levels", [2, 300, 10**9])
def test_ties_keeps_what_a_stable_sort_keeps(density, levels):
    torch.manual_seed(levels)
    delta = torch.randint(-levels, levels, (2 * CHUNK + 77,)).float() * (2.0**-140 * levels**3)
    order = delta.abs().argsort(descending=True, stable=True)[: max(1, int(density * len(delta)))]
    expected = torch.zeros_like(delta).index_copy_(0, order, delta[order])
    merged = core.merge_deltas(lazy({"w": torch.zeros_like(delta)}), [lazy({"w": delta})], density=density)
    assert torch.equal(real_values(merged)["w"], expected)


def test_bad_requests():
    model = lazy({"w": torch.ones(2)})
    with refused("model_stock needs 2"):
        core.merge_deltas(model, [model], method="model_stock")
    with refused("`density` above 0"):
        core.merge_deltas(model, [model], density=0)
    if not torch.cuda.is_available():
        with refused("no CUDA or ROCm device"):
            core.merge_deltas(model, [model], device="gpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU: the GPU paths are not tested")
@pytest.mark.parametrize("method", ["ties", "della"])
def test_the_gpu_agrees_with_the_cpu(family, method):
    base, *tuned = map(lazy, family)
    torch.testing.assert_close(
        *(real_values(core.merge_deltas(base, tuned, None, method, device=it)) for it in ("cpu", "gpu"))
    )
