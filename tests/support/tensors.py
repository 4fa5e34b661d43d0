"""Making inputs and judging outputs with torch and the safetensors library alone."""

import json
from contextlib import contextmanager

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from weightloom import core

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def lazy(tensors, metadata=None, name="memory"):
    return core.StateDict.from_tensors(tensors, metadata, name)


def written(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, metadata)
    return path


def sharded(folder, tensors, count=3, pattern="model-{:05}-of-{:05}.safetensors", index="model.safetensors.index.json"):
    """Returns the index, or with none the first shard."""
    names = [pattern.format(number, count) for number in range(1, count + 1)]
    weight_map = {key: names[position * count // len(tensors)] for position, key in enumerate(tensors)}
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        part = {key: tensor for key, tensor in tensors.items() if weight_map[key] == name}
        torch.save(part, folder / name) if name.endswith(".bin") else written(folder / name, part)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder / (index or names[0])


def raw_file(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def read_all(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0)


def assert_same(actual, expected):
    """The same keys, dtypes, shapes and bits."""
    actual = core.to_tensors(actual) if isinstance(actual, core.StateDict) else actual
    assert sorted(actual) == sorted(expected)
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(bits(actual[key]), bits(tensor)), key


def real_values(state_dict):
    return core.to_tensors(core.cast(state_dict, "fp32", dequantize=True))


def scaled(weight, dtype=E4M3):
    """Codes and scale, in plain torch."""
    limit = torch.finfo(dtype).max
    scale = weight.float().abs().max() / limit
    return (weight.float() / scale).clamp(-limit, limit).to(dtype), scale


def tag(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def dequantized(tensors):
    """A legacy or tagged file's real values, in plain torch."""
    values = {}
    for key, tensor in tensors.items():
        layer, _, leaf = key.rpartition(".")
        if leaf not in ("scaled_fp8", "scale_weight", "weight_scale", "comfy_quant"):
            scale = tensors.get(f"{layer}.scale_weight", tensors.get(f"{layer}.weight_scale"))
            values[key] = tensor.float() * scale if leaf == "weight" and scale is not None else tensor
    return values


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@contextmanager
def refused(*words):
    """Our own error, with each of these in its message."""
    with pytest.raises(core.WeightloomError) as caught:
        yield
    for word in words:
        assert str(word) in str(caught.value)


def files_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
