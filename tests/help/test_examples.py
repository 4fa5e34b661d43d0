"""Runs every example in the help pages through its node. `pages.py` says how they are found.

Each claim must match one check below, which reads its numbers from the page. What a phrase such as "the double blocks"
means is spelled out here in plain patterns, without Weightloom's selectors or anatomy.
"""

import math
import re
from functools import cache

import pytest
import torch

from support import models
from support.graphs import Graph
from support.layouts import layout
from support.layouts.networks import open_clip_g
from support.loras import wan_lora
from support.tensors import lazy, read_all, refused, written
from weightloom import core, host, nodes
from weightloom.cli.demo.random_wan import random_model, wan_shapes
from weightloom.cli.host import FolderHost
from weightloom.core.files.containers import CONTAINERS
from weightloom.core.files.saving.file_plan import plan_files, shard_limit

from .pages import EXAMPLES

CHECKS = {}
DEFAULT = 0.37  # a value that no example has
UNET = "model.diffusion_model."
TEXT, VAE = r"^(conditioner|cond_stage_model|text_encoders)\.", r"^(first_stage_model|vae)\."
ENTRY = (
    r"(^|model\.)((img|txt|time|vector|guidance)_in|(patch|text|time)_embedding|time_(projection|embed)|label_emb)\."
)
EXIT = r"(^|model\.)(final_layer|head|out)\."
WAN_14B = wan_shapes(40, 5120, 13824)


def checks(pattern):
    def register(check):
        CHECKS[re.compile(f"{pattern}$")] = check
        return check

    return register


def checks_for(example):
    return [(check, match) for pattern, check in CHECKS.items() if (match := pattern.search(example.claim))]


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_example(example, tmp_path):
    found = checks_for(example)
    assert len(found) == 1, f"{len(found)} checks understand the claim {example.claim!r}"
    ((check, match),) = found
    with host.using(FolderHost(None, tmp_path)):
        check(example, *match.groups())


def test_every_check_still_has_an_example():
    assert {check for example in EXAMPLES for check, _ in checks_for(example)} == set(CHECKS.values())


# Models with the real names and depths


@cache
def shapes(family):
    if family == "Wan":
        tensors = models.random_tensors(wan_shapes(40, 16, 16))
    elif family == "Flux":
        tensors = (
            models.prefixed(UNET, models.flux(double=19, single=38))
            | models.prefixed("text_encoders.clip_l.transformer.", models.clip(depth=12, d=16))
            | models.prefixed("text_encoders.t5xxl.transformer.", models.t5(depth=24, d=16))
            | models.prefixed("vae.", models.vae())
        )
    else:
        is_xl = family == "SDXL"
        text = "conditioner.embedders.0." if is_xl else "cond_stage_model."
        tensors = (
            models.prefixed(UNET, models.sdxl() if is_xl else models.sd15())
            | models.prefixed(text + "transformer.", models.clip(depth=12))
            | models.prefixed("first_stage_model.", models.vae())
            | ({} if is_xl else {"model_ema.diffusion_modelout2bias": torch.zeros(4)})
        )
    small = {key: tuple(min(size, 16) for size in it.shape) for key, it in tensors.items() if it.is_floating_point()}
    clip_g = open_clip_g(d=4) | {"token_embedding.weight": (16, 1280)}  # it is known by that width
    return small | models.prefixed("conditioner.embedders.1.model.", clip_g if family == "SDXL" else {})


@cache
def filled(family, value):
    return lazy({key: torch.full(shape, float(value)) for key, shape in shapes(family).items()})


@cache
def full_size():
    """Wan 14B in fp32. Its weights are never made."""
    return random_model(WAN_14B, 0, "fp32")


def call(node, method="run", **inputs):
    assert inputs.keys() <= node.INPUTS.keys()
    return node().placed(None, None, None).call(method, inputs)


def result(example, method="run", **wires):
    return call(example.node, method, **example.widgets, **wires)[1][0]


def values(state_dict):
    return {key: float(tensor.double().mean()) for key, tensor in core.to_tensors(state_dict).items()}


def numbers(text):
    return [float(number) for number in re.findall(r"[0-9]+(?:\.[0-9]+)?", text)]


