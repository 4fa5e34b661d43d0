"""GGUF files as the `gguf` package writes and reads them."""

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType


def random_blocks(name, shape, seed=0):
    """Any bytes that decode to finite values, shaped as the package wants them."""
    size, nbytes = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = np.random.default_rng(seed).integers(0, 256, (np.prod(shape) // size, nbytes), np.uint8)
    for offset in {"Q2_K": (81, 83), "Q3_K": (109,), "Q6_K": (209,)}.get(name, (1, 3)):
        blocks[:, offset] &= 0xAF  # of the fp16 scales
    if name == "MXFP4":
        blocks[:, 0] &= 0x8F  # of the exponent
    return blocks.reshape(*shape[:-1], -1), Type[name]


def packed(name, tensor):
    """For the types that the package can encode."""
    return gguf.quantize(tensor.float().numpy(), Type[name]), Type[name]


def write_gguf(path, tensors, architecture="flux", entries=None, **options):
    """A tensor is torch's, or bytes with their type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, value in (entries or {}).items():
        if name == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, list | bytes):
            writer.add_array(name, value)
        else:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    for key, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.bfloat16:
            tensor = packed("BF16", tensor)
        data, kind = tensor if isinstance(tensor, tuple) else (tensor.contiguous().numpy(), None)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def entries_of(path):
    return {name: it.contents() for name, it in gguf.GGUFReader(path).fields.items() if not name.startswith("GGUF.")}


def stored_in(path):
    """Each tensor's type, shape and bytes."""
    tensors = gguf.GGUFReader(path).tensors
    return {it.name: (it.tensor_type.name, it.shape[::-1].tolist(), it.data.tobytes()) for it in tensors}


def values_in(path):
    """In fp32, with the shapes that ComfyUI-GGUF gives them."""
    entries, values = entries_of(path), {}
    for it in gguf.GGUFReader(path).tensors:
        flat = it.data if it.tensor_type.name[1:].isdigit() else gguf.dequantize(it.data, it.tensor_type)
        shape = entries.get(f"comfy.gguf.orig_shape.{it.name}", it.shape[::-1].tolist())
        values[it.name] = torch.from_numpy(flat.astype(np.float32)).reshape(shape)
    return values
