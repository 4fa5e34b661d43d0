"""Adapters of every kind for a weight of a given shape."""

import math

import torch


def adapter(kind, shape, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def noise(*sizes):
        return 0.2 * torch.randn(sizes, generator=generator)

    rows, columns, kernel, r = shape[0], shape[1], tuple(shape[2:]), 3
    width, ones, alpha = math.prod(shape[1:]), (1,) * len(kernel), {"alpha": torch.tensor(2.0)}
    plain = {"lora_up.weight": noise(rows, r, *ones), "lora_down.weight": noise(r, columns, *kernel)}
    if kind.endswith("tucker") and not kernel:
        kind = kind.removesuffix(" tucker")
    return {
        "lora": lambda: plain | alpha,
        "peft": lambda: {"lora_B.weight": plain["lora_up.weight"], "lora_A.weight": plain["lora_down.weight"]},
        "lora tucker": lambda: (
            plain | alpha | {"lora_down.weight": noise(r, columns, *ones), "lora_mid.weight": noise(r, r, *kernel)}
        ),
        "loha": lambda: (
            alpha
            | {
                f"hada_w{n}_{side}": noise(*sizes)
                for n in "12"
                for side, sizes in (("a", (rows, r)), ("b", (r, width)))
            }
        ),
        "loha tucker": lambda: (
            alpha
            | {
                f"hada_{part.format(n)}": noise(*sizes)
                for n in "12"
                for part, sizes in (("w{}_a", (r, rows)), ("w{}_b", (r, columns)), ("t{}", (r, r, *kernel)))
            }
        ),
        "lokr": lambda: alpha | {"lokr_w1": noise(2, 4), "lokr_w2": noise(rows // 2, columns // 4, *kernel)},
        "lokr factored": lambda: (
            alpha
            | {
                "lokr_w1_a": noise(2, r),
                "lokr_w1_b": noise(r, 4),
                "lokr_w2_a": noise(rows // 2, r),
                "lokr_w2_b": noise(r, width // 4),
            }
        ),
        "dora rows": lambda: plain | alpha | {"dora_scale": 1 + noise(rows, 1, *ones)},
        "dora columns": lambda: plain | alpha | {"dora_scale": 1 + noise(1, columns, *ones)},
        "diff": lambda: {"diff": noise(*shape), "diff_b": noise(rows)},
        "lokr with an infinite alpha": lambda: adapter("lokr", shape, seed) | {"alpha": torch.tensor(math.inf).half()},
        "oft": lambda: {"oft_blocks": noise(rows // 4, 4, 4)},
        "oft with a limit": lambda: alpha | {"oft_blocks": noise(rows // 8, 8, 8)},
        "oft dora": lambda: alpha | {"oft_blocks": noise(rows // 4, 4, 4), "dora_scale": 1 + noise(rows, 1, *ones)},
        "boft": lambda: alpha | {"oft_blocks": noise(2, rows // 4, 4, 4), "rescale": 1 + noise(rows, 1, *ones)},
        "glora": lambda: alpha | _glora(noise(columns, r), noise(r, columns), noise(rows, r), noise(r, width)),
        "old glora": lambda: alpha | _glora(noise(r, width), noise(width, r), noise(r, width), noise(rows, r)),
        "set": lambda: {"set_weight": noise(*shape)},
    }[kind]()


def _glora(*factors):
    return {f"{name}.weight": it for name, it in zip(("a1", "a2", "b1", "b2"), factors, strict=True)}


KINDS = [
    "lora",
    "peft",
    "lora tucker",
    "loha",
    "loha tucker",
    "lokr",
    "lokr factored",
    "dora rows",
    "dora columns",
    "diff",
    "lokr with an infinite alpha",
    "oft",
    "oft with a limit",
    "oft dora",
    "boft",
    "glora",
    "old glora",
    "set",
]


def lora_of(kind, modules, seed=0):
    """`modules` gives each module's name in the LoRA, and its weight's shape."""
    return {
        f"{module}.{part}": tensor
        for number, (module, shape) in enumerate(modules.items())
        for part, tensor in adapter(kind, shape, seed + number).items()
    }


def wan_lora(tensors, seed=0):
    shapes = {key.removesuffix(".weight"): it.shape for key, it in tensors.items() if "blocks" in key and it.ndim == 2}
    return lora_of("lora", {f"diffusion_model.{module}": shape for module, shape in shapes.items()}, seed)


def spelled(modules, prefix, separator="."):
    """Modules and their shapes under a trainer's names."""
    return {prefix + name.replace(".", separator): shape for name, shape in modules.items()}


def block_layers(tensors):
    return {
        key.removesuffix(".weight"): tuple(it.shape)
        for key, it in tensors.items()
        if "block" in key and len(it.shape) > 1 and key.endswith(".weight")
    }
