import json

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from support import models
from support.tensors import assert_same, bits, lazy, real_values, refused, relative_error, tag, written
from weightloom import core, host
from weightloom.cli.host import FolderHost
from weightloom.core.engine import CHUNK
from weightloom.nodes.precision import QuantizeToBudget

KEY = "blocks.0.a.weight"
KITCHEN = {
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "int8_rotated": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
}


@pytest.mark.parametrize("shape", [(4, 12), (4, CHUNK + 12), (CHUNK // 128, 300)])
def test_int8_per_row(shape):
    weight = (torch.randn(shape) * torch.rand(shape[0], 1)).bfloat16()
    scale = weight.float().abs().amax(1, keepdim=True) / 127
    result = core.to_tensors(core.quantize(lazy({KEY: weight}), "int8_per_row"))
    del result["blocks.0.a.comfy_quant"]
    assert_same(result, {KEY: (weight.float() / scale).round().to(torch.int8), KEY + "_scale": scale})


@pytest.mark.parametrize("shape", [(96, 256), (736, 768)])
@pytest.mark.parametrize("name", KITCHEN)
def test_kitchen_formats_are_its_own_bytes_and_read_back_as_its_values(name, shape, tmp_path):
    torch.manual_seed(0)
    weight, (layout, options) = (torch.randn(shape) * torch.rand(shape[0], 1) ** 8).bfloat16().float(), KITCHEN[name]
    weight[3], weight[5, :64] = 0, 0
    theirs, ours = QuantizedTensor.from_float(weight, layout, **options), core.quantize(lazy({KEY: weight}), name)
    for key, part in theirs.state_dict(KEY).items():
        assert torch.equal(bits(core.to_tensors(ours)[key]), bits(part))
    loaded = core.load(core.save(ours, tmp_path / "x").path)
    assert loaded.tensors[KEY].encoding == name and "0.3.64 cannot" in str(ours.report)
    assert_same(real_values(loaded), {KEY: theirs.dequantize()})


@pytest.mark.parametrize("name", ["int8_per_row", *KITCHEN, "asym_w4a8_int8", "w6a8_int8"])
def test_zeros_stay_zeros_and_an_overflow_stops(name):
    assert not real_values(core.quantize(lazy({KEY: torch.zeros(32, 256)}), name))[KEY].any()
    huge = lazy({KEY: torch.full((32, 256), 3e38)})
    with refused("range of fp32"):
        core.to_tensors(core.quantize(core.merge([huge, huge], normalize=False), name))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codebook": False},
        {"group_size": 32, "convrot_groupsize": 64},
        {"scale_dtype": torch.float32},
        {"bits": 6},
        {"bits": 6, "group_size": 32},
    ],
)
def test_kitchens_w4a8_and_w6a8_are_read_as_its_values(options, tmp_path):
    torch.manual_seed(0)
    theirs = QuantizedTensor.from_float(torch.randn(700, 768) * torch.rand(700, 1), "AsymW4A8Int8Layout", **options)
    fields = {name: it for name, it in options.items() if name.endswith("size")}
    format = "w6a8_int8" if "bits" in options else "asym_w4a8_int8"
    tensors = theirs.state_dict(KEY) | {"blocks.0.a.comfy_quant": tag(format=format, **fields)}
    assert (
        relative_error(real_values(core.load(written(tmp_path / "x.safetensors", tensors)))[KEY], theirs.dequantize())
        < 1e-6
    )


@pytest.mark.parametrize(("name", "bits"), [("asym_w4a8_int8", 4), ("w6a8_int8", 6)])
def test_kitchen_reads_our_w4a8_and_w6a8_which_have_no_more_error_than_its_own(name, bits):
    torch.manual_seed(0)
    weight = torch.randn(700, 768) * torch.rand(700, 1)
    theirs, ours = (
        QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", bits=bits),
        core.quantize(lazy({KEY: weight}), name),
    )
    error, stored = relative_error(theirs.dequantize(), weight), core.to_tensors(ours)
    for key, part in theirs.state_dict(KEY).items():
        assert (part.dtype, part.shape) == (stored[key].dtype, stored[key].shape)
        part.copy_(stored[key])
    assert relative_error(real_values(ours)[KEY], theirs.dequantize()) < 1e-6
    assert relative_error(theirs.dequantize(), weight) <= error


@pytest.mark.parametrize("in_header", [False, True])
def test_a_packed_format_from_the_future_is_not_taken_at_its_packed_shape(in_header, tmp_path):
    wide, layer = models.wan(depth=1), "blocks.0.ffn.0"
    tensors = wide | {f"{layer}.weight": torch.ones(256, 32, dtype=torch.uint8), f"{layer}.weight_lut": torch.ones(4)}
    metadata = {"_quantization_metadata": json.dumps({"layers": {layer: {"format": "w2"}}})} if in_header else None
    tensors |= {} if in_header else {f"{layer}.comfy_quant": tag(format="w2")}
    model = core.load(written(tmp_path / "x.safetensors", tensors, metadata))
    assert "w2  packed as [256, 32]" in str(core.inspect(model)) and "or more: 1 layer in w2" in str(model.report)
    lora = lazy({f"{layer}.lora_up.weight": torch.ones(256, 1), f"{layer}.lora_down.weight": torch.ones(1, 128)})
    for operation in (
        lambda: core.merge([lazy(wide), model], on_mismatch="keep_first"),
        lambda: core.bake_lora(model, lora, allow_unmatched=True),
        lambda: core.compare(lazy(wide), model),
        lambda: core.quantize(model, "int8_rotated"),
    ):
        with refused("stored as w2"):
            operation()
    assert_same(
        core.select(model, layer), core.to_tensors(core.select(core.load(core.save(model, tmp_path / "y").path), layer))
    )


def test_layers_of_a_shape_that_the_format_cannot_hold_are_reported():
    model = lazy({f"blocks.{n}.a.weight": torch.ones(shape) for n, shape in enumerate([(4, 64), (6, 64), (4, 66)])})
    for name in ("int8_per_row", "int8_rotated"):  # on CUDA, int8 multiplies only with both sides a multiple of 4
        assert "Not quantized: 2 layers" in str(core.quantize(model, name).report)
    with refused("columns in multiples of 32"):
        core.quantize(lazy(models.t5()), "mxfp8")


def test_the_file_fits_its_budget_and_more_bytes_lose_less(tmp_path):
    wan, errors = lazy(models.wan()), []
    for budget in (2_000_000, 2_300_000, 2_700_000, 4_000_000):
        fitted = core.quantize_to_budget(wan, f"fit {budget / 1e6} MB")
        assert min(budget - 80_000, wan.nbytes) < core.save(fitted, tmp_path / "x").nbytes <= budget
        errors.append(core.compare(wan, fitted).total.relative_error)
    assert errors == sorted(errors, reverse=True) and errors[-1] == 0


def test_a_budget_that_cannot_be_met_says_the_least():
    with pytest.raises(core.WeightloomError, match="with int8_per_row, nvfp4 the least is") as refusal:
        core.quantize_to_budget(lazy(models.wan()), "1MB", formats="int8_per_row,nvfp4")
    least = str(refusal.value).split("(")[1].split()[0].replace(",", "")
    assert ("nvfp4", "40 layers") in core.quantize_to_budget(lazy(models.wan()), f"{least}B").report.rows


@pytest.mark.parametrize(("outlier", "chosen"), [(1, "int8_per_row"), (300, "fp8_e4m3fn_scaled")])
def test_a_budget_counts_what_the_host_loses_by_rounding_int8_inputs(outlier, chosen):
    torch.manual_seed(0)
    network = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(256, 256))])})
    layer, inputs = network["blocks"][0][0], torch.randn(1, 64, 256)
    inputs[..., 0] *= outlier
    layer.weight.data[:, 0] /= outlier
    with core.listening(network) as profile:
        network["blocks"][0](inputs)
        fitted = core.quantize_to_budget(lazy(network.state_dict()), "80kB", profile(), "int8_per_row, fp8")
    assert fitted.tensors["blocks.0.0.weight"].encoding == chosen


