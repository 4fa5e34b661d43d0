"""One module for each container. To add one, give it a `Container` and append it to the list here."""

from typing import Any

from ...basics.errors import WeightloomError
from ...basics.source_file import SourceFile
from ...basics.wording import require_choice
from ...model.state_dict import StateDict
from ...model.tensor import QuantizedTensor
from ...quant import Format
from . import gguf, pytorch, safetensors
from .container import Container, Contents
from .impostors import impostor

CONTAINERS: dict[str, Container[Any]] = {
    container.name: container for container in (safetensors.CONTAINER, pytorch.CONTAINER, gguf.CONTAINER)
}
DEFAULT = safetensors.CONTAINER


def stands_alone(name: str) -> bool:
    """True for the name of a file that has no shards or side files."""
    return container_for(name).stands_alone


def container_for(name: str, format: str = DEFAULT.name) -> Container[Any]:
    """The container of a file to write. A name that ends in `.gguf` overrules `format`."""
    require_choice("format", format, CONTAINERS)
    return gguf.CONTAINER if name.strip().lower().endswith(gguf.CONTAINER.extensions) else CONTAINERS[format]


def container_holding(format: Format | QuantizedTensor) -> Container[Any]:
    return next(container for container in CONTAINERS.values() if container.holds(format))


def container_of(state_dict: StateDict) -> Container[Any]:
    """The default container, unless a quantized layer needs another."""
    layers = (it for it in state_dict.tensors.values() if isinstance(it, QuantizedTensor))
    return next((container_holding(it) for it in layers if not DEFAULT.holds(it)), DEFAULT)


def read_file(file: SourceFile) -> Contents[Any]:
    """Read a file's header. Its container is told from its first bytes, whatever its name says."""
    head = file.read(0, 256)
    for container in CONTAINERS.values():
        if container.recognises(head):
            return container.read(file)
    raise WeightloomError(f"{file.path} is {impostor(head)}")
