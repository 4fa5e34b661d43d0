"""We never move a slot or catch a click that is not ours. The saved file is the judge."""

import json
import random

import pytest
import torch
from playwright.sync_api import expect

from support import models
from support.comfy import PACK
from support.editor import once_per_frontend
from support.graphs import Graph
from support.tensors import read_all

OLD_SLOTS = json.loads((PACK / "tests" / "released" / "merge_slots_0.1.json").read_text())


def slot_models(server):
    """Each is one digit of the result."""
    return [
        server.add(
            f"checkpoints/slot_{n}.safetensors", {f"blocks.{b}.a.weight": torch.full((2, 2), 10.0**n) for b in range(6)}
        )
        for n in range(1, 5)
    ]


def first_values(editor):
    return [float(read_all(path)["blocks.0.a.weight"][0, 0]) for path in editor.saved()]


def four_way_merge(editor):
    graph = Graph()
    loads = [graph.load(name) for name in slot_models(editor.server)]
    weights = graph.add("BlockWeights", rules="0.25")
    merged = graph.add("Merge", weight_1=1, weight_2=2, weight_3=3, normalize=False)
    saved = graph.add("Save", merged, filename="slots/new")
    editor.show(graph)
    for number, load in enumerate(loads, 1):
        editor.wire(load, merged, f"state_dict_{number}")
    editor.wire(weights, merged, "weight_4")
    editor.click_nothing()  # in Vue, ComfyUI itself notes a new wire only at the next click
    return loads, weights, merged, saved


def paste_at(editor, point):
    editor.page.mouse.move(*point, steps=2)
    editor.press("Control+Shift+V")


def unpack(editor, *nodes):
    editor.select(*nodes)
    editor.press("Control+Shift+E")
    packed = editor.js("return [String(app.graph.nodes.find((it) => it.isSubgraphNode()).id)]")
    editor.click(editor.point(packed, -60, -15), button="right")
    editor.page.get_by_text("Unpack Subgraph").locator("visible=true").first.click()
    editor.page.wait_for_function("() => !app.graph.nodes.some((it) => it.isSubgraphNode())")
    editor.settle()


def test_reload_paste_and_unpack_keep_every_wire(editor):
    loads, weights, merged, saved = four_way_merge(editor)
    editor.reload()
    editor.select(merged, saved)
    editor.press("Control+c")
    paste_at(editor, (1300, 200))
    for keys, count in (("Control+z", 7), ("Control+y", 9)):
        editor.click_nothing()
        editor.press(keys)
        assert editor.js("return app.graph.nodes.length") == count
    unpack(editor, *loads[2:], weights, merged)
    assert first_values(editor) == [5710, 5710]


@once_per_frontend
@pytest.mark.parametrize("form", OLD_SLOTS)
def test_workflows_with_the_first_releases_slot_order(editor, form):
    slot_models(editor.server)
    editor.open(OLD_SLOTS[form])
    assert first_values(editor) == [5710]


def test_a_weight_is_typed_stepped_and_used_as_shown(editor):
    graph = Graph()
    a, b = (graph.load(name) for name in slot_models(editor.server)[:2])
    merged = graph.add("Merge", state_dict_1=a, state_dict_2=b, weight_1=0.1, weight_2=5, normalize=False)
    graph.add("Save", merged, filename="slots/typed")
    editor.show(graph)
    editor.unwire(merged, "state_dict_2")
    editor.wire(b, merged, "state_dict_2")
    editor.type(merged, "weight_2", "0.123456")
    editor.click(editor.field(merged, "weight_1", x=-25))
    assert [editor.value(merged, f"weight_{n}") for n in (1, 2)] == [0.15, 0.123456]
    assert first_values(editor) == [pytest.approx(1.5 + 12.3456)]


def test_each_click_drag_and_preset_is_one_step_of_undo_and_survives_a_reload(editor):
    page, graph = editor.page, Graph()
    a, b = (graph.load(editor.server.add(f"checkpoints/undo_{n}.safetensors", models.flux(n))) for n in (0, 1))
    weights = graph.add("BlockWeights", default=0)
    pruned = graph.add("Prune", graph.add("Blend", state_dict_a=a, state_dict_b=b, share_b=weights))
    graph.add("Save", pruned, filename="slots/undone")
    editor.show(graph)

    def state():
        return editor.value(weights, "rules"), editor.value(pruned, "keep")

    states, buttons = [state()], page.locator(".wl-strip button")
    buttons.nth(0).click()
    states.append(state())
    buttons.nth(3).click()
    states.append(state())
    assert states[-1][1] == "double_blocks: 1\nsingle_blocks: 0,2"
    page.locator(".wl-toolbar select").select_option("ALL_B")
    states.append(state())
    box = page.locator(".wl-curve").bounding_box()
    editor.drag(*((box["x"] + box["width"] * x, box["y"] + box["height"] * y) for x, y in ((0.78, 0.5), (0.78, 1.1))))
    states.append(state())
    assert states[-1][0] == "ALL_B\n@entry = 1\n@exit = 1\nsingle_blocks.2 = 0"

    for keys, expected in (("Control+z", states[-2::-1]), ("Control+y", states[1:])):
        for wanted in expected:
            editor.click_nothing()
            editor.press(keys)
            assert state() == wanted
    expect(page.locator(".wl-strip button[aria-pressed=false]")).to_have_text(["0", "1"])

    buttons.nth(2).focus()
    for kept in ("2", "0,2"):  # the second press finds the focus where it was
        editor.press("Enter")
        expect(page.locator(".wl-totals")).to_contain_text(f"{len(kept.split(',')) + 1} of 5 blocks")
        assert state()[1].endswith(f"single_blocks: {kept}")
    editor.reload()
    found, a, b = read_all(*editor.saved()), models.flux(0), models.flux(1)
    assert torch.equal(found["img_in.weight"], b["img_in.weight"])
    assert torch.equal(found["double_blocks.0.img_mlp.0.weight"], b["double_blocks.1.img_mlp.0.weight"])
    assert torch.equal(found["single_blocks.1.linear1.weight"], a["single_blocks.2.linear1.weight"])


