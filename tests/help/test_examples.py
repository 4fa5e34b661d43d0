"""Types each example of the help pages into its node. `pages.py` says how examples are found.

Where a page states numbers or names, the test reads them from the page. Where it states the result in words, the
expected result is in a table here, so a new example fails until it has a row.
"""

import re
from functools import cache

import pytest
import torch

from support import models
from support.graphs import Graph
from support.layouts.networks import open_clip_g
from support.tensors import lazy, written
from weightloom import core, host, nodes
from weightloom.cli.demo.random_wan import random_model, wan_shapes
from weightloom.cli.host import FolderHost

from .pages import EXAMPLES

UNET, TEXT, VAE = (
    "model.diffusion_model.",
    r"(conditioner|cond_stage_model|text_encoders)\.",
    r"(first_stage_model|vae)\.",
)
WAN_14B = wan_shapes(40, 5120, 13824)
DEFAULT = 0.37  # a value that no example has
UNTESTED = list(EXAMPLES)


def each_example(widgets, *of):
    """Parametrizes a test over the examples that fill in one of `widgets` on the pages of these nodes."""
    examples = [it for it in EXAMPLES if it.node in of and it.widgets.keys() & widgets.split()]
    assert examples
    UNTESTED[:] = [it for it in UNTESTED if it not in examples]
    return pytest.mark.parametrize("example", examples, ids=str)


def test_every_example_has_a_test():
    assert not UNTESTED


@pytest.fixture(autouse=True)
def folders(tmp_path):
    with host.using(FolderHost(tmp_path, tmp_path / "out")):
        yield


@cache
def filled(family, value=1.0):
    """A tiny model with the family's real names and depths, and `value` for every weight."""
    if family == "Wan":
        parts = {"": models.random_tensors(wan_shapes(40, 16, 16))}
    elif family == "Flux":
        parts = {UNET: models.flux(double=19, single=38), "vae.": models.vae()}
        parts |= {"text_encoders.clip_l.transformer.": models.clip(), "text_encoders.t5xxl.transformer.": models.t5(24)}
    elif family == "SDXL":
        parts = {UNET: models.sdxl(), "conditioner.embedders.0.transformer.": models.clip(depth=12)}
    else:
        parts = {
            UNET: models.sd15(),
            "cond_stage_model.transformer.": models.clip(),
            "model_ema.": {"a": torch.ones(4)},
        }
    if family.startswith("SD"):
        parts["first_stage_model."] = models.vae()
    tensors = {prefix + key: it for prefix, part in parts.items() for key, it in part.items() if it.is_floating_point()}
    shapes = {key: [min(size, 16) for size in it.shape] for key, it in tensors.items()}
    if family == "SDXL":  # CLIP-G is known by the width of its embedding
        clip_g = open_clip_g(d=4) | {"token_embedding.weight": (16, 1280)}
        shapes |= models.prefixed("conditioner.embedders.1.model.", clip_g)
    return lazy({key: torch.full(shape, value) for key, shape in shapes.items()})


def call(node, method="run", **inputs):
    assert inputs.keys() <= node.INPUTS.keys()
    return node().placed(None, None, None).call(method, inputs)


def result(example, method="run", **wires):
    return call(example.node, method, **example.widgets, **wires)[1][0]


def numbers(text):
    return [float(it) for it in re.findall(r"[0-9]+(?:\.[0-9]+)?", text)]


def means(state_dict):
    return {key: float(tensor.double().mean()) for key, tensor in core.to_tensors(state_dict).items()}


def matching(pattern, state_dict):
    keys = {key for key in state_dict.tensors if re.match(pattern, key.removeprefix(UNET))}
    assert keys, pattern
    return keys


