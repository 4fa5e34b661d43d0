"""The tensors that ComfyUI's loaders get: backed by files, as those of its own reader are."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import comfy.model_management
import comfy.utils
import folder_paths
import psutil
import torch
from server import PromptServer

from ... import host
from ...core import Report, StateDict, WeightloomError
from ...core.basics.source_file import SourceFile
from ...core.basics.wording import size_text, some
from ...core.files.frozen import MappedRange
from ...core.files.mapping import MappedFile, Mapper, Places, map_privately
from ...core.model.tensor import QuantizedTensor
from .versions import READS_TAGS, TorchTensors, drop_old_outputs, has_dynamic_vram

_MORE_THAN_THERE_IS = 2**62


def handed_over(state_dicts: Sequence[StateDict], is_dynamic: bool, label: str, report: Report) -> list[TorchTensors]:
    """File-backed tensors for a loader. With dynamic VRAM the host keeps them; without, it copies the unquantized."""
    if not (is_dynamic and has_dynamic_vram()):
        _require_ram(state_dicts)
    in_use = host.session().temporary_files
    if in_use:  # old models hold no RAM, so the host's cache would keep them until the disk is full
        drop_old_outputs(_MORE_THAN_THERE_IS)
        gc.collect()
    map_file = _map_as_the_host_does if has_dynamic_vram() else map_privately
    mapper = Mapper(Path(folder_paths.get_temp_directory()), _give_up, map_file, _stays_replaceable, in_use)
    with host.current().progress(label) as progress:
        return mapper.tensors(state_dicts, report, progress)


def _give_up(cause: str) -> None:
    """A loaded model's file has changed under it: cancel the run, and have the host empty its cache."""
    logging.error("%s Run the workflow again when that program is done.", cause)
    PromptServer.instance.prompt_queue.set_flag("free_memory", True)
    if any(node["class_type"] == "WeightloomLoad" for node in host.current().running_graph().values()):
        comfy.model_management.interrupt_current_processing()


def _map_as_the_host_does(file: IO[bytes], path: Path | None, places: Places) -> MappedFile:
    """Map a file with the host's reader, which tags each tensor so that it can be read straight to the card."""
    name = str(path or file.name) if sys.platform == "win32" else f"/proc/self/fd/{file.fileno()}"
    tensors, _ = comfy.utils.load_safetensors(name)
    key = next(key for key, it in tensors.items() if it.numel())
    storage = tensors[key].untyped_storage()
    reader = getattr(getattr(storage, "_comfy_tensor_file_slice", None), "file_ref", None)
    mapped = MappedRange(storage.data_ptr() - places[key][0], False, reader if isinstance(reader, int) else None)
    return MappedFile({key: it for key, it in tensors.items() if it.numel()}, mapped, storage._comfy_tensor_mmap_refs)


def _stays_replaceable(source: SourceFile) -> bool:
    """Whether mapping a file cannot block a Save. Windows replaces no mapped file, nor a folder that holds one."""
    if sys.platform != "win32":
        return True
    output, path = host.current().output_folder(), Path(os.path.realpath(source.path))
    return not any(path.is_relative_to(os.path.realpath(it)) for it in (output, *output.glob("*")))


def _require_ram(state_dicts: Sequence[StateDict]) -> None:
    management = comfy.model_management
    width = 4 if management.get_torch_device().type == "cpu" else 2  # of the type that the host computes in
    needed = 0
    for state_dict in state_dicts:
        for key, tensor in state_dict.tensors.items():
            if isinstance(tensor, QuantizedTensor):
                needed += 0 if READS_TAGS else tensor.nbytes
            elif tensor.nbytes > tensor.numel and state_dict.anatomy.component_of[key].kind == "diffusion":
                needed += tensor.numel * width
            else:
                needed += min(tensor.nbytes, 2 * tensor.numel)
    room = max(total_ram(), management.get_total_memory(management.get_torch_device()))
    if needed > room:
        raise WeightloomError(
            f"ComfyUI would need {size_text(needed)} of RAM for {some([it.name for it in state_dicts])}, and this "
            f"computer has {size_text(room)}, with its swap file. Put Quantize before this, or run ComfyUI with "
            "dynamic VRAM, its default on NVIDIA cards, which needs next to none."
        )


def total_ram() -> int:
    """RAM plus swap. Free RAM would say little, since the host makes room by dropping what it has cached."""
    return int(comfy.model_management.get_total_memory(torch.device("cpu")) + psutil.swap_memory().total)
