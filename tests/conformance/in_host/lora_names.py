"""The names by which the stock LoRA loader reaches a model's weights, against ours."""

import comfy.lora

from weightloom.core.lora.targets import Targets
from weightloom.core.model.anatomy.lora_names import ModuleName


def misplaced_in_diffusion_model(model, stock):
    targets, weights = Targets(model), stock.model.diffusion_model.state_dict()
    for name, place in comfy.lora.model_lora_keys_unet(stock.model, {}).items():
        key, rows, function = (place, None, None) if isinstance(place, str) else (*place, None)[:3]
        key = key.removeprefix("diffusion_model.")
        file_key = stock.file_keys.get(key)
        if key not in weights or key in stock.missing or (file_key and file_key not in model.anatomy.learned):
            continue
        shape = tuple(weights[key].shape)
        if key.endswith(".bias") or (rows and sum(rows[1:]) > shape[0]):  # the loader cannot apply these
            continue
        wanted = (rows[1], (rows[2], *shape[1:])) if rows else (0, shape)
        found = next(iter(targets.find(ModuleName.of(name), is_bias=key.endswith("bias"))), None)
        if (
            found is None
            or (found.shape, found.swaps_halves) != (wanted[1], bool(function))
            or (file_key and (found.key, found.first_row) != (file_key, wanted[0]))
        ):
            yield name, key, found


def misplaced_in_text_encoders(checkpoint, network):
    """A weight is known by its encoder's width and the end of its name, since checkpoints spell them in many ways."""
    targets, weights = Targets(checkpoint), dict(network.named_parameters())
    encoders = checkpoint.anatomy.of_kind("text")
    for name, key in comfy.lora.model_lora_keys_clip(network, {}).items():
        encoder, _, layer = key.removesuffix(".weight").partition(".transformer.")
        if key not in weights or not any(it in layer for it in ("attn", "Attention", "mlp", "Dense", "attention")):
            continue
        fitting = (it for it in targets.find(ModuleName.of(name), False) if it.shape == weights[key].shape)
        found = next(fitting, None)
        is_its_layer = found and (layer.endswith(found.module) or found.module.endswith(layer))
        prefixes = [it.prefix for it in encoders if f".{encoder}." in it.prefix]
        if not is_its_layer or not found.key.startswith(tuple(prefixes) or ""):
            yield name, key, found
