"""What ComfyUI calls the parts of a quantized layer `L`."""

from ..model.dtypes import E4M3, E5M2, INT8

CODES = "weight"
TAG = "comfy_quant"  # L.comfy_quant: JSON as bytes
SCALE = "weight_scale"
TENSOR_SCALE = "weight_scale_2"  # nvfp4's one for the layer, beside those of its runs
INPUT_SCALE = "input_scale"
COLUMN_SCALES = "pre_quant_scale"  # AWQ's, by which the host multiplies a layer's input
HEADER = "_quantization_metadata"  # the tags of all layers, in the file's metadata
MARKER = "scaled_fp8"  # the legacy layout's one key for a model
FULL_PRECISION_MARKER_SIZE = 2  # a marker of any other size lets a GPU multiply in fp8
LEGACY_PARTS = {SCALE: "scale_weight", INPUT_SCALE: "scale_input"}
BLOCK_SCALE = "weight_scale_inv"  # despite its name, a multiplier like the others
SCALE_NAMES = (SCALE, LEGACY_PARTS[SCALE], BLOCK_SCALE)
FULL_PRECISION = "full_precision_matrix_mult"
GROUP_SIZE = "group_size"  # in a tag: the length of a run, or the side of a tile, that shares a scale

# The formats that are simply codes times a scale.
TAG_FORMATS = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2", INT8: "int8_tensorwise"}


def split_member(key: str) -> tuple[str, str]:
    """A layer's name with its dot, and the member's. Some tools hang members under `weight.`."""
    position = f".{key}".rfind(".weight.")
    if position < 0:
        position = key.rfind(".") + 1
    return key[:position], key[position:]
