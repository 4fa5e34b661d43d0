"""In Chromium, against the real server: what does not depend on the renderer."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from support import models
from support.comfy import Failure
from support.editor import in_one_window, opened, restart
from support.graphs import Graph
from support.loras import lora_of
from support.tensors import assert_same, read_all, sharded
from weightloom.cli.main import main
from weightloom.graphs.ui_format import to_api_format


@pytest.fixture
def files(comfy):
    sharded(comfy.models / "diffusion_models" / "ui", models.flux(1))
    return comfy.add(
        "diffusion_models/ui.safetensors", models.flux()
    ), "diffusion_models/ui/model.safetensors.index.json"


@in_one_window
def test_bars_follow_the_rules_and_a_drag_keeps_the_users_own_lines(files, editor):
    page, graph = editor.page, Graph()
    weights = graph.add("BlockWeights", rules="# mine\n* = 0.25")
    graph.add("Merge", state_dict_1=graph.load(files[1]), weight_2=weights)
    editor.show(graph)
    expect(page.get_by_text("3 safetensors shards")).to_be_visible()
    expect(page.locator(".wl-curve-names span")).to_have_text(["in", "double_blocks", "single_blocks", "out"])
    box = page.locator(".wl-curve").bounding_box()
    editor.drag(*((box["x"] + box["width"] * x, box["y"] + box["height"] * y) for x, y in ((0.5, 0.5), (0.95, -0.1))))
    mine, everything, first, *_, last = editor.value(weights, "rules").splitlines()
    assert (mine, everything, first[:18], last) == ("# mine", "* = 0.25", "single_blocks.0 = ", "@exit = 1")

    rules = page.locator("textarea").locator("visible=true")
    rules.fill("0,8")
    expect(page.locator(".wl-toolbar")).to_contain_text("could be 0.8")
    rules.fill("ALL_B")
    for bar, height in ((0, 50), (1, 100), (6, 50)):
        expect(page.locator(".wl-curve i").nth(bar)).to_have_attribute("style", f"bottom: 0%; height: {height}%;")


@in_one_window
def test_the_strips_say_what_a_run_will_say(files, editor):
    page, graph = editor.page, Graph()
    pruned = graph.add("Prune", graph.load(files[0]), stack="single_blocks", keep="0,2")
    saved = graph.add("Save", pruned, filename="ui/failing")
    editor.show(graph)
    left = sum(it.nbytes for key, it in models.flux().items() if not key.startswith("single_blocks.1."))
    expect(page.locator(".wl-totals")).to_contain_text(f"4 of 5 blocks, {left / 2e6:.2f}M of")
    expect(page.locator(".wl-totals")).to_contain_text(f"{left / 1e6:.2f} MB")
    editor.queue()

    editor.set(pruned, "keep", "0-9")
    with pytest.raises(Failure):
        editor.queue()
    page.keyboard.press("Escape")
    expect(editor.panel(pruned).locator(".wl-warning")).to_have_text([re.compile("is numbered 0-2")])
    expect(editor.panel(saved)).to_contain_text("Not saved")
    expect(page.locator(".wl-totals")).to_be_hidden()

    editor.set(pruned, "keep", "0-1")
    editor.queue()
    expect(page.locator(".wl-warning, .wl-old")).to_have_count(0)


@in_one_window
def test_the_command_line_reads_the_editors_format_as_the_editor_does(files, editor, comfy, tmp_path):
    graph = Graph()
    cast = graph.add("Cast", graph.load(files[0]), dtype="fp16")
    bypassed = graph.add("Quantize", cast)
    muted = graph.load(files[1])
    merged = graph.add(
        "Merge",
        state_dict_1=bypassed,
        state_dict_2=["1", 0],
        state_dict_3=muted,
        weight_2=graph.stock("PrimitiveFloat", value=0.25),
    )
    pruned = graph.add("Prune", merged, keep="0-1", stack="single_blocks")
    graph.add("Save", pruned, filename="./converted")
    editor.show(graph)
    editor.js(
        """node(3).mode = 4; node(4).mode = 2;
        const add = (type) => app.graph.add(LiteGraph.createNode(type));
        const [reroute, primitive] = [add("Reroute"), add("PrimitiveNode")];
        node(1).connect(0, reroute, 0); reroute.connect(0, node(2), 0);
        primitive.connect(0, node(2), node(2).findInputSlot("keys")); primitive.widgets[0].value = "double_blocks";
        primitive.applyToGraph();
        const { subgraph, node: instance } = app.graph.convertToSubgraph(new Set([node(6), node(7)]));
        const prune = subgraph.getNodeById(7);
        subgraph.addInput("keep", "STRING").connect(prune.inputs.find((it) => it.name === "keep"), prune);
        await new Promise((done) => setTimeout(done, 300));
        instance.widgets.find((it) => it.name === "keep").value = "0,2";"""
    )
    workflow, expected = editor.workflow(), editor.prompt()
    editor.queue()
    assert [node["inputs"]["keep"] for node in expected.values() if "keep" in node["inputs"]] == ["0,2"]

    positional = json.loads(json.dumps(workflow).replace('"widgets_values_named"', '"unused"'))
    for document in (workflow, positional):
        ours = to_api_format(document, "test")
        assert {key: node["inputs"] for key, node in ours.items()} == {
            key: node["inputs"] for key, node in expected.items()
        }
    (tmp_path / "ui.json").write_text(json.dumps(workflow))
    assert main(["run", str(tmp_path / "ui.json"), "--models", str(comfy.models), "--output", str(tmp_path)]) == 0
    assert_same(read_all(tmp_path / "converted.safetensors"), read_all(comfy.output / "converted.safetensors"))


@in_one_window
def test_a_save_drives_the_progress_bar_in_bytes(files, editor):
    graph = Graph()
    saved = graph.add("Save", graph.load(files[0]), filename="ui/progress")
    editor.show(graph)
    editor.js("window.heard = []; app.api.addEventListener('progress', (event) => heard.push(event.detail))")
    editor.queue()
    last = editor.js("return heard.at(-1)")
    size = sum(tensor.nbytes for tensor in models.flux().values())
    assert (last["node"], last["value"], last["max"]) == (saved[0], size, size)


def test_the_preview_route_reads_only_what_is_listed_and_writes_nothing(files, comfy):
    def preview(name):
        graph = Graph()
        saved = graph.add("Save", graph.load(name), filename="previewed/x")
        return comfy.call("/weightloom/preview", {"graph": graph, "node": graph.add("Prune", saved)[0]})

    assert len(preview(files[0])["report"]["view"]["strips"]["stacks"]) == 2
    assert not (comfy.output / "previewed").exists()
    hidden = comfy.add("diffusion_models/.private/x.safetensors", models.flux())
    for name in (hidden, "diffusion_models/ui/model-00002-of-00003.safetensors", "diffusion_models/../../log.txt"):
        assert preview(name).keys() == {"waiting", "is_blocked"}
    assert comfy.call("/weightloom/preview", {"graph": [], "node": 1}).keys() == {"error"}


@in_one_window
def test_a_primitive_is_followed_and_leaves_the_editor_idle(files, editor):
    page, graph = editor.page, Graph()
    pruned = graph.add("Prune", graph.load(files[0]), stack="single_blocks", keep="0-1")
    editor.show(graph)
    primitive = editor.add("PrimitiveNode", (900, 0))
    editor.js("node(one).connect(0, node(other), 'keep')", one=primitive[0], other=pruned[0])
    page.locator("textarea:enabled:not([readonly])").locator("visible=true").last.fill("1-2")
    expect(page.locator(".wl-strip button[aria-pressed=false]")).to_have_text(["0"])
    editor.settle()
    with editor.requests("/weightloom/") as asked:
        page.wait_for_timeout(500)
    assert asked == []


def test_a_pasted_subgraph_shows_its_own_blocks_where_inner_ids_repeat(browser, oldest_comfy):
    graph = Graph()
    pruned = graph.add("Prune", graph.load(oldest_comfy.add("checkpoints/pasted.safetensors", models.wan())))
    with opened(browser, oldest_comfy) as editor:
        page = editor.page
        editor.show(graph)
        editor.select(pruned)
        editor.press("Control+Shift+E")
        editor.select(editor.js("return [String(app.graph.nodes.at(-1).id)]"))
        editor.press("Control+c")
        page.mouse.move(1000, 300, steps=2)
        editor.press("Control+Shift+V")
        editor.js(
            """const [original, copy] = app.graph.nodes.filter((it) => it.subgraph).map((it) => it.subgraph);
            original.nodes[0].widgets[0].value = "0-1";
            copy.nodes[0].widgets[0].value = "1-3";
            app.canvas.openSubgraph(copy);"""
        )
        editor.click_nothing()
        expect(page.locator(".wl-strip button[aria-pressed=false]:visible")).to_have_text(["0"])
        page.locator(".wl-strip button:visible").last.click()
        assert [it["keep"] for it in editor.inputs().values() if "keep" in it] == ["0-1", "1-2"]


@in_one_window
def test_only_a_run_sets_other_nodes_widgets_working(files, editor):
    page, graph = editor.page, Graph()
    load = graph.load(files[0])
    name = graph.stock("PrimitiveStringMultiline", value="ui/take")
    saved = graph.add("Save", load, filename=name)
    editor.show(graph)
    with editor.requests("/upload/") as uploads:
        camera = editor.add("WebcamCapture", (900, 0))
        editor.click_nothing()
        editor.press("r")
        expect(editor.panel(load)).to_contain_text("Flux")
    assert uploads == []
    editor.select(camera)
    editor.press("Delete")

    editor.js(  # as other packs do
        "window.calls = 0; widget(id, 'value').serializeValue = async () => `ui/take_${++calls}`", id=name[0]
    )
    for take in (1, 2):
        assert [path.stem for path in editor.saved()] == [f"take_{take}"]
        expect(editor.panel(saved).locator(".wl-report:not(.wl-old)")).to_contain_text(f"take_{take}")
    page.locator("textarea:visible").fill("ui/other")
    editor.click_nothing()
    expect(editor.panel(saved).locator(".wl-old")).to_be_visible()

    editor.js("node(id).inputs[0].link = 999", id=saved[0])  # a wire that leads nowhere
    editor.press("r")
    expect(editor.panel(load)).to_contain_text("ComfyUI cannot read this graph")


@in_one_window
def test_a_click_never_discards_a_line_with_a_mistake(files, editor):
    page, graph = editor.page, Graph()
    pruned = graph.add("Prune", graph.load(files[0]))
    editor.show(graph)
    keep, block = page.locator("textarea:visible"), page.locator(".wl-strip button").nth(2)
    for mistake in ("double_blocks: 0-1 # my note", "double_blocks: 1,0", "double_blocks: 0-9"):
        keep.fill(mistake)
        block.click(force=True)
        expect(editor.panel(pruned)).to_contain_text("Mend or empty `keep`")
        assert editor.value(pruned, "keep") == mistake
    keep.fill("")
    block.click()
    assert editor.value(pruned, "keep") == "single_blocks: 1-2"


@in_one_window
def test_a_lora_has_true_totals_and_each_warning_once(editor, comfy):
    lora, graph = (
        lora_of("lora", {f"diffusion_model.single_blocks.{n}.linear2": (128, 640) for n in (1, 2, 5)}),
        Graph(),
    )
    keep = "double_blocks: 0\nsingle_blocks: 0-4"
    pruned = graph.add("Prune", graph.load(comfy.add("loras/totals.safetensors", lora)), keep=keep)
    graph.add("Save", pruned, filename="ui/lora")
    editor.show(graph)
    left = read_all(*editor.saved())
    before, after = (sum(it.numel() for it in tensors.values() if it.ndim) for tensors in (lora, left))
    panel = editor.panel(pruned)
    expect(panel).to_contain_text(f"{before:,} -> {after:,}")
    expect(panel.locator(".wl-totals")).to_have_text(re.compile(f"^{after / 1e3:.2f}k of {before / 1e3:.2f}k param"))
    expect(panel.locator(".wl-warning")).to_have_text([re.compile("no double_blocks")])
    expect(panel.locator("button")).to_have_count(0)


@in_one_window
def test_a_save_is_marked_once_its_file_is_gone(files, editor):
    graph = Graph()
    load = graph.load(files[0])
    saves = [graph.add("Save", load, filename="gone"), graph.add("Save", load, filename="ui/gone #2", shard_size="1MB")]
    editor.show(graph)
    file, folder = editor.saved()
    expect(editor.panel(saves[1])).to_contain_text("Saved")
    for remove, path, count in ((shutil.rmtree, folder, 1), (os.remove, file, 2)):
        remove(path)
        editor.click_nothing()
        editor.press("r")
        expect(editor.page.locator(".wl-gone")).to_have_count(count)
    assert editor.saved() == [file, folder]
    expect(editor.page.locator(".wl-gone")).to_have_count(0)


@in_one_window
def test_a_save_outlives_a_dropped_socket_but_not_the_server(editor, comfy, tmp_path, request):
    graph = Graph()
    load = graph.load(comfy.add("checkpoints/held.safetensors", models.wan(depth=1)))
    held = graph.stock("ProbeWait", value=load, until="")
    saved = graph.add("Save", held, filename="ui/held")
    editor.show(graph)
    panel = editor.panel(saved)

    def start(name):
        editor.set(held, "until", str(tmp_path / name))
        editor.set(saved, "filename", f"ui/{name}")
        return editor.start()["prompt_id"]

    start("back_in_time")
    with editor.page.expect_websocket():
        editor.js("app.api.socket.close()")
    editor.settle()
    expect(panel).to_contain_text("No report")
    (tmp_path / "back_in_time").touch()
    expect(panel).to_contain_text("ui/back_in_time")

    job = start("ended_meanwhile")
    editor.settle()
    editor.page.context.set_offline(True)
    editor.js("app.api.socket.close()")
    (tmp_path / "ended_meanwhile").touch()
    comfy.finish(job)
    expect(panel).not_to_contain_text("ui/ended_meanwhile")
    editor.page.context.set_offline(False)
    expect(panel).to_contain_text("ui/ended_meanwhile")

    start("killed")
    restart(comfy, request)
    expect(panel).to_contain_text("Not saved. ComfyUI was restarted")
    editor.errors[:] = [error for error in editor.errors if "net::ERR_" not in error]


@in_one_window
def test_the_panel_is_no_row_in_the_side_panel(files, editor):
    page, graph = editor.page, Graph()
    load = graph.load(files[0])
    editor.show(graph)
    editor.select(load)
    toggle = page.get_by_role("button", name="Toggle properties panel").locator("visible=true").first
    toggle.click()
    side = page.get_by_test_id("properties-panel")
    expect(side).to_contain_text("checkpoint")
    expect(side).not_to_contain_text("weightloom_panel")
    toggle.click()


@in_one_window
def test_save_as_keeps_the_reports(files, editor):
    page, graph = editor.page, Graph()
    saved = graph.add("Save", graph.load(files[0]), filename="ui/kept")
    editor.show(graph)
    editor.queue()
    for name in ("renamed", "copied"):  # only a workflow that has a file gets a new tab
        editor.js("app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
        page.get_by_role("dialog").get_by_role("textbox").fill(name)
        editor.press("Enter")
        page.wait_for_function("(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
        editor.settle()
    expect(editor.panel(saved).locator(".wl-report:not(.wl-old)")).to_contain_text("Saved")
