"""Adapters as PEFT and LyCORIS write them, against their own code, and as ai-toolkit does, against its formula."""

import copy
import dataclasses
import json
import math

import lycoris
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import models
from support.loras import lora_of, wan_lora
from support.tensors import lazy, metadata_of, refused, relative_error, written
from weightloom import core
from weightloom.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = {"target_modules": ["q_proj", "down_proj"]}


def llama(depth=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=depth, attention_bias=True, use_cache=False, **sizes)
    return shaken(transformers.LlamaForCausalLM(config))


def convolutions():
    torch.manual_seed(0)
    layers = {"a": torch.nn.Conv2d(8, 8, 3), "b": torch.nn.Conv2d(8, 16, 1), "c": torch.nn.Linear(16, 32)}
    return torch.nn.ModuleDict(layers)


def shaken(network):
    for parameter in network.parameters():
        if parameter.requires_grad and parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn(parameter.shape)
    return network


def trained(config, folder, build=llama):
    tuned = shaken(peft.get_peft_model(build(), copy.deepcopy(config)))
    tuned.save_pretrained(folder)
    return tuned


def merged_by_peft(folder, build=llama):
    return peft.PeftModel.from_pretrained(build(), folder).merge_and_unload().state_dict()


def baked(base, adapter, strength=1.0):
    result = core.bake_lora(base if isinstance(base, core.StateDict) else lazy(base), adapter, strength)
    assert not [it for it in result.report.warnings if "Left out" in it]
    return core.to_tensors(result)


def assert_same_change(found, wanted, base, within=1e-4):
    found, wanted = (torch.cat([(it[key] - base[key]).flatten() for key in base]) for it in (found, wanted))
    assert wanted.any() and relative_error(found, wanted) < within


READ = {
    "LORA": peft.LoraConfig(r=4, lora_alpha=16, **LAYERS),
    "LOHA": peft.LoHaConfig(r=4, alpha=10, alpha_pattern={"layers.1.self_attn.q_proj": 3}, **LAYERS),
    "LOKR": peft.LoKrConfig(r=8, alpha=20, rank_pattern={"layers.2.mlp.down_proj": 2}, **LAYERS),
    "ADALORA": peft.AdaLoraConfig(init_r=8, target_r=4, lora_alpha=20, total_step=9, **LAYERS),
    "OFT": peft.OFTConfig(r=0, oft_block_size=8, **LAYERS),
    "IA3": peft.IA3Config(feedforward_modules=["down_proj"], **LAYERS),
}
VARIANTS = {
    "patterns": peft.LoraConfig(
        r=4, alpha_pattern={"layers.1.self_attn.q_proj": 32}, rank_pattern={"2.mlp.down_proj": 2}, **LAYERS
    ),
    "some blocks": peft.LoraConfig(r=4, use_rslora=True, layers_to_transform=[0, 2], **LAYERS),
    "dora": peft.LoraConfig(r=4, use_dora=True, **LAYERS),
    "lora_bias": peft.LoraConfig(r=4, lora_bias=True, target_modules=["q_proj"]),
    "whole layers": peft.LoraConfig(r=4, bias="all", modules_to_save=["lm_head"], **LAYERS),
    "embedding": peft.LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"]),
    "embedding dora": peft.LoraConfig(r=4, use_dora=True, target_modules=["embed_tokens", "q_proj"]),
    "factored lokr": peft.LoKrConfig(r=1, alpha=3, decompose_both=True, **LAYERS),
    "shared oft": peft.OFTConfig(r=0, oft_block_size=8, block_share=True, **LAYERS),
    **{name: peft.LoraConfig(r=4, init_lora_weights=name, **LAYERS) for name in ("orthogonal", "mica")},
}
OFT_SETTINGS = [
    {"use_cayley_neumann": False},
    {"coft": True, "eps": 0.05},
    *({"num_cayley_neumann_terms": terms} for terms in (2, 3, 7)),
]
NEEDED = {
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "task_type": "CAUSAL_LM", "target_modules": None},
    "C3A": {"block_size": 8},
    "VBLORA": {"vector_length": 8},
    "TRAINABLE_TOKENS": {"token_indices": [1], "target_modules": ["embed_tokens"]},
    "FOURIERFT": {"n_frequency": 9},
    "WAVEFT": {"n_frequency": 9},
    "SHIRA": {"r": 2},
    "ROAD": {"group_size": 8},
    "MISS": {"r": 8},
    "PSOFT": {"r": 4},
}


