import pytest
import torch

from support import models
from support.tensors import dequantized, lazy, refused
from weightloom import core
from weightloom.core.engine import CHUNK


def test_the_figures_are_those_of_plain_torch():
    a = models.wan() | {"blocks.0.big.weight": torch.randn(3, CHUNK // 2)}
    quantized = core.quantize(lazy(a))
    b, comparison = dequantized(core.to_tensors(quantized)), core.compare(lazy(a), quantized)
    for keys, found in ((list(a), comparison.total), *(([key], it) for key, it in comparison.tensors.items())):
        x, y = (torch.cat([model[key].double().flatten() for key in keys]) for model in (a, b))
        expected = ((x - y).norm() / x.norm(), torch.cosine_similarity(x, y, 0), (x - y).abs().max())
        assert (found.relative_error, found.cosine, found.largest) == pytest.approx(
            list(map(float, expected)), rel=1e-5
        )


def test_it_says_where_two_models_differ():
    a = models.wan() | {"only.a": torch.ones(1), "both": torch.ones(1), "zeros": torch.zeros(1)}
    b = models.wan() | {"only.b": torch.ones(1), "both": torch.ones(2), "zeros": torch.zeros(1)}
    b["blocks.2.ffn.0.weight"] = b["blocks.2.ffn.0.weight"] * 2
    report = core.compare(lazy(a), lazy(models.prefixed("model.diffusion_model.", b))).report
    rows, heat = dict(report.rows), report.view["heat_map"]
    assert (rows["Differing"], rows["Only in A"], rows["Other shape"]) == ("1 of 124 tensors", "1: only.a", "1: both")
    assert "only.b" in rows["Only in B"] and report.detail[1].split()[:3] == ["blocks.2.ffn.0.weight", "error", "100%,"]
    hot = [
        (block, kind)
        for block, row in zip(heat["blocks"], heat["errors"], strict=True)
        for kind, it in zip(heat["kinds"], row, strict=True)
        if it
    ]
    assert hot == [("blocks.2", "ffn.0")]


def test_models_with_nothing_in_common():
    with refused("share no selected weight"):
        core.compare(lazy(models.wan()), lazy(models.flux()))


def test_a_linear_layer_meets_its_1x1_convolution():
    a, b = torch.randn(8, 8, 1, 1), torch.randn(8, 8)
    found = core.compare(lazy({"q.weight": a}), lazy({"q.weight": b})).total.relative_error
    assert found == pytest.approx(float((a.squeeze() - b).norm() / a.norm()))
