"""What the host says of full-size files. They are sparse, and no data is read."""

import pytest

from support.graphs import Graph
from support.layouts import layout, sparse_file


def load(server, graph, name):
    path = server.models / "checkpoints" / f"{name}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        sparse_file(path, layout(name))
    return graph.load(f"checkpoints/{path.name}")


def verdict(server, graph, model):
    node = graph.add("Inspect", model)
    return "\n".join(it for it in server.run(graph).text(node).splitlines() if it.startswith(("Verdict", "Warning")))


def test_an_fp8_text_encoder_loads_in_every_host(any_comfy):
    graph = Graph()
    quantized = graph.add("Quantize", load(any_comfy, graph, "flux1_dev_allinone"), keys="@linear")
    assert "ComfyUI loads this as Flux" in verdict(any_comfy, graph, quantized)


def test_diffusers_names_load_alone_but_not_in_a_checkpoint(comfy):
    graph = Graph()
    model = load(comfy, graph, "flux1_dev_diffusers")
    assert "ComfyUI loads this as Flux" in verdict(comfy, graph, model)
    vae = graph.add("Select", load(comfy, graph, "flux1_dev_allinone"), keys="@vae")
    assert "Put To Comfy Keys" in verdict(comfy, graph, graph.add("Combine", model, addition=vae))
    mended = graph.add("Combine", graph.add("ToComfyKeys", model), addition=vae)
    assert verdict(comfy, graph, mended).endswith("with no text encoder")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("!clip_g", "lacks CLIP-G"),
        ("@text", "use a Select for each: `clip_l`, `clip_g`"),
        ("clip_g", "loads this as CLIP-G"),
    ],
)
def test_parts_of_an_sdxl_checkpoint(comfy, keys, words):
    graph = Graph()
    assert words in verdict(comfy, graph, graph.add("Select", load(comfy, graph, "sdxl_single"), keys=keys))


@pytest.mark.parametrize(("dtype", "length"), [("F32", 2**34), ("U8", 2**36)])
def test_a_vector_larger_than_memory_is_judged_without_being_made(comfy, dtype, length):
    graph, path = Graph(), comfy.models / "checkpoints" / f"long_{dtype}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    sparse_file(path, {"long": (dtype, [length]), "layer.weight": ("F32", [4, 4])})
    assert "does not recognise" in verdict(comfy, graph, graph.load(f"checkpoints/{path.name}"))
    path.unlink()
