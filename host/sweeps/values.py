"""Reading one axis of a Sweep."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from itertools import chain

from ...core import WeightloomError
from ...core.basics.wording import suggestion
from ...core.files.listing import is_weights
from .. import catalogue

MOST_COMBINATIONS = 256
_MOST_CHARACTERS = 200_000
_DIVIDER = re.compile(r"^[ \t]*---+[ \t]*$", re.MULTILINE)
_TYPED = str.maketrans("\u2212\u2013\uff0c\uff1b\u00a0", "--,; ")  # read so in numbers, and left in text
_N = r"[-+]?(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?%?"
_ENDS = rf"(?:from )?(?P<first>{_N}) ?(?:to|->|\.\.\.?|-) ?(?P<last>{_N})"
_BY_COUNT = re.compile(
    rf"{_ENDS}(?: ?[\[(x] ?| in |,? (?=[0-9]+ [a-z]))(?P<count>[0-9]{{1,9}})(?: steps| values)? ?[\])]?", re.IGNORECASE
)
_BY_STEP = re.compile(rf"{_ENDS}(?: ?\((?=[-+])|,? (?:by|step|in steps of) )(?P<step>{_N})\)?", re.IGNORECASE)


@dataclass(frozen=True)
class Value:
    text: str
    pattern: str = field(default="", compare=False)  # that it was found by, if it is a model

    @property
    def typed(self) -> str | int | float | bool:
        """The value as a number or a bool if it reads as one, and otherwise as text."""
        text = _tidy(self.text)
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if not re.fullmatch(_N, text):
            return self.text
        return int(text) if text.lstrip("+-").isdigit() else float(_decimal(text))

    def given_to(self, kind: object) -> object:
        """The value as an input needs it. `kind` is ComfyUI's name for the input's type, or its choices."""
        typed = self.typed
        if isinstance(kind, list | tuple):
            spelled = (it for it in kind if str(it) == self.text)
            return next(chain(spelled, (it for it in kind if it == typed)), self.text)
        if kind == "INT" and isinstance(typed, float) and typed.is_integer():
            return int(typed)
        return self.text if kind == "STRING" else typed

    @property
    def alone(self) -> str:
        """What to type for this value and no other."""
        return self.text if re.fullmatch(r"[\w.+%-]+", self.text) else f"{self.text}\n---"


def read_axis(text: str, name: str) -> list[Value]:
    if len(text) > _MOST_CHARACTERS:
        raise WeightloomError(f"`{name}` has more than {_MOST_CHARACTERS:,} characters. Shorten it.")
    text = "\n".join(text.replace("\ufeff", "").splitlines())
    if _DIVIDER.search(text):
        parts = [Value(part.strip()) for part in _DIVIDER.split(text) if part.strip()]
        require_within_limit(len(parts))
        return parts
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    items = _on_one_line(lines[0], name) if len(lines) == 1 else [line.rstrip(",;\uff0c\uff1b ") for line in lines]
    values: list[Value] = []
    for item in items:
        values += [*map(Value, _range(item, name))] or _models(item, name) or [Value(item)]
        require_within_limit(len(values))
    return values


def require_within_limit(count: int) -> None:
    if count > MOST_COMBINATIONS:
        raise WeightloomError(
            f"That makes {count:,} or more results, and the limit is {MOST_COMBINATIONS}. Use fewer values."
        )


def _on_one_line(typed: str, name: str) -> list[str]:
    line = typed.translate(_TYPED)
    if re.search(r" (to|by|step) 0,[0-9]+( |$)", line):
        raise WeightloomError(f"In `{name}`, `{line[:80]}` has a decimal comma. Write 0.5, not 0,5.")
    if _BY_COUNT.fullmatch(_tidy(line)) or _BY_STEP.fullmatch(_tidy(line)):
        return [line]
    words = [word.strip(",") for word in re.split(r"[;\s]+", line.strip("[]()")) if word.strip(",")]
    if words and all(re.fullmatch(_N, part) for word in words for part in word.split(",")):
        pairs = [word for word in words if re.fullmatch(r"[-+]?[0-9]+,[0-9]+", word)]
        if (pairs and len(words) > 1) or (pairs := re.findall(r"(?<![0-9.])0,[0-9]+(?![0-9.])(?=,0,|$)", line)):
            meant = pairs[0].replace(",", ".")
            raise WeightloomError(
                f"In `{name}`, `{pairs[0]}` could be {meant} or two numbers. Write {meant}, or add a space."
            )
        return [part for word in words for part in word.split(",")]
    return [item for item in map(str.strip, re.split("[,;\uff0c\uff1b]", typed)) if item]


def _range(item: str, name: str) -> list[str]:
    """The numbers of a range such as `0 to 1 in 5`, with both ends exact. Empty if `item` is no range."""
    if match := _BY_COUNT.fullmatch(_tidy(item)):
        first, last, count = _decimal(match["first"]), _decimal(match["last"]), int(match["count"])
        step = (last - first) / max(count - 1, 1)
    elif match := _BY_STEP.fullmatch(_tidy(item)):
        first, last, step = map(_decimal, match.group("first", "last", "step"))
        step = step.copy_sign(last - first)
        count = int((last - first) / step) + 1 if step else 0
    else:
        return []
    if count < 1 or (count == 1 and first != last):
        raise WeightloomError(
            f"In `{name}`, `{item}` does not reach from one end to the other. Write it like `0 to 1 in 5`."
        )
    require_within_limit(count)
    numbers = [f"{first + number * step:f}" for number in range(count)]
    if match.re is _BY_COUNT and count > 1:  # its step may have no end of digits, so four of them are kept
        places = max(0, 3 - step.adjusted())
        numbers = [f"{first:f}", *(f"{Decimal(it):.{places}f}" for it in numbers[1:-1]), f"{last:f}"]
    return [it.rstrip("0").rstrip(".") if "." in it else it for it in numbers]


def _models(item: str, name: str) -> list[Value]:
    """The models that a folder or a glob matches. A glob with no slash or extension is a rule or `keys` instead."""
    glob = item.replace("\\", "/")
    glob += "*" if glob.endswith("/") else ""
    if "=" in glob or not re.search(r"[*?]", glob) or not ("/" in glob or is_weights(glob)):
        return []
    known = catalogue.model_names(profiles=glob.startswith(catalogue.PROFILES))
    found = [Value(it, glob) for it in known if matches(it, glob)]
    if not found:
        folders = dict.fromkeys(f"{it.rpartition('/')[0]}/*" for it in known)
        raise WeightloomError(f"In `{name}`, `{item}` matches no model in Load's list.{suggestion(glob, folders)}")
    return found


def matches(model: str, glob: str) -> bool:
    pattern = glob[:1000].replace("[", "[[]").casefold()
    return fnmatchcase(model.casefold(), pattern) or fnmatchcase(model.casefold(), f"*/{pattern}")


def _tidy(text: str) -> str:
    return " ".join(text.translate(_TYPED).split())


def _decimal(text: str) -> Decimal:
    return Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
