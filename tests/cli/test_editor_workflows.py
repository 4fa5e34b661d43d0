"""support/record_workflows.py saves the files that are read here."""

import json
from pathlib import Path

import pytest

from weightloom.graphs.ui_format import to_api_format


@pytest.mark.parametrize(
    "name", ["bypass", "mute", "reroute_native", "reroute_node", "primitive", "linked_widget", "subgraph"]
)
def test_workflows_saved_by_the_real_frontend(name):
    path = Path(__file__).with_name("editor_workflows") / f"{name}.json"
    pair = json.loads(path.read_text())
    ours = to_api_format(pair["workflow"], path)
    assert {key: (it["class_type"], it["inputs"]) for key, it in ours.items()} == {
        key: (it["class_type"], it["inputs"]) for key, it in pair["output"].items()
    }
