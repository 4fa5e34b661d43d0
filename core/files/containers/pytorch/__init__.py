"""The files of `torch.save`, read in place and without running any of their code."""

from ..container import Container
from . import reader, writer

CONTAINER = Container(
    name="pytorch",
    extensions=(".pt", ".pth", ".ckpt", ".bin", ".pkl"),
    shard_extension=".bin",
    holds_metadata=False,
    needs_checksums=True,
    holds=lambda dtype: dtype.bits >= 8 and dtype.torch_dtype is not None,
    recognises=lambda head: head.startswith((reader.ZIP_MAGIC, b"\x80")),
    read=reader.read,
    lay_out=writer.lay_out,
)
