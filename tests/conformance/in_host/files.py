"""Between a case's tensors and Weightloom's state dicts. No data moves either way."""

from weightloom import core
from weightloom.core.engine import Step
from weightloom.core.families import matching_families
from weightloom.core.model.dtypes import BY_TORCH
from weightloom.core.model.tensor import PlainTensor
from weightloom.host.comfy.trials.stand_ins import stand_ins

FORMATS = ("fp8_e4m3fn_scaled", "nvfp4")  # both layouts; the other formats take the same layers as one of these


def opened(tensors, metadata=None):
    def promise(key, it):
        return PlainTensor(tuple(it.shape), BY_TORCH[it.dtype], Step(it.numel(), it.dtype, key))

    lazy = {key: promise(key, it) if it.is_meta else PlainTensor.of(it, key) for key, it in tensors.items()}
    return core.StateDict(lazy, metadata or {})


def saved(state_dict):
    """The keys, types and shapes that Save would write."""
    return stand_ins(state_dict, state_dict.tensors)


def quantized(state_dict, format, keys="*"):
    """With every layer that the format agrees to take, which includes its default ones. None if it takes none."""
    try:
        return core.quantize(state_dict, format, keys)
    except core.WeightloomError as error:
        if "would ignore a scale on every" not in str(error) and "which no selected layer" not in str(error):
            raise
        return None


def only_family(state_dict, kind):
    (component,) = state_dict.anatomy.components
    shapes = {component.bare(key): tensor.shape for key, tensor in state_dict.tensors.items()}
    assert matching_families(shapes, None) == [component.family], [it.id for it in matching_families(shapes, None)]
    assert component.kind == kind, component.kind
    return component.family