def block(key, stack="blocks"):
    """The number of the block that a key is in, or -1."""
    match = re.match(rf"{stack}\.([0-9]+)\.", key.removeprefix(UNET))
    return int(match[1]) if match else -1


def has(pattern):
    return lambda key: bool(re.search(pattern, key))


def lacks(pattern):
    return lambda key: not re.search(pattern, key)


# Selectors

PARTS = {
    "everything": has(""),
    "all but text encoders and VAE": lacks(f"{TEXT}|{VAE}"),
    "all but the text encoders": lacks(TEXT),
    "all but the VAE": lacks(VAE),
    "all but the EMA copy": lacks("^model_ema"),
    "the text encoders": has(TEXT),
    "the T5 text encoder": has(r"^text_encoders\.t5xxl\."),
    "the CLIP-G text encoder": has(r"^conditioner\.embedders\.1\."),
    "the VAE": has(VAE),
    "the entry layers": has(ENTRY),
    "the exit layers": has(EXIT),
    "the layers that read the prompt": has(r"\.(attn2|cross_attn)\."),
    "the double blocks": has(r"\.double_blocks\."),
    "only the single blocks": has(r"\.single_blocks\."),
    "the large layers in blocks": has(r"^blocks.*(_attn\.[qkvo]|ffn\.[02])\.weight$"),
    "all blocks, and a checkpoint's T5 text encoder too": has(r"_blocks\.|t5xxl.*\.block\."),
    "input block 4": lambda key: block(key, "input_blocks") == 4,
    "blocks 0 to 9": lambda key: 0 <= block(key) <= 9,
    "blocks 0 and 5": lambda key: block(key) in (0, 5),
    "all blocks but 0 and 39": lambda key: 0 < block(key) < 39,
    "the ffn layers of block 3": has(r"^blocks\.3\.ffn\."),
    "names that end in .bias": has(r"\.bias$"),
}


def merged(example, family):
    a, b = filled(family, 0), filled(family, 1)
    wires = {
        nodes.Merge: {"state_dict_1": a, "state_dict_2": b},
        nodes.Blend: {"state_dict_a": a, "state_dict_b": b},
        nodes.AddDifference: {"state_dict_a": a, "state_dict_b": b, "state_dict_c": a},
        nodes.MergeDeltas: {"base": a, "state_dict_1": b},
    }
    return {key for key, value in values(result(example, **wires[example.node])).items() if value}


def reencoded(example, family):
    wires = {"state_dict": filled(family, 1)}
    if example.node is nodes.QuantizeToBudget:  # the least size, at which every selected layer has to shrink
        with pytest.raises(core.WeightloomError, match="the least is") as caught:
            result(example, budget="1B", **wires)
        wires["budget"] = re.search(r"\(([0-9,]+) bytes", str(caught.value))[1].replace(",", "") + "B"
    return {key for key, tensor in result(example, **wires).tensors.items() if tensor.encoding != "fp32"}


def listed(example, family):
    report, _ = call(example.node, state_dict=filled(family, 1), **example.widgets)
    return {row[0] for row in report.view["tensors"]}


def extracted(example, family):
    lora = result(example, tuned=filled(family, 1), base=filled(family, 0), rank=1, device="cpu")
    return {key for key, value in values(core.bake_lora(filled(family, 0), lora)).items() if value}


def picked(example, family):
    return {key for key, share in shares(f"{example.cells['Name']} = 1", family).items() if share == 1}


VERBS = {
    "Merges": merged,
    "Casts": reencoded,
    "Shrinks": reencoded,
    "Lists": listed,
    "Uses": extracted,
    "Picks": picked,
    "Keeps": lambda example, family: set(result(example, state_dict=filled(family, 1), strip_prefix=False).tensors),
    "Compares": lambda example, family: set(
        core.compare(filled(family, 0), filled(family, 1), **example.widgets).tensors
    ),
    "Renames": lambda example, family: (
        shapes(family).keys() - result(example, state_dict=filled(family, 1), replace="x").tensors.keys()
    ),
}


