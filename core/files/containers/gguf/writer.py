import json
import struct
from collections.abc import Mapping

from ....basics import limits
from ....basics.errors import WeightloomError
from ....basics.report import Report
from ....basics.wording import counted, some
from ....model.state_dict import StateDict
from ....model.tensor import BlockTensor, LazyTensor, PlainTensor, QuantizedTensor
from ....quant.gguf.mixes import nearest_mix
from ....steps.casts import Round, widened
from ..container import Metadata, Placement
from .entries import ARCHITECTURE, FILE_TYPE, SHAPE, text, typed, value_of
from .llama_names import is_vision, llama_cpp_entries, to_llama_cpp
from .loader import dtype_in_gguf, loaders_doubt
from .reader import MAGIC, OF_ONE_FILE
from .types import RECORD, RECORD_FORMAT, SIGNED_TWINS, type_number

_ALIGNMENT = 32
_AS_SAFETENSORS = "Set Save's `format` to safetensors, with no `.gguf` on its `filename`."
_PLAIN_FILE_TYPES = {"fp32": 0, "fp16": 1, "bf16": 32}


def spell(state_dict: StateDict, quant_layout: str, report: Report) -> dict[str, dict[str, LazyTensor]]:
    """The entries of a GGUF. Prefixes are stripped: ComfyUI-GGUF knows only one, and drops all keys outside it."""
    _require_fit(state_dict, report)
    tensors, anatomy = state_dict.tensors, state_dict.anatomy
    names = {key: anatomy.component_of[key].standalone(key) for key in tensors}
    stored = {names[key]: _loadable(state_dict, key) for key in tensors}
    if len(stored) < len(tensors):
        raise WeightloomError(f"Two keys of {state_dict.name} are alike without their prefix. Drop one with Select.")
    if prefixes := [it.prefix for it in anatomy.components if it.prefix]:
        report.add("Stripped", some(prefixes))
    if changed := [key for key in tensors if stored[names[key]].encoding != tensors[key].encoding]:
        report.add("Widened", f"{counted(len(changed), 'tensor')}, as ComfyUI-GGUF needs them: {some(changed, 2)}")
    if fp8 := [key for key in changed if tensors[key].nbytes == tensors[key].numel and key in anatomy.linear]:
        report.warn(f"GGUF has no fp8, so {counted(len(fp8), 'layer')} doubled in size. Quantize to Q8_0 instead.")
    if folded := [key for key, it in stored.items() if it.shape and _stored_shape(it) != it.shape]:
        cause = f"{counted(len(folded), 'layer')} whose rows are no whole blocks: {some(folded, 2)}"
        fits_32 = all(stored[key].shape[-1] % 32 == 0 for key in folded)
        remedy = ". For them, Quantize to Q8_0, Q5_0 or Q4_0" if fits_32 else ""
        report.add("Not for", f"diffusers and stable-diffusion.cpp, which reject {cause}{remedy}")
    if state_dict.is_from_llama_cpp and any(map(is_vision, stored)):
        report.add("Vision", "in this file, under ComfyUI's names, so it needs no mmproj and is not for llama.cpp")
    return {key: {key: tensor} for key, tensor in to_llama_cpp(stored, state_dict).items()}


def _require_fit(state_dict: StateDict, report: Report) -> None:
    parts = [it for it in state_dict.anatomy.components if it.kind != "other"]
    if len(parts) > 1:
        raise WeightloomError(
            f"A GGUF holds one model, and {state_dict.name} has {some(list(map(str, parts)), 5)}. "
            "Put Select with `@diffusion` before Save."
        )
    if doubt := loaders_doubt(state_dict):
        report.warn(doubt)
    elif state_dict.anatomy.of_kind("text") and not state_dict.is_from_llama_cpp:
        report.add("Names", "ComfyUI's, so this file is for ComfyUI-GGUF and not for llama.cpp")
    for key, tensor in state_dict.tensors.items():
        if isinstance(tensor, QuantizedTensor) and not isinstance(tensor, BlockTensor):
            raise WeightloomError(
                f"{key} is {tensor.format}, which GGUF cannot hold. {_AS_SAFETENSORS} Or Quantize to one of GGUF's "
                "formats, such as Q8_0 or Q4_K_M, with `keys` empty and nothing wired into `like`."
            )
        if isinstance(tensor, PlainTensor) and not tensor.dtype.is_real and type_number(tensor.encoding) is None:
            raise WeightloomError(f"{key} is {tensor.encoding}, which GGUF cannot hold. {_AS_SAFETENSORS}")


