"""A diffusers model and its conversion, in ComfyUI, give the same forward pass."""

import pytest
import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel

from support import models
from support.comfy import Failure, sample
from support.graphs import Graph
from support.tensors import relative_error, written


def randomized(model):
    model.load_state_dict(models.random_tensors({k: v.shape for k, v in model.state_dict().items()}, 3, torch.float32))
    return model.eval()


def forward_in_comfy(comfy, model, name, **inputs):
    model.save_pretrained(comfy.models / "diffusers" / name, max_shard_size="2MB")
    graph = Graph()
    loaded = graph.load(f"diffusers/{name}/diffusion_pytorch_model.safetensors.index.json")
    converted = graph.add("ToModel", graph.add("ToComfyKeys", loaded))
    out = graph.stock("ProbeForward", model=converted, inputs=str(written(comfy.base / f"{name}.safetensors", inputs)))
    return comfy.run(graph).tensors(out)["out"]


def tiny_wan():
    return randomized(WanTransformer3DModel(num_attention_heads=1, attention_head_dim=128, ffn_dim=256, num_layers=2))


@torch.no_grad()
def test_wan(comfy):
    model, x, timestep, context = (
        tiny_wan(),
        torch.randn(1, 16, 2, 8, 8),
        torch.tensor([500.0]),
        torch.randn(1, 8, 4096),
    )
    ours = forward_in_comfy(comfy, model, "wan", x=x, timestep=timestep, context=context)
    assert relative_error(ours, model(x, timestep, context).sample) < 1e-4


@torch.no_grad()
def test_flux(comfy):
    sizes = {"num_attention_heads": 1, "joint_attention_dim": 32, "pooled_projection_dim": 16}
    model = randomized(FluxTransformer2DModel(num_layers=2, num_single_layers=2, guidance_embeds=True, **sizes))
    x, context, y = torch.randn(1, 16, 8, 8), torch.randn(1, 8, 32), torch.randn(1, 16)
    timestep, guidance = torch.tensor([0.5]), torch.tensor([3.5])
    ours = forward_in_comfy(comfy, model, "flux", x=x, timestep=timestep, context=context, y=y, guidance=guidance)

    def patches(image):
        return torch.nn.functional.pixel_unshuffle(image, 2).flatten(2).transpose(1, 2)

    positions = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    theirs = model(patches(x), context, y, timestep, positions, torch.zeros(8, 3), guidance).sample
    assert relative_error(patches(ours), theirs) < 1e-3


def test_pixart_is_converted_as_comfy_itself_converts_it(comfy):
    graph = Graph()
    loaded = graph.load(comfy.add("diffusion_models/pixart.safetensors", models.pixart_diffusers()))
    latents = [sample(graph, graph.add("ToModel", it), "pixart") for it in (loaded, graph.add("ToComfyKeys", loaded))]
    run, stock = comfy.run(graph), comfy.sample_file("pixart.safetensors", "pixart")
    assert all(torch.equal(run.tensors(latent)["samples"], stock) for latent in latents)


def test_joined_diffusers_shards_are_said_not_to_load(comfy):
    graph = Graph()
    loaded = graph.load(comfy.add("diffusion_models/wan_diffusers.safetensors", tiny_wan().state_dict()))
    told = [graph.add("Inspect", loaded), graph.add("Save", loaded, filename="joined")]
    run = comfy.run(graph)
    assert all("cannot load Wan under diffusers names. Put To Comfy Keys" in run.text(node) for node in told)
    sample(graph, graph.add("ToModel", loaded), "wan")
    with pytest.raises(Failure, match="To Comfy Keys"):
        comfy.run(graph)
