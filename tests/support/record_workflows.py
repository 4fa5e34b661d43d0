"""Saves the workflows in cli/editor_workflows from the real frontend, each with the prompt that it makes of them.

To save them anew, run `python -m support.record_workflows` in tests/. It needs ComfyUI and Chromium.
"""

import json
import tempfile
from pathlib import Path

from support import models
from support.comfy import find_comfy, running
from support.editor import chromium, opened
from support.graphs import Graph

FOLDER = Path(__file__).parents[1] / "cli" / "editor_workflows"
_ADD = "const add = (type) => { const it = LiteGraph.createNode(type); app.graph.add(it); return it; };"
# What is done to Load #1 -> Prune #2 -> Save #3.
EDITS = {
    "bypass": "node(2).mode = 4",
    "mute": "node(2).mode = 2",
    "reroute_native": "app.graph.createReroute([800, 50], node(3).getInputLink(0))",
    "reroute_node": "const it = add('Reroute'); node(2).connect(0, it, 0); it.connect(0, node(3), 0)",
    "primitive": """const it = add('PrimitiveNode'); it.connect(0, node(2), node(2).findInputSlot('keep'));
        it.widgets[0].value = '0,2'; it.applyToGraph()""",
    "linked_widget": """const it = add('PrimitiveString'); it.widgets[0].value = '0,3';
        it.connect(0, node(2), node(2).findInputSlot('keep'))""",
    "subgraph": "app.graph.convertToSubgraph(new Set([node(2)]))",
}


def record(editor):
    graph = Graph()
    model = graph.load(editor.server.add("checkpoints/wan.safetensors", models.wan()))
    graph.add("Save", graph.add("Prune", model, keep="0-1"), filename="pruned")
    graph.stock("EmptyLatentImage", width=256, height=512, batch_size=1)  # its widgets' names are only in the file
    for name, edit in EDITS.items():
        editor.show(graph)
        editor.js(_ADD + edit)
        editor.settle()
        pair = {"workflow": editor.workflow(), "output": editor.prompt()}
        (FOLDER / f"{name}.json").write_text(json.dumps(pair) + "\n")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as base,
        running(find_comfy(), Path(base)) as server,
        chromium() as browser,
        opened(browser, server) as editor,
    ):
        record(editor)