def _loadable(state_dict: StateDict, key: str) -> LazyTensor:
    tensor = state_dict.tensors[key]
    if not isinstance(tensor, PlainTensor) or (dtype := dtype_in_gguf(state_dict, key, tensor.dtype)) is tensor.dtype:
        return tensor
    return PlainTensor(tensor.shape, dtype, Round(widened(tensor.stored), dtype.carrier, tensor.data.origin))


def own_entries(state_dict: StateDict) -> Metadata:
    main = state_dict.anatomy.components[0].family
    entries = dict(state_dict.provenance.typed_metadata)
    if state_dict.is_from_llama_cpp:
        return entries | llama_cpp_entries(state_dict)
    if main.is_known or not value_of(entries, ARCHITECTURE):
        entries[ARCHITECTURE] = typed(main.in_gguf or main.id)
    return entries


def place(tensors: Mapping[str, LazyTensor], metadata: Metadata) -> Placement:
    entries = {ARCHITECTURE: metadata[ARCHITECTURE]} | {
        name: value for name, value in metadata.items() if not name.startswith((*OF_ONE_FILE, "GGUF."))
    }
    entries[FILE_TYPE] = typed(_file_type(tensors))
    entries["general.quantization_version"] = typed(2)
    entries |= _record(tensors)
    listing, offsets, end = [], {}, 0
    for key, tensor in tensors.items():
        shape = _stored_shape(tensor)
        if tensor.shape and shape != tensor.shape:
            entries[SHAPE + key] = typed(tensor.shape)
        offsets[key], end = end, _aligned(end + tensor.nbytes)
        fields = (len(shape), *shape[::-1], type_number(tensor.encoding), offsets[key])
        listing.append(text(key) + struct.pack(f"<I{len(shape)}QIQ", *fields))

    counts = struct.pack("<IQQ", 3, len(tensors), len(entries))
    head = b"".join([MAGIC, counts, *(text(name) + typed(value) for name, value in entries.items()), *listing])
    limits.enforce(len(head), limits.HEADER_BYTES, "bytes of header", "The file to be saved")
    start = _aligned(len(head))
    data = {key: it.stored if isinstance(it, PlainTensor) else it.data_steps[""] for key, it in tensors.items()}
    last = max(offsets[key] + tensor.nbytes for key, tensor in tensors.items())
    frame = [(0, head.ljust(start, b"\0")), (start + last, bytes(end - last))]
    return Placement(start + end, {key: start + offset for key, offset in offsets.items()}, data, lambda _: frame)


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def _stored_shape(tensor: LazyTensor) -> tuple[int, ...]:
    """The shape to list in the header. Rows must be whole blocks, and ComfyUI-GGUF fails on a scalar."""
    if isinstance(tensor, BlockTensor) and not (tensor.shape and tensor.shape[-1] % tensor.block == 0):
        width = 256 if tensor.numel % 256 == 0 and 256 % tensor.block == 0 else tensor.block
        return tensor.numel // width, width
    return tensor.shape or (1,)


def _record(tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    dtypes = {key: it.encoding for key, it in tensors.items() if it.encoding in SIGNED_TWINS}
    scalars = {key: True for key, it in tensors.items() if not it.shape}
    record = {"format": RECORD_FORMAT, "dtypes": dtypes, "scalars": scalars}
    return {RECORD: json.dumps(record)} if dtypes or scalars else {}


def _file_type(tensors: Mapping[str, LazyTensor]) -> int:
    """The header's `file_type`. Other tools mix types in their own ways, so blocks from one file keep its type."""
    if packed := {key: it for key, it in tensors.items() if isinstance(it, BlockTensor)}:
        claimed, *others = {it.file_type for it in packed.values()}
        types = {key: it.format for key, it in packed.items()}
        return nearest_mix(types).file_type if others or claimed is None else claimed
    return _PLAIN_FILE_TYPES.get(max(tensors.values(), key=lambda it: it.numel).encoding, 0)
