"""What other tools leave out of a GGUF's header, and what Save must put right in it."""

import gguf
import pytest
import torch

from support import models
from support.ggml_shapes import in_ggml_shape, shapes_once_loaded
from support.gguf_files import entries_of, values_in
from support.tensors import assert_same, lazy
from weightloom import core


def nameless_gguf(path, tensors, **numbers):
    writer = gguf.GGUFWriter(path, "none")
    del writer.kv_data[0]["general.architecture"]
    for name, number in numbers.items():
        writer.add_uint32(name, number)
    for key, tensor in tensors.items():
        writer.add_tensor(key, in_ggml_shape(tensor).numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def test_a_merge_in_either_order_has_comfyuis_shapes(tmp_path):
    first, second = (models.wan(seed, depth=1, vace=1, dtype=torch.float32) for seed in (0, 1))
    loaded = core.load(nameless_gguf(tmp_path / "a.gguf", second))
    assert_same(loaded, second)
    for pair in ([lazy(first), loaded], [loaded, lazy(first)]):
        assert_same(core.merge(pair), {key: 0.5 * first[key] + 0.5 * second[key] for key in first})
    assert_same(values_in(core.save(loaded, tmp_path / "b.gguf").path), second)


def test_a_transposed_convolution_is_not_unfolded_but_a_vaes_last_layer_is():
    flat = {"up.weight": (8, 4, 2, 2), "up.bias": (4,)}
    video = models.layers(conv_in=(8, 4, 3, 3, 3), conv_out=(3, 8, 3, 3, 3), depth=(1, 8, 1, 1))
    assert shapes_once_loaded(flat) == flat and shapes_once_loaded(video) == video


@pytest.mark.parametrize("numbers", [{}, {"t5.block_count": 1}])
def test_one_that_names_no_architecture_can_be_saved(numbers, tmp_path):
    for name, model in (
        ("wan", models.wan(depth=1, dtype=torch.float32)),
        ("flux", {"blk.0.a.weight": torch.ones(2, 2)}),
    ):
        loaded = core.load(nameless_gguf(tmp_path / f"{name}.gguf", model, **numbers))
        path = core.save(loaded, tmp_path / "out.gguf").path
        assert entries_of(path)["general.architecture"] == name
        assert_same(values_in(path), model)
        assert_same(values_in(core.save(core.load(path), tmp_path / "again.gguf").path), model)


def test_the_file_type_follows_the_blocks(tmp_path):
    model = lazy({f"blocks.{n}.a.weight": torch.randn(4, 256) for n in range(3)})
    q8, q4 = (core.load(core.save(core.quantize(model, it), tmp_path / f"{it}.gguf").path) for it in ("Q8_0", "Q4_1"))
    for result in (
        core.combine(q8, q4, "override_keys"),
        core.combine(q8, core.select(q4, "!blocks.1"), "override_keys"),
    ):
        found = entries_of(core.save(result, tmp_path / "out.gguf").path)["general.file_type"]
        assert found == gguf.LlamaFileType.MOSTLY_Q4_1
