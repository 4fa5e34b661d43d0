"""What is too large to hold is made again for each pass. That changes neither the result nor the report."""

import pytest
import torch

from support.loras import lora_of
from support.tensors import lazy
from weightloom import core
from weightloom.core.engine import memory

SHAPE = (528, 1280)
GRAPHS = {
    "slerp": lambda a, b, c: core.blend(a, b, 0.3, "slerp"),
    "ties": lambda a, b, c: core.merge_deltas(a, [b, c]),
    "della": lambda a, b, c: core.merge_deltas(a, [b, c], method="della"),
    "dora": lambda a, b, c: core.bake_lora(a, lazy(lora_of("dora columns", {"blocks.0.mix": SHAPE}))),
    "a cast that flushes": lambda a, b, c: core.merge([core.cast(a, "fp8_e4m3fn", "*"), b]),
    "a kept edit": lambda a, b, c: core.merge([core.quantize(a, keys="*"), b], [0.99, 0.01]),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("format", ["fp8_e4m3fn_scaled", "nvfp4"])
def test_holding_nothing_gives_the_same_file_and_figures(name, format, monkeypatch, tmp_path):
    torch.manual_seed(0)
    models = [lazy({"blocks.0.mix.weight": 0.02 * torch.randn(SHAPE)}) for _ in range(3)]
    result = core.quantize(GRAPHS[name](*models), format, "*")

    def saved():
        it = core.save(result, tmp_path / "out", if_exists="replace")
        return it.path.read_bytes(), str(it.report)

    held = saved()
    monkeypatch.setattr(memory, "MOST_HELD", 0)
    assert saved() == held
