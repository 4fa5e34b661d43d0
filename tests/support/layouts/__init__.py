"""Real models at full size, as sparse files.

Names and shapes come from the classes of ComfyUI, diffusers and transformers, and never from Weightloom's own tables.
"""

import math
import os

from support.layouts.files import FILES
from support.layouts.loras import LORAS
from support.tensors import raw_file

LAYOUTS = FILES | LORAS
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "U8": 1, "F8_E4M3": 1}


def layout(name):
    """Each key's dtype and shape."""
    return LAYOUTS[name]()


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
