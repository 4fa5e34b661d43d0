"""The main job on a canvas full of private things: the saved file has none of them, and still opens and replays."""

import itertools
import json

from support import models
from support.editor import once_per_frontend
from support.graphs import Graph
from support.tensors import assert_same, metadata_of, read_all, sharded

BOXES = "return app.graph.nodes.map((it) => [...it.getBounding()])"


@once_per_frontend
def test_a_saved_file_opens_as_what_leads_to_it_alone(editor):
    server, graph = editor.server, Graph()
    for seed in (0, 1):
        sharded(server.models / "diffusion_models" / f"published {seed}", models.wan(seed, depth=3))
    editor.js("await app.refreshComboInNodes()")
    a, b = (graph.load(f"diffusion_models/published {seed}/model.safetensors.index.json") for seed in (0, 1))
    merged = graph.add("Blend", state_dict_a=a, state_dict_b=b, share_b=0.25)
    pruned = graph.add("Prune", merged, keep=graph.stock("PrimitiveString", value="0,2"))
    key = graph.stock("PrimitiveString", value="PRIVATE key")
    private = {"api_key": key, "folder": "D:/ai stuff/PRIVATE/out", "url": "https://jo:PRIVATE@a.invalid/b"}
    service = graph.stock("ProbeService", value=graph.add("Quantize", pruned), seed=5, **private)
    bypassed = graph.add("Metadata", service, title="PRIVATE")
    save = graph.add("Save", bypassed, filename="diffusion_models/published/main")
    graph.stock("CLIPTextEncode", text="PRIVATE prompt")
    editor.show(graph)
    editor.set(pruned, "keep", "PRIVATE and stale")
    editor.set(service, "control_after_generate", "fixed")
    editor.js(
        """node(bypassed).mode = 4;
        const note = LiteGraph.createNode("Note");
        app.graph.add(note);
        note.widgets[0].value = node(service).properties.last = app.graph.extra.theirs = "PRIVATE";
        app.graph.add(new LiteGraph.LGraphGroup("PRIVATE"));
        if (packs) app.graph.convertToSubgraph(new Set([node(service), node(key), node(pruned), note]));""",
        bypassed=bypassed[0],
        service=service[0],
        key=key[0],
        pruned=pruned[0],
        packs=not editor.vue,
    )
    editor.settle()
    (path,) = editor.saved()
    assert b"PRIVATE" not in path.read_bytes()

    editor.drop(path)
    editor.page.wait_for_function("() => app.extensionManager.workflow.activeWorkflow.filename.startsWith('main')")
    editor.settle()
    reopened = {it["class_type"]: it["inputs"] for it in editor.prompt().values()}
    assert len(editor.prompt()) == len(json.loads(metadata_of(path)["prompt"])) == 8
    literal = {name: it for name, it in reopened["ProbeService"].items() if name != "value"}
    assert literal == {"seed": 5, "api_key": "", "folder": "out", "url": "https://a.invalid/b"}
    for (x, y, width, height), (left, top, across, down) in itertools.combinations(editor.js(BOXES), 2):
        assert x + width <= left or left + across <= x or y + height <= top or top + down <= y
    editor.set(save, "filename", "diffusion_models/published/again")
    (again,) = editor.saved()
    assert again.stem == "again"
    assert_same(read_all(again), read_all(path))
    assert server.sample_file("published/main.safetensors", "wan").isfinite().all()
