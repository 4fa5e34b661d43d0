from .family import Family

_FACTORS = "lora_up|lora_down|lora_A|lora_B|lora.up|lora.down|lora_linear_layer|hada_w1_a|lokr_w1|lokr_w1_a|diff|diff_b"

FAMILIES = (Family("lora", "LoRA", (_FACTORS,), "lora", honours_scales=False),)
