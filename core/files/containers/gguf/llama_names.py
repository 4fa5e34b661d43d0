"""Text encoders as llama.cpp stores them: under its own names, and with some weights rearranged."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ....basics.errors import WeightloomError
from ....model import rows
from ....model.dtypes import FP32
from ....model.state_dict import StateDict
from ....model.tensor import BlockTensor, LazyTensor, PlainTensor
from ....steps.functions import Chunked
from ....steps.sources import Zeros
from ..container import Metadata
from .entries import ARCHITECTURE, typed, value_of
from .tokenizers import TOKENIZERS

Tensors = Mapping[str, LazyTensor]


def in_blocks(theirs: str, ours: str, layers: Mapping[str, str]) -> dict[str, str]:
    return {f"{theirs}.N.{name}": f"{ours}.N.{layer}" for name, layer in layers.items()}


def _t5_half(theirs: str, ours: str, attentions: Mapping[str, str]) -> dict[str, str]:
    layers: dict[str, str] = {}
    for number, (name, attention) in enumerate(attentions.items()):
        layers |= {f"{name}_{it}": f"layer.{number}.{attention}.{it}" for it in "qkvo"}
        layers[f"{name}_rel_b"] = f"layer.{number}.{attention}.relative_attention_bias"
        layers[f"{name}_norm"] = f"layer.{number}.layer_norm"
    last = f"layer.{len(attentions)}"
    layers |= {f"ffn_{a}": f"{last}.DenseReluDense.{b}" for a, b in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo"))}
    layers["ffn_norm"] = f"{last}.layer_norm"
    return in_blocks(f"{theirs}.blk", f"{ours}.block", layers) | {f"{theirs}.output_norm": f"{ours}.final_layer_norm"}


# Modules, with N for the number of a block.
_T5 = {
    "token_embd": "shared",
    "output": "lm_head",
    **_t5_half("enc", "encoder", {"attn": "SelfAttention"}),
    **_t5_half("dec", "decoder", {"attn": "SelfAttention", "cross_attn": "EncDecAttention"}),
}
_LAYERS = {
    **{f"attn_{it}": f"self_attn.{it}_proj" for it in "qkv"},
    **{f"attn_{it}_norm": f"self_attn.{it}_norm" for it in "qk"},
    **{f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_LLAMA = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LLAMA |= in_blocks("blk", "model.layers", _LAYERS)
_GEMMA = _LLAMA | in_blocks("blk", "model.layers", _GEMMA_NORMS)
_TABLES = {
    **dict.fromkeys(("t5", "t5encoder"), _T5),
    **dict.fromkeys(("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3vl"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3"), _GEMMA),
}
_INTERLEAVED = ("llama", "mistral3")  # the two halves of each head of q and k, row by row
_TOKENIZER_IS_REBUILT = ((256384, 4096), (131072, 5120))  # by ComfyUI-GGUF, for embeddings of these shapes
_GEMMA3_ROWS = range(262144, 262208)  # llama.cpp may cut the embedding to its tokens, and ComfyUI wants all 262,208
_REBUILT = "the tokenizer in the header of "
_VISION = ("visual.", "model.visual.", "vision_model.", "multi_modal_projector.")
EMBEDDING = "model.embed_tokens.weight"
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")


def from_llama_cpp(tensors: Tensors, entries: Metadata, where: object) -> tuple[dict[str, LazyTensor], Metadata]:
    """Give llama.cpp's tensors ComfyUI's names and row order, and add the tokenizer if ComfyUI expects one."""
    architecture = str(value_of(entries, ARCHITECTURE))
    table = _TABLES.get(architecture, {})
    if not any("ffn_gate" in key for key in tensors):
        table = {name: ours.replace("wi_1", "wi") for name, ours in table.items()}
    named = renamed(tensors, table)
    if named.keys() == tensors.keys():
        return named, entries
    if len(named) < len(tensors):
        raise WeightloomError(f"{where} has a tensor under both llama.cpp's name and ComfyUI's. Use another release.")
    named = _rearranged(named, entries, where, is_saving=False)
    words = named.get(EMBEDDING)
    if architecture == "gemma3" and words and words.rows in _GEMMA3_ROWS and _has_plain_rows(words):
        named[EMBEDDING] = _with_zero_rows(words, _GEMMA3_ROWS.stop)
    name = StateDict(named).anatomy.components[0].family.tokenizer
    if name in TOKENIZERS and name not in named and (data := TOKENIZERS[name](entries)):
        named[name] = PlainTensor.of_bytes(data, f"{_REBUILT}{where}")
    return named, {f"{architecture}.block_count": typed(_depth(tensors)), **entries}


def to_llama_cpp(tensors: Tensors, state_dict: StateDict) -> Tensors:
    entries = state_dict.provenance.typed_metadata
    table = _TABLES.get(str(value_of(entries, ARCHITECTURE)))
    if not (state_dict.is_from_llama_cpp and table):
        return tensors
    if "tokenizer.ggml.tokens" in entries and any(it.shape in _TOKENIZER_IS_REBUILT for it in tensors.values()):
        tensors = {key: tensor for key, tensor in tensors.items() if key not in TOKENIZERS}
    if str(value_of(entries, ARCHITECTURE)).startswith("gemma"):
        tensors = _without_additions(tensors, entries)
    back = {spelling: name for name, ours in table.items() for spelling in (ours, ours.replace("wi_1", "wi"))}
    return renamed(_rearranged(tensors, entries, state_dict.name, is_saving=True), back)


def llama_cpp_entries(state_dict: StateDict) -> dict[str, bytes]:
    """The header's block counts, counted again since Prune may have changed them."""
    architecture = value_of(state_dict.provenance.typed_metadata, ARCHITECTURE)
    decoder = [key for key in state_dict.tensors if key.startswith("decoder.")]
    depths = {"block_count": _depth(state_dict.tensors.keys() - decoder), "decoder_block_count": _depth(decoder)}
    entries = {f"{architecture}.{name}": typed(depth) for name, depth in depths.items()}
    return {name: value for name, value in entries.items() if name in state_dict.provenance.typed_metadata}


