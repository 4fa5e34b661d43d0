"""Which block type each layer gets, as in the files that people publish."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..format import Format
from .blocks import BLOCK_FORMATS, SHORTER

_VALUE = re.compile(r"(attn_v|to_v|\.v|attn\.w[12]v|_attn\.v_proj)\.weight$")
_FUSED = re.compile(r"(attn[._]qkv|attention\.qkv)\.weight$")
_DOWN = re.compile(
    r"""( ffn_down | down_proj | DenseReluDense\.wo | ffn\.2 | ff\.net\.2 | mlp\.layer2 | adaln_modulation_mlp\.2
        | (feed_forward|experts(\.\d+)?)\.w2 )\.weight$""",
    re.VERBOSE,
)
_WORDS = re.compile(r"(^|\.)(shared|embed_tokens|token_embd|lm_head)\.weight$|^output\.weight$")


@dataclass(frozen=True)
class Mix:
    """A rule that gives each layer a format."""

    name: str
    file_type: int  # llama.cpp's number for it
    value: str = ""  # the type of attention's v, where it is not the base type
    fused: str = ""  # of q, k and v in one layer
    down: str = ""  # of a feed-forward's last layer
    first_values: int = 0  # so many of the first v are Q5_K

    @property
    def base(self) -> Format:
        return BLOCK_FORMATS[self.name if self.name in BLOCK_FORMATS else self.name[:-2]]

    def assign(self, keys: Sequence[str]) -> dict[str, Format]:
        """The format of each layer. `keys` are in the order of their blocks."""
        base = self.base.name
        words = "Q8_0" if base == "Q8_0" else "Q6_K"
        roles = ((_VALUE, self.value), (_FUSED, self.fused), (_DOWN, self.down), (_WORDS, words))
        types = {key: next((name for role, name in roles if name and role.search(key)), base) for key in keys}
        types |= dict.fromkeys(list(filter(_VALUE.search, keys))[: self.first_values], "Q5_K")
        return {key: BLOCK_FORMATS[name] for key, name in types.items()}


MIXES = (
    Mix("Q8_0", 7),
    Mix("Q6_K", 18),
    Mix("Q5_K_M", 17, "Q6_K", "Q6_K", "Q6_K"),
    Mix("Q5_K_S", 16),
    Mix("Q4_K_M", 15, "Q6_K", "Q5_K", "Q6_K"),
    Mix("Q4_K_S", 14, down="Q5_K", first_values=4),
    Mix("Q3_K_M", 12, "Q4_K", "Q4_K", "Q4_K", first_values=2),
    Mix("Q3_K_S", 11),
    Mix("Q2_K", 10, "Q3_K"),
    Mix("Q3_K_L", 13, "Q5_K", "Q4_K", "Q5_K"),
    Mix("Q5_1", 9),
    Mix("Q5_0", 8, down="Q5_1"),
    Mix("Q4_1", 3),
    Mix("Q4_0", 2, down="Q4_1"),
)


def nearest_mix(types: Mapping[str, str]) -> Mix:
    """The mix that would give most of these layers their types."""

    def agreement(mix: Mix) -> tuple[int, int]:
        pairs = [(wanted.name, types[key]) for key, wanted in mix.assign(list(types)).items()]
        return sum(found in (it, SHORTER.get(it)) for it, found in pairs), sum(it == found for it, found in pairs)

    return max(MIXES, key=agreement)