@checks(f"^({'|'.join(VERBS)}): (.+)")
def selection(example, verb, part):
    for family in example.families:
        expected = set(filter(PARTS[part], shapes(family)))
        if verb == "Shrinks":
            expected = {key for key in expected if len(shapes(family)[key]) == 2 and "attention_bias" not in key}
        assert expected
        assert VERBS[verb](example, family) == expected, family


# Block Weights


def shares(rules, family):
    """What a Blend of zeros and ones makes of the rules."""
    _, (weights,) = call(nodes.BlockWeights, rules=rules, default=DEFAULT, state_dict=filled(family, 0))
    _, (blend,) = call(nodes.Blend, state_dict_a=filled(family, 0), state_dict_b=filled(family, 1), share_b=weights)
    return values(blend)


def assert_shares(example, expected):
    for family in example.families:
        wanted = {key: float(expected(key)) for key in shapes(family)}
        assert shares(example.widgets["rules"], family) == pytest.approx(wanted, abs=1e-6), family


def fade(position, first, last, start, end):
    return start + (end - start) * (position - first) / (last - first)


def main_blocks(family):
    """What the keys of each begin with, in order."""
    depth = 12 if family == "SD 1.5" else 9
    stacks = {"Wan": {"blocks": 40}, "Flux": {UNET + "double_blocks": 19, UNET + "single_blocks": 38}}.get(
        family, {UNET + "input_blocks": depth, UNET + "middle_block": 0, UNET + "output_blocks": depth}
    )
    return [start for name, count in stacks.items() for start in [f"{name}.{n}." for n in range(count)] or [name]]


@checks(r"This gives every layer (\S+):")
def bare_number(example, value):
    assert_shares(example, lambda key: value)


@checks(r"this sets input block 4 at (\S+), the middle block at (\S+), the text encoders at (\S+), and leaves .*")
def nicknames(example, *given):
    parts = dict(zip((PARTS["input block 4"], has("middle_block"), has(TEXT)), given, strict=True))
    assert_shares(example, lambda key: next((value for is_in, value in parts.items() if is_in(key)), DEFAULT))


@checks("this takes the single blocks from B, and the rest from A:")
def single_blocks_from_b(example):
    assert_shares(example, has("single_blocks"))


@checks(
    r"this sets double blocks (\d+) to (\d+) at (\S+), fades the single blocks from (\S+) to (\S+), "
    "and leaves the rest at `default`:"
)
def flux_fade(example, *groups):
    first, last, value, start, end = map(float, groups)

    def expected(key):
        if (number := block(key, "single_blocks")) >= 0:
            return fade(number, 0, 37, start, end)
        return value if first <= block(key, "double_blocks") <= last else DEFAULT

    assert_shares(example, expected)


@checks("this takes the output blocks from B, half of the middle block, and the rest from A:")
def output_blocks_from_b(example):
    assert_shares(example, lambda key: 0.5 if "middle_block" in key else "output_blocks" in key)


@checks("this takes the text encoders and the layers that read the prompt from B, and the rest from A:")
def prompt_from_b(example):
    assert_shares(example, has(rf"{TEXT}|\.attn2\."))


@checks(
    r"this takes blocks (\d+) to (\d+) from A, fades from (\S+) to (\S+) over blocks (\d+) to (\d+), "
    r"and takes blocks (\d+) to (\d+) from B:"
)
def wan_fade(example, a_first, a_last, start, end, *groups):
    first, last, b_first, b_last = map(int, groups)
    by_block = dict.fromkeys(range(int(a_first), int(a_last) + 1), 0) | dict.fromkeys(range(b_first, b_last + 1), 1)
    by_block |= {number: fade(number, first, last, float(start), float(end)) for number in range(first, last + 1)}
    assert_shares(example, lambda key: by_block.get(block(key), DEFAULT))


@checks(r"this gives blocks (.+) the values (.+), and then every ffn layer (\S+):")
def later_rule_wins(example, blocks, given, ffn):
    by_block = dict(zip(numbers(blocks), numbers(given), strict=True))
    assert_shares(example, lambda key: ffn if ".ffn." in key else by_block.get(block(key), DEFAULT))