def _without_additions(tensors: Tensors, entries: Metadata) -> Tensors:
    """Leave out the tokenizer that was rebuilt from Gemma's header, and the rows of its embedding that no token has."""
    result = {key: it for key, it in tensors.items() if not it.data_steps[""].origin.startswith(_REBUILT)}
    kinds = value_of(entries, "tokenizer.ggml.token_type")
    tokens = len(kinds) if isinstance(kinds, list) else 0
    if tokens in _GEMMA3_ROWS and EMBEDDING in result and result[EMBEDDING].rows > tokens:
        result[EMBEDDING] = rows.part(result[EMBEDDING], range(tokens))
    return result


def is_vision(key: str) -> bool:
    return key.startswith(_VISION)


def _depth(keys: Iterable[str]) -> int:
    return len({found[0] for key in keys if not is_vision(key) and (found := _NUMBER.search(key))})


def _has_plain_rows(tensor: LazyTensor) -> bool:
    return tensor.has_whole_rows if isinstance(tensor, BlockTensor) else isinstance(tensor, PlainTensor)


def _with_zero_rows(tensor: LazyTensor, count: int) -> LazyTensor:
    """Pad a matrix to `count` rows. Bytes of zero are values of zero in every type."""
    data = tensor.data_steps[""]
    zeros = Zeros(data.numel // tensor.rows * (count - tensor.rows), data.origin, data.dtype)
    padding = replace(tensor.map_data(lambda _: zeros), shape=(count - tensor.rows, *tensor.shape[1:]))
    return rows.joined([tensor, padding], data.origin)


def renamed(tensors: Tensors, table: Mapping[str, str]) -> dict[str, LazyTensor]:
    def name(key: str) -> str:
        module, _, leaf = key.rpartition(".")
        number = _NUMBER.search(module)
        new = table.get(_NUMBER.sub("N", module, count=1))
        return key if new is None else f"{new.replace('.N.', f'.{number[0]}.') if number else new}.{leaf}"

    return {name(key): tensor for key, tensor in tensors.items()}


def _rearranged(tensors: Tensors, entries: Metadata, where: object, is_saving: bool) -> dict[str, LazyTensor]:
    """Apply or undo llama.cpp's interleaving of q and k, and its offset on Gemma's norms. Keys are ComfyUI's."""
    result = dict(tensors)
    architecture = str(value_of(entries, ARCHITECTURE))
    heads = value_of(entries, f"{architecture}.attention.head_count")
    shared_heads = value_of(entries, f"{architecture}.attention.head_count_kv") or heads
    for key, tensor in tensors.items():
        if is_vision(key):
            continue
        if architecture in _INTERLEAVED and (layer := re.search(r"\.([qk])_proj\.", key)):
            count = (heads or 32) if layer[1] == "q" else (shared_heads or 8)  # as ComfyUI-GGUF has them
            if type(count) is not int or count < 1 or not tensor.numel or tensor.rows % (2 * count):
                raise WeightloomError(f"{where} gives a number of heads that {key} cannot have. Use another release.")
            result[key] = rows.deinterleaved(tensor, count, tensor.rows // count // 2 if is_saving else 2)
        elif architecture.startswith("gemma") and key.endswith("norm.weight"):  # stored plus 1
            result[key] = plus(tensor, 1 if is_saving else -1)
    return result


def plus(tensor: LazyTensor, number: int) -> PlainTensor:
    return PlainTensor(tensor.shape, FP32, Chunked(lambda it: it + number, [tensor.values], tensor.values.origin))
