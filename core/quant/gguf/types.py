"""GGUF's block types. A value is `d * s * (q - zero) - m * n`, where a group shares `s` and `n`."""

from dataclasses import dataclass

import numpy as np

from ...engine.bits import Floats
from .layouts import Bits, Field, Fields, Half, Signed, SixBitScales


@dataclass(frozen=True)
class BlockType:
    name: str
    size: int  # values in a block
    layout: tuple[Field, ...]
    bits: int  # of a code
    group: int = 32  # values that share a scale
    scale_bits: int = 0  # of `s` and `n`. With none, the block is one group, and a value is `d * (q - zero) + m`

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.layout)

    @property
    def has_minimum(self) -> bool:
        """True if a group has an offset. If not, codes and scales are signed."""
        return _M in self.layout

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def zero(self) -> int:
        return 0 if self.has_minimum else 1 << self.bits - 1

    @property
    def scale_zero(self) -> int:
        return 0 if self.has_minimum else 1 << self.scale_bits - 1

    @property
    def multiples(self) -> int:
        """How many numbers the field `s` has."""
        return self.size // self.group * (1 + self.has_minimum) if self.scale_bits else 0

    def grid(self, fields: Fields) -> tuple[Floats, Floats]:
        """For each group, the step between its codes, and the value of the code `zero`."""
        d = fields["d"].astype(np.float32)
        m = fields["m"].astype(np.float32) if self.has_minimum else np.zeros_like(d)
        if not self.scale_bits:
            return d, m
        multiples = fields["s"].astype(np.float32) - np.float32(self.scale_zero)
        groups = self.size // self.group
        return d * multiples[:, :groups], -m * multiples[:, -groups:]

    def values(self, fields: Fields) -> Floats:
        steps, offsets = self.grid(fields)
        values = fields["q"].astype(np.float32).reshape(-1, self.group)
        if self.zero:
            values -= np.float32(self.zero)
        values *= steps.reshape(-1, 1)
        if self.has_minimum:
            values += offsets.reshape(-1, 1)
        return values


_D, _M = Half("d"), Half("m")
_NIBBLES, _FIFTH_BITS = Bits("q", 16, 4, 16), Bits("q", 4, 1, 1, shift=4)
_K_PAIRS, _K_NIBBLES = Bits("q", 64, 2, 32), Bits("q", 128, 4, 32)
_Q3_SCALES = (Bits("s", 8, 4, 8), Bits("s", 4, 2, 4, shift=4))
_Q6_CODES = (Bits("q", 128, 4, 64), Bits("q", 64, 2, 32, shift=4))

BLOCK_TYPES = {
    it.name: it
    for it in (
        BlockType("Q2_K", 256, (Bits("s", 16, 4, 16), _K_PAIRS, _D, _M), 2, 16, 4),
        BlockType("Q3_K", 256, (Bits("q", 32, 1, 32, shift=2), _K_PAIRS, *_Q3_SCALES, _D), 3, 16, 6),
        BlockType("Q4_K", 256, (_D, _M, SixBitScales(), _K_NIBBLES), 4, 32, 6),
        BlockType("Q5_K", 256, (_D, _M, SixBitScales(), Bits("q", 32, 1, 32, shift=4), _K_NIBBLES), 5, 32, 6),
        BlockType("Q6_K", 256, (*_Q6_CODES, Signed("s", 16), _D), 6, 16, 8),
        BlockType("Q8_0", 32, (_D, Signed("q", 32)), 8),
        BlockType("Q4_0", 32, (_D, _NIBBLES), 4),
        BlockType("Q4_1", 32, (_D, _M, _NIBBLES), 4),
        BlockType("Q5_0", 32, (_D, _FIFTH_BITS, _NIBBLES), 5),
        BlockType("Q5_1", 32, (_D, _M, _FIFTH_BITS, _NIBBLES), 5),
    )
}