def unread_adapter(kind, folder):
    """AdaMSS needs scikit-learn to be built, and X-LoRA other adapters, so those two are written out here."""
    spelled_out = {
        "ADAMSS": "base_model.model.model.layers.0.self_attn.q_proj.adamss_A.0",
        "XLORA": "internal_xlora_classifier.layers.0.weight",
    }
    if kind in spelled_out:
        written(folder / "adapter_model.safetensors", {spelled_out[kind]: torch.ones(2, 2)})
        return (folder / "adapter_config.json").write_text(json.dumps({"peft_type": kind}))
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    fields = {it.name for it in dataclasses.fields(config)}
    options = {"target_modules": ["q_proj"]} if "target_modules" in fields else {}
    options |= {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"} if "num_virtual_tokens" in fields else {}
    trained(config(**options | NEEDED.get(kind, {})), folder, lambda: llama(1))


@pytest.mark.parametrize("kind", [it.value for it in peft.PeftType if it.value not in READ])
def test_every_other_kind_of_pefts_is_refused_by_name_and_never_averaged(kind, tmp_path):
    unread_adapter(kind, tmp_path / "adapter")
    adapter, model = core.load(tmp_path / "adapter"), lazy(llama(1).state_dict())
    uses = [core.resize_lora, lambda it: core.bake_lora(model, it), lambda it: core.merge([it, it])]
    for use in (*uses, lambda it: core.merge_loras([it, it]), lambda it: core.save(it, tmp_path / "lone")):
        with refused(kind):
            use(adapter)
    assert "Diffusion" not in dict(core.inspect(adapter).rows)
    copied = core.save(adapter, tmp_path / "copy", as_folder=True).path
    assert (copied / "adapter_config.json").read_text() == (tmp_path / "adapter/adapter_config.json").read_text()
    for use in uses:
        with refused("an adapter of the kind"):
            use(adapter.edited(core.Report(), side_files={}))


@pytest.mark.parametrize("name", [*READ, *VARIANTS])
def test_a_peft_adapter_keeps_its_strength_through_every_operation(name, tmp_path):
    folder, base = tmp_path / "adapter", llama().state_dict()
    trained((READ | VARIANTS)[name], folder)
    adapter, wanted = core.load(folder), merged_by_peft(folder)
    assert main(["convert", "--input", str(folder), "--convert", str(tmp_path / "converted.safetensors")]) == 0
    for number, result in enumerate(
        (
            core.cast(adapter, "fp32"),
            core.merge_loras([adapter]),
            core.convert_lora(adapter),
            core.rename(adapter, "base_model.model", "base_model.model.module"),
            core.combine(core.select(adapter, "layers.0"), core.select(adapter, "!layers.0"), "add_keys"),
            core.load(tmp_path / "converted.safetensors"),
        )
    ):
        assert_same_change(baked(base, result), wanted, base)
        for options in ({}, {"format": "pytorch"}, {"as_folder": True})[: 1 if number else 3]:
            saved = core.save(result, tmp_path / "saved" / "x", **options).path
            assert_same_change(baked(base, core.load(saved)), wanted, base)


@pytest.mark.parametrize("name", [*READ, "patterns", "some blocks", "dora"])
def test_a_pruned_peft_folder_does_in_peft_and_here_what_its_blocks_did(name, tmp_path):
    trained((READ | VARIANTS)[name], tmp_path / "adapter")
    model, wanted = (core.prune(lazy(it), "1-2") for it in (llama().state_dict(), merged_by_peft(tmp_path / "adapter")))
    base, wanted = core.to_tensors(model), core.to_tensors(wanted)
    pruned = core.prune(core.load(tmp_path / "adapter"), "1-2")
    assert_same_change(baked(model, pruned), wanted, base)

    def shallow():
        (network := llama(2)).load_state_dict(base)
        return network

    assert_same_change(
        merged_by_peft(core.save(pruned, tmp_path / "pruned", as_folder=True).path, shallow), wanted, base
    )


def test_a_saved_peft_lora_has_the_alphas_that_comfyui_reads(tmp_path):
    trained(READ["LORA"], tmp_path / "adapter")
    adapter, source = core.load(tmp_path / "adapter"), load_file(tmp_path / "adapter/adapter_model.safetensors")
    saved = core.save(adapter, tmp_path / "x")
    alphas = {key.replace("lora_A.weight", "alpha"): torch.tensor(16.0) for key in source if "lora_A" in key}
    torch.testing.assert_close(load_file(saved.path), source | alphas, rtol=0, atol=0)
    beside_other_loras = core.load(tmp_path / "adapter/adapter_model.safetensors", side_files=False)
    torch.testing.assert_close(core.to_tensors(beside_other_loras), source | alphas, rtol=0, atol=0)


def test_what_comfyui_would_miss_of_a_peft_file_is_told(tmp_path):
    lora = lora_of("peft", {"base_model.model.blocks.0.ffn.0": (8, 8)})
    written(tmp_path / "a/adapter_model.safetensors", lora)
    (tmp_path / "a/adapter_config.json").write_text('{"lora_alpha": 12}')
    assert "Convert LoRA" in core.save(core.load(tmp_path / "a"), tmp_path / "x").report.warnings[0]
    assert not core.save(core.convert_lora(core.load(tmp_path / "a"), family="Wan"), tmp_path / "y").report.warnings
    assert "a folder of their own" in str(core.load(written(tmp_path / "a/copy.safetensors", lora)).report)


def test_an_adalora_that_has_dropped_ranks(tmp_path):
    tuned, base = trained(READ["ADALORA"], tmp_path), llama().state_dict()
    names = [name.removeprefix("base_model.model.") for name, _ in tuned.named_parameters() if ".lora_E." in name]
    tuned.peft_config["default"].rank_pattern = {it: [rank < n for rank in range(8)] for n, it in enumerate(names)}
    tuned.save_pretrained(tmp_path)
    assert_same_change(baked(base, core.load(tmp_path)), merged_by_peft(tmp_path), base)
    assert_same_change(baked(base, core.resize_lora(core.load(tmp_path), 8)), merged_by_peft(tmp_path), base)
    with refused("AdaLoRA", "adapter_config.json"):
        core.bake_lora(lazy(base), lazy(load_file(tmp_path / "adapter_model.safetensors")))


@pytest.mark.parametrize("settings", OFT_SETTINGS, ids=str)
def test_ofts_settings_are_followed_and_never_dropped(settings, tmp_path):
    trained(peft.OFTConfig(r=0, oft_block_size=8, **LAYERS, **settings), tmp_path / "adapter")
    adapter, base = core.load(tmp_path / "adapter"), llama().state_dict()
    assert_same_change(baked(base, adapter), merged_by_peft(tmp_path / "adapter"), base)
    for use in (core.convert_lora, lambda it: core.save(it, tmp_path / "lone")):
        with refused("only its adapter_config.json can hold"):
            use(adapter)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, use_dora=True, target_modules=["a", "b"]),
        peft.LoHaConfig(r=2, use_effective_conv2d=True, target_modules=["a", "b"]),
        peft.LoKrConfig(r=1, use_effective_conv2d=True, target_modules=["a", "b"]),
        peft.LoKrConfig(r=4, target_modules=["a", "b"]),
        peft.OFTConfig(r=0, oft_block_size=4, target_modules=["a", "b"]),
        *(peft.IA3Config(target_modules=["a", "b"], feedforward_modules=[it]) for it in "ab"),
    ],
    ids=lambda it: it.peft_type.value,
)
def test_peft_on_convolutions(config, tmp_path):
    trained(config, tmp_path / "adapter", convolutions)
    adapter, base = core.load(tmp_path / "adapter"), convolutions().state_dict()
    for it in (adapter, core.load(core.save(adapter, tmp_path / "lone").path)):
        assert_same_change(baked(base, it), merged_by_peft(tmp_path / "adapter", convolutions), base)


