"""Text encoders under llama.cpp's names, which the `gguf` package gives them."""

import base64
import json

import gguf
import pytest
import sentencepiece
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.gguf_files import entries_of, packed, stored_in, values_in, write_gguf
from support.hub import downloaded
from support.tensors import assert_same, lazy, real_values, refused
from weightloom import core
from weightloom.core.basics.source_file import SourceFile
from weightloom.core.files.containers.gguf.reader import read
from weightloom.core.files.containers.gguf.tokenizers import TOKENIZERS

SIZES = {"vocab_size": 64, "hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
T5 = {"vocab_size": 64, "d_model": 96, "d_ff": 256, "num_layers": 3, "d_kv": 16, "num_heads": 4}
NETWORKS = {
    "llama": ("LlamaForCausalLM", SIZES),
    "qwen2": ("Qwen2ForCausalLM", SIZES),
    "qwen3": ("Qwen3ForCausalLM", SIZES),
    "gemma3": ("Gemma3ForCausalLM", SIZES),
    "t5encoder": ("UMT5EncoderModel", T5),
    "t5": ("T5ForConditionalGeneration", T5),
}


def weights(architecture):
    name, sizes = NETWORKS[architecture]
    torch.manual_seed(0)
    network = getattr(transformers, name)
    tensors = dict(network(network.config_class(**sizes)).named_parameters())
    return {key: torch.randn(it.shape).bfloat16().float() / 8 for key, it in tensors.items()}


def as_llama_cpp(path, architecture, tensors, **entries):
    names = gguf.get_tensor_name_map(next(it for it, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 3)
    stored = {}
    for key, tensor in tensors.items():
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            tensor = tensor.view(-1, 2, 8, 96).transpose(1, 2).reshape(tensor.shape)
        if architecture == "gemma3" and key.endswith("norm.weight"):
            tensor = tensor + 1
        is_matrix = tensor.ndim == 2 and "relative" not in key
        stored[names.get_name(key, (".weight", ".bias"))] = packed("Q8_0", tensor) if is_matrix else tensor
    sizes = {"block_count": 3, "attention.head_count": 4, "attention.head_count_kv": 2}
    return write_gguf(
        path, stored, architecture, {f"{architecture}.{name}": it for name, it in sizes.items()} | entries
    )


@pytest.mark.parametrize("architecture", NETWORKS)
def test_it_opens_as_the_model_that_it_was_made_from_and_goes_back_as_it_came(architecture, tmp_path):
    tensors, tokens = weights(architecture), {"tokenizer.ggml.tokens": ["a", "é"], "tokenizer.ggml.model": "gpt2"}
    path = as_llama_cpp(tmp_path / "a.gguf", architecture, tensors, **tokens)
    model = core.load(path)
    assert model.anatomy.components[0].kind == "text" and not model.metadata
    torch.testing.assert_close(real_values(model), tensors, atol=0.003, rtol=0)

    saved = core.save(model, tmp_path / "b.gguf").path
    assert stored_in(saved) == stored_in(path) and entries_of(saved).items() >= entries_of(path).items()
    pruned = core.prune(model, "0,2", "encoder.block" if "t5" in architecture else "")
    assert entries_of(core.save(pruned, tmp_path / "c.gguf").path)[f"{architecture}.block_count"] == 2


def test_an_edit_is_rearranged_again_and_rows_stay_whole_blocks(tmp_path):
    tensors = weights("llama")
    other = {key: it.flip(0) for key, it in tensors.items()}
    merged = core.merge([core.load(as_llama_cpp(tmp_path / "a.gguf", "llama", tensors)), lazy(other)])
    saved = core.save(core.quantize(merged, "Q6_K"), tmp_path / "b.gguf").path
    mean = {key: (it + other[key]) / 2 for key, it in tensors.items()}
    torch.testing.assert_close(
        values_in(saved), values_in(as_llama_cpp(tmp_path / "c.gguf", "llama", mean)), atol=0.012, rtol=0
    )
    assert [stored_in(saved)[f"blk.0.{name}.weight"][:2] for name in ("attn_q", "ffn_down")] == [
        ("Q8_0", [64, 96]),
        ("Q6_K", [96, 256]),
    ]


def test_heads_that_cannot_be_are_refused(tmp_path):
    with refused("a.gguf", "heads"):
        core.load(as_llama_cpp(tmp_path / "a.gguf", "llama", weights("llama"), **{"llama.attention.head_count": 5}))


def test_our_own_names_stay_under_an_architecture_that_reorders_nothing(tmp_path):
    tensors = weights("llama")
    saved = core.save(lazy(tensors), tmp_path / "a.gguf").path
    assert entries_of(saved)["general.architecture"] == "qwen3"
    assert_same(values_in(saved), tensors)
    assert_same(core.load(saved), tensors)


def tokenizer_from(name, tmp_path, **entries):
    entries = {f"tokenizer.ggml.{name}": value for name, value in entries.items()}
    return TOKENIZERS[name](read(SourceFile.at(write_gguf(tmp_path / "a.gguf", {}, entries=entries))).metadata)


def test_a_sentencepiece_tokenizer_is_had_back(tmp_path):
    real = sentencepiece.SentencePieceProcessor(str(downloaded("google-t5/t5-small") / "spiece.model"))
    ids = range(real.vocab_size())
    ours = tokenizer_from(
        "spiece_model",
        tmp_path,
        model="t5",
        tokens=[real.id_to_piece(it) for it in ids],
        scores=[real.get_score(it) for it in ids],
        token_type=[2 if real.is_unknown(it) else 3 if real.is_control(it) else 1 for it in ids],
        eos_token_id=real.eos_id(),
        add_space_prefix=True,
        remove_extra_whitespaces=True,
    )
    text, rebuilt = (
        "  A weaver's loom,   größer als 1,000 ans — ☃ ",
        sentencepiece.SentencePieceProcessor(model_proto=ours),
    )
    assert rebuilt.encode(text, add_eos=True) == real.encode(text, add_eos=True)


def test_so_is_mistrals(tmp_path):
    words = [bytes([byte]) for byte in range(256)] + [" größer".encode()]
    spelled = ["".join(bytes_to_unicode()[byte] for byte in word) for word in words]
    data = tokenizer_from("tekken_model", tmp_path, model="gpt2", tokens=["<s>", *spelled], token_type=[3] + [1] * 257)
    found = json.loads(data)
    assert [base64.b64decode(it["token_bytes"]) for it in found["vocab"]] == words
    assert found["special_tokens"] == [{"rank": 0, "token_str": "<s>"}]
    assert found["config"] == {"default_vocab_size": 258, "default_num_special_tokens": 1}


def test_what_llama_cpp_needs_survives_a_cast_and_a_prune(tmp_path):
    model = core.load(as_llama_cpp(tmp_path / "a.gguf", "llama", weights("llama"), **{"general.file_type": 15}))
    wide = core.cast(model, "fp16", dequantize=True)
    assert {len(it[1]): it[0] for it in stored_in(core.save(wide, tmp_path / "b.gguf").path).values()} == {
        1: "F32",
        2: "F16",
    }
    assert entries_of(core.save(core.prune(model, "0-1"), tmp_path / "c.gguf").path)["general.file_type"] == 15
    again = core.save(core.quantize(wide, "Q4_K_M"), tmp_path / "d.gguf").path
    assert entries_of(again)["general.file_type"] == 15 and stored_in(again)["token_embd.weight"][0] == "Q8_0"
    with refused("cannot be edited"):
        core.edit_metadata(model, {"llama.block_count": "9"})


def test_save_says_whom_a_file_is_not_for(tmp_path):
    theirs = core.load(as_llama_cpp(tmp_path / "a.gguf", "qwen2", weights("qwen2")))
    assert "not every ComfyUI-GGUF" in str(core.save(theirs, tmp_path / "b.gguf").report)
    assert "not for llama.cpp" in str(
        core.save(core.merge([lazy(weights("qwen2")), theirs]), tmp_path / "c.gguf").report
    )


def test_a_tokenizer_that_the_loader_would_not_rebuild_stays_among_the_weights(tmp_path):
    model = core.load(
        as_llama_cpp(tmp_path / "a.gguf", "t5encoder", weights("t5encoder"), **{"tokenizer.ggml.tokens": ["a"]})
    )
    whole = core.combine(model, lazy({"spiece_model": torch.tensor([200, 1], dtype=torch.uint8)}), "add_keys")
    assert stored_in(core.save(whole, tmp_path / "b.gguf").path)["spiece_model"][2] == bytes([200, 1])