SELECTED = {
    "@diffusion": f"(?!{TEXT}|{VAE})",
    "@text": TEXT,
    "@vae": VAE,
    "!@vae": f"(?!{VAE})",
    "t5xxl": r"text_encoders\.t5xxl\.",
    "clip_g": r"conditioner\.embedders\.1\.",
    "!model_ema": "(?!model_ema)",
    "@linear": r"blocks.*(_attn\.[qkvo]|ffn\.[02])\.weight",
    "@entry, @exit": r"(\w+_in|\w+_embedding|time_projection|time_embed|label_emb|final_layer|head|out)\.",
    "attn2": r".*\.attn2\.",
    "double_blocks": "double_blocks",
    "blocks.0-9": r"blocks\.[0-9]\.",
    "blocks.3 ffn": r"blocks\.3\.ffn\.",
    "*.bias": r".*\.bias$",
}


@each_example("keys", nodes.Inspect, nodes.Select)
def test_a_selector_picks_its_part(example):
    for model in map(filled, example.families):
        if example.node is nodes.Select:
            picked = set(result(example, state_dict=model, strip_prefix=False).tensors)
        else:
            picked = {row[0] for row in call(nodes.Inspect, state_dict=model, **example.widgets)[0].view["tensors"]}
        assert picked == matching(SELECTED[example.widgets["keys"]], model)


@each_example("keys", nodes.Quantize)
def test_quantize_shrinks_the_matrices_in_its_part(example):
    parts = {"!blocks.0, !blocks.39": r"blocks\.(?!0\.|39\.)", "@linear": r"\w+_blocks|.*t5xxl.*block(?!.*_bias)"}
    (model,) = map(filled, example.families)
    expected = {key for key in matching(parts[example.widgets["keys"]], model) if len(model.tensors[key].shape) == 2}
    assert {key for key, it in result(example, state_dict=model).tensors.items() if it.encoding != "fp32"} == expected


def test_keys_limits_every_node_to_the_part_named():
    zeros, ones, keys = filled("Wan", 0.0), filled("Wan"), "blocks.3 ffn *.weight"
    expected = {"blocks.3.ffn.0.weight", "blocks.3.ffn.2.weight"}

    def run(node, **inputs):
        return call(node, keys=keys, **inputs)[1][0]

    for edited in (
        run(nodes.Merge, state_dict_1=zeros, state_dict_2=ones),
        run(nodes.Blend, state_dict_a=zeros, state_dict_b=ones),
        run(nodes.AddDifference, state_dict_a=zeros, state_dict_b=ones, state_dict_c=zeros),
        run(nodes.MergeDeltas, base=zeros, state_dict_1=ones),
        core.bake_lora(zeros, run(nodes.ExtractLora, tuned=ones, base=zeros, rank=1, device="cpu")),
    ):
        assert {key for key, value in means(edited).items() if value} == expected
    cast = run(nodes.Cast, state_dict=ones)
    assert {key for key, it in cast.tensors.items() if it.encoding != "fp32"} == expected
    assert ones.tensors.keys() - run(nodes.Rename, state_dict=ones, replace="x").tensors.keys() == expected
    assert set(core.compare(zeros, ones, keys).tensors) == expected
    fitted = call(nodes.QuantizeToBudget, "plan", state_dict=wan_14b(), budget="56.7GB", keys=keys)[1][0]
    assert {key for key, it in fitted.tensors.items() if it.encoding != "fp32"} == expected


# For each set of rules, the value of the keys that match a pattern. A later pattern wins.
SHARES = {
    "0\nsingle_blocks = 1  # a note": {"": 0, "single_blocks": 1},
    "blocks.0-9 = 0\nblocks.10-29 = 0.2 -> 1": {r"blocks\.[0-9]\.": 0}
    | {rf"blocks\.{10 + step}\.": 0.2 + 0.8 * step / 19 for step in range(20)},
    "IN04 = 0.3\nM00 = 1\nBASE = 0": {r"input_blocks\.4\.": 0.3, "middle_block": 1, TEXT: 0},
}