@pytest.mark.parametrize("setting", ["alora_invocation_tokens", "layer_replication", "target_parameters"])
def test_a_setting_that_changes_what_a_lora_means_is_refused(setting, tmp_path):
    written(tmp_path / "adapter_model.safetensors", lora_of("peft", {"base_model.model.a": (4, 4)}))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 1, setting: [1]}))
    with refused(setting):
        core.bake_lora(lazy({"a.weight": torch.ones(4, 4)}), core.load(tmp_path))


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("locon", {"use_tucker": True}),
        ("locon", {"rs_lora": True}),
        ("loha", {"use_tucker": True}),
        ("lokr", {}),
        *(
            (algo, {"weight_decompose": True, "wd_on_out": by_row})
            for algo in ("locon", "lokr")
            for by_row in (True, False)
        ),
        ("lokr", {"full_matrix": True}),
        ("lokr", {"decompose_both": True, "use_tucker": True, "linear_dim": 1, "conv_dim": 1}),
        ("diag-oft", {"rescaled": True, "constraint": 0.01}),
        ("boft", {"rescaled": True, "constraint": 0.01, "linear_dim": 4, "conv_dim": 4}),
        ("ia3", {}),
        ("ia3", {"train_on_input": True}),
    ],
    ids=str,
)
def test_lycoris_is_baked_as_it_ran_in_training(algo, options):
    network = convolutions()
    base, plain = copy.deepcopy(network.state_dict()), copy.deepcopy(network)
    sizes = {"linear_dim": 2, "linear_alpha": 3, "conv_dim": 2, "conv_alpha": 3}
    adapter = shaken(lycoris.create_lycoris(network, 1.0, algo=algo, **sizes | options))
    adapter.apply_to()
    saved = {key: it.detach() for key, it in shaken(adapter).state_dict().items()}
    (found := copy.deepcopy(plain)).load_state_dict(baked(base, lazy(saved)))
    assert_same_change(baked(base, core.convert_lora(lazy(saved))), found.state_dict(), base)
    for name, given in {"a": torch.randn(2, 8, 5, 5), "b": torch.randn(2, 8, 5, 5), "c": torch.randn(9, 16)}.items():
        before = plain[name](given)
        assert relative_error(found[name](given) - before, network[name](given) - before) < 1e-3


