import json

import accelerate
import pytest
import torch

from support import models
from support.tensors import lazy, metadata_of, read_all, real_values, refused, written
from weightloom import core
from weightloom.core.model.profile import linear_shapes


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
        peaks = x.abs().amax(-1)
        assert profile.peaks[f"blocks.{index}.mix.weight"] == pytest.approx(
            (float(peaks.max()), float(peaks.square().sum()), 10)
        )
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
    torch.testing.assert_close(added.peaks, together.peaks, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "Update Weightloom"),
        ({"peaks": {"blocks.0.a.weight": [-1, 1, 1]}}, "damaged"),
        ({"peaks": {"blocks.0.a.weight": [1, 1, 0]}}, "damaged"),
        ({"peaks": [1]}, "damaged"),
        ({"influence": {"blocks.0": [1, 0]}}, "damaged"),
        ({"shapes": {}}, "damaged"),
        ({"tokens": 1}, "damaged"),
        ({"sketches": [{"layers": ["blocks.0.mix.weight"], "tokens": 0}]}, "damaged"),
        ({"sketches": [{"layers": ["blocks.0.mix.weight", "other"], "tokens": 1}]}, "damaged"),
        ({"sketches": [{"layers": [], "tokens": 1}]}, "damaged"),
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
    ("target", "keep"), [("4", "0-1,3-4"), ("3 blocks", "0-1,3"), ("15kB", "0-1,3"), ("1GB", "0-4")]
)
def test_prune_to_a_target_prints_its_keep_list(target, keep):
    pruned = core.prune(MODEL, profile=profile_of(Tower(), X), target=target)
    assert ("Chose", f"keep = {keep}") in pruned.report.rows
    torch.testing.assert_close(real_values(pruned), real_values(core.prune(MODEL, keep)))


def test_a_size_is_met_though_blocks_grow_when_others_are_mixed_in(tmp_path):
    narrow = core.load(core.save(core.cast(MODEL, "fp8_e4m3fn"), tmp_path / "fp8").path)
    for target in range(3000, 7000, 250):
        pruned = core.prune(narrow, dropped="average", profile=profile_of(Tower(), X), target=f"{target}B")
        assert core.save(pruned, tmp_path / "out", dry_run=True).nbytes <= target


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
            job(lazy(Tower((1, 1, 1, 1)).state_dict()))
    with refused("different models"):
        profile + profile_of(Tower((1, 1)), X)


def test_a_profile_follows_its_model_through_two_prunes_and_a_save(tmp_path):
    profile = profile_of(Tower(), X)
    whole, once = influence(profile, MODEL), core.prune(MODEL, "1-4")
    twice = core.load(core.save(core.prune(once, profile=profile, target="2"), tmp_path / "m.safetensors").path)
    assert influence(profile, twice) == {0: whole[1], 1: whole[3]}
    key = "model.diffusion_model.blocks.{}.mix.weight".format
    assert torch.equal(
        profile.input_energies(twice, [key(1)], core.Report())[key(1)],
        profile.input_energies(MODEL, [key(3)], core.Report())[key(3)],
    )
    assert core.quantize_to_budget(twice, "8kB", profile).nbytes < 8000
    later = profile_of(Tower((0.5, 0.001, 2, 0.1)), X)
    assert influence(later, core.prune(once, "0,2"))[1] == influence(later, once)[2]


def flux_profile(model, **influences):
    blocks = {f"{name}.{n}": (it, 1) for name, values in influences.items() for n, it in enumerate(values)}
    return core.Profile(linear_shapes(model), blocks, {})


@pytest.mark.parametrize(
    ("ending", "format"), [("", ""), (" in fp8", "fp8_e4m3fn_scaled"), (" as q4_k_m", "Q4_K_M"), (" in nvfp4", "nvfp4")]
)
def test_a_size_is_met_across_stacks_by_the_saved_file(tmp_path, ending, format):
    model = lazy(models.flux(double=4, single=8))
    profile = flux_profile(model, double_blocks=(9, 1, 9, 3), single_blocks=(9, 2, 0.1, 9, 1, 1.1, 9, 9))

    def saved(state_dict):
        path = tmp_path / ("m.gguf" if "Q" in format else "m.safetensors")
        return core.save(core.quantize(state_dict, format) if format else state_dict, path).nbytes

    whole, block = saved(model), saved(model) - saved(core.prune(model, "single_blocks: 1-7"))
    for gone in (0.5, 1.7, 3.1, 4.4, 6.2):
        limit = int(whole - gone * block)
        pruned = core.prune(model, profile=profile, target=f"fit {limit} B{ending}")
        assert limit - 1.8 * block < saved(pruned) <= limit
    assert all(f"{it}_blocks: " in dict(pruned.report.rows)["Chose"] for it in ("double", "single"))
    assert [it.depth for it in pruned.anatomy.stacks] < [4, 8]


def test_a_count_spans_the_stacks_and_a_narrower_format_is_advised():
    model = lazy(models.flux(double=3, single=4))
    profile = flux_profile(model, double_blocks=(9, 1, 9), single_blocks=(9, 2, 3, 9))
    chose = core.prune(model, profile=profile, target="5").report.rows[0]
    assert chose == ("Chose", "keep = double_blocks: 0,2; single_blocks: 0,2-3")
    assert core.prune(model, "", "single_blocks", profile=profile, target="3").report.rows[0][1] == "keep = 0,2-3"
    (advice,) = core.prune(model, profile=profile, target=f"{int(model.nbytes * 0.9)}B").report.warnings
    assert "Quantize to fp8_e4m3fn_scaled alone" in advice
    with refused("format in `target`", "fp7"):
        core.prune(model, profile=profile, target="1GB in fp7")
