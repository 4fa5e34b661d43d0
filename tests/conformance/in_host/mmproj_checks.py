"""Text encoders that see pictures, as llama.cpp's two files. The `gguf` package gives them its names."""

import math
import re
import tempfile
from pathlib import Path

import gguf
import text_cases
import torch
from gguf_checks import loader

from weightloom import core
from weightloom.core.files.containers.gguf.llama_names import is_vision

CASES = {"qwen25_7b": "qwen2vl", "qwen3vl_4b": "qwen3vl", "qwen3vl_32b": "qwen3vl", "gemma3_12b": "gemma3"}


def write(path, architecture, tensors, tokens=()):
    """Tensors on the meta device become holes in the file."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("mmproj" if architecture == "clip" else "model")
    if tokens:
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([0.0] * len(tokens))
        writer.add_token_types([3] * len(tokens))
    for key, it in tensors.items():
        writer.add_tensor_info(key, it.shape, torch.empty(0).half().numpy().dtype, 2 * it.numel())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        end = file.seek(0, 2)
        for it in tensors.values():
            end = file.seek(32 * math.ceil(end / 32)) + 2 * it.numel()
            file.write(b"" if it.is_meta else it.half().numpy().tobytes())
        file.truncate(end)
    return path


def vision_as_llama_cpp(tensors, architecture):
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 64), {}
    for key, it in tensors.items():
        key = key.removeprefix("model.").replace("vision_model.", "vision_tower.vision_model.")
        key = re.sub(r"merger\.linear_fc(\d)", lambda found: f"merger.mlp.{2 * int(found[1]) - 2}", key)
        key = key.replace("merger.norm", "merger.ln_q").replace("projection_weight", "projection.weight")
        if found := re.fullmatch(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", key):
            stored[f"v.deepstack.{5 + 6 * int(found[1])}.{found[2]}"] = it
        elif it.ndim == 5:
            stored |= {"v.patch_embd.weight": it[:, :, 0], "v.patch_embd.weight.1": it[:, :, 1]}
        elif ".qkv." in key and architecture == "qwen2vl":
            pieces = zip("qkv", it.chunk(3), strict=True)
            stored |= {names.get_name(key.replace("qkv", name), (".weight", ".bias")): part for name, part in pieces}
        else:
            stored[names.get_name(key, (".weight", ".bias")) or key] = it + 1 if "soft_emb_norm" in key else it
    return stored


def two_files(folder, tensors, architecture):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 64)
    text = {names.get_name(key, (".weight", ".bias")): it for key, it in tensors.items() if not is_vision(key)}
    text.pop(None, None)  # the tokenizer
    if architecture == "gemma3":
        text["token_embd.weight"] = text["token_embd.weight"][:262144]
    vision = vision_as_llama_cpp({key: it for key, it in tensors.items() if is_vision(key)}, architecture)
    write(Path(folder, "mmproj-Model-F16.gguf"), "clip", vision)
    return write(Path(folder, "Model-Q8_0.gguf"), architecture, text, ["<unk>", "<bos>"] * (architecture == "gemma3"))


def it_opens_with_the_keys_and_shapes_of_comfys_network(name):
    tensors = {key.replace("language_model.", ""): it for key, it in text_cases.CASES[name].build().items()}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = core.load(two_files(folder, tensors, CASES[name]))
    assert model.tensors.keys() == tensors.keys(), sorted(model.tensors.keys() ^ tensors.keys())[:5]
    assert all(it.shape == tensors[key].shape for key, it in model.tensors.items() if key != "spiece_model")
    assert model.anatomy.components[0].family.id in name and not model.report.warnings, model.report


def comfyui_gguf_reads_the_same_from_both_files_and_from_our_one(name):
    if CASES[name] != "qwen2vl":  # it joins no other
        return
    tensors = text_cases.CASES[name].build()
    first_blocks = {key: it for key, it in tensors.items() if not re.search(r"(blocks|layers)\.(?!0\.)", key)}
    small = {key: torch.randn([min(size, 24) for size in it.shape]).half() for key, it in first_blocks.items()}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = two_files(folder, small, CASES[name])
        model = core.load(path)
        ours = core.to_tensors(model)
        for file in (path, core.save(model, Path(folder, "saved", "a.gguf")).path):
            theirs = loader.gguf_clip_loader(str(file))
            for key, it in small.items():
                assert torch.equal(ours[key].half(), it) and theirs[key].half().tolist() == it.tolist(), key


CHECKS = [
    it_opens_with_the_keys_and_shapes_of_comfys_network,
    comfyui_gguf_reads_the_same_from_both_files_and_from_our_one,
]