def test_lycoris_t_lora_is_refused_by_name():
    adapter = lycoris.create_lycoris(network := torch.nn.ModuleDict({"c": torch.nn.Linear(8, 8)}), 1.0, algo="tlora")
    adapter.apply_to()
    with refused("T-LoRA"):
        core.bake_lora(lazy(network.state_dict()), lazy(adapter.state_dict()))


def test_ai_toolkits_dora_sets_the_length_of_each_row():
    weight, lengths, lora = torch.randn(8, 6), 1 + torch.rand(8), lora_of("peft", {"diffusion_model.a": (8, 6)})
    adapter, (up, down) = lazy(lora | {"diffusion_model.a.magnitude": lengths}), lora.values()
    wanted = torch.nn.functional.normalize(weight + up @ down, dim=1) * lengths[:, None]
    for it in (adapter, core.resize_lora(adapter), core.convert_lora(adapter)):
        torch.testing.assert_close(baked({"a.weight": weight}, it)["a.weight"], wanted)
    assert "skips the lengths" in core.inspect(adapter).warnings[0]


def test_a_part_that_we_cannot_read_stops_the_run():
    model, lora = lazy({"a.weight": torch.ones(4, 4)}), lora_of("lora", {"lora_unet_a": (4, 4)})
    adapter = lazy(lora | {"lora_unet_a.gate.weight": torch.ones(4)})
    for use in (core.resize_lora, lambda it: core.bake_lora(model, it)):
        with refused("lora_unet_a.gate.weight", "cannot read"):
            use(adapter)


@pytest.mark.parametrize("prefix", ["", "diffusion_model."])
def test_a_module_outside_the_diffusion_model_goes_by_its_whole_key(prefix):
    name = "text_embedding_projection.aggregate_embed"
    model = models.prefixed("model.diffusion_model.", models.wan()) | {f"{name}.weight": torch.randn(8, 6)}
    up, down = (lora := lora_of("peft", {prefix + name: (8, 6)})).values()
    found = baked(model, lazy(lora | wan_lora(models.wan())))[f"{name}.weight"]
    torch.testing.assert_close(found, model[f"{name}.weight"] + up @ down)


