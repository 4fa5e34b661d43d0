"""Full-size models as sparse files, from key lists that are kept outside the repository."""

import gzip
import json
import math
import os
from pathlib import Path

import pytest

from support.tensors import raw_file

FOLDER = Path(os.environ.get("WEIGHTLOOM_LAYOUTS", Path(__file__).parents[3] / "shared" / "layouts"))
needs_layouts = pytest.mark.skipif(not FOLDER.is_dir(), reason="WEIGHTLOOM_LAYOUTS names no folder of key lists")
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "U8": 1, "F8_E4M3": 1}


def layout(name):
    return json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))["tensors"]


def sparse_file(path, tensors):
    """`tensors` gives each key's dtype and shape. All values are zero, but for ComfyUI's tags."""
    header, end = {}, 0
    for key, (dtype, shape) in tensors.items():
        start, end = end, end + _BYTES[dtype] * math.prod(shape)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    with raw_file(path, header).open("r+b") as file:
        data_start = file.seek(0, os.SEEK_END)
        file.truncate(data_start + end)
        for key in (key for key in header if key.endswith(".comfy_quant")):
            file.seek(data_start + header[key]["data_offsets"][0])
            file.write(b'{"format": "float8_e4m3fn"}')
    return path


def sparse_layout(folder, name):
    return sparse_file(folder / f"{name}.safetensors", layout(name))
