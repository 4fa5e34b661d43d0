"""The files of `torch.save`, read in place and without running any of their code."""

from ....basics.errors import WeightloomError
from ....basics.report import Report
from ....model.state_dict import StateDict
from ....model.tensor import PlainTensor
from ...layers.join import join_layers
from ...layers.spell import spell_out
from ..container import Container
from ..stock_loader import STOCK, has_separate_scales
from . import reader, writer


def _spell(state_dict: StateDict, quant_layout: str, report: Report) -> dict[str, dict[str, PlainTensor]]:
    groups = spell_out(state_dict, quant_layout, report)
    for key, tensor in (item for group in groups.values() for item in group.items()):
        if tensor.dtype.bits < 8 or tensor.dtype.torch_dtype is None:
            raise WeightloomError(f"{key} is {tensor.encoding}, which pytorch cannot hold. Save as safetensors.")
    return groups


def _shard_name(stem: str) -> tuple[str, str]:
    """Libraries look for pickles under these names only."""
    return (stem if stem in ("diffusion_pytorch_model", "adapter_model") else "pytorch_model"), ".bin"


CONTAINER = Container(
    name="pytorch",
    extensions=(".pt", ".pth", ".ckpt", ".bin", ".pkl"),
    recognises=lambda head: head.startswith((reader.ZIP_MAGIC, b"\x80")),
    read=reader.read,
    join=join_layers,
    spell=_spell,
    place=writer.place,
    shard_name=_shard_name,
    holds=has_separate_scales,
    loader=STOCK,
    holds_metadata=False,
    needs_checksums=True,
)
