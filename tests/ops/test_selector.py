import pytest
import torch

from support import models
from support.tensors import lazy, refused
from weightloom import core

KEYS = [
    "blocks.0.attn1.q.weight",
    "blocks.0.attn1.q.bias",
    "blocks.3.attn10.q.weight",
    "blocks.3.ffn.0.weight",
    "blocks.30.ffn.0.weight",
    "vace_blocks.3.ffn.0.weight",
    "head.weight",
]
CASES = {
    "": range(7),
    "attn1": [0, 1],
    "blocks.3": [2, 3],
    "blocks.3.": [2, 3],
    "ffn.0": [3, 4, 5],
    "blocks.0-3": [0, 1, 2, 3],
    "blocks.3-3": [2, 3],
    "blocks.1-30.ffn": [3, 4],
    "*attn*": [0, 1, 2],
    "*.bias": [1],
    "blocks.?.ffn*": [3],
    "head, attn10": [2, 6],
    "head\r\nattn10,": [2, 6],
    "@linear blocks.0-3": [0, 2, 3],
    "ffn !vace_blocks, head": [3, 4, 6],
    "ffn, attn1, !blocks.3": [0, 1, 4, 5],
    "!ffn !*.bias": [0, 2, 6],
    "model.diffusion_model.blocks.3": [2, 3],
    "model.diffusion_model.head*": [6],
}


def model(prefix=""):
    return lazy({prefix + key: torch.zeros((2, 2) if key.endswith("weight") else 2) for key in KEYS})


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("selector", CASES)
def test_terms_match_with_or_without_the_prefix(selector, prefix):
    assert core.select_keys(model(prefix), selector) == [prefix + KEYS[index] for index in CASES[selector]]


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ("atn1", "Did you mean attn1"),
        ("head, attn3", "`attn3` matches no key"),
        ("!nothing", "`nothing` matches no key"),
        ("blocks.0,3", "name the stack again"),
        ("head ffn", "write a comma"),
        ("blocks.0-31", "ends at 30"),
        ("blocks.3-0", "matches no key"),
        ("@vae", "components are: diffusion"),
        ("@unet", "@diffusion"),
        ("!*", "leaves no key"),
        ("blocks.[03].*", "matches no key"),
        ("*a" * 200 + "b", "matches no key"),
        ("head," * 3000, "limit is 2,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_selector_that_finds_nothing_stops(selector, words):
    with refused(words):
        core.select_keys(model(), selector)


def test_components_and_defaults():
    checkpoint = lazy(models.checkpoint() | {"v_pred": torch.empty(0)})
    for term, prefixes in {
        "@diffusion": {"model", "v_pred"},
        "@text": {"cond_stage_model"},
        "@vae": {"first_stage_model"},
    }.items():
        assert {key.split(".")[0] for key in core.select_keys(checkpoint, term)} == prefixes
    assert core.select_keys(model(), "!blocks", default="@linear") == ["vace_blocks.3.ffn.0.weight"]


def test_dropping_an_ema_copy_that_is_not_there_does_no_harm():
    model = lazy(models.checkpoint())
    assert core.select_keys(model, "!model_ema") == core.select_keys(model, "!model_ema.*") == list(model.tensors)
    with refused("matches no key"):
        core.select_keys(model, "!model_emma")
