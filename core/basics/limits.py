"""Bounds on what a stranger's file may ask of us. Each lies well above what real models need."""

from .errors import WeightloomError

HEADER_BYTES = 100_000_000  # the safetensors library's own bound
PICKLE_BYTES = 100_000_000
PICKLE_OPERATIONS = 3_000_000  # about 35 for a tensor
JSON_BYTES = 50_000_000
JSON_VALUES = 5_000_000
NESTING = 64
TENSORS = 500_000
GGUF_ENTRIES = 500_000
GGUF_ITEMS = 5_000_000  # in all its lists; a large vocabulary has about a million
SHARDS = 100_000
COMPONENTS = 100
DIMENSIONS = 32
KEY_LENGTH = 1_000
SIDE_FILES = 2_000
GRAPH_NODES = 5_000
GRAPH_STEPS = 2_000_000  # nodes, sockets and links passed while reading the editor's format
NODE_ID_LENGTH = 1_000
SELECTOR_TERMS = 2_000
RULE_TERMS = 10_000  # in all rules together
RULE_CHARACTERS = 200_000


def unpacked_bytes(file_size: int) -> int:
    """The most bytes that a pickle may unpack to. Compression, ties and expanded views let that exceed its size."""
    return 2**28 + 16 * file_size


def enforce(found: int, limit: int, what: str, where: object) -> None:
    if found > limit:
        raise WeightloomError(
            f"{where}: too many {what} ({found:,}; the limit is {limit:,}). "
            "No ordinary model needs that many. Check where it came from, or split it up."
        )
