"""In Chromium, against the real server, in both renderers. Any console error of ours fails a test."""

import json
import re

import pytest
import torch
from playwright.sync_api import expect

from support import models
from support.comfy import Failure
from support.editor import opened
from support.graphs import Graph
from support.tensors import assert_same, read_all, sharded
from weightloom.cli.main import main
from weightloom.graphs.ui_format import to_api_format

MARKUP = "<img src=x onerror='window.ran=1'>"


@pytest.fixture
def files(comfy):
    sharded(comfy.models / "diffusion_models" / "ui", models.flux(1))
    return comfy.add(
        "diffusion_models/ui.safetensors", models.flux()
    ), "diffusion_models/ui/model.safetensors.index.json"


def sockets_and_weights(editor, node):
    return editor.js(
        """const numbers = (list, start) =>
          list.filter((it) => it.name.startsWith(start) && !it.hidden).map((it) => it.name.at(-1)).join("");
        return [numbers(node(id).inputs, "state_dict"), numbers(node(id).widgets, "weight_")]""",
        id=node[0],
    )


def drag(editor, start, end):
    editor.page.mouse.move(*start)
    editor.page.mouse.down()
    editor.page.mouse.move(*end, steps=4)
    editor.page.mouse.up()
    editor.settle()


def wire(editor, source, target, name):
    ends = editor.js(
        """const screen = (point) => app.canvasPosToClientPos(point);
        return [screen(node(from).getOutputPos(0)), screen(node(to).getInputPos(node(to).findInputSlot(name)))]""",
        **{"from": source[0], "to": target[0], "name": name},
    )
    drag(editor, *ends)


