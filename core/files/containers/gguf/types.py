"""GGUF's numbers for the types of tensors, and our record of those that it cannot express."""

from ....model.dtypes import BY_NAME
from ....quant.gguf.types import BLOCK_TYPES

_PLAIN = {0: "fp32", 1: "fp16", 30: "bf16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "fp64"}
_DECODED = {2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0"} | {8 + bits: f"Q{bits}_K" for bits in range(2, 7)}

PLAIN_TYPES = {number: BY_NAME[name] for number, name in _PLAIN.items()}
# Each type's name, values in a block, and bytes in a block.
PACKED_TYPES = {
    number: (name, BLOCK_TYPES[name].size, BLOCK_TYPES[name].nbytes) for number, name in _DECODED.items()
} | {
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}
UNKNOWN = "GGUF type "  # and its number

_NUMBERS = {name: number for number, name in _PLAIN.items()} | {it[0]: number for number, it in PACKED_TYPES.items()}
# These keep their bits under a signed type, and `RECORD` says what they were.
SIGNED_TWINS = {"uint8": "int8", "bool": "int8", "uint16": "int16", "uint32": "int32", "uint64": "int64"}
RECORD, RECORD_FORMAT = "weightloom.gguf", 1


def type_number(encoding: str) -> int | None:
    if encoding.startswith(UNKNOWN):
        return int(encoding.removeprefix(UNKNOWN))
    return _NUMBERS.get(SIGNED_TWINS.get(encoding, encoding))
