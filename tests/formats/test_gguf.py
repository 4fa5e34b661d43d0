"""The GGUF container, against the `gguf` package."""

import random
import struct

import gguf
import pytest
import torch

from support import models
from support.gguf_files import Type, entries_of, packed, random_blocks, stored_in, values_in, write_gguf
from support.tensors import assert_same, files_under, lazy, real_values, refused, written
from weightloom import core
from weightloom.cli.main import main
from weightloom.core.engine import CHUNK
from weightloom.core.files.containers.gguf.types import PACKED_TYPES
from weightloom.core.quant.gguf.tables import TABLE_TYPES
from weightloom.core.quant.gguf.types import BLOCK_TYPES

KEY = "blocks.0.a.weight"


def in_q8(tensors):
    return {
        key: packed("Q8_0", it) if it.ndim == 2 and key.startswith("blocks") else it.float()
        for key, it in tensors.items()
    }


@pytest.mark.parametrize("name", [*BLOCK_TYPES, *TABLE_TYPES])
def test_any_bytes_decode_as_in_the_package(name, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {KEY: random_blocks(name, (CHUNK // 768 + 5, 768))})
    assert core.load(path).tensors[KEY].encoding == name
    assert torch.equal(real_values(core.load(path))[KEY], values_in(path)[KEY])


@pytest.mark.parametrize("alignment", [8, 32, 256])
def test_plain_types_and_metadata_are_read(alignment, tmp_path):
    kinds = (
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float64,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
    )
    tensors = {f"t{n}": (9 * torch.randn(3, 1, 5, 2, 2)).to(dtype) for n, dtype in enumerate(kinds)}
    entries = {"general.alignment": alignment, "general.name": "Łoom", "depth": 3, "nested": [[1, 2], [3]]}
    loaded = core.load(write_gguf(tmp_path / "a.gguf", tensors, entries=entries))
    assert_same(loaded, tensors)
    assert loaded.metadata == {"general.name": "Łoom"}


def test_no_count_of_tensors_makes_it_look_like_safetensors(tmp_path):
    tensors = {f"t{n}": torch.ones(1) for n in range(ord("{"))}
    assert_same(core.load(write_gguf(tmp_path / "a.gguf", tensors)), tensors)


def test_every_type_is_named_and_keeps_its_bits_through_prune_and_rename(tmp_path):
    assert {it: (Type(it).name, *gguf.GGML_QUANT_SIZES[Type(it)]) for it in PACKED_TYPES} == PACKED_TYPES
    tensors = {
        f"blocks.{n}.{name}.weight": random_blocks(name, (3, 512), n)
        for n in range(3)
        for name, *_ in PACKED_TYPES.values()
    }
    path = write_gguf(tmp_path / "a.gguf", tensors, "wan", {"general.name": "x", "depth": 3})
    model = core.load(path)
    assert all(tensor.encoding == key.split(".")[2] for key, tensor in model.tensors.items())
    saved = core.save(core.rename(core.prune(model, "0,2"), "blocks", "layers"), tmp_path / "b.gguf").path
    names = {f"layers.{new}": f"blocks.{old}" for new, old in enumerate((0, 2))}
    assert stored_in(saved) == {key: stored_in(path)[names[key[:8]] + key[8:]] for key in stored_in(saved)}
    assert len(stored_in(saved)) == 2 * len(PACKED_TYPES)
    assert entries_of(saved).items() >= {"general.architecture": "wan", "general.name": "x", "depth": 3}.items()
    with refused("IQ2_XXS", "can copy, rename and prune"):
        core.merge([core.select(model, "IQ2_XXS")] * 2)


def test_a_type_from_the_future_is_copied(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {KEY: random_blocks("Q4_K", (2, 256)), "last": torch.ones(8)})
    listing = struct.pack("<QQI", 256, 2, Type.Q4_K)
    future = listing[:-4] + struct.pack("<I", 99)
    path.write_bytes(path.read_bytes().replace(listing, future))
    assert core.load(path).tensors[KEY].encoding == "GGUF type 99"
    saved = core.save(core.load(path), tmp_path / "b.gguf").path
    saved.write_bytes(saved.read_bytes().replace(future, listing))
    assert stored_in(saved)[KEY] == ("Q4_K", [2, 256], random_blocks("Q4_K", (2, 256))[0].tobytes())


def test_what_gguf_cannot_express_comes_back(tmp_path):
    tensors = {
        "scalar": torch.tensor(2.5),
        "v_pred": torch.empty(0),
        "bytes": torch.arange(200, 256, dtype=torch.uint8),
        "mask": torch.tensor([True, False]),
        "video.weight": torch.randn(1, 2, 3, 4, 5),
        "x" * 300: torch.randn(1, 1, 3).half(),
    }
    saved = core.save(lazy(tensors, {"general.alignment": "7", "title": "é"}), tmp_path / "a.GGUF").path
    assert_same(core.load(saved), tensors)
    assert stored_in(saved)["scalar"][:2] == ("F32", [1]) and entries_of(saved)["title"] == "é"
    assert saved.name == "a.gguf" and saved.stat().st_size % 32 == 0


def test_bf16_stays_only_where_the_loader_decodes_it_and_fp8_is_widened(tmp_path):
    wan = core.cast(lazy(models.prefixed("model.diffusion_model.", models.wan(depth=2))), "fp8_e4m3fn", "ffn @linear")
    saved = core.save(wan, tmp_path / "a", format="gguf")
    types = {key: it[0] for key, it in stored_in(saved.path).items()}
    wanted = {"patch_embedding.weight": "F32", "blocks.0.modulation": "F32", "blocks.0.self_attn.q.bias": "F32"}
    assert types.items() >= (wanted | {"blocks.0.self_attn.q.weight": "BF16", "blocks.0.ffn.0.weight": "F16"}).items()
    assert_same(values_in(saved.path), real_values(core.select(wan, "@diffusion")))
    assert entries_of(saved.path)["general.architecture"] == "wan" and "GGUF has no fp8" in str(saved.report)


def test_a_recorded_shape_is_obeyed_and_must_be_possible(tmp_path):
    tensors, name = {KEY: random_blocks("Q4_K", (45, 256))}, f"comfy.gguf.orig_shape.{KEY}"
    path = write_gguf(tmp_path / "a.gguf", tensors, entries={name: [40, 32, 3, 3]})
    assert_same(real_values(core.load(path)), values_in(path))
    saved = core.save(core.load(path), tmp_path / "b.gguf").path
    assert stored_in(saved) == stored_in(path) and entries_of(saved)[name] == [40, 32, 3, 3]
    for shape in ([40, 32], [-40, -288], "40,288"):
        with refused("c.gguf", "shape", KEY):
            core.load(write_gguf(tmp_path / "c.gguf", tensors, entries={name: shape}))


def test_each_kind_of_file_refuses_the_others_formats_with_a_remedy_that_works(tmp_path):
    wan = lazy(models.wan(depth=2))
    blocks, scaled = core.quantize(wan, "Q4_K_M"), core.quantize(wan, keys="*")
    with refused("Q4_K", ".gguf", "dequantize"):
        core.save(blocks, tmp_path / "a.safetensors")
    with refused("fp8_e4m3fn_scaled", "Q4_K_M", "`keys` empty"):
        core.save(scaled, tmp_path / "a.gguf")
    with refused("@diffusion"):
        core.save(lazy(models.checkpoint()), tmp_path / "a.gguf")
    with refused("shard_size"):
        core.save(blocks, tmp_path / "a.gguf", "1MB")
    assert files_under(tmp_path) == []
    core.save(core.cast(blocks, dequantize=True), tmp_path / "a")
    core.save(core.quantize(scaled, "Q4_K_M"), tmp_path / "b.gguf")
    core.save(core.quantize(core.quantize(wan, "Q8_0", "*")), tmp_path / "c")
    core.save(core.select(lazy(models.checkpoint()), "@diffusion"), tmp_path / "d.gguf")
    assert files_under(tmp_path) == ["a.safetensors", "b.gguf", "c.safetensors", "d.gguf"]


def test_a_split_file_is_one_model_and_a_missing_part_is_named(tmp_path):
    tensors = in_q8(models.wan(depth=1))
    write_gguf(tmp_path / "parts" / "m.gguf", tensors, "wan", split_max_tensors=20)
    whole, parts = write_gguf(tmp_path / "m.gguf", tensors, "wan"), sorted((tmp_path / "parts").iterdir())
    assert core.find_models(tmp_path / "parts") == ["m-00001-of-00003.gguf"]
    joined = core.save(core.load(parts[1]), tmp_path / "joined.gguf").path
    assert stored_in(joined) == stored_in(whole) and not any("split" in name for name in entries_of(joined))
    alone = parts[1].rename(tmp_path / "alone.gguf")
    with refused("lacks m-00002-of-00003.gguf"):
        core.load(parts[0])
    with refused("alone.gguf", "a part of a split GGUF"):
        core.load(alone)


def test_a_folder_still_stands_for_its_model_beside_a_gguf(tmp_path):
    written(tmp_path / "mine.safetensors", {KEY: torch.ones(2, 2)})
    (tmp_path / "config.json").write_text("{}")
    copy = write_gguf(tmp_path / "mine-Q8_0.gguf", {KEY: torch.zeros(2, 2)})
    assert core.load(tmp_path).name == "mine.safetensors" and list(core.load(tmp_path).side_files) == ["config.json"]
    assert not core.load(copy).side_files and len(core.find_models(tmp_path)) == 2


def head(tensors=0, entries=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, entries)


def name(text):
    return struct.pack("<Q", len(text)) + text


def listed(key=b"a", shape=(32,), type=0, offset=0):
    return name(key) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (head(version=1), "version 1"),
        (head(version=3 << 24), "big-endian"),
        (head(2**60), "too many tensors"),
        (head(1, 2**60), "too many entries"),
        (head(1, 1) + struct.pack("<Q", 2**62), "characters in a key"),
        (head(1, 1) + name(b"a") + struct.pack("<IQ", 8, 2**40), "bytes of header"),
        (head(1, 1) + name(b"a") + struct.pack("<IIQ", 9, 8, 2**40), "items in its header"),
        (head(1, 1) + name(b"a") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99, "nesting"),
        (head(1, 1) + name(b"a") + struct.pack("<I", 77), "unknown type 77"),
        (head(1, 1) + name(b"general.alignment") + struct.pack("<II", 4, 0) + listed(), "alignment"),
        (head(1) + name(b"a") + struct.pack("<I", 2**31), "dimensions"),
        (head(1) + listed(b"\xff"), "not text"),
        (head(1) + listed(shape=(2**40, 2**40)), "no valid shape"),
        (head(1) + listed(shape=(2**30,)), "cut off"),
        (head(1) + listed(shape=(48,), type=8), "no whole blocks"),
        (head(2) + listed() + listed(), "twice"),
        (head(2) + listed() + listed(b"b", offset=32), "does not fill"),
        (head(1, 1) + name(b"comfy.gguf.quant.a") + struct.pack("<II", 4, 0) + listed(type=24), "fork"),
        (head(), "no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_by_name(data, words, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(data + bytes(512))
    with refused("bad.gguf", words):
        core.load(path)


@pytest.mark.filterwarnings("error")
def test_mutations_and_cuts_give_our_own_error_or_a_model(tmp_path):
    shapes = models.layers("blocks.0.", a=(8, 96), b=(2, 256)) | models.layers("blocks.1.", a=(8, 96), b=(2, 256))
    model = lazy(
        models.random_tensors(shapes) | {"scalar": torch.tensor(1.0), "bytes": torch.ones(3, dtype=torch.uint8)}
    )
    data = core.save(core.quantize(model, "Q4_K_M"), tmp_path / "a.gguf").path.read_bytes()
    generator, outcomes, path = random.Random(0), set(), tmp_path / "b.gguf"
    for round in range(400):
        mutated = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(1000 if round % 4 else len(data))] = generator.choice(
                [0, 1, 127, 255, round % 256]
            )
        path.write_bytes(mutated[: generator.randrange(len(data) - 32)] if round % 7 == 0 else mutated)
        try:
            loaded = core.load(path)
            assert round % 7
            core.inspect(loaded)
            core.save(loaded, tmp_path / "c.gguf", dry_run=round % 5 > 0, if_exists="replace")
            core.hold(core.cast(loaded, dequantize=True), workers=1)
            outcomes.add("opened")
        except core.WeightloomError:
            outcomes.add("refused")
    assert outcomes == {"opened", "refused"}


def test_a_damaged_scale_is_blamed_on_its_file(tmp_path):
    blocks, kind = random_blocks("Q8_0", (4, 32))
    blocks[2, :2] = (0, 0x7C)
    with refused(f"{KEY} in a.gguf holds NaN or inf"):
        real_values(core.load(write_gguf(tmp_path / "a.gguf", {KEY: (blocks, kind)})))


def test_convert_makes_a_gguf_of_a_checkpoint_and_run_makes_it_again(tmp_path, capsys):
    source = written(tmp_path / "checkpoints" / "sd.safetensors", models.checkpoint(c=32))
    assert main(["convert", "--input", str(source), "--convert", str(tmp_path / "sd"), "--dtype", "Q4_K_M"]) == 0
    first = stored_in(tmp_path / "sd.gguf")
    assert first.keys() == models.unet(c=32).keys() and "only the diffusion model" in capsys.readouterr().err
    assert first["input_blocks.1.1.transformer_blocks.0.attn2.to_v.weight"][0] == "Q6_K"
    assert main(["run", str(tmp_path / "sd.gguf"), "--models", str(tmp_path), "--output", str(tmp_path / "o")]) == 0
    assert stored_in(tmp_path / "o" / "sd.gguf") == first
