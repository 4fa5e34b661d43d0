from typing import Any

from ...core import Profile, listening
from .sampling import as_sampled, plain_passes, sample


def calibrate(model: Any, sample_seed: int, **settings: Any) -> Profile:
    model = as_sampled(model, settings["positive"], settings["negative"])
    with plain_passes(model), listening(model.model.diffusion_model) as profile:
        sample(model, seed=sample_seed, **settings)
        return profile()
