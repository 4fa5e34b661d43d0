"""LoRAs as each trainer writes them. `pattern` picks the layers that it trains."""

from support.layouts import networks
from support.layouts.files import matrices, typed
from support.layouts.networks import from_comfy


def _factors(prefix, shapes, pattern, rank, down="lora_A", up="lora_B"):
    factors = {}
    for layer, (rows, columns) in matrices(shapes, pattern).items():
        factors |= {f"{prefix}{layer}.{down}.weight": (rank, columns), f"{prefix}{layer}.{up}.weight": (rows, rank)}
    return factors


def _kohya(prefix, shapes, pattern, rank, dora=False):
    factors = {}
    for layer, (rows, columns) in matrices(shapes, pattern).items():
        parts = {"lora_down.weight": (rank, columns), "lora_up.weight": (rows, rank), "alpha": ()}
        parts |= {"dora_scale": (1, columns)} if dora else {}
        factors |= {f"lora_{prefix}_{layer.replace('.', '_')}.{part}": shape for part, shape in parts.items()}
    return factors


def _flux_kohya_with_clip():
    return _kohya("unet", networks.flux(), "_blocks", 4) | _kohya("te1", networks.clip_l(), "layers", 4)


def _flux_onetrainer():
    return (
        _kohya("transformer", networks.flux_diffusers(), "attn", 4, dora=True)
        | _kohya("te1", networks.clip_l(), "layers", 4, dora=True)
        | _kohya("te2", networks.t5xxl(), r"SelfAttention\.[qkvo]$|DenseReluDense", 4, dora=True)
    )


def _sdxl_kohya():
    return (
        _kohya("unet", from_comfy("sdxl"), "transformer_blocks|proj_in|proj_out", 32)
        | _kohya("te1", networks.clip_l(), "layers", 32)
        | _kohya("te2", networks.clip_g(), "layers", 32)
    )


_COMFY = "diffusion_model."

LORAS = {
    "lora_flux_comfy": lambda: typed("BF16", _factors(_COMFY, networks.flux(), r"_attn|_mlp|linear\d", 16)),
    "lora_flux_diffusers": lambda: typed("BF16", _factors("transformer.", networks.flux_diffusers(), "_blocks", 32)),
    "lora_flux_kohya": lambda: typed("BF16", _kohya("unet", networks.flux(), "_blocks", 16)),
    "lora_flux_kohya_te": lambda: typed("BF16", _flux_kohya_with_clip()),
    "lora_flux_onetrainer_dora": lambda: typed("BF16", _flux_onetrainer()),
    "lora_sdxl_comfy": lambda: typed("F16", _factors(_COMFY, from_comfy("sdxl"), "", 32, "lora_down", "lora_up")),
    "lora_sdxl_diffusers": lambda: typed("F16", _factors("unet.", networks.sdxl_diffusers(), r"attn\d", 32)),
    "lora_sdxl_kohya": lambda: typed("F16", _sdxl_kohya()),
    "lora_wan14b_comfy": lambda: typed("BF16", _factors(_COMFY, from_comfy("wan_t2v_14b"), "blocks", 32)),
    "lora_wan14b_diffusers": lambda: typed("BF16", _factors("transformer.", networks.wan_diffusers(), "blocks", 32)),
    "lora_wan14b_kohya": lambda: typed("BF16", _kohya("unet", from_comfy("wan_t2v_14b"), "blocks", 32)),
}
