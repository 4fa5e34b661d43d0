"""Damaged and oversized input gives the right result or our own error, within a cap on memory and time."""

import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.tensors import E4M3, assert_same, raw_file, sharded, tag, written
from weightloom import core

TENSORS = {
    "blocks.0.a.weight": torch.arange(6.0).view(2, 3).t(),
    "blocks.1.a.weight": torch.ones(3, 2).bfloat16(),
    "ids": torch.arange(3),
}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**64,
    1.5,
    "",
    "F32",
    "U8",
    "../x",
    "\0",
    "\ud800",
    [],
    [0],
    [1, 1],
    [[]],
    {},
    {"a": []},
]


def outcome(path):
    """The tensors, or None after a refusal. Anything else that is raised fails the test."""
    try:
        loaded = core.load(path)
        str(core.inspect(loaded))
        return core.to_tensors(loaded, workers=1)
    except core.WeightloomError:
        return None


def mutated_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    choices = [b"", bytes([rng.randrange(256)]), b"\xff\xff\xff\x7f", data[rng.randrange(len(data)) :][:9]]
    data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice(choices)
    return bytes(data)


def mutated_json(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    copy, at = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del copy[at]
    else:
        copy[at] = mutated_json(copy[at], rng)
    return copy


def test_mutated_headers(tmp_path):
    whole = written(tmp_path / "a.safetensors", TENSORS, {"title": "x"}).read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    rng, path, accepted = random.Random(0), tmp_path / "b.safetensors", 0
    for round in range(1200):
        if round % 2:
            path.write_bytes(mutated_bytes(whole[:end], rng) + whole[end:])
        else:
            raw_file(path, mutated_json(json.loads(whole[8:end]), rng), whole[end:])
        if (ours := outcome(path)) is not None:
            try:
                theirs = load_file(path)
            except Exception:  # it is stricter about metadata and trailing bytes
                continue
            assert_same(ours, theirs)
            accepted += 1
    assert accepted > 20


def test_mutated_quantization_records(tmp_path):
    rng, path = random.Random(1), tmp_path / "model.safetensors"
    conf = {"format": "float8_e4m3fn", "params": {"convrot": False}}
    layer = {"a.weight": torch.ones(2, 2).to(E4M3), "a.weight_scale": torch.tensor(2.0)}
    for _ in range(150):
        metadata = {"_quantization_metadata": json.dumps(mutated_json({"layers": {"a": conf}}, rng))}
        tagged = {"a.comfy_quant": tag(x=0, **it)} if isinstance(it := mutated_json(conf, rng), dict) else {}
        config = mutated_json({"quantization_config": {"weight_block_size": [1, 1]}}, rng)
        (tmp_path / "config.json").write_text(json.dumps(config))
        if (ours := outcome(written(path, layer | tagged, metadata))) is not None:
            assert_same({"a.weight": ours["a.weight"]}, {"a.weight": layer["a.weight"]})
            assert ours.get("a.weight_scale", ours.get("a.scale_weight")) == 2


@pytest.mark.slow
def test_mutated_indexes(tmp_path):
    index, rng = sharded(tmp_path, TENSORS), random.Random(2)
    whole = index.read_bytes()
    for round in range(600):
        index.write_bytes(
            mutated_bytes(whole, rng) if round % 2 else json.dumps(mutated_json(json.loads(whole), rng)).encode()
        )
        assert core.find_models(tmp_path)
        if (ours := outcome(index)) is not None:
            assert_same(ours, TENSORS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["legacy", "zip", "pickle in zip", "deflated zip"])
@pytest.mark.slow
def test_mutated_pickles(part, tmp_path):
    path, rng, compared = tmp_path / "a.pt", random.Random(3), 0
    torch.save(TENSORS, path, _use_new_zipfile_serialization=part != "legacy")
    members = (
        {}
        if part == "legacy"
        else {name: zipfile.ZipFile(path).read(name) for name in zipfile.ZipFile(path).namelist()}
    )

    def pack(members, method=zipfile.ZIP_STORED):
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    if part == "deflated zip":
        pack(members, zipfile.ZIP_DEFLATED)
    whole = path.read_bytes()
    for _ in range(700):
        if part == "pickle in zip":
            pack(members | {"a/data.pkl": mutated_bytes(members["a/data.pkl"], rng)})
        else:
            path.write_bytes(mutated_bytes(whole, rng))
        if (ours := outcome(path)) is not None:
            try:
                theirs = torch.load(path, weights_only=True)
            except Exception:
                continue
            assert_same(ours, {key: it for key, it in theirs.items() if isinstance(it, torch.Tensor)})
            compared += 1
    assert compared > 10


def oversized_files(folder):
    """Each file's name, and what its refusal says."""

    def pickled(name, body, **members):
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, data in {"data.pkl": b"\x80\2" + body + b".", **members}.items():
                archive.writestr(f"a/{member}", data)

    empty = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    (folder / "header.safetensors").write_bytes((2**39).to_bytes(8, "little") + b"{}")
    raw_file(folder / "nested.safetensors", b'{"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}")
    raw_file(folder / "nested_less.safetensors", b'{"a":' + b"[" * 99 + b"]" * 99 + b"}")
    raw_file(folder / "values.safetensors", b'{"a":[' + b"[]," * 10**7 + b"[]]}")
    raw_file(folder / "count.safetensors", dict.fromkeys(map(str, range(500_001)), 0))
    raw_file(folder / "key.safetensors", {"a." * 10**5: empty})
    with (folder / "big.safetensors.index.json").open("wb") as file:
        file.truncate(2**32)
    (folder / "m-00001-of-999999.safetensors").touch()
    pickled("memo.pt", b"}r\xff\xff\xff\x7f")
    pickled("string.pt", b"\x8d" + (2**40).to_bytes(8, "little"))
    pickled("deep.pt", b"}X\1\0\0\0aN" + b"\x85" * 10**5 + b"s")
    pickled("laughs.pt", b"}X\1\0\0\0aN" + b"2\x86" * 50 + b"s")
    pickled("operations.pt", b"]" * 30_000_000)
    pickled("bomb.pt", b"}", zeros=bytes(300 * 2**20))
    torch.save({"w": torch.ones(1).expand(2**20, 2**20)}, folder / "expanded.pt")
    return {
        "header.safetensors": "bytes of header",
        "nested.safetensors": "nested more than 64",
        "nested_less.safetensors": "nested more than 64",
        "values.safetensors": "JSON values",
        "count.safetensors": "too many tensors",
        "key.safetensors": "characters in a key",
        "big.safetensors.index.json": "bytes of JSON",
        "m-00001-of-999999.safetensors": "too many shards",
        "memo.pt": "no tensors",
        "string.pt": "unreadable",
        "deep.pt": "levels of nesting",
        "laughs.pt": "too many objects",
        "operations.pt": "pickle operations",
        "bomb.pt": "once unpacked",
        "expanded.pt": "once unpacked",
    }


CAPPED = """
import re, resource, sys
from weightloom import core
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        core.load(path)
    except core.WeightloomError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.slow
def test_past_the_limits_comes_a_refusal(tmp_path):
    expected = oversized_files(tmp_path)
    run = subprocess.run([sys.executable, "-I", "-c", CAPPED, *expected], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for (name, words), line in zip(expected.items(), run.stdout.splitlines(), strict=True):
        assert Path(name).name in line and words in line
