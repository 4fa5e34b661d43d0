"""A GGUF lists its tokenizer in its header. ComfyUI wants some of them among the weights, as files."""

import base64
import json
import struct
from collections.abc import Callable, Iterable
from typing import Any

from ..container import Metadata
from .entries import value_of

_UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 2, 3, 4, 6  # types of token
_GEMMA_SPECIALS = {"unknown": "<unk>", "bos": "<bos>", "eos": "<eos>", "padding": "<pad>"}
_SPECIAL_FIELDS = {"unknown": 45, "bos": 46, "eos": 47, "padding": 48}  # of SentencePiece's TrainerSpec


def _entry(entries: Metadata, name: str) -> Any:
    return value_of(entries, f"tokenizer.ggml.{name}")


def _columns(entries: Metadata, **kinds: type) -> list[tuple[Any, ...]]:
    """Zip the named lists of the header into a tuple for each token. Empty if one is missing or of another type."""
    lists = [_entry(entries, name) for name in kinds]
    if all(isinstance(it, list) and it and type(it[0]) is kind for it, kind in zip(lists, kinds.values(), strict=True)):
        return list(zip(*lists, strict=False))
    return []


def _sentencepiece(entries: Metadata) -> bytes:
    """Rebuild the SentencePiece file of a T5 or a Gemma."""
    tokens, model = _columns(entries, tokens=str, scores=float, token_type=int), _entry(entries, "model")
    if not tokens or model not in ("t5", "llama"):
        return b""
    return _unigram(tokens, entries) if model == "t5" else _gemma(tokens)


def _pieces(tokens: Iterable[tuple[Any, ...]]) -> bytes:
    return b"".join(
        _field(1, _field(1, text.encode()) + struct.pack("<Bf", 2 << 3 | 5, _within_fp32(score)) + _field(3, kind & 7))
        for text, score, kind in tokens
    )


def _byte_fallback(tokens: list[tuple[Any, ...]]) -> bytes:
    return _field(35, any(kind == _BYTE for _, _, kind in tokens))


def _gemma(tokens: list[tuple[Any, ...]]) -> bytes:
    """Gemma's is a BPE that changes no text. llama.cpp has changed its added tokens, which is undone here."""

    def restored(text: str, score: float, kind: int) -> tuple[str, float, int]:
        if text == _GEMMA_SPECIALS["unknown"]:
            kind = _UNKNOWN
        elif kind == _CONTROL and text not in _GEMMA_SPECIALS.values():  # a prompt may spell `<start_of_turn>`
            kind = _USER_DEFINED
        return text.replace(" ", "\u2581"), score, kind

    trainer = _field(3, 2) + _byte_fallback(tokens)  # model type 2 is BPE
    trainer += b"".join(_field(_SPECIAL_FIELDS[name], text.encode()) for name, text in _GEMMA_SPECIALS.items())
    normalizer = _field(3, False) + _field(4, False)  # it adds no space in front, and removes none
    return _pieces(restored(*it) for it in tokens) + _field(2, trainer) + _field(3, normalizer)


def _unigram(tokens: list[tuple[Any, ...]], entries: Metadata) -> bytes:
    trainer = _byte_fallback(tokens)
    for name, number in _SPECIAL_FIELDS.items():
        if type(index := _entry(entries, f"{name}_token_id")) is int and 0 <= index < len(tokens):
            trainer += _field(number, tokens[index][0].encode())
    folding = _entry(entries, "precompiled_charsmap")
    normalizer = _field(2, bytes(it & 255 for it in folding if type(it) is int)) if isinstance(folding, list) else b""
    for name, number in (("add_space_prefix", 3), ("remove_extra_whitespaces", 4)):
        normalizer += _field(number, _entry(entries, name) is not False)
    return _pieces(tokens) + _field(2, trainer) + _field(3, normalizer)


def _within_fp32(number: float) -> float:
    return max(-1e38, min(number, 1e38))


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _tekken(entries: Metadata) -> bytes:
    """Rebuild Mistral's tokenizer JSON. The header spells each byte as a visible character, as GPT-2 did."""
    tokens = _columns(entries, tokens=str, token_type=int)
    if _entry(entries, "model") != "gpt2" or not tokens:
        return b""
    hidden = [*range(33), *range(127, 161), 173]
    as_bytes = {256 + position: byte for position, byte in enumerate(hidden)}
    special = [{"rank": rank, "token_str": text} for rank, (text, kind) in enumerate(tokens) if kind == _CONTROL]
    words = (text.translate(as_bytes).encode("latin-1", "replace") for text, kind in tokens if kind != _CONTROL)
    vocabulary = [{"rank": rank, "token_bytes": base64.b64encode(it).decode()} for rank, it in enumerate(words)]
    config = {"default_vocab_size": len(tokens), "default_num_special_tokens": len(special)}
    return json.dumps({"config": config, "vocab": vocabulary, "special_tokens": special}).encode()


TOKENIZERS: dict[str, Callable[[Metadata], bytes]] = {"spiece_model": _sentencepiece, "tekken_model": _tekken}
