"""A layer that clamping would ruin stops the run, however it is rounded."""

import pytest
import torch

from support.tensors import E4M3, lazy, refused
from weightloom import core

KEY = "blocks.0.a.weight"
WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["never", "always"], autouse=True)
def kernels(request, monkeypatch):
    if request.param == "always":
        pytest.importorskip("numba")
    monkeypatch.setenv("WEIGHTLOOM_KERNELS", request.param)


@pytest.mark.parametrize("rounding", ["auto", "nearest", "stochastic"])
def test_every_rounding_stops(rounding, tmp_path):
    huge, narrow = lazy({KEY: 1e5 * WEIGHT}), lazy({KEY: WEIGHT.to(E4M3)})
    edited = core.merge([narrow], [1e5], normalize=False)
    for model in (huge, edited):
        for dtype in ("fp16", "fp8_e4m3fn", "fp8_e5m2"):
            with refused("Cast #2", KEY, "ruin", "bf16"):
                core.to_tensors(core.cast(model, dtype, rounding=rounding, label="Cast #2"))
        with refused(KEY, "ruin"):
            core.save(core.quantize(model, "Q8_0", rounding=rounding), tmp_path / "a.gguf")


def test_so_does_a_merge_into_fp16_until_it_is_cast():
    merged = core.merge([lazy({KEY: WEIGHT.half()}), lazy({KEY: 1e6 * WEIGHT})])
    with refused(KEY, "Cast to bf16"):
        core.to_tensors(merged)
    assert torch.equal(
        core.to_tensors(core.cast(merged))[KEY], (WEIGHT.half().float() / 2 + 1e6 * WEIGHT / 2).bfloat16()
    )


def test_a_slight_excess_and_a_mask_are_clamped():
    tensors = {KEY: 120 * WEIGHT, "attn_mask": torch.tensor([0, -1e30])}
    found = core.to_tensors(core.cast(lazy(tensors), "fp8_e4m3fn", keys="*"))
    assert tensors[KEY].abs().max() > 448
    for key, tensor in tensors.items():
        assert torch.equal(found[key].float(), tensor.clamp(-448, 448).to(E4M3).float())
