"""Text encoders under llama.cpp's names, which the `gguf` package gives them."""

import base64
import io
import json
import struct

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
from weightloom.core.files.containers.gguf.entries import text as text_entry
from weightloom.core.files.containers.gguf.reader import read
from weightloom.core.files.containers.gguf.tokenizers import TOKENIZERS
from weightloom.core.files.load import files_of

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


def test_gemma_gets_its_tokenizer_and_all_its_rows_and_goes_back_as_it_came(tmp_path):
    """The tokenizer is trained with Gemma's settings, and listed as llama.cpp's converter lists added tokens."""
    added, file = ["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "<b>"], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the weaver weaves a larger web than the other weavers ever wove"] * 9),
        model_writer=file,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        user_defined_symbols=added,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        bos_piece="<bos>",
        eos_piece="<eos>",
        minloglevel=2,
    )
    real = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    listed = [(real.id_to_piece(it), real.get_score(it), 6 if real.is_byte(it) else 1) for it in range(310)]
    listed[:11] = [(text.replace("▁", " "), -1000.0, 3 if at < 6 else 4) for at, (text, _, _) in enumerate(listed[:11])]
    listed += [(f"[PAD{it}]", -10000.0, 5) for it in range(310, 262145)]
    columns = zip(("tokens", "scores", "token_type"), zip(*listed, strict=True), strict=True)
    entries = {f"tokenizer.ggml.{name}": typed_list(column) for name, column in columns}
    words = torch.randn(262145, 32)
    tensors = {"token_embd.weight": packed("Q8_0", words), "blk.0.post_ffw_norm.weight": torch.ones(32)}
    bare = core.load(write_gguf(tmp_path / "bare.gguf", tensors, "gemma3", {"tokenizer.ggml.model": "llama"}))
    header = {**bare.provenance.typed_metadata, **entries}
    path = core.save(bare.with_provenance(typed_metadata=header), tmp_path / "a.gguf").path

    model = core.load(path)
    assert read(SourceFile.at(path)).tensors["token_embd.weight"].shape == (262145, 32)
    found = real_values(model)
    assert found["model.embed_tokens.weight"].shape == (262208, 32) and not model.report.warnings
    torch.testing.assert_close(
        found["model.embed_tokens.weight"], torch.cat([words, torch.zeros(63, 32)]), atol=0.03, rtol=0
    )
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=found["spiece_model"].numpy().tobytes())
    text = "<start_of_turn>the weaver  wove    a <b>größer web ☃\n\n\n [PAD400] <bos><end_of_turn> "
    assert rebuilt.encode(text, add_bos=True) == real.encode(text, add_bos=True)
    assert core.save(model, tmp_path / "b.gguf", dry_run=True).nbytes == path.stat().st_size


def typed_list(column):
    """A list as a header holds it. The `gguf` package takes many seconds over one of this length."""
    if isinstance(column[0], str):
        return struct.pack("<IIQ", 9, 8, len(column)) + b"".join(map(text_entry, column))
    kind, form = (6, "f") if isinstance(column[0], float) else (5, "i")
    return struct.pack(f"<IIQ{len(column)}{form}", 9, kind, len(column), *column)


def vision(**changes):
    shapes = {"mm.2.weight": (96, 8), "v.patch_embd.weight": (8, 3, 2, 2), "v.patch_embd.weight.1": (8, 3, 2, 2)}
    shapes |= {f"v.blk.{block}.attn_{it}.weight": (8, 8) for it in "qkv" for block in range(5)}
    return {key: torch.randn(shape) for key, shape in (shapes | changes).items() if shape}


def test_an_mmproj_is_found_by_name_and_counts_as_a_source(tmp_path):
    path = as_llama_cpp(tmp_path / "Qwen-VL-UD-Q4_K_XL.gguf", "qwen2vl", weights("qwen2"))
    for stranger in ("mmproj-F16.gguf", "below/Qwen-VL-mmproj.gguf"):
        write_gguf(tmp_path / stranger, vision(), "clip")
    assert "as Qwen-VL-mmproj.gguf" in str(core.load(path).report)
    write_gguf(tmp_path / "mmproj-qwen-vl-finetune-f16.gguf", vision(), "clip")
    own = write_gguf(tmp_path / "mmproj-qwen-vl-f16.gguf", vision(), "clip")
    model = core.load(path)
    assert {it.path for it in model.provenance.sources} == {it.path for it in files_of(path)} == {path, own}
    assert model.tensors["visual.blocks.4.attn.qkv.weight"].shape == (24, 8)

    saved = core.save(model, tmp_path / "Qwen-VL-Q8_0.gguf")
    assert "needs no mmproj" in str(saved.report) and entries_of(saved.path)["qwen2vl.block_count"] == 3
    assert_same(real_values(core.load(saved.path)), real_values(model))


def test_early_names_of_the_feed_forward_and_gemmas_norm_are_put_right(tmp_path):
    path = as_llama_cpp(tmp_path / "a.gguf", "gemma3", weights("gemma3"))
    stored = {"mm.input_projection.weight": torch.ones(8, 96), "mm.soft_emb_norm.weight": torch.full((8,), 1.5)}
    stored |= {"v.blk.0.ffn_down.weight": torch.ones(32, 8), "v.post_ln.weight": torch.ones(8)}
    write_gguf(tmp_path / "a-mmproj.gguf", stored, "clip")
    model = core.load(path)
    for found in map(real_values, (model, core.load(core.save(model, tmp_path / "out" / "b.gguf").path))):
        assert found["vision_model.encoder.layers.0.mlp.fc1.weight"].shape == (32, 8)
        assert found["multi_modal_projector.mm_soft_emb_norm.weight"][0] == 0.5
        assert found["vision_model.post_layernorm.weight"][0] == 1


@pytest.mark.parametrize(
    "change", [{"mm.2.weight": (64, 8)}, {"v.blk.0.attn_k.weight": None}, {"v.patch_embd.weight": (3,)}, {"a.x": (1,)}]
)
def test_another_models_mmproj_is_refused(change, tmp_path):
    write_gguf(tmp_path / "a-mmproj.gguf", vision(**change), "clip")
    with refused("a-mmproj.gguf", "one release"):
        core.load(as_llama_cpp(tmp_path / "a.gguf", "qwen2vl", weights("qwen2")))


def test_mistrals_tokenizer_is_had_back(tmp_path):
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