def as_diffusers_reads(path, depth):
    """The change of each block's query."""
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 4, "freq_dim": 4, "ffn_dim": 4}
    network = WanTransformer3DModel(num_layers=depth, **sizes)
    network.load_lora_adapter(str(path), adapter_name="x")
    return torch.stack([block.attn1.to_q.get_delta_weight("x") for block in network.blocks]).detach()


def test_an_alpha_in_the_metadata_means_after_each_operation_what_it_meant_before(tmp_path):
    tensors = lora_of("peft", {f"transformer.blocks.{n}.attn1.to_q": (12, 12) for n in range(3)})
    fields = {"r": 3, "lora_alpha": 12, "alpha_pattern": {"blocks.1.attn1.to_q": 1}, "target_modules": ["attn1.to_q"]}
    entry = {"lora_adapter_metadata": json.dumps(models.prefixed("transformer.", fields))}
    lora = core.load(path := written(tmp_path / "lora.safetensors", tensors, entry))
    wanted, model = (
        as_diffusers_reads(path, 3),
        {f"blocks.{n}.attn1.to_q.weight": torch.zeros(12, 12) for n in range(3)},
    )
    left, values, right = torch.linalg.svd(wanted)
    for result, change in (
        (core.resize_lora(lora, 2), left[..., :2] * values[:, None, :2] @ right[:, :2]),
        (core.merge_loras([lora, lora], [0.5, 1]), 1.5 * wanted),
        (core.prune(lora, "1-2"), wanted[1:]),
        (core.convert_lora(core.convert_lora(lora, "comfy", "Wan"), "diffusers", "Wan"), wanted),
    ):
        found = as_diffusers_reads(core.save(result, tmp_path / "out" / "x").path, len(change))
        assert relative_error(found, change) < 1e-4
    assert_same_change(baked(model, core.merge_loras([lora])), baked(model, lazy(tensors)), model)  # as in ComfyUI


@pytest.mark.parametrize("entry", ["alpha", "ss_network_alpha"])
def test_a_plain_alpha_in_the_metadata_follows_the_rank(entry, tmp_path):
    small = core.resize_lora(lazy(lora_of("peft", {"diffusion_model.a": (8, 8)}), {entry: "12"}), 2)
    assert metadata_of(core.save(small, tmp_path / "x").path)[entry] == "8"


USES = {
    "inspect": lambda it: core.inspect(it),
    "resize": lambda it: core.to_tensors(core.resize_lora(it, 1)),
    "resize by share": lambda it: core.to_tensors(core.resize_lora(it, 2, 0.5)),
    "merge": lambda it: core.to_tensors(core.merge_loras([it, it], [3, 1])),
    "convert": lambda it: core.to_tensors(core.convert_lora(it, "kohya")),
    "compare": lambda it: core.compare(it, it),
    "bake": lambda it: baked({"a.weight": torch.ones(8, 8), "b.weight": torch.ones(8, 8)}, it),
}
DAMAGE = {
    "rank 0": lambda it: {key: t[tuple(slice(0 if size == 3 else None) for size in t.shape)] for key, t in it.items()},
    "no rows": lambda it: {key: t[:0] if t.ndim else t for key, t in it.items()},
    "scalars": lambda it: {key: torch.ones(()) for key in it},
    "complex": lambda it: {key: t.to(torch.complex64) for key, t in it.items()},
    "huge": lambda it: {key: 1e30 * t for key, t in it.items()},
    **{
        f"alpha {alpha}": lambda it, alpha=alpha: it | {"lora_unet_a.alpha": torch.tensor(alpha)}
        for alpha in (1e38, math.inf, math.nan, 0.0, 1j, True, [1.0, 2.0])
    },
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_adapter_gives_finite_values_or_our_own_error(damage):
    for kind in ("lora", "loha", "lokr factored", "dora rows", "oft", "glora"):
        for sound in ({}, lora_of("lora", {"lora_unet_b": (8, 8)})):
            adapter = lazy(DAMAGE[damage](lora_of(kind, {"lora_unet_a": (8, 8)})) | sound)
            for name, use in USES.items():
                try:
                    result = use(adapter)
                except core.WeightloomError:
                    continue
                assert name != "bake" or all(it.isfinite().all() for it in result.values()), kind
