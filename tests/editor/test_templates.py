import json
import urllib.request

import pytest
from playwright.sync_api import expect

from support import models
from support.comfy import PACK
from support.editor import in_one_window, once_per_frontend
from support.loras import wan_lora
from support.tensors import assert_same, lazy, read_all, real_values
from weightloom import core
from weightloom.cli.main import main
from weightloom.nodes import NODE_CLASS_MAPPINGS

TEMPLATES = sorted(path.stem for path in (PACK / "example_workflows").glob("*.json"))
# A tiny Wan has no text encoder or VAE, so random conditioning takes their place.
WITHOUT_TEXT_AND_VAE = """
const typed = (...types) => app.graph.nodes.filter((it) => types.includes(it.type));
for (const sampler of typed("KSampler", "WeightloomCalibrate", "WeightloomRepair", "WeightloomSampleGrid")) {
  const probe = app.graph.add(LiteGraph.createNode("ProbeInputs"));
  const isRepair = sampler.type === "WeightloomRepair"; // it needs tokens to learn from
  const shape = isRepair ? "1,16,1,32,32" : "1,16,1,8,8";
  [4096, 0, shape].forEach((value, index) => { probe.widgets[index].value = value; });
  ["positive", "negative", "latent_image"].forEach((name, index) => probe.connect(index >> 1, sampler, name));
  widget(sampler.id, "steps").value = isRepair ? 4 : 2;
  if (/Sample/.test(sampler.type)) sampler.connect(0, app.graph.add(LiteGraph.createNode("ProbeKeep")), 0);
}
typed("WeightloomToClip").forEach((it) => app.graph.remove(it));
typed("CLIPLoader", "CLIPTextEncode", "VAELoader", "VAEDecode", "PreviewImage").forEach((it) => app.graph.remove(it));
"""
WITH_THE_SAVED_PROFILE = """
const [saver] = app.graph.findNodesByType("WeightloomSaveProfile");
const measured = saver.getInputNode(0);
const loader = app.graph.add(LiteGraph.createNode("WeightloomLoadProfile"));
loader.widgets[0].value = file;
app.graph.remove(saver);
loader.connect(0, measured.getOutputNodes(0)[0], "profile");
"""


WITHOUT_REPAIR = """
return app.graph.findNodesByType("WeightloomRepair").map((repair) => {
  for (const user of repair.getOutputNodes(0)) repair.getInputNode(0).connect(0, user, "state_dict");
  app.graph.remove(repair);
}).length;
"""
SWEEPS = ("Find the best ratio", "Release in five precisions")
# tests/host/ runs them all. Between them, these have each kind of widget and wire.
REPLAYED = ("All-in-one checkpoint", "Bake and quantize", "Best small file", "Block merge", "Prune by influence")
PICK_MODELS = """
const needsDepth = app.graph.nodes.some((it) => /Prune/.test(it.type));
const models = [needsDepth ? "deep" : "model_a", "model_b", "base"].map((it) => `diffusion_models/${it}.safetensors`);
const others = {
  "Load the LoRA": "loras/my_lora.safetensors",
  "Load a LoRA": "loras/my_lora.safetensors",
  "Load another LoRA": "loras/other_lora.safetensors",
  "Load the VAE": "vae/my_vae.safetensors",
  "Load the text encoder": "text_encoders/my_t5.safetensors",
};
for (const load of app.graph.findNodesByType("WeightloomLoad")) {
  load.widgets[0].value = others[load.title] ?? models.shift();
}
"""
# For each node: whether a point just below it reaches the canvas, and whether it overlaps another.
FAULTS_OF_LAYOUT = """
const box = (it) => {
  const [left, top] = app.canvasPosToClientPos([it.pos[0], it.pos[1] - LiteGraph.NODE_TITLE_HEIGHT]);
  const [right, bottom] = app.canvasPosToClientPos([it.pos[0] + it.size[0], it.pos[1] + it.size[1]]);
  const inVue = document.querySelector(`.lg-node[data-node-id="${it.id}"]`);
  return inVue?.getBoundingClientRect() ?? { left, top, right, bottom };
};
const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
return app.graph.nodes.flatMap((it) => {
  const { left, top, right, bottom } = box(it);
  const under = [6, 40, 200].map((down) => document.elementFromPoint((left + right) / 2, bottom + down));
  const ours = (element) => element?.closest(".dom-widget:has(.wl-panel), .wl-panel");
  const strays = under.map(ours).filter((panel) => panel?.contains(it.widgets?.at(-1)?.element ?? null));
  const covered = app.graph.nodes.filter((other) => other !== it && overlap(box(it), box(other)));
  return [
    ...strays.map(() => `${it.type} catches clicks below it`),
    ...covered.map((other) => `${it.type} covers ${other.type}`),
    ...(left < 0 || top < 0 || right > innerWidth || bottom > innerHeight ? [`${it.type} is out of the window`] : []),
  ];
});
"""