@once_per_frontend
def test_a_random_walk_ends_at_the_prompt_that_was_meant(editor):
    """`meant` is what the actions so far should have made: the Merge's wires and weights, and Prune's list."""
    rng, graph = random.Random(editor.vue), Graph()
    loads = [graph.load(name) for name in slot_models(editor.server)[:3]]
    weights = graph.add("BlockWeights", rules="0.25")
    merged = graph.add("Merge", state_dict_1=loads[0], normalize=False)
    pruned = graph.add("Prune", merged, keep="0-5")
    graph.add("Save", pruned, filename="slots/walked")
    tab = editor.show(graph)
    other_tab = editor.open({"nodes": [], "links": [], "version": 0.4})
    editor.switch_to(tab)
    history, undone = [{"state_dict_1": loads[0], "keep": frozenset(range(6))}], []

    def changed(**changes):
        if history[-1] | changes != history[-1]:
            history.append({name: it for name, it in (history[-1] | changes).items() if it is not None})
            undone.clear()
        editor.click_nothing()  # in Vue, ComfyUI itself notes a new wire only at the next click

    actions = ["model", "model", "weights", "unwire", "type", "block", "undo", "undo", "redo", "tab"] * 2
    for action in ["model", "model", *rng.sample(actions, len(actions))]:
        meant, number = history[-1], rng.randrange(2, 9)
        print(action, number, meant)  # shown if it fails
        free = [name for name in (f"state_dict_{number}", f"weight_{number}") if not isinstance(meant.get(name), list)]
        wired = sorted(
            name for name, it in meant.items() if isinstance(it, list) and name.startswith("state") and name[-1] != "1"
        )
        if action == "model" and f"state_dict_{number}" in free:
            editor.wire(source := rng.choice(loads), merged, f"state_dict_{number}")
            changed(**{f"state_dict_{number}": source})
        elif action == "weights" and f"weight_{number}" in free:
            editor.wire(weights, merged, f"weight_{number}")
            changed(**{f"weight_{number}": weights})
        elif action == "unwire" and wired:
            editor.unwire(merged, name := rng.choice(wired))
            changed(**{name: None})
        elif action == "type" and f"weight_{number}" in free:
            editor.type(merged, f"weight_{number}", str(value := rng.randrange(200, 900) / 100))
            changed(**{f"weight_{number}": value})
        elif action == "block":
            expect(editor.page.locator(".wl-strip button[aria-pressed=true]")).to_have_count(len(meant["keep"]))
            editor.page.locator(".wl-strip button").nth(block := rng.randrange(1, 6)).click()
            changed(keep=meant["keep"] ^ {block})
        elif action == "tab":
            editor.switch_to(other_tab)
            editor.switch_to(tab)
        elif (action == "undo" and len(history) > 1) or (action == "redo" and undone):
            editor.press("Control+z" if action == "undo" else "Control+y")
            editor.click_nothing()
            undone.append(history.pop()) if action == "undo" else history.append(undone.pop())

    editor.select(merged)
    editor.press("Control+c")
    paste_at(editor, (1350, 200))
    meant, inputs = dict(history[-1]), editor.inputs()
    kept = meant.pop("keep")
    expected = {f"weight_{n}": 1 for n in range(1, 9)} | {"normalize": False, "keys": "", "on_mismatch": "stop"} | meant
    assert inputs[merged[0]] == inputs[max(inputs, key=int)] == expected and len(inputs) == len(graph) + 1
    shares = {n: 0.25 if expected[f"weight_{n}"] == weights else expected[f"weight_{n}"] for n in range(1, 9)}
    total = sum(shares[int(name[-1])] * 10 ** int(it[0]) for name, it in meant.items() if name.startswith("state"))
    found = read_all(*editor.saved())
    assert len(found) == len(kept) and float(found["blocks.0.a.weight"][0, 0]) == pytest.approx(total)