def by_block(rules, family):
    model = filled(family)
    values = core.BlockWeights(rules, DEFAULT).resolve(model)
    return [values[block.keys[0]] for block in model.anatomy.trunk]


@each_example("rules", nodes.BlockWeights)
def test_block_weights(example):
    rules = example.widgets["rules"]
    for family in example.families:
        if "\n" in rules:
            model = filled(family)
            expected = dict.fromkeys(model.tensors, DEFAULT)
            for pattern, value in SHARES[rules].items():
                expected |= dict.fromkeys(matching(pattern, model), value)
            assert result(example, default=DEFAULT).resolve(model) == pytest.approx(expected)
        else:
            curve = by_block(rules, family)
            slack = 1e-6 if len(curve) % 2 else 2 / len(curve)  # of 40 blocks, none is right in the middle
            first, middle, last = numbers(example.claim)
            assert [curve[0], curve[-1]] == pytest.approx([first, last])
            assert curve[len(curve) // 2] == pytest.approx(middle, abs=slack)


@pytest.mark.parametrize(
    ("name", "values"), {"GRAD_A": [0, 1, 0], "OUT07": [0, 0, 1], "FLAT_25": [0.25] * 3, "ALL_B": [1] * 3}.items()
)
def test_presets_of_the_menu_at_the_first_middle_and_last_block(name, values):
    assert by_block(name, "Flux")[::28] == pytest.approx(values)


@pytest.mark.parametrize(
    ("family", "length", "used"),
    [("Wan", 40, range(40)), ("Flux", 57, range(57)), ("SDXL", 25, [*range(9), *range(12, 22)])],
)
def test_pasted_lists_that_the_tests_of_block_weights_leave_out(family, length, used):
    assert by_block(", ".join(str(slot / 64) for slot in range(length)), family) == [slot / 64 for slot in used]


@each_example("share_b weight_1", nodes.Blend, nodes.Merge)
def test_the_shares_of_a_mix(example):
    a, b = numbers(example.claim)
    first, second, *_ = example.node.INPUTS
    mixed = result(example, **{first: filled("Wan"), second: filled("Wan", 10.0)})
    assert means(mixed) == pytest.approx(dict.fromkeys(mixed.tensors, (a + 10 * b) / 100))


def survivors(example):
    """The new name of each key that is left, by its old name."""
    (model,) = map(filled, example.families)
    keys = list(model.tensors)
    numbered = lazy({key: torch.full(model.tensors[key].shape, float(index)) for index, key in enumerate(keys)})
    return model, {keys[int(index)]: key for key, index in means(result(example, state_dict=numbered)).items()}


@each_example("keep", nodes.Prune)
def test_a_keep_list_drops_the_blocks_named(example):
    model, names = survivors(example)
    dropped = {int(re.search(r"blocks\.([0-9]+)", key)[1]) for key in model.tensors.keys() - names.keys()}
    assert dropped == set(numbers(example.claim.partition("this drops")[2]))


@each_example("find", nodes.Rename)
def test_rename(example):
    old, new = re.search("turns `(.+)` into `(.+)`", example.claim).groups()
    assert survivors(example)[1][old] == new


@cache
def wan_14b():
    """Wan 14B in fp32. Its weights are never made."""
    return random_model(WAN_14B, 0, "fp32")


@each_example("target", nodes.Prune)
def test_prune_to_a_target(example):
    linear = {key: shape for key, shape in WAN_14B.items() if key.startswith("blocks.") and len(shape) == 2}
    energy = {key: (torch.ones(1, shape[1]), 1) for key, shape in linear.items()}
    profile = core.Profile(linear, {f"blocks.{number}": (1 / (1 + number), 1) for number in range(40)}, energy)
    depth = len(result(example, state_dict=wan_14b(), profile=profile).anatomy.trunk)
    (stated,) = numbers(example.claim)
    if "GB" in example.claim:
        stored = core.quantize if "quantized" in example.claim else lambda model: model
        fitting, too_large = (stored(core.prune(wan_14b(), range(it))).nbytes for it in (depth, depth + 1))
        assert fitting <= stated * 1e9 < too_large
    else:
        assert depth == stated


@each_example("dtype", nodes.Cast)
def test_the_size_after_a_cast(example):
    assert [round(result(example, state_dict=wan_14b()).nbytes / 1e9)] == numbers(example.claim)


@each_example("format", nodes.Quantize)
def test_the_size_and_the_error_of_a_format(example):
    small = result(example, state_dict=wan_14b())
    layers = [small.tensors[key] for key in small.anatomy.linear]
    size = sum(it.nbytes for it in layers) / sum(2 * it.numel for it in layers)
    assert [100 * size] == pytest.approx(numbers(example.cells["Size"]), abs=1)
    layer = lazy(models.random_tensors({"blocks.0.a.weight": (256, 2048)}))
    error = 100 * core.compare(layer, result(example, state_dict=layer)).total.relative_error
    assert [error] == pytest.approx(numbers(example.claim), rel=0.08)


@each_example("budget", nodes.QuantizeToBudget)
def test_a_budget_is_met(example):
    fitted = result(example, "plan", state_dict=wan_14b())
    assert 0.95 < fitted.nbytes / (numbers(example.claim)[-1] * 1e9) <= 1
    formats = example.widgets.get("formats", "int8_rotated, nvfp4").split(", ")
    assert {it.encoding for it in fitted.tensors.values()} <= {"fp32", "bf16", *formats}


@each_example("x", nodes.Sweep)
def test_swept_values(example, tmp_path):
    for name in ("mine/a", "mine/sub/b", "mine_not/c"):
        written(tmp_path / "checkpoints" / f"{name}.safetensors", {"a": torch.ones(1)})
    expected = {
        "0-2,4-29\n0-13,16-29": ["0-2,4-29", "0-13,16-29"],
        "IN04 = 0.3\nBASE = 0\n---\nGRAD_V": ["IN04 = 0.3\nBASE = 0", "GRAD_V"],
        "checkpoints/mine/*": ["checkpoints/mine/a.safetensors", "checkpoints/mine/sub/b.safetensors"],
    }.get(example.widgets["x"], example.claim.split("; "))
    assert list(map(str, result(example))) == expected


@each_example("filename", nodes.Save)
def test_a_file_name_after_a_sweep(example, tmp_path):
    model, graph = core.load(written(tmp_path / "mine.safetensors", models.vae())), Graph()
    graph.add("Metadata", title=graph.add("Sweep", x="0.5"))
    save = nodes.Save().placed(graph.add("Save", ["2", 0])[0], graph, None)
    assert save.call("run", {"state_dict": model, **example.widgets})[1][1] == f"vae/{example.claim}.safetensors"


@each_example("prefix", nodes.Combine)
def test_the_prefix_puts_t5_where_flux_keeps_it(example):
    flux = filled("Flux")
    combined = result(example, state_dict=core.select(flux, "!t5xxl"), addition=lazy(models.t5(24)))
    assert combined.tensors.keys() == flux.tensors.keys()


METADATA = {"ss_epoch": "3", "loss_": "1", "modelspec.author": "Ann", "modelspec.title": "Ink"}


@each_example("entries", nodes.Metadata)
def test_metadata_entries(example):
    edited = result(example, state_dict=lazy(models.vae(), METADATA))
    assert edited.metadata == METADATA | {"trigger_words": "ink sketch", "version": "2"}


@each_example("remove", nodes.Metadata)
def test_metadata_removed(example):
    removed = {"ss_*": {"ss_epoch"}, "modelspec.author": {"modelspec.author"}, "*": set(METADATA)}
    edited = result(example, state_dict=lazy(models.vae(), METADATA))
    assert METADATA.keys() - edited.metadata.keys() == removed[example.widgets["remove"]]
