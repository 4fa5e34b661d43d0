"""What a node shows is true of the graph as it stands, or is plainly marked as old."""

import re

import pytest
import torch
from playwright.sync_api import expect

from support import models
from support.comfy import Failure
from support.editor import once_per_frontend
from support.graphs import Graph
from support.layouts import sparse_file
from support.tensors import assert_same, read_all

MARKUP = "<img src=x onerror='window.ran=1'>"
SIZES = "return Object.fromEntries(app.graph.nodes.map((it) => [it.id, [...it.size]]))"
OLD = re.compile("wl-old")


def report(editor, node):
    return editor.panel(node).locator(".wl-report")


def expect_report(editor, node, text, is_old=False):
    expect(report(editor, node)).to_contain_text(text)
    (expect(report(editor, node)).to_have_class if is_old else expect(report(editor, node)).not_to_have_class)(OLD)


def cast_and_save(editor, name, filename=None):
    graph = Graph()
    load = graph.load(editor.server.add(f"checkpoints/{name}.safetensors", models.wan(depth=1)))
    cast = graph.add("Cast", load, dtype="fp16")
    saved = graph.add("Save", cast, filename=filename or f"truth/{name}")
    return editor.show(graph), load, cast, saved


def test_a_report_follows_edits_undo_bypass_and_its_file(editor):
    _, load, cast, saved = cast_and_save(editor, "followed")
    editor.queue()
    expect_report(editor, saved, "Saved")

    editor.type(cast, "keys", "ffn")
    expect_report(editor, saved, "Saved", is_old=True)
    editor.press("Control+z")
    expect_report(editor, saved, "Saved")
    expect_report(editor, cast, "to fp16")

    editor.select(cast)
    for is_bypassed in (True, False):
        editor.press("Control+b")
        expect_report(editor, cast, "to fp16", is_old=is_bypassed)
        expect_report(editor, saved, "Saved", is_old=is_bypassed)

    path = editor.server.models / "checkpoints" / "followed.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Failure):
        editor.queue()
    expect_report(editor, load, "is cut off")
    expect_report(editor, saved, "Not saved. The run stopped at Load")
    editor.page.keyboard.press("Escape")

    editor.server.add("checkpoints/followed.safetensors", models.wan(depth=2))
    editor.click_nothing()
    editor.press("r")
    expect_report(editor, load, "Wan, 69 tensors")
    expect(report(editor, load)).not_to_contain_text("cut off")
    expect_report(editor, saved, "Not saved", is_old=True)


@once_per_frontend
def test_a_save_tells_only_its_own_tab_and_says_why_it_did_not_happen(editor):
    idle_tab, *_, saved = cast_and_save(editor, "idle", "../outside")
    assert "prompt_id" not in editor.start()
    editor.page.keyboard.press("Escape")
    expect_report(editor, saved, "leads outside the output folder")

    gate, graph = editor.server.base / f"gate {idle_tab} {editor.vue}", Graph()
    held = graph.stock("ProbeWait", value=graph.load("checkpoints/idle.safetensors"), until=str(gate))
    assert graph.add("Save", held, filename="truth/busy") == saved  # one id in both tabs
    busy_tab = editor.show(graph)
    job = editor.start()["prompt_id"]
    editor.switch_to(idle_tab)
    gate.touch()
    editor.server.finish(job)
    editor.settle()
    expect_report(editor, saved, "leads outside the output folder")
    editor.switch_to(busy_tab)
    expect_report(editor, saved, "Saved")

    sparse_file(editor.server.models / "checkpoints" / "idle.safetensors", {"w": ("F32", [2**31])})
    job = editor.start()["prompt_id"]
    editor.server.wait_until(lambda: list((editor.server.output / "truth").glob(".*/*/*.partial")))
    editor.server.call("/interrupt", {})
    editor.server.finish(job)
    expect_report(editor, saved, "Not saved. The run was cancelled.")


@once_per_frontend
def test_no_answer_is_forgotten_when_the_server_is_back(editor):
    errors = list(editor.errors)
    editor.page.route("**/weightloom/*", lambda route: route.abort())
    _, load, *_ = cast_and_save(editor, "unanswered")
    expect_report(editor, load, "The server does not answer")
    editor.page.unroute("**/weightloom/*")
    editor.errors[:] = errors
    editor.js("app.api.socket.close()")  # as a restart does; the editor connects again
    expect_report(editor, load, "Wan, 42 tensors")


