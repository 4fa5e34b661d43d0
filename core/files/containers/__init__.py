"""One module for each container. To add one, give it a `Container` and append it to the list here."""

from typing import Any

from ...basics.errors import WeightloomError
from ...basics.source_file import SourceFile
from . import pytorch, safetensors
from .container import Container, Contents
from .impostors import impostor

__all__ = ["CONTAINERS", "Container", "Contents", "read_file"]

CONTAINERS: dict[str, Container[Any]] = {
    container.name: container for container in (safetensors.CONTAINER, pytorch.CONTAINER)
}


def read_file(file: SourceFile) -> Contents[Any]:
    """Read a file's header. Its container is told from its first bytes, whatever its name says."""
    head = file.read(0, 256)
    for container in CONTAINERS.values():
        if container.recognises(head):
            return container.read(file)
    raise WeightloomError(f"{file.path} is {impostor(head)}")