def test_wire_drag_click_queue_reload_and_drop(files, editor):
    page, graph = editor.page, Graph()
    a, b = graph.load(files[0]), graph.load(files[0])
    weights = graph.add("BlockWeights", rules="# mine\n* = 0.25")
    merged = graph.add("Merge", state_dict_1=a, weight_2=weights)
    pruned = graph.add("Prune", merged)
    saved = graph.add("Save", pruned, filename="ui/result")
    editor.show(graph)

    editor.set(b, "checkpoint", files[1])
    expect(page.get_by_text("3 safetensors shards")).to_be_visible()
    expect(page.get_by_text("Flux, 92 tensors")).to_have_count(2)

    assert sockets_and_weights(editor, merged) == ["12", "12"]
    wire(editor, b, merged, "state_dict_2")
    wire(editor, a, merged, "state_dict_3")
    assert sockets_and_weights(editor, merged) == ["1234", "123"]
    editor.js("node(id).disconnectInput(node(id).findInputSlot('state_dict_3'))", id=merged[0])
    editor.settle()
    assert sockets_and_weights(editor, merged) == ["123", "12"]
    expect(page.get_by_text("weight_3")).to_have_count(0)

    expect(page.locator(".wl-curve-names span")).to_have_text(["double_blocks", "single_blocks"])
    box = page.locator(".wl-curve").bounding_box()
    drag(editor, *((box["x"] + box["width"] * x, box["y"] + box["height"] * y) for x, y in ((0.5, 0.5), (0.9, -0.1))))
    lines = editor.value(weights, "rules").splitlines()
    assert (
        lines[:2] == ["# mine", "* = 0.25"]
        and lines[2].startswith("single_blocks.0 = ")
        and lines[4] == "single_blocks.2 = 1"
    )
    page.locator(".wl-toolbar select").select_option("GRAD_A")
    assert editor.value(weights, "rules") == "GRAD_A"
    page.locator("textarea").locator("visible=true").fill("0,8")
    expect(page.locator(".wl-toolbar")).to_contain_text("could be 0.8")
    page.locator("textarea").locator("visible=true").fill("0 -> 1")
    expect(page.locator(".wl-curve i").nth(1)).to_have_attribute("style", "bottom: 0%; height: 25%;")

    page.get_by_title("The stack to prune").select_option("single_blocks")
    page.locator(".wl-strip button").nth(1).click()
    assert (editor.value(pruned, "stack"), editor.value(pruned, "keep")) == ("single_blocks", "0,2")
    left = sum(it.nbytes for key, it in models.flux().items() if not key.startswith("single_blocks.1."))
    expect(page.locator(".wl-totals")).to_contain_text(f"2 of 3 blocks, {left / 2e6:.2f}M of")
    expect(page.locator(".wl-totals")).to_contain_text(f"{left / 1e6:.2f} MB")

    path = editor.server.output / "ui" / editor.queue().text(saved).splitlines()[0].rpartition("/")[2]
    expect(page.get_by_text("ComfyUI loads this as Flux, 2 + 2 blocks")).to_be_visible()

    def inputs():
        return {node_id: node["inputs"] for node_id, node in editor.prompt().items()}

    before = inputs()
    assert "weightloom_panel" not in json.dumps(editor.workflow())
    editor.js("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    page.wait_for_timeout(1500)
    page.reload()
    editor.wait_until_ready()
    page.wait_for_function("() => app.graph.nodes.length === 6")
    assert inputs() == before and sockets_and_weights(editor, merged) == ["123", "12"]

    editor.js("app.graph.clear()")
    editor.drop(path)
    page.wait_for_function("() => app.graph.nodes.length === 6")
    assert inputs() == before
    expect(page.locator(".wl-strip button[aria-pressed=false]")).to_have_text("1")


def test_a_failed_run_shows_its_cause_and_marks_older_reports(files, editor):
    page, graph = editor.page, Graph()
    cast = graph.add("Cast", graph.load(files[0]), dtype="fp16")
    pruned = graph.add("Prune", cast, keep="0,2", stack="single_blocks")
    graph.add("Save", pruned, filename="ui/failing")
    editor.show(graph)
    editor.queue()

    editor.set(pruned, "keep", "0-9")
    expect(page.locator(".wl-warning")).to_contain_text("is numbered 0-2")
    with pytest.raises(Failure):
        editor.queue()
    expect(page.locator(".wl-outdated")).to_contain_text("Saved")
    expect(page.locator(".wl-warning")).to_have_count(1)
    expect(page.get_by_text("3 -> 2 blocks")).to_have_count(0)

    editor.set(pruned, "keep", "")
    with pytest.raises(Failure):
        editor.queue()
    expect(page.locator(".wl-warning")).to_have_text([re.compile("`keep` is empty")])

    editor.set(pruned, "keep", "0-1")
    editor.queue()
    expect(page.locator(".wl-warning, .wl-outdated")).to_have_count(0)


def test_inspect_and_compare_draw_a_files_text_as_text(comfy, editor):
    tensors = {f"blocks.{block}.layer{n}.weight": torch.ones(2, 2) for block in range(150) for n in range(20)}
    graph, page = Graph(), editor.page
    name = comfy.add("checkpoints/many.safetensors", tensors | {MARKUP: torch.ones(1)}, {"title": MARKUP})
    other = comfy.add("checkpoints/many_2.safetensors", tensors | {"blocks.7.layer3.weight": torch.zeros(2, 2)})
    graph.add("Inspect", graph.load(name))
    graph.add("Compare", state_dict_a=["1", 0], state_dict_b=graph.load(other))
    editor.show(graph)
    editor.queue()

    expect(page.locator(".wl-legend")).to_have_text("diffusion fp32 48.00 kB")
    page.locator("summary", has_text="3,001 tensors").click()
    page.locator(".wl-tree summary", has_text="blocks").click()
    expect(page.locator(".wl-tree details")).to_have_count(151)
    page.get_by_placeholder("Search names and dtypes").fill("blocks.42. layer7")
    expect(page.locator(".wl-leaf")).to_have_text(["blocks.42.layer7.weightfp32 [2, 2]"])
    page.get_by_placeholder("Search names and dtypes").fill("onerror")
    expect(page.locator(".wl-leaf")).to_contain_text(MARKUP)
    assert page.locator(".wl-panel img").count() == 0 and not page.evaluate("() => window.ran")
    expect(page.locator(".wl-heat i[style*='--heat: 1']")).to_have_attribute("title", "blocks.7 layer3: 100%")


def test_the_command_line_reads_the_editors_format_as_the_editor_does(files, browser, comfy, tmp_path):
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
    with opened(browser, comfy) as editor:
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
        assert preview(name).keys() == {"waiting"}
    assert comfy.call("/weightloom/preview", {"graph": [], "node": 1}).keys() == {"error"}
