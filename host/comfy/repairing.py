from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.utils
import folder_paths
from comfy.patcher_extension import WrappersMP

from ... import core
from ...core.measure.repair.pairing import check_repairable
from .loaders import load_model
from .sampling import as_sampled, one_bar, plain_passes, replaced, sample

Repaired = tuple[core.StateDict, core.StateDict]
_SAMPLING, _ALL = 2, 10  # parts of the bar


def sample_and_repair(
    state_dict: core.StateDict,
    original: Any,
    positive: list[Any],
    samples: int,
    sample_seed: int,
    label: str,
    **settings: Any,
) -> Repaired:
    """Record the original's forward calls while it samples the prompts in turn, then repair on those."""
    model = load_model(original, label, core.Report()) if isinstance(original, core.StateDict) else original
    model = as_sampled(model, *positive, settings["negative"])
    network, folder = model.model.diffusion_model, Path(folder_paths.get_temp_directory())
    check_repairable(state_dict, network)
    folder.mkdir(parents=True, exist_ok=True)
    count = max(samples, len(positive))
    checks = max(1, count // 4)
    pictures = count + 2 * checks

    def calls(numbers: range, more_steps: tuple[int, ...]) -> list[Any]:
        with core.recording(network) as recorded:
            for number in numbers:
                bar.cover(_SAMPLING * number / pictures, _SAMPLING * (number + 1) / pictures)
                own = settings | {"steps": settings["steps"] + more_steps[number % len(more_steps)]}
                sample(model, positive=[positive[number % len(positive)]], seed=sample_seed + number, **own)
        for _, named in recorded:  # it would fetch the weights of all the blocks that a replay passes over
            named.get("transformer_options", {})["prefetch_dynamic_vbars"] = False
        return recorded

    def refit() -> Repaired:
        bar.cover(_SAMPLING, _ALL)
        fitted = comfy.utils.ProgressBar(1)

        def advance(done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()  # the bar's own check is throttled
            fitted.update_absolute(done, total)

        return core.repair(state_dict, network, *recorded, folder=folder, label=label, progress=advance)

    # Each layer would look for a cancel, in the middle of a pass. The bars do that between passes.
    with plain_passes(model), replaced(comfy.ops, "run_every_op", lambda: None), one_bar(_ALL) as bar:
        # Other step counts give other timesteps, so that a fit which suits only its own is caught.
        held_out, fresh = range(count, count + checks), range(count + checks, pictures)
        recorded = calls(range(count), (0, 2)), calls(held_out, (1,)), calls(fresh, (3,))
        bar.cover(_SAMPLING, _SAMPLING)
        return _while_loaded(model, refit, settings | {"positive": positive[:1], "seed": sample_seed})


def _while_loaded(model: Any, work: Callable[[], Repaired], settings: dict[str, Any]) -> Repaired:
    """Run `work` inside a one-step sampling: only then is a model certain to be loaded and patched."""
    results: list[Repaired] = []

    def then_work(sampler: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        latent = sampler(*arguments, **options)
        results.append(work())
        return latent

    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, __name__, then_work)
    try:
        sample(model, **settings | {"steps": 1, "sampler_name": "euler", "scheduler": "simple"})
    finally:
        model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, __name__)
    return results[0]
