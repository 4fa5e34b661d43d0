"""Where all blocks see the same features through the same gate, the best repair is known: the dropped layers' sum."""

from unittest.mock import Mock

import pytest
import torch

from support.tensors import assert_same, lazy, real_values, refused, relative_error
from weightloom import core


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.text_out = torch.nn.Linear(24, 16), torch.nn.Linear(24, 16)
        self.idle = torch.nn.Sequential(torch.nn.Linear(24, 16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))

    def forward(self, text, image, features, gate):
        self.idle(features)  # of a stream's shape, but it writes into none
        image += gate * self.out(features)
        return image, text + self.text_out(features[:, :5]) * (1 - gate)


class Tower(torch.nn.Module):
    def __init__(self, depth=5, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(depth))

    @torch.no_grad()
    def forward(self, image, features, gate):
        text = image[:, :5].flip(-1)
        for block in self.blocks:
            image, text = block(text, image, features=features, gate=gate)
        return torch.cat([image, text], 1)


def calls(count, seed):
    torch.manual_seed(seed)
    return [((torch.randn(8, 40, 16), torch.randn(8, 40, 24)), {"gate": torch.randn(8, 1, 16)}) for _ in range(count)]


CALLS = calls(6, 1), calls(2, 2), calls(1, 3)
WEIGHTS = Tower().state_dict()


def error_of(state_dict):
    tower = Tower(len(state_dict.anatomy.trunk))
    tower.load_state_dict(real_values(state_dict))
    (((image, features), named),) = CALLS[2]
    return relative_error(*(it(image.clone(), features, **named) for it in (tower, Tower())))


@pytest.mark.parametrize(
    ("keep", "heir", "dropped"), [("0-1,4", 1, (2, 3)), ("1-4", 0, (0,)), ("0-3", 3, (4,)), ("2", 0, (0, 1, 3, 4))]
)
def test_a_kept_block_takes_on_the_dropped_ones_in_both_streams(keep, heir, dropped):
    tower, pruned = Tower(), core.prune(lazy(WEIGHTS), keep)
    repaired, lora = core.repair(pruned, tower, *CALLS)
    changes = real_values(lora)
    for layer in ("out", "text_out"):
        for leaf, part in (("weight", "diff"), ("bias", "diff_b")):
            expected = sum(WEIGHTS[f"blocks.{it}.{layer}.{leaf}"] for it in dropped)
            assert relative_error(changes[f"diffusion_model.blocks.{heir}.{layer}.{part}"], expected) < 0.02
    assert not any("idle" in key for key in changes) and repaired.nbytes == pruned.nbytes
    assert repaired.report.view["errors"] == pytest.approx([error_of(pruned), error_of(repaired)], rel=0.01, abs=1e-5)
    assert error_of(repaired) < 0.02 * error_of(pruned)
    assert_same(tower.state_dict(), WEIGHTS)
    assert not any(it._forward_hooks or "forward" in vars(it) for it in tower.modules())


def test_the_saved_lora_gives_the_same_model_with_no_network(tmp_path):
    pruned = core.prune(lazy(WEIGHTS), "0,2,4")
    repaired, lora = core.repair(pruned, Tower(), *CALLS, folder=tmp_path)
    baked = core.bake_lora(pruned, core.load(core.save(lora, tmp_path / "fix.safetensors").path))
    assert_same(core.to_tensors(baked), core.to_tensors(repaired))
    assert not baked.report.warnings and [it.name for it in tmp_path.iterdir()] == ["fix.safetensors"]
    for other in (lazy(WEIGHTS), *(core.prune(lazy(WEIGHTS), keep) for keep in ("0,1,4", "0,2"))):
        with refused("was made for a model pruned to 0,2,4"):
            core.bake_lora(other, core.load(tmp_path / "fix.safetensors"))


def test_a_second_repair_starts_from_the_first():
    once, _ = core.repair(core.prune(lazy(WEIGHTS), "0,2-4"), Tower(), *CALLS)
    again = core.prune(once, "0-1,3")
    twice, _ = core.repair(again, Tower(), *CALLS)
    assert twice.report.view["errors"] == pytest.approx([error_of(again), error_of(twice)], abs=0.002)
    assert error_of(twice) < 0.01


def test_blocks_are_known_by_their_weights_without_any_record():
    renamed = lazy(core.to_tensors(core.cast(core.prune(lazy(WEIGHTS), "0,3-4"), "bf16")))
    assert error_of(core.repair(renamed, Tower(), *CALLS)[0]) < 0.02


