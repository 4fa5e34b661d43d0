"""The quantizer. Every format takes the same three steps: fit scales, choose codes, pack."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..engine import Step
from ..model.sketch import Sketch
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.rounding import Correlations, Rounding, choose_codes
from ..steps.rounding.grids import Grid
from .inputs import InputRounding
from .stored import StoredLayer


@dataclass(frozen=True)
class Weights:
    """The layer that a format fits its scales to."""

    tensor: LazyTensor
    values: Step  # in fp32, as the format has prepared them
    unedited: Step | None  # the same before a LoRA or merge, if the layer was quantized then
    rounding: Rounding
    importance: torch.Tensor | None  # the mean square of each value's input, shaped to multiply the tensor

    @property
    def compact(self) -> Step:
        """The values in their smallest float type. What a scale is found from is held for the pass that follows."""
        tensor = self.tensor
        is_stored = isinstance(tensor, PlainTensor) and 16 <= tensor.dtype.bits <= 32 and self.values is tensor.values
        return tensor.data_steps[""] if is_stored else self.values

    @property
    def source(self) -> LazyTensor | None:
        """The quantized tensor that it was made from. A value that stays on that one's grid is not rounded twice."""
        return None if self.rounding.mode == "nearest" else self.tensor.narrow_source

    @property
    def must_cover_peaks(self) -> bool:
        """The scales with the least error cut peaks off. That is a bias, and stochastic rounding promises none."""
        return self.rounding.mode == "stochastic"


@dataclass(frozen=True)
class Fit:
    """A layer's scales, and the grid that they give."""

    grid: Grid
    scales: Step  # in fp32: `grid.scales_per_run` of them for each run of values
    parts: Mapping[str, PlainTensor] = field(default_factory=dict)  # the scales as a file holds them
    codes: Step | None = None  # the layer's present codes, if they suit these scales as they are


class Format(ABC):
    """A way to quantize a layer. It supplies scales, a grid and a packing, and knows no rounding."""

    name: str
    aliases: tuple[str, ...] = ()  # other names that people use for it
    code_dtype = torch.int8  # in which `pack` gets the codes
    multiples = (1, 1)  # that the rows and columns must be; nothing is padded
    changes_width = False  # several codes share a byte, so a file shows fewer columns
    is_legacy = False  # the legacy layout holds it, so the oldest ComfyUI loads it
    is_newer = False  # ComfyUI 0.33 does not know it yet
    input_rounding: InputRounding | None = None  # what ComfyUI may do to the layer's inputs
    uses_importance = False  # it fits better scales with a profile
    is_sampled = False  # it is slow, and each short run stands alone, so Quantize to Budget measures some rows only

    def quantize(
        self,
        tensor: LazyTensor,
        rounding: Rounding,
        importance: torch.Tensor | None = None,
        sketch: Sketch | None = None,
    ) -> QuantizedTensor:
        values = self.prepared(tensor.values)
        unedited = tensor.unedited and self.prepared(tensor.unedited)
        fit = self.fit(Weights(tensor, values, unedited, rounding, importance))
        inputs = sketch.correlations(rounding.label) if sketch else None
        if inputs and not inputs.is_transposed:  # or else what is prepared is the outputs
            inputs = self.prepared_inputs(inputs)
        codes = fit.codes or choose_codes(values, unedited, fit.grid, fit.scales, rounding, self.code_dtype, inputs)
        layer = self.pack(tensor.shape, codes, fit)
        if any(part.stored.nbytes != part.nbytes for part in (layer.codes, *layer.parts.values())):
            raise ValueError(f"{self.name} gives a part whose shape is not that of its data")
        return replace(layer, is_ours=True, rounded_from=tensor.exact)

    def prepared(self, values: Step) -> Step:
        """The values that get codes. A format may rotate or rescale a layer's first."""
        return values

    def prepared_inputs(self, inputs: Correlations) -> Correlations:
        """The inputs that the prepared values multiply."""
        return inputs

    @abstractmethod
    def fit(self, weights: Weights) -> Fit:
        """Choose the scales."""

    @abstractmethod
    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        """The layer as a file holds it, with the function that decodes it. `codes` has one code for each value."""

    def recognise(self, stored: StoredLayer) -> LazyTensor | None:
        """A layer that a file holds as codes beside scales, or None if that is in another format."""
        return None

    def like(self, layer: QuantizedTensor) -> "Format":
        """This format with the settings of a layer that is in it, such as the size of its groups."""
        return self

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and all(size and size % it == 0 for size, it in zip(shape, self.multiples, strict=True))

    def for_layer(self, state_dict: StateDict, key: str) -> "Format | None":
        """This format if the layer's shape suits it, else a format that stands in for it, or None."""
        return self if self.fits(state_dict.tensors[key].shape) else None

    @property
    def shape_rule(self) -> str:
        """What `for_layer` asks of a shape, for messages."""
        rows, columns = self.multiples
        return f"{'rows and ' * (rows > 1)}columns in multiples of {columns}"

    @property
    def base(self) -> "Format":
        """With `assign`, this lets a format stand where a `Mix` can: as the mix of itself alone."""
        return self

    def assign(self, keys: Sequence[str]) -> dict[str, "Format"]:
        return dict.fromkeys(keys, self)