def test_wired_rules_and_keep_only_show(editor):
    page, graph = editor.page, Graph()
    model = graph.load(editor.server.add("checkpoints/wired.safetensors", models.wan()))
    weights = graph.add("BlockWeights", model, rules=graph.stock("PrimitiveString", value="0 -> 1"))
    pruned = graph.add("Prune", model, keep=graph.stock("PrimitiveString", value="0,3"))
    editor.show(graph)
    expect(page.locator(".wl-strip button[aria-pressed=false]")).to_have_text(["1", "2"])
    expect(page.locator(".wl-curve-names span")).to_have_text(["in", "blocks", "out"])

    def picture():
        return page.locator(".wl-curve").inner_html(), page.locator(".wl-strip").inner_html(), editor.inputs()

    before = picture()
    for target in (page.locator(".wl-curve"), page.locator(".wl-strip button").first):
        box = target.bounding_box()
        editor.click((box["x"] + box["width"] / 3, box["y"] + 4))
    assert picture() == before
    for node in (weights, pruned):
        expect(editor.panel(node)).to_contain_text("is wired")


@once_per_frontend
def test_strips_and_bars_behind_nodes_that_only_comfy_runs(editor):
    page, graph = editor.page, Graph()
    for name, depth in (("behind", 4), ("behind_deeper", 5)):
        editor.server.add(f"diffusion_models/{name}.safetensors", models.wan(depth=depth))
    loader = graph.stock("UNETLoader", unet_name="behind.safetensors", weight_dtype="default")
    taken = graph.add("FromModel", model=loader)
    weights = graph.add("BlockWeights", taken)
    inputs = graph.stock("ProbeInputs", width=4096, pooled=0, shape="1,16,1,8,8")
    profile = graph.add(
        "Calibrate",
        model=loader,
        positive=inputs,
        negative=inputs,
        latent_image=[inputs[0], 1],
        sample_seed=editor.vue + 1,
    )
    pruned = graph.add("Prune", taken, profile=profile)
    graph.add("Save", pruned, filename="truth/behind")
    editor.js("await app.refreshComboInNodes()")
    editor.show(graph)
    editor.set(loader, "unet_name", "behind_deeper.safetensors" if editor.vue else "behind.safetensors")
    depth, dropped = 4 + editor.vue, page.locator(".wl-strip button[aria-pressed=false]")
    expect(editor.panel(weights)).to_contain_text("Run once to see the blocks: they come from From Model")
    with pytest.raises(Failure, match="`keep` is empty"):
        editor.queue()
    page.keyboard.press("Escape")
    expect(page.locator(".wl-curve i")).to_have_count(depth + 2)
    expect(editor.panel(pruned)).to_contain_text("Click the blocks to drop")

    for target in (3, 1):
        editor.set(pruned, "target", str(target))
        expect(dropped).to_have_count(depth - target)
    (kept,) = {str(n) for n in range(depth)} - set(dropped.all_inner_texts())
    key = "blocks.{}.ffn.0.weight".format
    assert torch.equal(read_all(*editor.saved())[key(0)].bfloat16(), models.wan(depth=depth)[key(kept)])
    editor.set(loader, "weight_dtype", "fp8_e5m2")
    expect(page.locator(".wl-strip button")).to_have_count(0)


@once_per_frontend
def test_a_dropped_model_opens_as_its_graph_and_names_a_source_that_differs(editor):
    server, graph = editor.server, Graph()
    a, b = (graph.load(server.add(f"checkpoints/drop_{n}.safetensors", models.wan(n, depth=1))) for n in (0, 1))
    graph.add(
        "Save", graph.add("Merge", state_dict_1=a, state_dict_2=b, weight_1=7, weight_2=3), filename="truth/dropped"
    )
    editor.show(graph)
    (path,), before = editor.saved(), editor.inputs()
    server.add("checkpoints/drop_1.safetensors", models.wan(2, depth=1))
    editor.drop(path)
    editor.page.wait_for_function("() => app.extensionManager.workflow.activeWorkflow.filename.startsWith('dropped')")
    expect(editor.panel(b)).to_contain_text(
        "drop_1.safetensors differs from the file that the dropped model was made with"
    )
    expect_report(editor, a, "Wan")
    assert editor.inputs() == before and editor.page.locator(".wl-warning").count() == 1

    server.add("checkpoints/drop_1.safetensors", models.wan(1, depth=1))
    assert_same(read_all(*editor.saved()), read_all(path))
    expect(editor.page.locator(".wl-warning")).to_have_count(0)


