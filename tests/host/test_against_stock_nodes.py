import pytest
import torch

from support import models
from support.comfy import sample
from support.graphs import Graph
from support.loras import KINDS, block_layers, lora_of, spelled, wan_lora
from support.tensors import dequantized, lazy, read_all, real_values, relative_error, scaled
from weightloom import core


def stock_loader(server, graph, name, tensors):
    server.add(f"diffusion_models/{name}.safetensors", tensors)
    return graph.stock("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def with_lora(server, graph, model, name, lora, strength=0.7):
    server.add(f"loras/{name}.safetensors", lora)
    return graph.stock("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength)


def assert_same_weights(server, graph, model, ours):
    probe = graph.stock("ProbePatchedWeights", model=model)
    stock = server.run(graph).tensors(probe)
    for key, tensor in real_values(ours).items():
        torch.testing.assert_close(tensor, stock[key.replace("_norm.scale", "_norm.weight")], rtol=1e-5, atol=1e-6)


def assert_baked_as_stock(server, name, base, lora):
    graph = Graph()
    patched = with_lora(server, graph, stock_loader(server, graph, name, base), name, lora)
    assert_same_weights(server, graph, patched, core.bake_lora(lazy(base), lazy(lora), 0.7))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_on_linears_and_convolutions(any_comfy, kind):
    modules = {
        "lora_unet_input_blocks_1_0_in_layers_2": (320, 320, 3, 3),
        "lora_unet_down_blocks_0_attentions_0_proj_in": (320, 320, 1, 1),
        "diffusion_model.input_blocks.1.1.transformer_blocks.0.ff.net.2": (320, 1280),
        "unet.up_blocks.0.resnets.1.time_emb_proj": (320, 1280),
    }
    if kind.endswith("tucker"):
        del modules["lora_unet_down_blocks_0_attentions_0_proj_in"]
    assert_baked_as_stock(any_comfy, f"unet {kind}", models.unet(), lora_of(kind, modules))


@pytest.mark.parametrize("kind", ["peft", "dora columns", "lokr"])
def test_split_q_k_v_onto_fused_weights(comfy, kind):
    modules = {
        "transformer.transformer_blocks.1.attn.to_k": (128, 128),
        "transformer.transformer_blocks.1.attn.to_v": (128, 128),
        "lora_transformer_transformer_blocks_0_attn_add_q_proj": (128, 128),
        "transformer.single_transformer_blocks.2.attn.to_v": (128, 128),
        "transformer.single_transformer_blocks.2.proj_mlp": (512, 128),
    }
    swapped = {"transformer.norm_out.linear": (256, 128)}
    assert_baked_as_stock(comfy, f"flux {kind}", models.flux(), lora_of(kind, modules | swapped))


def test_a_control_lora_widens_the_input_and_sets_the_norms(comfy):
    lora = lora_of("peft", {"img_in": (128, 128), "single_blocks.0.linear2": (128, 640)})
    lora |= {"img_in.lora_B.bias": torch.randn(128), "single_blocks.0.norm.key_norm.scale": torch.rand(128)}
    assert_baked_as_stock(comfy, "control", models.flux(), lora)

    graph, name = Graph(), "control converted"
    converted = core.to_tensors(core.convert_lora(lazy(lora), family="Flux"))
    patched = with_lora(comfy, graph, stock_loader(comfy, graph, name, models.flux()), name, converted)
    assert_same_weights(comfy, graph, patched, core.bake_lora(lazy(models.flux()), lazy(lora), 0.7))


@pytest.mark.parametrize("spelling", ["as merged", "comfy", "kohya", "diffusers"])
def test_a_merged_resized_and_converted_lora_is_the_sum_of_its_inputs(comfy, spelling):
    base, graph = models.flux(dtype=torch.float32), Graph()
    fused, split = block_layers(base), block_layers(core.to_diffusers_keys(lazy(base)).tensors)
    inputs = {
        "part kohya": (lora_of("lora", spelled(fused, "lora_unet_", "_")), 0.5),
        "part diffusers": (lora_of("peft", spelled(split | {"norm_out.linear": (256, 128)}, "transformer."), 50), -1),
        "part loha": (lora_of("loha", spelled(split, "lycoris_", "_"), 99), 2),
    }
    model = chained = stock_loader(comfy, graph, "workbench", base)
    sockets = {}
    for number, (name, (lora, weight)) in enumerate(inputs.items(), 1):
        chained = with_lora(comfy, graph, chained, name, lora, weight)
        sockets |= {f"lora_{number}": graph.load(f"loras/{name}.safetensors"), f"weight_{number}": weight}
    result = graph.add("MergeLoras", **sockets)
    if spelling != "as merged":
        result = graph.add(
            "ConvertLora", lora=graph.add("ResizeLora", lora=result, rank=52), spelling=spelling, family="Flux"
        )
    graph.add("Save", result, filename=f"workbench {spelling}")
    comfy.run(graph)

    ours = graph.stock(
        "LoraLoaderModelOnly", model=model, lora_name=f"workbench {spelling}.safetensors", strength_model=1
    )
    probes = [graph.stock("ProbePatchedWeights", model=it) for it in (ours, chained)]
    found, expected = map(comfy.run(graph).tensors, probes)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_lora_is_in_the_file_exactly_once_before_and_after_sampling(any_comfy, quantized):
    base = core.to_tensors(core.quantize(lazy(models.wan()))) if quantized else models.wan()
    name, graph, lora = f"once_{quantized}", Graph(), wan_lora(models.wan())
    plain = stock_loader(any_comfy, graph, name, base)
    patched = with_lora(any_comfy, graph, plain, name, lora, 1)
    graph.add("Save", graph.add("Cast", graph.add("FromModel", model=patched), dtype="fp32"), filename=f"{name}/before")
    any_comfy.run(graph)
    latent = graph[sample(graph, patched, "wan")[0]]["inputs"]["value"]
    after, unpatched = (
        graph.add("FromModel", model=graph.stock("ProbeAfter", model=it, latent=latent)) for it in (patched, plain)
    )
    graph.add("Save", graph.add("Cast", after, dtype="fp32"), filename=f"{name}/after")
    graph.add("Save", graph.add("Cast", unpatched, dtype="fp32"), filename=f"{name}/unpatched")
    graph.add("Save", graph.add("Quantize", after), filename=f"{name}/fp8")
    any_comfy.run(graph)

    saved = {path.stem: dequantized(read_all(path)) for path in (any_comfy.output / name).iterdir()}
    assert saved["before"].keys() == saved["fp8"].keys() == models.wan().keys()
    assert all(torch.equal(tensor, saved["after"][key]) for key, tensor in saved["before"].items())
    for module in ("blocks.0.ffn.0", "blocks.3.cross_attn.v"):
        key, original = f"{module}.weight", dequantized(base)[f"{module}.weight"].float()
        once = (
            original
            + lora[f"diffusion_model.{module}.lora_up.weight"]
            @ lora[f"diffusion_model.{module}.lora_down.weight"]
            * 2
            / 3
        )
        torch.testing.assert_close((saved["after"][key], saved["unpatched"][key]), (once, original))
        codes, scale = scaled(once)
        assert relative_error(saved["fp8"][key], codes.float() * scale) < 2e-3


def test_from_model_keeps_prediction_markers_and_reports_other_patches(any_comfy):
    graph = Graph()
    model = stock_loader(any_comfy, graph, "eps", models.unet())
    model = graph.stock("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=True)
    taken = graph.add("FromModel", model=graph.stock("FreeU", model=model, b1=1.1, b2=1.2, s1=0.9, s2=0.2))
    graph.add("Save", taken, filename="v_prediction")
    told = any_comfy.run(graph).text(taken)
    assert "output_block_patch" in told and "model_sampling" in told
    assert {"v_pred", "ztsnr"} < read_all(any_comfy.output / "diffusion_models" / "v_prediction.safetensors").keys()


@pytest.mark.parametrize(
    ("family", "node", "rules"),
    [
        (
            "flux",
            "ModelMergeFlux1",
            {"double_blocks.1": 0.25, "single_blocks.0": 0, "single_blocks.2": 0.6, "final_layer": 0.1},
        ),
        ("wan", "ModelMergeWAN2_1", {"blocks.1": 0.25, "blocks.3": 0, "head": 0.9, "time_projection": 0.5}),
    ],
)
def test_block_weights_merge_as_the_stock_block_nodes_do(comfy, family, node, rules):
    a, b, graph = getattr(models, family)(0), getattr(models, family)(1), Graph()
    sliders = {
        name: rules.get(name.rstrip("."), 1.0) for name in comfy.call(f"/object_info/{node}")[node]["input"]["required"]
    }
    loaded = {f"model{n}": stock_loader(comfy, graph, f"{family}_blocks_{n}", it) for n, it in ((1, a), (2, b))}
    stock = graph.stock(node, **sliders | loaded)
    share_b = core.BlockWeights("\n".join(f"{name} = {1 - ratio}" for name, ratio in rules.items()), 0)  # theirs is A's
    ours = core.blend(lazy(a), lazy(b), share_b)
    graph.stock("ModelSave", model=stock, filename_prefix=f"stock_{family}/merge")
    graph.add("Save", graph.add("FromModel", model=stock), filename=f"{family}_stock_merge")
    comfy.run(graph)
    theirs = read_all(comfy.output / f"stock_{family}")
    theirs = {
        key.removeprefix("model.diffusion_model.").replace("_norm.weight", "_norm.scale"): it
        for key, it in theirs.items()
    }
    torch.testing.assert_close(
        read_all(comfy.output / "diffusion_models" / f"{family}_stock_merge.safetensors"), theirs
    )
    never_patched = {key: tensor.float() for key, tensor in a.items() if key.endswith("modulation")}  # by the host
    torch.testing.assert_close(theirs, real_values(ours) | never_patched)


def test_block_weights_plug_into_a_number_input_and_a_long_chain_runs(any_comfy):
    graph = Graph()
    zeros, ones = (
        graph.load(
            any_comfy.add(
                f"checkpoints/{n}s.safetensors", {f"blocks.{b}.a.w": torch.full((1,), float(n)) for b in (0, 1)}
            )
        )
        for n in (0, 1)
    )
    weights, result = graph.add("BlockWeights", rules="0.25, 1"), zeros
    for index in range(200):
        result = graph.add(
            "AddDifference",
            state_dict_a=result,
            state_dict_b=ones,
            state_dict_c=zeros,
            strength=weights if index % 2 else 1,
        )
    graph.add("Save", result, filename="./chain")
    any_comfy.run(graph)
    assert [tensor.item() for tensor in read_all(any_comfy.output / "chain.safetensors").values()] == [125, 200]
