"""ComfyUI's dynamic VRAM mode, the default on NVIDIA cards, forced on a CPU. Models load in it, but cannot sample.

The mode's own code is real: its file reader with the native library behind it, its layers and its patcher. Two things
are stood in for. The card is only a name, whose memory is the RAM, and pinned memory holds nothing.
"""

import importlib

import torch


class _NoPinnedMemory:
    size = 0

    def __init__(self, *arguments, **options):
        pass


def enter():
    """For the rest of this process. ComfyUI must be imported, with `args.cpu` set."""
    import comfy.memory_management
    import comfy.model_management as management
    import comfy.model_patcher
    from comfy_aimdo import control, host_buffer, model_mmap

    assert control.init(), "comfy_aimdo's native library did not load"
    importlib.reload(model_mmap)  # it looked for the library when it was first imported
    host_buffer.HostBuffer = _NoPinnedMemory
    for name in ("get_free_memory", "get_total_memory"):
        setattr(management, name, _asked_of_the_cpu(getattr(management, name)))
    management.get_torch_device = lambda: torch.device("cuda", 0)  # a model for the CPU gets the classic patcher
    management.text_encoder_device = management.get_torch_device
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True


def _asked_of_the_cpu(function):
    return lambda dev=None, *others, **options: function(torch.device("cpu"), *others, **options)
