"""A list of LoRAs as people type or paste it: `name = 0.8` on each line, or a prompt's `<lora:name:0.8>`."""

import re
from dataclasses import dataclass

from ..core import WeightloomError
from ..core.basics.wording import some, suggestion
from ..core.files.listing import is_weights
from ..core.ratios.rules import LIMIT
from . import catalogue

MOST_LORAS = 64
_LONGEST_LINE = 4000
_IN_A_PROMPT = re.compile(r"<(?:lora|lyco):([^:<>]+)(?::([^<>]*))?>", re.IGNORECASE)
_WITH_STRENGTH = re.compile(r"(.+)[=:\uff1a\uff1d]([^=:\uff1a\uff1d]*)")


@dataclass(frozen=True)
class ListedLora:
    typed: str
    typed_strength: str

    @property
    def strength(self) -> float:
        text = self.typed_strength.replace("\u2212", "-").replace(",", ".")
        if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9])?", text) or abs(float(text)) > LIMIT:
            raise WeightloomError(
                f"In `more_loras`, {self.typed[:100]} has the strength `{text[:40]}`. Write one number from -{LIMIT} "
                f"to {LIMIT}, as in `name = 0.8`."
            )
        return float(text)


def read_list(text: str) -> list[ListedLora]:
    found: list[ListedLora] = []
    for line in (it.strip().rstrip(",;") for it in text.replace("\ufeff", "").splitlines()):
        if len(line) > _LONGEST_LINE or len(found) > MOST_LORAS:
            raise WeightloomError(f"`more_loras` is too long. List at most {MOST_LORAS} LoRAs, one a line.")
        if line.startswith("#") or not line:
            continue
        pair = None if is_weights(line) else _WITH_STRENGTH.fullmatch(line)
        entries = _IN_A_PROMPT.findall(line) or [pair.groups() if pair else (line, "")]
        if "=" in (_IN_A_PROMPT.sub("", line) if _IN_A_PROMPT.search(line) else pair[1] if pair else ""):
            raise WeightloomError(
                f"In `more_loras`, `{line[:100]}` has several LoRAs. Write each on a line of its own."
            )
        found += [ListedLora(name.strip().strip('"'), strength.strip() or "1") for name, strength in entries]
    return found


def listed_name(typed: str) -> str:
    """The name in Load's list. Its folders and its extension may be left out, if only one LoRA then fits."""
    names, wanted = catalogue.model_names(), typed.replace("\\", "/")
    if wanted in names or wanted in catalogue.aliases():
        return wanted
    loras = [it for it in names if it.startswith("loras/")]
    ending = f"/{wanted}".casefold()
    found = [it for it in loras if any(f"/{name}".casefold().endswith(ending) for name in (it, it.rpartition(".")[0]))]
    found = [it for it in found if it == f"loras/{wanted}"] or found
    if len(found) > 1:
        raise WeightloomError(f"In `more_loras`, `{typed[:200]}` could be {some(found)}. Write the whole name.")
    if not found:
        stems = (it.removeprefix("loras/").rpartition(".")[0] for it in loras)
        hint = suggestion(wanted.removesuffix(".safetensors"), stems) or " Pick it from the list on the node."
        raise WeightloomError(f"`more_loras` has `{typed[:200]}`, and there is no such LoRA.{hint}")
    return found[0]


def state_of(text: str) -> str:
    """A text that changes with any of the list's files."""
    try:
        return " ".join(catalogue.state_of(listed_name(it.typed)) for it in read_list(text))
    except WeightloomError:
        return "broken"  # the run will say how
