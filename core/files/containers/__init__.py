"""One module for each container. To add one, give it a `Container` and append it to the list here."""

from typing import Any

from ...basics.errors import WeightloomError
from ...basics.source_file import SourceFile
from ...basics.wording import require_choice
from . import gguf, pytorch, safetensors
from .container import Container, Contents
from .impostors import impostor

__all__ = ["CONTAINERS", "Container", "Contents", "container_for", "is_gguf", "read_file"]

CONTAINERS: dict[str, Container[Any]] = {
    container.name: container for container in (safetensors.CONTAINER, pytorch.CONTAINER, gguf.CONTAINER)
}


def is_gguf(name: str) -> bool:
    return name.strip().lower().endswith(gguf.CONTAINER.extensions)


def container_for(name: str, format: str) -> Container[Any]:
    """A name that ends in `.gguf` overrules `format`."""
    require_choice("format", format, CONTAINERS)
    return gguf.CONTAINER if is_gguf(name) else CONTAINERS[format]


def read_file(file: SourceFile) -> Contents[Any]:
    """Read a file's header. Its container is told from its first bytes, whatever its name says."""
    head = file.read(0, 256)
    for container in CONTAINERS.values():
        if container.recognises(head):
            return container.read(file)
    raise WeightloomError(f"{file.path} is {impostor(head)}")