def add_models(server):
    for seed, name in enumerate(("model_a", "model_b", "base")):
        server.add(f"diffusion_models/{name}.safetensors", models.wan(seed))
    server.add("diffusion_models/deep.safetensors", models.wan(depth=8))
    server.add("loras/my_lora.safetensors", wan_lora(models.wan()))
    server.add("loras/other_lora.safetensors", wan_lora(models.wan(), 100))
    server.add("vae/my_vae.safetensors", models.vae())
    server.add("text_encoders/my_t5.safetensors", models.t5())


@pytest.fixture(scope="module")
def with_models(window):
    add_models(window.server)
    window.js("await app.refreshComboInNodes()")


def open_template(editor, name):
    """As the Templates dialog does, which fits the graph into the window."""
    workflow = json.loads((PACK / "example_workflows" / f"{name}.json").read_text())
    editor.js(
        "await app.loadGraphData(workflow, true, true, name, {openSource: 'template'})", workflow=workflow, name=name
    )
    editor.page.wait_for_timeout(400)  # the view glides there
    editor.settle()


@once_per_frontend
def test_every_template_opens_legible_and_every_node_can_be_clicked(editor):
    for name in TEMPLATES:
        open_template(editor, name)
        loads = editor.js("return app.graph.findNodesByType('WeightloomLoad').map((it) => [String(it.id)])")
        for load in loads:
            expect(editor.panel(load)).to_have_text("Pick a model.")
        assert editor.js("return app.canvas.ds.scale") > 0.7, name
        assert editor.js(FAULTS_OF_LAYOUT) == [] and not editor.page.locator(".wl-warning").count(), name
        if name in ("Block merge", "Bake and quantize"):
            for node in editor.js("return app.graph.nodes.map((it) => [String(it.id)])"):
                editor.click(editor.point(node, -60, -15))
                assert editor.js("return Object.keys(app.canvas.selected_nodes)") == node, name
                editor.click_nothing()


def test_comfy_lists_the_templates_and_serves_every_help_page(comfy):
    assert sorted(comfy.call("/api/workflow_templates")["my-loom-main"]) == TEMPLATES and len(TEMPLATES) >= 10
    assert all((PACK / "example_workflows" / f"{name}.jpg").stat().st_size for name in TEMPLATES)
    for name, node in NODE_CLASS_MAPPINGS.items():
        with urllib.request.urlopen(f"{comfy.url}/extensions/my-loom-main/docs/{name}.md") as page:
            assert page.read().decode().startswith(f"# {node.TITLE}\n")