@checks("^First, middle and last block: (.+)")
def curve(example, claimed):
    first, middle, last = numbers(claimed)
    for family in example.families:
        found, starts = shares(example.widgets["rules"], family), main_blocks(family)

        def within(pattern, found=found):
            (value,) = {share for key, share in found.items() if re.search(pattern, key)}
            return value

        assert within(f"^{re.escape(starts[0])}") == pytest.approx(first), family
        assert within(f"^{re.escape(starts[-1])}") == pytest.approx(last), family
        slack = 1e-6 if len(starts) % 2 else 2 / len(starts)  # of 40 blocks, none is right in the middle
        assert within(f"^{re.escape(starts[len(starts) // 2])}") == pytest.approx(middle, abs=slack), family
        assert [within(ENTRY), within(EXIT)] == pytest.approx([first, last] if family == "SDXL" else [DEFAULT] * 2)
        assert family == "Wan" or within(f"{TEXT}|{VAE}") == pytest.approx(DEFAULT)


@checks("This takes all but text encoders and VAE from B:")
def preset_with_its_ends(example):
    assert_shares(example, lambda key: DEFAULT if re.search(f"{TEXT}|{VAE}", key) else 1)


@checks("^Order: (.+)")
def pasted_list(example, order):
    named = {"BASE": TEXT, "CLIP": r"\.clip_l\.", "T5": r"\.t5xxl\.", "M00": "middle_block", "entry": ENTRY}
    named["exit"] = EXIT
    stacks = {"IN": r"\.input_blocks", "OUT": r"\.output_blocks", "double": "double_blocks", "single": "single_blocks"}
    slots = []
    for item in order.split(", "):
        if item in named:
            slots.append(named[item])
        elif match := re.fullmatch(r"(IN|OUT)00-\1([0-9]+)", item):
            slots += [rf"{stacks[match[1]]}\.{number}\." for number in range(int(match[2]) + 1)]
        else:
            count, stack = item.split()
            slots += [rf"{stacks.get(stack, '^blocks')}\.{number}\." for number in range(int(count))]
    assert len(slots) == int(example.cells["Numbers"])
    given = [(index + 1) / 64 for index in range(len(slots))]
    for family in example.families:
        found = shares(",".join(map(str, given)), family)
        for slot, value in zip(slots, given, strict=True):
            is_skipped = family == "SDXL" and re.search(r"\.(9|10|11)\\", slot)
            assert {found[key] for key in filter(has(slot), found)} == (set() if is_skipped else {value}), slot


@checks("This stops, since it could be one number or two:")
def decimal_comma(example):
    with refused("Line 1", "two numbers"):
        result(example)


# Merges


def assert_mix(example, sockets, percentages):
    a, b = (float(percentage) / 100 for percentage in percentages)
    mixed = result(example, **dict(zip(sockets, (filled("Wan", 1), filled("Wan", 10)), strict=True)))
    assert values(mixed) == pytest.approx(dict.fromkeys(shapes("Wan"), a + 10 * b))


@checks(r"^Shares: (\d+)% and (\d+)%")
def merge_shares(example, *percentages):
    assert_mix(example, ("state_dict_1", "state_dict_2"), percentages)


@checks(r"^Result: (\d+)% A, (\d+)% B")
def blend_shares(example, *percentages):
    assert_mix(example, ("state_dict_a", "state_dict_b"), percentages)


# Prune


@checks("this drops (.+):")
def dropped_blocks(example, claimed):
    (family,) = example.families
    origins = {key: float(index) for index, key in enumerate(shapes(family))}
    expected = dict(origins)
    for kind, dropped in re.findall(r"(?:(double|single) )?blocks? ([0-9]+(?:(?:, | and )[0-9]+)*)", claimed):
        stack, gone = f"{kind}_blocks".lstrip("_"), numbers(dropped)
        assert set(gone) <= {block(key, stack) for key in origins}
        expected = {
            key.replace(f"{stack}.{number}.", f"{stack}.{number - sum(it < number for it in gone)}."): origin
            for key, origin in expected.items()
            if (number := block(key, stack)) not in gone
        }
    model = lazy({key: torch.full(shape, origins[key]) for key, shape in shapes(family).items()})
    assert values(result(example, state_dict=model)) == expected