def test_a_fit_that_harms_other_inputs_is_not_kept():
    class Noisy(Tower):
        def forward(self, image, features, gate, sign=1):
            with self.blocks[2].out.register_forward_hook(lambda *it: it[2] * sign):
                return super().forward(image, features, gate)

    contrary = [(arguments, named | {"sign": -1}) for arguments, named in CALLS[1]]
    _, lora = core.repair(core.prune(lazy(WEIGHTS), "0-1,3-4"), Noisy(), CALLS[0], contrary, CALLS[2])
    assert all("text_out" in key for key in lora.tensors)


@pytest.mark.parametrize(
    ("pruned", "words"),
    [
        (lambda: lazy(WEIGHTS), "nothing to repair"),
        (lambda: core.prune(lazy(WEIGHTS), "0,2,4", dropped="average"), "`dropped` at `remove`"),
        (lambda: core.prune(lazy(Tower(seed=1).state_dict()), "0-3"), "weights of no block"),
        (lambda: lazy(Tower(6).state_dict()), "swapped"),
    ],
)
def test_what_was_not_pruned_from_the_original_is_refused(pruned, words):
    with refused(words):
        core.repair(pruned(), Tower(), *CALLS)


def test_too_little_disk_stops_before_any_fit(monkeypatch):
    needed = 2 * (6 + 2) * 8 * (40 + 5) * 16 * 4  # two models' streams, for each call
    monkeypatch.setattr("shutil.disk_usage", lambda _: Mock(free=needed - 1))
    with refused(f"over {needed / 1000:.2f} kB", "`samples`", "--temp-directory"):
        core.repair(core.prune(lazy(WEIGHTS), "1-4"), Tower(), *CALLS, progress=pytest.fail)


def test_a_cancel_leaves_the_network_as_it_was():
    tower, polls = Tower(), [0] * 25
    with pytest.raises(IndexError):
        core.repair(core.prune(lazy(WEIGHTS), "0,2"), tower, *CALLS, progress=lambda *_: polls.pop())
    assert not any(it._forward_hooks or "forward" in vars(it) for it in tower.modules())


class Counting(Tower):
    open_passes = 0

    def forward(self, *arguments, **named):
        self.open_passes += 1
        output = super().forward(*arguments, **named)
        self.open_passes -= 1
        return output


def test_every_pass_runs_to_its_end_also_if_the_model_is_refused():
    tower, pruned = Counting(), core.prune(lazy(WEIGHTS), "0,2")
    core.repair(pruned, tower, *CALLS)
    last = tower.blocks[4].forward
    tower.blocks[4].forward = lambda *arguments, **named: [it[:, 1:] for it in last(*arguments, **named)]
    with refused("blocks.4 gives something else"):
        core.repair(pruned, tower, *CALLS)
    assert tower.open_passes == 0


def test_what_follows_the_blocks_may_change_their_streams_in_place():
    class Doubling(Tower):
        def forward(self, image, features, gate):
            text = image[:, :5].flip(-1)
            for block in self.blocks:
                image, text = block(text, image, features=features, gate=gate)
            return torch.cat([image.mul_(2), text.mul_(2)], 1)

    pruned = core.prune(lazy(WEIGHTS), "0,2")
    doubled, plain = (core.repair(pruned, it(), *CALLS)[1] for it in (Doubling, Tower))
    assert_same(doubled, core.to_tensors(plain))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_transposed_layers_and_norms_after_them(kind):
    from transformers import AutoConfig, AutoModel

    def network(depth):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "vocab_size": 8, "num_hidden_layers": depth}
        others = {"intermediate_size": 128, "head_dim": 16, "num_key_value_heads": 2, "initializer_range": 0.2}
        return AutoModel.from_config(AutoConfig.for_model(kind, **sizes, **others, use_cache=False)).eval()

    whole, small = network(4), network(3)
    inputs = [((torch.randint(8, (16, 32)),), {}) for _ in range(8)]
    repaired, _ = core.repair(core.prune(lazy(whole.state_dict()), "0-1,3"), whole, inputs[:6], inputs[6:7], inputs[7:])
    small.load_state_dict(real_values(repaired))
    with torch.no_grad():
        found = relative_error(*(it(*inputs[7][0])[0] for it in (small, whole)))
    before, after = repaired.report.view["errors"]
    assert found == pytest.approx(after, rel=0.02) and after < 0.85 * before
