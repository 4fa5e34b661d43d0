"""How sizes, shapes and lists are written for people."""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches
from heapq import nlargest
from itertools import islice

from .errors import WeightloomError

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i)?)?b", re.IGNORECASE)
_COMPARED_CHARACTERS, _COMPARED_NAMES, _CLOSELY_COMPARED_NAMES = 200, 5000, 20


def size_text(nbytes: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.2f} {unit}"
    return f"{nbytes:.0f} B"


def shape_text(shape: Sequence[int]) -> str:
    return str(list(shape))


def spread_text(values: Collection[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Collection[str], most: int = 3) -> str:
    shown = ", ".join(islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def ranges_text(numbers: Iterable[int]) -> str:
    """Write numbers as ranges: 0, 1, 2, 4 becomes `0-2,4`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" hint, or "". Close matching takes cubic time, so it sees only the most similar names."""
    name = name[:_COMPARED_CHARACTERS]
    matcher = SequenceMatcher(b=name)

    def shared_letters(other: str) -> float:
        matcher.set_seq1(other)
        return matcher.quick_ratio()

    short = (other for other in islice(known, _COMPARED_NAMES) if len(other) <= _COMPARED_CHARACTERS)
    near = get_close_matches(name, nlargest(_CLOSELY_COMPARED_NAMES, short, key=shared_letters))
    return f" Did you mean {' or '.join(near)}?" if near else ""


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise WeightloomError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def parse_size(text: str, what: str) -> int:
    """Parse `5GB` (decimal) or `500MiB` (binary) into bytes. A bare number or a comma is ambiguous, and refused."""
    match = _SIZE.fullmatch(text.strip())
    nbytes = match and float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if not nbytes or nbytes < 1:
        raise WeightloomError(f"{what} is {text!r}, which is no size. Write it like `5GB`, `1.5 GB` or `500MiB`.")
    return int(nbytes)
