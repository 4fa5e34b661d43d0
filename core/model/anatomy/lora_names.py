"""Parses a LoRA's keys into modules and parts, without needing its model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..prefixes import trainer_prefix, without_wrappers

_PART = re.compile(
    r"""(?P<up> (\.lora_|[._]lora\.|(?<=_lora[12])\.|\.lora_linear_layer\.)up\.weight
          | \.lora_B(\.default)?(\.weight)? )$
      | (?P<down> (\.lora_|[._]lora\.|(?<=_lora[12])\.|\.lora_linear_layer\.)down\.weight
          | \.lora_A(\.default)?(\.weight)? )$
      | (?P<mid> \.lora_mid\.weight )$
      | (?P<magnitude> \.lora_magnitude_vector(\.default)?(\.weight)? | \.magnitude )$
      | (?P<diff> \.(diff|w_norm) )$
      | (?P<bias> \.(diff_b|b_norm|lora_B(\.default)?\.bias) )$
      | (?P<set_bias> \.bias\.set_weight )$
      | (?P<oft_R> \.oft_R(\.default)?\.weight )$
      | \.(?P<peft> lora_E | lora_embedding_[AB] | ia3_l )(\.default)?$
      | (?P<set_weight> \.set_weight | (?<=_norm)\.scale )$
      | \.(?P<glora> [ab][12] )\.weight$
      | \.(?P<named> alpha | dora_scale | reshape_weight | oft_blocks | rescale | on_input
          | hada_(w[12]_[ab]|t[12]) | lokr_(w[12](_[ab])?|t2) )$""",
    re.VERBOSE,
)
# Keys that name only a layer's own tensor. PEFT saves the layers that it trained whole so, and LyCORIS its IA3.
_PEFT_WHOLE = re.compile(r"(base_model\.model\..*?)(?:\.base_layer)?\.(weight|bias)", re.DOTALL)
_LYCORIS_IA3 = re.compile(r"((?:lora|lycoris)_[^.]*)\.weight")
_BLOCK = re.compile(r"(?:blocks?|layers|refiner)_([0-9]{1,4})_")


@dataclass(frozen=True)
class ModuleName:
    spelled: str  # as the LoRA has it
    canonical: str  # without the trainer's prefix, and with `_` for every dot, since kohya's names have lost theirs
    text_encoder: int | None  # its number, from 1; None for the main model

    @classmethod
    def of(cls, spelled: str) -> "ModuleName":
        length, text_encoder = trainer_prefix(spelled)
        return cls(spelled, spelled[length:].replace(".", "_"), text_encoder)

    @property
    def prefix(self) -> str:
        return self.spelled[: len(self.spelled) - len(self.canonical)]

    @property
    def layer(self) -> str:
        """The canonical name without the wrappers and attention processors that only some trainers include."""
        name = re.sub(r"_processor_to_out$", "_to_out_0", self.canonical).replace("_processor_", "_")
        return without_wrappers(name, "_")

    @property
    def encoder(self) -> int | None:
        """The text encoder's number in kohya's order: CLIP-L, CLIP-G, T5."""
        if self.text_encoder is None:
            return None
        if self.layer.startswith("encoder_block_"):
            return 3
        return 2 if ".clip_g." in self.prefix else self.text_encoder

    @property
    def block_numbers(self) -> dict[str, slice]:
        """The position of the block number in `spelled`, for each stack around the module, outermost first."""
        start = len(self.prefix)
        scope = "text_" if self.text_encoder is not None and not self.canonical.startswith("text_") else ""
        return {
            scope + self.canonical[: match.start(1) - 1]: slice(start + match.start(1), start + match.end(1))
            for match in _BLOCK.finditer(self.canonical)
        }


def split_part(key: str) -> tuple[str, str] | None:
    """Split a key into its module and the name of the adapter's part that it holds."""
    if match := _PART.search(key):
        return key[: match.start()], match["named"] or match["glora"] or match["peft"] or match.lastgroup or ""
    if match := _PEFT_WHOLE.fullmatch(key):
        return match[1], f"set_{match[2]}"
    return (match[1], "weight") if (match := _LYCORIS_IA3.fullmatch(key)) else None


def lora_alphas(keys: Collection[str]) -> set[str]:
    """The `alpha` keys that scale an adapter. A model's own `alpha`, such as a gate, has no factors beside it."""
    alphas = {key for key in keys if key.endswith(".alpha")}
    parts = (split_part(key) for key in keys if key not in alphas) if alphas else ()
    return alphas.intersection(f"{found[0]}.alpha" for found in parts if found)


def lora_stacks(names: Iterable[str]) -> dict[str, dict[str, slice]]:
    """For each stack, where the block number stands in each of its keys or modules."""
    stacks: dict[str, dict[str, slice]] = defaultdict(dict)
    for name in names:
        for stack, place in ModuleName.of(name).block_numbers.items():
            stacks[stack][name] = place
    return dict(sorted(stacks.items()))


def with_number(name: str, place: slice, block: int) -> str:
    return f"{name[: place.start]}{block}{name[place.stop :]}"


def with_dotted_numbers(key: str) -> str:
    """Put dots around block numbers: `lora_unet_blocks_3_attn_qkv.alpha` becomes `blocks.3.attn_qkv.alpha`."""
    return re.sub(r"(?<=[._])([0-9]+)_", r"\1.", re.sub(r"_(?=[0-9]+[._])", ".", key[trainer_prefix(key)[0] :]))
