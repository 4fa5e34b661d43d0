from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import folder_paths

from ... import core
from ...core.toolkit import check_repairable
from .calibration import every_layer_called, sample
from .loaders import load_model


def repair(
    state_dict: core.StateDict,
    original: Any,
    positive: list[Any],
    samples: int,
    sample_seed: int,
    label: str,
    **settings: Any,
) -> tuple[core.StateDict, core.StateDict]:
    """Each picture has one of the prompts, and noise of its own."""
    model = load_model(original, label, core.Report()) if isinstance(original, core.StateDict) else original
    network, folder = model.model.diffusion_model, Path(folder_paths.get_temp_directory())
    check_repairable(state_dict, network)
    folder.mkdir(parents=True, exist_ok=True)
    count = max(samples, len(positive))
    checks = max(1, count // 4)
    pictures, bar = count + 2 * checks, comfy.utils.ProgressBar(1000)

    def advance(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(int(1000 * share))

    def calls(numbers: range, more_steps: tuple[int, ...]) -> list[Any]:
        with core.recording(network) as recorded:
            for number in numbers:
                prompt = [positive[number % len(positive)]]
                own = settings | {"steps": settings["steps"] + more_steps[number % len(more_steps)]}
                sample(model, lambda step: None, positive=prompt, sample_seed=sample_seed + number, **own)
                advance(0.2 * (number + 1) / pictures)
        for _, named in recorded:  # a pass that stops early would leave the weights that it fetched ahead locked
            named.get("transformer_options", {})["prefetch_dynamic_vbars"] = False
        return recorded

    def refit(step: int) -> None:
        results.append(
            core.repair(
                state_dict,
                network,
                *recorded,
                folder=folder,
                label=label,
                progress=lambda done, total: advance(0.2 + 0.8 * done / total),
            )
        )

    results: list[tuple[core.StateDict, core.StateDict]] = []
    with every_layer_called():
        # Checked on other timesteps than it was fitted on, a fit that suits only those shows itself.
        held_out, fresh = range(count, count + checks), range(count + checks, pictures)
        recorded = calls(range(count), (0, 2)), calls(held_out, (1,)), calls(fresh, (3,))
        # Only while a sampler runs is a model loaded and patched for certain.
        one_step: dict[str, Any] = settings | {"steps": 1, "sampler_name": "euler", "scheduler": "simple"}
        sample(model, refit, positive=positive[:1], sample_seed=sample_seed, **one_step)
    return results[0]