@in_one_window
@pytest.mark.usefixtures("with_models")
@pytest.mark.parametrize("name", REPLAYED)
def test_a_template_runs_in_the_editor_and_gives_the_same_tensors_on_the_command_line(editor, name, tmp_path):
    server, template = editor.server, tmp_path / "replay.json"
    open_template(editor, name)
    editor.js(PICK_MODELS)
    assert editor.js("return app.graph.findNodesByType('MarkdownNote').length") == 1
    editor.js(WITHOUT_TEXT_AND_VAE)
    paths = editor.saved()
    if editor.js(WITHOUT_REPAIR):  # only ComfyUI can run it
        repaired, paths[-1] = paths[-1], editor.saved()[-1]
        assert core.compare(core.load(repaired), core.load(paths[-1])).total.relative_error > 0
    for profile in [path for path in paths if "profile" in path.name]:
        paths.remove(profile)
        editor.js(WITH_THE_SAVED_PROFILE, file=f"weightloom_profiles/{profile.name}")
        (tmp_path / "weightloom_profiles").symlink_to(profile.parent)

    template.write_text(json.dumps(editor.workflow()))
    editor.close_tabs()
    assert main(["run", str(template), "--models", str(server.models), "--output", str(tmp_path)]) == 0
    (ours,) = (path for path in tmp_path.glob("*/*") if "profile" not in path.name)
    assert_same(*(real_values(core.load(it)) if it.suffix == ".gguf" else read_all(it) for it in (ours, *paths)))


@in_one_window
@pytest.mark.usefixtures("with_models")
def test_the_ratio_template_gives_seven_pictures(editor):
    open_template(editor, SWEEPS[0])
    editor.js(PICK_MODELS)
    editor.js(WITHOUT_TEXT_AND_VAE)
    assert "Sampled  7 pictures" in editor.queue().text(["9"])


@in_one_window
@pytest.mark.usefixtures("with_models")
def test_the_template_that_merges_by_prompts_gives_a_lora_that_is_not_the_plain_mean(editor):
    open_template(editor, "Merge by prompts")
    editor.js(PICK_MODELS)
    editor.js(WITHOUT_TEXT_AND_VAE)
    (path,) = editor.saved()
    loras = [core.load(editor.server.models / "loras" / f"{it}_lora.safetensors") for it in ("my", "other")]
    assert 0.02 < core.compare(core.merge_loras(loras, [0.5, 0.5]), core.load(path)).total.relative_error < 1


@in_one_window
@pytest.mark.usefixtures("with_models")
def test_the_template_that_finds_ingredients_draws_the_shares_and_notices_a_new_file(editor):
    parents = [lazy(models.wan(seed)) for seed in (0, 77)]
    mix = core.blend(*parents, core.BlockWeights("blocks.0-1 = 0.9", default=0.2))
    editor.server.add("diffusion_models/ingredients/mix.safetensors", core.to_tensors(mix))
    editor.js("await app.refreshComboInNodes()")
    open_template(editor, "Find ingredients")
    editor.set(["2"], "checkpoint", "diffusion_models/ingredients/mix.safetensors")
    editor.set(["3"], "among", "model_a, ingredients")
    assert "Not found" in editor.queue().text(["3"])
    editor.server.add("diffusion_models/ingredients/late.safetensors", core.to_tensors(parents[1]))
    assert "Made of" in editor.queue().text(["3"])
    expect(editor.panel(["3"]).locator(".wl-heat i[title='blocks.1 late: 90%']")).to_be_visible()


@in_one_window
@pytest.mark.usefixtures("with_models")
def test_a_file_of_the_release_template_opens_as_the_workflow_that_makes_it_alone(editor):
    open_template(editor, SWEEPS[1])
    editor.js(PICK_MODELS)
    table = editor.queue().text(["8"])
    assert table.count(".gguf |") == 3 and table.count(".safetensors |") == 2
    (path,) = editor.server.output.rglob("model_a-Q5_K_M.gguf")
    editor.drop(path)
    editor.page.wait_for_function("() => app.extensionManager.workflow.activeWorkflow.filename.includes('Q5_K_M')")
    assert editor.js("return widget(5, 'x').value") == "Q5_K_M"
    editor.close_tabs()
