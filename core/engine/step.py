import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .workspace import Workspace

CHUNK = 1 << 19  # elements; fixed, so that results never depend on the machine's load or the worker count
_SMALL = 1 << 13  # elements; for fewer, Python's own work outweighs the arithmetic

Join = Callable[[torch.Tensor, torch.Tensor], object]
Span = tuple["Step", int, int]  # a step, and a flat range of its result


class Step:
    """A promise of a flat array. It keeps no data and no open file, and is never changed once made."""

    is_whole = False  # filled by one call, and held while later steps need it
    is_summary = False  # its small result starts at zero, and `fill` gathers each range of its inputs into it, in order
    join: Join | None = None  # a summary's way to take in one of a later range, with the same result as `fill` in order
    is_source = False  # brings data in from outside
    is_arithmetic = True  # false if it only moves bits
    hides_non_finite = True  # false if NaN or inf in an input always reaches its result, or stops it
    stops_non_finite = False
    replaces_non_finite = False  # so they are no fault in anything that it is made from
    unit = 1  # it works out whole multiples of this many elements, however few are asked for
    working_bytes = 0  # what a whole step allocates for itself, which counts against the budget
    temporaries = 1  # fp32 copies of a chunk that it makes, for the estimate of memory

    def __init__(
        self,
        numel: int,
        dtype: torch.dtype,
        origin: str,
        inputs: Sequence["Step"] = (),
        whole_inputs: Sequence["Step"] = (),
    ) -> None:
        self.numel = numel
        self.dtype = dtype
        self.origin = origin  # the node or file to name in messages
        self.inputs = tuple(inputs)
        self.whole_inputs = tuple(whole_inputs)
        self.parents = self.inputs + self.whole_inputs
        self.depth: int = 1 + max((parent.depth for parent in self.parents), default=0)
        self.is_small: bool = numel <= _SMALL and all(parent.is_small for parent in self.parents)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def length(self) -> int:
        """The number of elements that `fill` iterates over: for a summary, those of its input."""
        return self.inputs[0].numel if self.is_summary else self.numel

    def with_parents(self, parents: Sequence["Step"]) -> "Step":
        """Copy this step with other parents, which must give the same values."""
        twin = copy.copy(self)
        twin.parents = tuple(parents)
        twin.inputs, twin.whole_inputs = twin.parents[: len(self.inputs)], twin.parents[len(self.inputs) :]
        return twin

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        """The ranges of `inputs` from which this range is made."""
        return [(step, start, stop) for step in self.inputs]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: "Workspace") -> None:
        """Write the range that begins at `start`. `given` is what `needs` named, then `whole_inputs`; read-only."""
        raise NotImplementedError
