"""Inputs like those of real layers, and their profiles."""

import torch

from weightloom import core

WIDTH = 768


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(count, seed, subject=0, width=WIDTH):
    """As in real layers: a few directions hold most of the energy, and channels differ in size."""
    shared = noise(count, 24, seed=seed) @ noise(24, width, seed=1000 + subject)
    return (shared + noise(count, width, seed=seed + 1)) * (0.3 * noise(width, seed=999)).exp()


def profile_of(inputs, rows=96, make=torch.nn.Linear):
    """Of layers side by side. `inputs` has the tokens of each."""
    network = torch.nn.Module()
    network.blocks = torch.nn.ModuleList(make(it.shape[-1], rows) for it in inputs)
    with core.listening(network) as profile:
        for layer, calls in zip(network.blocks, inputs, strict=True):
            for call in calls.split(512):
                layer(call)
        return profile()
