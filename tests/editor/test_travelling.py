"""Files and workflows on another install, and reports across undo and reload."""

import json
import re

from playwright.sync_api import expect

from support import models
from support.editor import in_one_window, once_per_frontend
from support.graphs import Graph
from support.layouts import sparse_file
from support.loras import wan_lora
from support.tensors import assert_same, read_all


def merge_of_three_files(editor, folder):
    server, graph = editor.server, Graph()
    seed = 1000 + sum(folder.encode())  # so that no other test's file is the same
    names = [server.add(f"checkpoints/{folder}/{n}.safetensors", models.wan(seed + n, depth=1)) for n in (0, 1)]
    names += [server.add(f"loras/{folder}/{n}.safetensors", wan_lora(models.wan(depth=1), seed + n)) for n in (2, 3)]
    a, b, lora = map(graph.load, names[:3])
    baked = graph.add("BakeLora", graph.add("Blend", state_dict_a=a, state_dict_b=b), lora=lora)
    graph.add("Save", baked, filename=f"travelling/{folder}")
    editor.js("await app.refreshComboInNodes()")
    editor.show(graph)
    picker = editor.panel(baked).locator("select")
    picker.focus()
    picker.select_option(names[3].removeprefix("loras/"))
    assert editor.value(baked, "more_loras") == f"{folder}/3.safetensors = 1"
    return [server.models / it for it in names]


def renamed(paths):
    return [it.rename(it.with_name(f"other {9 - n}.safetensors")) for n, it in enumerate(paths)]


@once_per_frontend
def test_a_dropped_file_whose_sources_were_all_renamed_is_made_again_with_one_click(editor):
    sources = merge_of_three_files(editor, "dropped")
    (path,), notice = editor.saved(), editor.page.locator(".wl-lost")
    renamed(sources)
    editor.js("await app.refreshComboInNodes()")
    editor.drop(path)
    editor.page.wait_for_function("() => app.extensionManager.workflow.activeWorkflow.filename.startsWith('dropped')")
    expect(notice.locator(".wl-found")).to_have_count(4)
    notice.get_by_text("Use the 4 found files").click()
    expect(notice).to_be_hidden()
    (again,) = editor.saved()
    assert again != path and editor.page.locator(".wl-warning").count() == 0
    assert_same(read_all(again), read_all(path))

    editor.set(["1"], "checkpoint", editor.value(["2"], "checkpoint"))
    expect(editor.panel(["1"])).to_contain_text("differs from checkpoints/dropped/0.safetensors")


@in_one_window
def test_a_workflow_finds_its_renamed_models_and_lists_the_lost_one(editor, tmp_path):
    sources = merge_of_three_files(editor, "shared")
    editor.page.wait_for_function("() => Object.keys(app.graph.serialize().weightloom?.models ?? {}).length === 4")
    to_be_saved = editor.js(
        "return JSON.parse(JSON.stringify(app.extensionManager.workflow.activeWorkflow.activeState))"
    )
    assert to_be_saved["weightloom"] == editor.workflow()["weightloom"]
    (tmp_path / "shared.json").write_text(json.dumps(to_be_saved))
    renamed(sources)[1].unlink()
    editor.js("window.dispatchEvent(new Event('focus'))")
    notice = editor.page.locator(".wl-lost")
    expect(notice.locator(".wl-found")).to_have_count(3)
    assert editor.workflow()["weightloom"] == to_be_saved["weightloom"]
    editor.open({"nodes": [], "links": [], "version": 0.4})
    expect(notice).to_be_hidden()
    editor.drop(tmp_path / "shared.json")
    expect(notice.locator("li")).to_have_count(4)
    notice.get_by_text("Use the 3 found files").click()
    expect(notice.locator("li")).to_contain_text(["checkpoints/shared/1.safetensors"])
    editor.click_nothing()
    editor.press("Control+z")
    expect(notice.locator("li")).to_have_count(4)
    notice.get_by_text("Close").click()


@in_one_window
def test_a_new_node_never_shows_the_report_of_the_one_that_had_its_id(editor):
    name = editor.server.add("checkpoints/owned.safetensors", models.wan(depth=1))
    graph = Graph()
    load = graph.load(name)
    editor.show(graph)

    def add_inspect():
        editor.js("app.canvas.emitBeforeChange()")
        node = editor.add("WeightloomInspect", [500, 0])
        editor.js("node(load).connect(0, node(id), 0); app.canvas.emitAfterChange()", load=load[0], id=node[0])
        editor.settle()
        return node

    first = add_inspect()
    editor.queue()
    editor.click_nothing()
    editor.press("Control+z")
    editor.press("Control+y")
    expect(editor.panel(first)).to_contain_text("Stored as")
    editor.press("Control+z")
    editor.js("app.graph.last_node_id = 1")  # as undo does in older frontends
    assert add_inspect() == first
    expect(editor.panel(first)).to_have_text("No report until it has run.")


