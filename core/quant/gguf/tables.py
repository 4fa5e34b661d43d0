"""The GGUF types that we only read. Each 4-bit code picks one of 16 levels, which is multiplied by its group's step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...engine.bits import Floats
from .layouts import Bits, Field, Fields, Half

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_GROUP = 32


@dataclass(frozen=True)
class TableType:
    size: int  # values in a block
    layout: tuple[Field, ...]
    levels: tuple[float, ...]
    steps: Callable[[Fields], Floats]  # one for each group

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.layout)

    def values(self, fields: Fields) -> Floats:
        values = np.array(self.levels, np.float32).take(fields["q"]).reshape(-1, _GROUP)
        values *= self.steps(fields).reshape(-1, 1)
        return values


TABLE_TYPES = {
    "IQ4_NL": TableType(32, (Half("d"), Bits("q", 16, 4, 16)), _IQ4_LEVELS, lambda it: it["d"].astype(np.float32)),
    "IQ4_XS": TableType(
        256,
        (Half("d"), Bits("s", 2, 2, 1, shift=4), Bits("s", 4, 4, 1), Bits("q", 128, 4, 16)),
        _IQ4_LEVELS,
        lambda it: it["d"].astype(np.float32) * (it["s"].astype(np.float32) - 32),
    ),
    "MXFP4": TableType(
        32,
        (Bits("s", 1, 8, 1), Bits("q", 16, 4, 16)),
        _E2M1_LEVELS,
        lambda it: np.ldexp(np.float32(1), it["s"].astype(np.int32) - 127),
    ),
}