def wan_profile():
    """The further back a block, the less its influence."""
    linear = {key: shape for key, shape in WAN_14B.items() if key.startswith("blocks.") and len(shape) == 2}
    energy = {key: (torch.ones(1, shape[1]), 1) for key, shape in linear.items()}
    return core.Profile(linear, {f"blocks.{number}": (1 / (1 + number), 1) for number in range(40)}, energy)


@checks(r"^Wan 14B keeps: (?:(\d+) blocks|as many blocks as fit in (\d+) GB( in fp8)?)")
def pruned_to_target(example, count, gigabytes, in_fp8):
    def size(depth):
        if in_fp8:
            return core.quantize(core.prune(full_size(), range(depth))).nbytes
        return sum(4 * math.prod(shape) for key, shape in WAN_14B.items() if block(key) < depth)

    depth = int(count) if count else next(depth for depth in range(40, 0, -1) if size(depth) <= int(gigabytes) * 1e9)
    pruned = result(example, state_dict=full_size(), profile=wan_profile())
    assert set(pruned.tensors) == {key for key in WAN_14B if block(key) < depth}


# Sizes


def files(state_dict, shard_size=""):
    """Save's plan. A dry run of Save itself would ask for the disk space."""
    limit = shard_limit(shard_size)
    container = CONTAINERS["gguf" if state_dict.has_blocks else "safetensors"]
    return plan_files(state_dict, container, limit, limit is not None, "auto", {}, core.Report())


def file_size(state_dict):
    return sum(files(state_dict).sizes.values())


@checks(r"^Wan 14B takes: (\d+) GB")
def size_in_a_format(example, gigabytes):
    assert round(file_size(result(example, state_dict=full_size())) / 1e9) == int(gigabytes)


@checks(r"^Suits a card of: (\d+) GB for Flux, (\d+) GB for Wan 14B")
def card_and_error(example, *cards):
    shapes = {key: shape for key, (_, shape) in layout("flux1_dev_bfl").items()}, WAN_14B
    for model, card in zip((random_model(it, 0, "bf16") for it in shapes), cards, strict=True):
        needed = file_size(result(example, state_dict=model)) / 2**30 + 2.5
        assert int(card) == min(size for size in (6, 8, 10, 12, 16, 20, 24) if size >= needed)
    layer = lazy(models.random_tensors({"blocks.0.a.weight": (256, 2048)}))
    error = 100 * core.compare(layer, result(example, state_dict=layer)).total.relative_error
    assert error == pytest.approx(*numbers(example.cells["Error in the weights"]), rel=0.08)


@checks(r"This makes Wan 14B a GGUF of (\d+) GB\.")
def gguf_to_a_budget(example, gigabytes):
    fitted = result(example, "plan", state_dict=full_size())
    assert fitted.has_blocks and 0.95 < file_size(fitted) / (int(gigabytes) * 1e9) <= 1


@checks(r"^The 57 GB Wan 14B: fits in (\S+) GB")
def budget_is_met(example, gigabytes):
    assert 0.95 < file_size(result(example, "plan", state_dict=full_size())) / (float(gigabytes) * 1e9) <= 1


@checks("^The 57 GB Wan 14B: stops, and tells you the least size")
def budget_is_too_small(example):
    with refused("the least is"):
        result(example, state_dict=full_size())


@checks(r"^Needs ComfyUI: (0\.3\.64 or )?0\.33")
def budget_formats(example, oldest):
    quantized = result(example, "plan", state_dict=full_size(), budget="11GB" if not oldest else "16GB")
    encodings = {tensor.encoding for tensor in quantized.tensors.values()}
    assert encodings - {"fp32", "bf16"} <= set(example.widgets["formats"].split(", "))
    assert ("scaled_fp8" in files(quantized).outputs) == bool(oldest)  # the marker of the one layout that 0.3.64 reads


# Sweeps


@checks(r"^Gives: (.+; .+)")
def swept_values(example, listed):
    assert list(map(str, result(example))) == listed.split("; ")


