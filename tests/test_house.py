"""The direction of imports."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import weightloom
from weightloom.nodes import NODES

ROOT = Path(weightloom.__file__).parent
# Each may import only those before it.
CORE = [
    "basics",
    "engine",
    "steps",
    "families",
    "model",
    "quant",
    "fusion",
    "lora",
    "files",
    "ratios",
    "ops",
    "measure",
]
OUTER = ["core", "host", "nodes", "graphs", "cli"]
COMFY = {"comfy", "comfy_extras", "folder_paths", "server", "aiohttp", "nodes"}


def imports(folder):
    """Each file's module, and each thing that it imports, as lists of names."""
    for path in (ROOT / folder).rglob("*.py"):
        module = ["weightloom", *path.relative_to(ROOT).with_suffix("").parts]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(module[:-1]))
                yield from ((module, [*source.split("."), it.name]) for it in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, it.name.split(".")) for it in node.names)


@pytest.mark.parametrize("folder", OUTER)
def test_a_layer_imports_only_those_before_it(folder):
    used = {name[1] for _, name in imports(folder) if name[0] == "weightloom"}
    assert used - {"__version__"} <= set(OUTER[: OUTER.index(folder) + 1])


def test_so_does_each_folder_of_the_core():
    assert {path.stem for path in (ROOT / "core").iterdir() if not path.name.startswith("_")} == set(CORE)
    inner = [(module[2], name[2]) for module, name in imports("core") if name[0] == "weightloom"]
    assert {(user, used) for user, used in inner if user in CORE and CORE.index(used) > CORE.index(user)} == set()


def test_only_the_adapter_imports_comfyui():
    assert {"/".join(module[1:3]) for it in OUTER for module, name in imports(it) if name[0] in COMFY} == {"host/comfy"}


def test_every_file_in_nodes_holds_a_node():
    files = {path.stem for path in (ROOT / "nodes").glob("*.py")} - {"__init__", "node", "schema"}
    assert files == {node.__module__.rpartition(".")[2] for node in NODES}
