import json

import accelerate
import pytest
import torch

from support import models
from support.tensors import lazy, metadata_of, read_all, real_values, refused, written
from weightloom import core


class Block(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.mix, self.gain = torch.nn.Linear(32, 32), gain

    def forward(self, image, text, mask):
        image += self.gain * self.mix(image)  # in place, as ComfyUI's blocks do
        return image, text


class Tower(torch.nn.Module):
    def __init__(self, gains=(1, 0.5, 0.001, 2, 0.1)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(map(Block, gains))

    @torch.no_grad()
    def forward(self, x):
        image, text = x.clone(), x.flip(-1)
        for block in self.blocks:
            image, text = block(image, text=text, mask=None)


def profile_of(tower, *inputs):
    with core.listening(tower) as profile:
        for x in inputs:
            tower(x)
        return profile()


def influence(profile, model):
    return profile.block_influence(model, model.anatomy.stacks[0])


X, Y = torch.randn(2, 5, 32), 3 * torch.randn(1, 7, 32)
MODEL = lazy(models.prefixed("model.diffusion_model.", Tower().state_dict()))


@torch.no_grad()
def test_the_measures_are_those_of_plain_torch():
    tower, x = Tower(), X
    profile = profile_of(tower, X)
    for index, block in enumerate(tower.blocks):
        after = x + block.gain * block.mix(x)
        turn = (1 - torch.cosine_similarity(x.double(), after.double(), dim=-1)).mean()
        assert influence(profile, MODEL)[index] == pytest.approx(float(turn) / 2, rel=1e-3)  # the text does not turn
        key = f"model.diffusion_model.blocks.{index}.mix.weight"
        energy = profile.input_energies(MODEL, [key], core.Report())[key]
        torch.testing.assert_close(energy, x.square().mean((0, 1))[None])
        x = after


def test_weights_that_are_fetched_only_for_their_call_give_the_same_measures():
    tower = accelerate.cpu_offload(Tower(), torch.device("cpu"))
    assert all(weight.is_meta for weight in tower.parameters())
    offloaded, loaded = profile_of(tower, X), profile_of(Tower(), X)
    assert offloaded.influence == loaded.influence
    torch.testing.assert_close(offloaded.energy, loaded.energy)


def test_no_hook_is_left_also_after_a_cancel():
    tower = Tower()
    with pytest.raises(KeyboardInterrupt), core.listening(tower):
        raise KeyboardInterrupt
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in tower.modules())
    with refused("No block of the model ran"):
        profile_of(tower)


def test_profiles_add_up_and_survive_a_file(tmp_path):
    together = profile_of(Tower(), X, Y)
    added = core.load_profile(core.save_profile(profile_of(Tower(), X) + profile_of(Tower(), Y), tmp_path / "p").path)
    assert influence(added, MODEL) == pytest.approx(influence(together, MODEL))
    torch.testing.assert_close(added.energy, together.energy)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "Update Weightloom"),
        ({"influence": {"blocks.0": [1, 0]}}, "damaged"),
        ({"shapes": {}}, "damaged"),
        ({"tokens": 1}, "damaged"),
    ],
)
def test_a_newer_or_damaged_profile_is_refused(change, words, tmp_path):
    path = core.save_profile(profile_of(Tower(), X), tmp_path / "p").path
    record = json.loads(metadata_of(path)["weightloom.profile"]) | change
    with refused("q.safetensors", words):
        core.load_profile(
            written(tmp_path / "q.safetensors", read_all(path), {"weightloom.profile": json.dumps(record)})
        )


@pytest.mark.parametrize(
    ("target", "keep"), [("4", "0-1,3-4"), ("3 blocks", "0-1,3"), ("13kB", "0-1,3"), ("1GB", "0-4")]
)
def test_prune_to_a_target_prints_its_keep_list(target, keep):
    pruned = core.prune(MODEL, profile=profile_of(Tower(), X), target=target)
    assert ("Chose", f"keep = {keep}") in pruned.report.rows
    torch.testing.assert_close(real_values(pruned), real_values(core.prune(MODEL, keep)))


def test_a_block_that_the_model_needs_is_kept():
    model = lazy(Tower().state_dict() | {"blocks.2.position_bias": torch.ones(3)})
    assert ("Chose", "keep = 0-3") in core.prune(model, profile=profile_of(Tower(), X), target="4").report.rows


def test_bad_targets_and_a_profile_of_another_model():
    profile = profile_of(Tower(), X)
    for options, words in (
        ({"target": "1kB"}, "the least is 1 block"),
        ({"target": "6"}, "has only 5"),
        ({"target": "half"}, "no size"),
    ):
        with refused(words):
            core.prune(MODEL, profile=profile, **options)
    with refused("needs a `profile`"):
        core.prune(MODEL, target="3")
    for job in (
        lambda it: core.prune(it, profile=profile, target="2"),
        lambda it: core.quantize_to_budget(it, "1GB", profile),
    ):
        with refused("of another model", "blocks.4.mix.weight"):
            job(core.prune(MODEL, "0-3"))
    with refused("different models"):
        profile + profile_of(Tower((1, 1)), X)
