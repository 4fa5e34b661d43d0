import json
import urllib.request

import pytest

from support import models
from support.comfy import PACK
from support.editor import opened
from support.loras import wan_lora
from support.tensors import assert_same, read_all, sharded
from weightloom.cli.main import main
from weightloom.nodes import NODE_CLASS_MAPPINGS

TEMPLATES = sorted(path.stem for path in (PACK / "example_workflows").glob("*.json"))
# A tiny Wan has no text encoder or VAE, so random conditioning takes their place.
WITHOUT_TEXT_AND_VAE = """
const typed = (...types) => app.graph.nodes.filter((it) => types.includes(it.type));
for (const sampler of typed("KSampler", "WeightloomCalibrate")) {
  const probe = app.graph.add(LiteGraph.createNode("ProbeInputs"));
  [4096, 0, "1,16,1,8,8"].forEach((value, index) => { probe.widgets[index].value = value; });
  ["positive", "negative", "latent_image"].forEach((name, index) => probe.connect(index >> 1, sampler, name));
  widget(sampler.id, "steps").value = 2;
  if (sampler.type === "KSampler") sampler.connect(0, app.graph.add(LiteGraph.createNode("ProbeKeep")), 0);
}
typed("CLIPLoader", "CLIPTextEncode", "VAELoader", "VAEDecode", "PreviewImage").forEach((it) => app.graph.remove(it));
typed("WeightloomQuantizeToBudget").forEach((it) => { widget(it.id, "budget").value = "8MB"; });
"""
WITH_THE_SAVED_PROFILE = """
const [calibrate] = app.graph.findNodesByType("WeightloomCalibrate");
const loader = app.graph.add(LiteGraph.createNode("WeightloomLoadProfile"));
loader.widgets[0].value = file;
app.graph.remove(app.graph.findNodesByType("WeightloomSaveProfile")[0]);
loader.connect(0, calibrate.getOutputNodes(0)[0], "profile");
"""


@pytest.fixture(scope="module")
def editor(browser, comfy):
    for seed, name in enumerate(("model_a", "model_b", "base")):
        comfy.add(f"diffusion_models/{name}.safetensors", models.wan(seed, depth=30))
    sharded(comfy.models / "diffusion_models" / "my_model", models.wan())
    comfy.add("loras/my_lora.safetensors", wan_lora(models.wan()))
    with opened(browser, comfy) as editor:
        yield editor


def saved_path(server, run):
    texts = [output["text"][0] for output in run.outputs.values() if "text" in output]
    return [text.splitlines()[0].split(maxsplit=1)[1] for text in texts if text.startswith("Saved")]


def test_comfy_lists_the_templates_and_serves_every_help_page(comfy):
    assert sorted(comfy.call("/api/workflow_templates")["my-loom-main"]) == TEMPLATES and len(TEMPLATES) >= 10
    assert all((PACK / "example_workflows" / f"{name}.jpg").stat().st_size for name in TEMPLATES)
    for name, node in NODE_CLASS_MAPPINGS.items():
        with urllib.request.urlopen(f"{comfy.url}/extensions/my-loom-main/docs/{name}.md") as page:
            assert page.read().decode().startswith(f"# {node.TITLE}\n")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_runs_in_the_editor_and_gives_the_same_tensors_on_the_command_line(editor, name, tmp_path):
    server, template = editor.server, PACK / "example_workflows" / f"{name}.json"
    editor.js("await app.loadGraphData(workflow)", workflow=json.loads(template.read_text()))
    editor.settle()
    assert editor.js("return app.graph.findNodesByType('MarkdownNote').length") == 1
    editor.js(WITHOUT_TEXT_AND_VAE)
    paths = [server.base / path for path in saved_path(server, editor.queue())]
    for profile in [path for path in paths if "profile" in path.name]:
        paths.remove(profile)
        editor.js(WITH_THE_SAVED_PROFILE, file=f"weightloom_profiles/{profile.name}")
        (template := tmp_path / "replay.json").write_text(json.dumps(editor.workflow()))
        (tmp_path / "weightloom_profiles").symlink_to(profile.parent)

    assert main(["run", str(template), "--models", str(server.models), "--output", str(tmp_path)]) == 0
    (ours,) = (path for path in tmp_path.glob("*/*") if "profile" not in path.name)
    assert_same(read_all(ours), read_all(*paths))
