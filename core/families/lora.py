from .family import Family

_FACTORS = "lora_up|lora_down|lora_A|lora_B|lora.up|lora.down|lora_linear_layer|qkv_lora1|qkv_lora|to_q_lora"
_OTHERS = "hada_w1_a|lokr_w1|lokr_w1_a|oft_blocks|diff|diff_b|w_norm|set_weight"

FAMILIES = (
    Family("lora", "LoRA", (f"{_FACTORS}|{_OTHERS}",), "lora", honours_scales=False),
    Family("glora", "LoRA", ("a1.weight", "a2.weight", "b1.weight"), "lora", wins_over=("lora",), honours_scales=False),
)