def test_inspect_and_compare_can_be_read_whole_and_draw_a_files_text_as_text(editor):
    tensors = {f"blocks.{block}.layer{n}.weight": torch.ones(2, 2) for block in range(150) for n in range(20)}
    graph, page, licence = Graph(), editor.page, "word " * 300 + "zxq-trigger"
    metadata = {"title": MARKUP, "licence": licence}
    name = editor.server.add(
        f"checkpoints/{'long_name_' * 12}.safetensors", tensors | {MARKUP: torch.ones(1)}, metadata
    )
    other = editor.server.add("checkpoints/many_2.safetensors", tensors | {"blocks.7.layer3.weight": torch.zeros(2, 2)})
    inspected = graph.add("Inspect", graph.load(name))
    graph.add("Compare", state_dict_a=["1", 0], state_dict_b=graph.load(other))
    editor.show(graph)
    sizes = editor.js(SIZES)
    editor.queue()

    page.locator("summary", has_text="Metadata (2)").click()
    page.get_by_placeholder("Search the metadata").press_sequentially("ZXQ")
    expect(page.locator(".wl-metadata mark")).to_have_text("zxq")
    page.locator(".wl-metadata summary").click()
    expect(page.locator(".wl-metadata details")).to_contain_text(licence)
    page.get_by_placeholder("Search the metadata").fill("title")
    page.locator("summary", has_text="3,001 tensors").click()
    page.locator(".wl-tree summary", has_text="blocks").click()
    expect(page.locator(".wl-tree details")).to_have_count(151)

    content, scale = editor.panel(inspected).locator(".wl-content"), editor.js("return app.canvas.ds.scale")
    editor.click_nothing()
    content.hover()
    top = content.evaluate("(it) => it.scrollTop")
    page.mouse.wheel(0, 300)
    editor.settle()
    assert content.evaluate("(it) => it.scrollTop") > top and editor.js("return app.canvas.ds.scale") == scale

    page.get_by_placeholder("Search names and dtypes").fill("blocks.42. layer7")
    expect(page.locator(".wl-leaf")).to_have_text(["blocks.42.layer7.weightfp32 [2, 2]"])
    page.get_by_placeholder("Search names and dtypes").fill("onerror")
    expect(page.locator(".wl-leaf")).to_contain_text(MARKUP)
    assert page.locator(".wl-panel img").count() == 0 and not page.evaluate("() => window.ran")
    expect(page.locator(".wl-heat i[style*='--heat: 1']")).to_have_attribute("title", "blocks.7 layer3: 100%")
    expect(page.locator(".wl-heat strong")).to_have_text("blocks")
    expect(page.locator(".wl-heat small:not(:empty)")).to_have_text([str(n) for n in range(0, 150, 20)])
    assert editor.js(SIZES) == sizes


def test_many_warnings_leave_room_for_the_diffusion_models_strips(editor):
    tensors = models.prefixed("conditioner.embedders.0.transformer.", models.clip(depth=4))
    tensors |= models.prefixed("model.diffusion_model.", models.sdxl())
    keep = "encoder.layers: 0-2\nmiddle_block.1.transformer_blocks: 0-3"
    graph = Graph()
    pruned = graph.add("Prune", graph.load(editor.server.add("checkpoints/xl.safetensors", tensors)), keep=keep)
    editor.show(graph)
    panel = editor.panel(pruned)
    expect(panel.locator(".wl-stack").last).to_contain_text("encoder.layers")
    notes = panel.locator(".wl-notes")
    assert notes.bounding_box()["height"] < panel.bounding_box()["height"] / 3
    editor.click_nothing()
    notes.hover()
    editor.page.mouse.wheel(0, 1000)
    expect(notes.locator(".wl-warning").last).to_be_in_viewport()


@once_per_frontend
def test_save_gives_the_verdict_before_a_run_and_follows_the_graph(editor):
    graph = Graph()
    model = graph.load(editor.server.add("diffusion_models/forecast.safetensors", models.wan()))
    chosen = graph.add("Select", model, keys="*")
    save = graph.add("Save", chosen, filename="forecast_out")
    editor.show(graph)
    expect(editor.panel(save)).to_contain_text("ComfyUI loads this as Wan 2.1, 4 blocks")
    editor.set(chosen, "keys", "!blocks.3.ffn.2.bias")
    expect(editor.panel(save)).to_contain_text("lacks 1 weight: blocks.3.ffn.2.bias")
    expect(editor.panel(save)).not_to_contain_text("ComfyUI loads this")
    editor.set(chosen, "keys", "no_such_layer")
    expect(editor.panel(save)).to_contain_text("First mend")
