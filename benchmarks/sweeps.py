"""Sample Grid in ComfyUI: its memory for one model and for nine, and a real grid. `python tools/in_venv.py sweeps`"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import digits
from fidelity import row, table
from machine import peak_memory
from PIL import Image

from weightloom import core
from weightloom.cli.demo.random_wan import wan_shapes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.comfy import find_comfy, running
from support.graphs import Graph
from support.models import random_tensors


@contextmanager
def fresh_server() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        (nodes := Path(folder, "custom_nodes")).mkdir()
        shutil.copy(Path(__file__).with_name("digit_nodes.py"), nodes)
        with running(find_comfy(), Path(folder)) as server:
            server.add("digits.safetensors", digits.constants())
            yield server


def grid(server: Any, models: list[Any], x: str, y: str, steps: int) -> Any:
    graph = Graph()
    a, b = (graph.load(server.add(f"diffusion_models/{n}.safetensors", it)) for n, it in enumerate(models))
    sweep = graph.add("Sweep", x=x, y=y)
    inputs = graph.stock("DigitInputs", digit=[sweep[0], 1])
    wires = {"positive": inputs, "negative": inputs, "latent_image": [inputs[0], 1], "vae": [inputs[0], 2]}
    blend = graph.add("Blend", state_dict_a=a, state_dict_b=b, share_b=sweep)
    kept = graph.stock("ProbeKeep", value=graph.add("SampleGrid", blend, **wires, seed=3, steps=steps, cfg=1))
    return server.run(graph).each(kept)[0][0]


def memory() -> None:
    models = [random_tensors(wan_shapes(8, 1536, 8960), seed) for seed in (0, 1)]
    table("ComfyUI's peak memory", "Results", "Before", "Peak")
    for count, x in ((1, "0.5"), (9, "0.1 to 0.9 in 9")):
        with fresh_server() as server:
            before = peak_memory(server.process.pid)
            grid(server, models, x, "0", steps=1)
            row(count, f"{before / 1e9:.2f} GB", f"{peak_memory(server.process.pid) / 1e9:.2f} GB")


def picture() -> None:
    models = [core.to_tensors(core.to_comfy_keys(digits.trained(is_bold))) for is_bold in (False, True)]
    with fresh_server() as server:
        sheet = grid(server, models, "0 to 1 in 5", "3, 7", steps=20)
    Image.fromarray((sheet * 255).byte().numpy()).save(digits.FOLDER / "grid.png")


if __name__ == "__main__":
    picture()
    memory()