@once_per_frontend
def test_reports_survive_a_reload_in_mid_run(editor, tmp_path):
    graph = Graph()
    load = graph.load(editor.server.add("checkpoints/reloaded.safetensors", models.wan(depth=1)))
    cast = graph.add("Cast", load, dtype="fp16")
    save = graph.add("Save", graph.stock("ProbeWait", value=cast, until=str(tmp_path / "go")), filename="reloaded/x")
    editor.show(graph)
    job = editor.start()["prompt_id"]
    expect(editor.panel(cast)).to_contain_text("to fp16")
    editor.reload()
    expect(editor.panel(cast)).to_contain_text("to fp16")
    (tmp_path / "go").touch()
    editor.server.finish(job)
    expect(editor.panel(save)).to_contain_text("Saved")
    expect(editor.page.locator(".wl-old")).to_have_count(0)


@in_one_window
def test_a_cancelled_sweep_lists_its_files_and_a_cancelled_compare_says_so(editor):
    server, graph = editor.server, Graph()
    names = [server.add(f"vae/cancelled_{n}.safetensors", models.vae(n)) for n in range(3)]
    sparse_file(server.models / names[2], {"w": ("F32", [2**31])})
    save = graph.add("Save", graph.load(graph.add("Sweep", x="\n".join(names))), filename="cancelled/{model}")
    editor.show(graph)
    job = editor.start()["prompt_id"]
    folder = server.output / "cancelled"
    server.wait_until(lambda: (folder / "cancelled_1.safetensors").exists() and list(folder.glob(".*/*/*.partial")), 30)
    server.call("/interrupt", {})
    server.finish(job)
    expect(editor.panel(save).locator("dd")).to_contain_text(["cancelled_0", "cancelled_1"])
    (folder / "cancelled_1.safetensors").unlink()
    editor.js("window.dispatchEvent(new Event('focus'))")
    expect(editor.panel(save).locator(".wl-gone")).to_have_attribute("data-gone", re.compile(": cancelled_1.safet"))

    graph = Graph()
    huge = graph.load(names[2])
    compare = graph.add("Compare", state_dict_a=huge, state_dict_b=graph.add("Cast", huge))
    editor.show(graph)
    logged, job = len(server.log()), editor.start()["prompt_id"]
    server.wait_until(lambda: "Compare #3" in server.log()[logged:], 30)
    server.call("/interrupt", {})
    server.finish(job)
    expect(editor.panel(compare)).to_contain_text("The run was cancelled.")
    (server.models / names[2]).unlink()


@once_per_frontend
def test_a_message_leads_with_its_cause_and_fits_a_new_node(editor):
    folder = "diffusion_models/Some-Long-Name-of-a-Download-14B-720P-Diffusers/transformer"
    path = editor.server.models / editor.server.add(f"{folder}/diffusion_pytorch_model.safetensors", models.vae())
    path.write_bytes(path.read_bytes()[:-1])
    editor.open({"nodes": [], "links": [], "version": 0.4})
    load = editor.add("WeightloomLoad", [100, 100])
    editor.set(load, "checkpoint", f"{folder}/{path.name}")
    expect(editor.panel(load)).to_have_text(re.compile(rf"^{path.name} is cut off.* The file is in {folder}\.$"))
    assert editor.panel(load).locator(".wl-content").evaluate("(it) => it.scrollHeight <= it.clientHeight")
    path.unlink()


@once_per_frontend
def test_block_weights_start_at_1_for_a_strength_and_a_preset_can_be_chosen_again(editor):
    graph = Graph()
    load = graph.load(editor.server.add("checkpoints/preset.safetensors", models.wan()))
    users = {"strength": graph.add("BakeLora", load), "share_b": graph.add("Blend", state_dict_a=load)}
    editor.show(graph)
    for place, (name, wanted) in enumerate((("strength", 1), ("share_b", 0.5))):
        weights = editor.add("WeightloomBlockWeights", [900, 500 * place])
        editor.wire(weights, users[name], name)
        assert editor.inputs()[users[name][0]][name] == [weights[0], 0] and editor.value(weights, "default") == wanted
    presets = editor.panel(weights).locator("select")
    presets.select_option("GRAD_V")
    editor.set(weights, "rules", editor.value(weights, "rules") + "\nblocks.1 = 0")
    expect(presets).to_have_value("Preset")