@pytest.mark.parametrize(
    ("typed", "name"),
    [("int8_convrot", "int8_rotated"), (" W6A8", "w6a8_int8"), ("q4_k_s", "Q4_K"), ("NVFP4", "nvfp4")],
)
def test_a_format_may_be_typed_as_people_call_it(typed, name):
    model = lazy({KEY: torch.ones(32, 256)})
    assert core.quantize(model, typed).tensors[KEY].encoding == name
    assert core.quantize_to_budget(model, "12kB", formats=typed).tensors[KEY].encoding == name


def test_a_budget_warns_if_it_rounds_a_4_bit_model_again_or_makes_it_larger():
    small = core.hold(core.quantize(lazy(models.wan()), "Q4_K_M"))
    assert "rounded a second time" in str(core.quantize_to_budget(small, "2MB").report)
    assert "grows and gains nothing" in str(core.quantize_to_budget(small, "1GB").report)
    assert not core.quantize_to_budget(small, "1GB", formats=["Q4_K"]).report.warnings


def test_the_bytes_go_to_the_layer_whose_error_is_heard():
    torch.manual_seed(0)
    weight = torch.randn(64, 64)
    weight[:, 0] = 300  # it sets each row's scale, and is itself stored exactly
    model = lazy({f"blocks.{n}.a.weight": weight.bfloat16() for n in (0, 1)})
    shapes, loud = dict.fromkeys(model.tensors, (64, 64)), torch.ones(1, 64).index_fill(1, torch.tensor(0), 1e6)
    for sensitive in (0, 1):
        energy = {f"blocks.{n}.a.weight": (torch.ones(1, 64) if n == sensitive else loud, 1) for n in (0, 1)}
        fitted = core.quantize_to_budget(model, "14kB", core.Profile(shapes, {}, energy), ["fp8"])
        assert [it.encoding == "bf16" for it in fitted.tensors.values()] == [n == sensitive for n in (0, 1)]
        assert relative_error(real_values(fitted)[KEY], weight) < 0.03


