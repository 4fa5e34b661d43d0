"""GGUF, as llama.cpp defines it and as ComfyUI-GGUF loads it. docs/formats.md says what that loader needs."""

from ....model.tensor import BlockTensor, LazyTensor
from ....quant.gguf.blocks import BlockFormat
from ..container import Container
from . import loader, reader, writer

CONTAINER: Container[LazyTensor] = Container(
    name="gguf",
    extensions=(".gguf",),
    recognises=lambda head: head.startswith(reader.MAGIC),
    read=reader.read,
    join=reader.join,
    spell=writer.spell,
    place=writer.place,
    shard_name=lambda stem: (stem, ".gguf"),
    own_entries=writer.own_entries,
    holds=lambda it: isinstance(it, BlockFormat | BlockTensor),
    nbytes=loader.bytes_in_gguf,
    loader=loader.COMFYUI_GGUF,
    stands_alone=True,
)