@checks("These are two (lists|sets) .*")
def two_values(example, kind):
    values, model = result(example), random_model(wan_shapes(30, 16, 16), 0)
    if kind == "lists":
        assert [len(core.prune(model, it).anatomy.trunk) for it in values] == [29, 28]
    else:
        assert [len(core.BlockWeights(it).rules) for it in values] == [2, 1]


@checks(r"This takes every model in the folder (\S+):")
def swept_folder(example, folder):
    base = host.current().output_folder()
    for name in (f"{folder}/a", f"{folder}/b", f"{folder}_not/c"):
        written(base / f"{name}.safetensors", {"a": torch.ones(1)})
    with host.using(FolderHost(base, base / "out")):
        assert result(example) == [f"{folder}/{name}.safetensors" for name in "ab"]


@checks(r"^With x at (\S+), mine becomes: (\S+)")
def swept_name(example, value, name):
    model, graph = core.load(written(host.current().output_folder() / "mine.safetensors", models.vae())), Graph()
    graph.add("Metadata", title=graph.add("Sweep", x=value))
    save = nodes.Save().placed(graph.add("Save", ["2", 0])[0], graph, None)
    assert save.call("run", {"state_dict": model, **example.widgets})[1][1] == f"vae/{name}.safetensors"


# Files


@checks(r"^Gives: (?:files with up to (\d+) GB of weights each|a file for each set of weights)")
def shards(example, gigabytes):
    parts = [list(tensors) for tensors, _ in files(full_size(), **example.widgets).weights.values()]
    assert sorted(key for keys in parts for key in keys) == sorted(WAN_14B)
    if gigabytes:
        largest = max(sum(4 * math.prod(WAN_14B[key]) for key in keys) for keys in parts)
        assert 0.9 < largest / (int(gigabytes) * 1e9) <= 1
    else:
        assert len(parts) == len(WAN_14B)


@checks(r"^Goes to: (?:(\w+)/|the output folder itself)")
def saved_to(example, folder):
    kinds = {
        "checkpoint": models.checkpoint(),
        "model alone": models.wan(depth=1),
        "LoRA": wan_lora(models.wan(depth=1)),
        "VAE": models.vae(),
        "text encoder": models.t5(),
    }
    for tensors in [kinds[example.cells["Saving"]]] if example.cells else kinds.values():
        call(nodes.Save, state_dict=lazy(tensors), **{"filename": "mix"} | example.widgets)
        path = host.current().output_folder() / (folder or "") / "mix.safetensors"
        assert read_all(path).keys() == tensors.keys()
        path.unlink()


@checks("This saves (.+) in `output/(.+)`:")
def saved_profile(example, name, folder):
    result(example, profile=wan_profile())
    assert core.load_profile(host.current().output_folder() / folder / name).influence == wan_profile().influence


# Names and metadata


@checks("this turns `(.+)` into `(.+)`:")
def renamed(example, old, new):
    (family,) = example.families
    model = lazy({key: torch.full(shape, float(key == old)) for key, shape in shapes(family).items()})
    assert [key for key, value in values(result(example, state_dict=model)).items() if value] == [new]


@checks("With a T5 text encoder in `addition`, this puts it where Flux keeps it:")
def combined(example):
    rest = lazy({key: torch.zeros(shape) for key, shape in shapes("Flux").items() if "t5xxl" not in key})
    assert result(example, state_dict=rest, addition=lazy(models.t5(depth=24))).tensors.keys() == shapes("Flux").keys()


METADATA = {
    "ss_epoch": "3",
    "ss_tag_frequency": "{}",
    "modelspec.author": "Ann",
    "modelspec.title": "Ink",
    "loss_": "1",
}


@checks('This stores the trigger words "(.+)" and the version "(.+)":')
def metadata_set(example, words, version):
    edited = result(example, state_dict=lazy(models.vae(), METADATA))
    assert edited.metadata == METADATA | {"trigger_words": words, "version": version}


@checks("^Removes: (.+)")
def metadata_removed(example, what):
    removed = {
        "kohya's training notes": {"ss_epoch", "ss_tag_frequency"},
        "the author": {"modelspec.author"},
        "everything": set(METADATA),
    }
    assert METADATA.keys() - result(example, state_dict=lazy(models.vae(), METADATA)).metadata.keys() == removed[what]