@pytest.mark.parametrize("loudness", [1e-6, 1e6])
def test_a_layer_that_the_profile_missed_counts_as_a_typical_one(loudness):
    torch.manual_seed(0)
    weight = torch.randn(64, 64).bfloat16()
    model = lazy({f"blocks.{n}.a.weight": weight for n in range(5)})
    levels = {0: 100, 1: 0.01, 3: 10, 4: 0.1}
    energy = {f"blocks.{n}.a.weight": (torch.full((1, 64), loudness * it), 1) for n, it in levels.items()}
    profile = core.Profile(dict.fromkeys(model.tensors, (64, 64)), {}, energy)
    for budget, wide in (("32kB", [0, 3]), ("36kB", [0, 2, 3])):
        fitted = core.quantize_to_budget(model, budget, profile, ["int8_per_row"])
        assert [n for n, it in enumerate(fitted.tensors.values()) if it.encoding == "bf16"] == wide
        assert "no measure of 1 layer" in fitted.report.warnings[-1]


@pytest.mark.parametrize(("formats", "name"), [("int8_per_row, nvfp4", "a"), ("Q4_0, Q8_0", "a.gguf")])
@pytest.mark.parametrize("budget", [200_000, 260_000, 330_000])
def test_a_budget_covers_the_metadata_and_the_workflow(budget, formats, name, tmp_path):
    tensors = {f"blocks.{n}.a.weight": torch.randn(128, 256).bfloat16() for n in range(6)}
    model = lazy(tensors, {"modelspec.description": "é" * 8_000})
    by_core = core.quantize_to_budget(model, f"{budget}B", formats=formats.split(", "))
    assert core.save(by_core, tmp_path / name).path.stat().st_size <= budget
    with host.using(FolderHost(None, tmp_path)):
        (by_node,) = QuantizeToBudget().execute(state_dict=model, formats=formats, budget=f"{budget}B")["result"]
    assert by_node.metadata == model.metadata
    assert core.save(by_node, tmp_path / name, embedded={"workflow": "x" * 20_000}).path.stat().st_size <= budget
