"""Reading the text of Block Weights. A line is understood or stops the run; none is skipped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..basics import limits
from ..basics.errors import WeightloomError
from ..basics.wording import suggestion
from .curves import PRESETS, Curve, ramp

LIMIT = 10
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?%?")
_TYPED = str.maketrans({"\u2212": "-", "\uff0c": ",", "\uff1b": ";", "\uff1d": "=", "\u2192": "->", "\ufeff": ""})
_STARTS_A_NUMBER = re.compile(r"[\[(\"']*\s*[-+]?\.?[0-9]|[\])\"']+$")


@dataclass(frozen=True)
class Rule:
    line: int
    selector: str | None  # None for a bare value: a number covers everything, a list or curve the main blocks
    value: float | Curve | tuple[float, ...]


@dataclass
class _Statement:
    line: int
    selector: str | None
    value_lines: list[str]

    def continues_with(self, line: str) -> bool:
        """True if the line continues this statement's value, as a pasted list of several lines does."""
        first, last = self.value_lines[0], self.value_lines[-1]
        is_lone_number = len(self.value_lines) == 1 and _NUMBER.fullmatch(first)
        if is_lone_number and re.search(r"[,;\s\[(]", line):
            return False  # a lone number above a list is for all that the list leaves out
        is_bare_list = self.selector is None and (len(self.value_lines) > 1 or _STARTS_A_NUMBER.match(first))
        return bool((is_bare_list or last.endswith((",", "["))) and _STARTS_A_NUMBER.match(line))

    def rule(self) -> Rule:
        return Rule(self.line, self.selector, _value(self.line, "\n".join(self.value_lines)))


def parse_rules(text: str) -> list[Rule]:
    limits.enforce(len(text), limits.RULE_CHARACTERS, "characters", "`rules`")
    statements: list[_Statement] = []
    for number, raw in enumerate(text.translate(_TYPED).splitlines(), 1):
        line = re.split("#|//", raw)[0].strip()
        if "=" in line:
            statements += _assignments(number, line)
        elif statements and line and statements[-1].continues_with(line):
            statements[-1].value_lines.append(line)
        elif line:
            statements.append(_Statement(number, None, [line]))
    limits.enforce(len(statements), limits.SELECTOR_TERMS, "rules", "`rules`")
    terms = sum(len((it.selector or "").replace(",", " ").split()) for it in statements)
    limits.enforce(terms, limits.RULE_TERMS, "terms", "`rules`")
    return [statement.rule() for statement in statements]


def line_error(line: int, problem: str) -> WeightloomError:
    return WeightloomError(f"Line {line} of `rules`: {problem}")


def _assignments(number: int, line: str) -> Iterator[_Statement]:
    """Split a line such as `a = 1; b = 2` into its statements."""
    selector, *middles, last = line.split("=")
    pairs = []
    for middle in middles:
        value, *rest = re.split(r"[,;\t]", middle.strip(), maxsplit=1)
        if not rest or _STARTS_A_NUMBER.match(rest[0].strip()):
            raise line_error(number, f"it is unclear where one rule ends in `{line}`. Write each on a line of its own.")
        pairs.append((selector, value))
        selector = rest[0]
    pairs.append((selector, last))
    for selector, value in pairs:
        if not selector.strip():
            raise line_error(number, "nothing stands before `=`. Write `*` for every tensor.")
        yield _Statement(number, selector.strip(), [value.strip()])


def _value(line: int, text: str) -> float | Curve | tuple[float, ...]:
    text = text.strip("[]()\"',; \t\n")
    name = text.upper().replace("-", "_")
    if name in PRESETS:
        return PRESETS[name]
    if "->" in text:
        return ramp([_number(line, point) for point in text.split("->")])
    groups = [group.strip(",") for group in re.split(r"[;\s]+", text) if group.strip(",")]
    with_commas = [group for group in groups if "," in group]
    if with_commas and all(re.fullmatch(r"[-+]?[0-9]+,[0-9]+%?", group) for group in with_commas):
        meant = with_commas[0].replace(",", ".")
        raise line_error(line, f"`{with_commas[0]}` could be {meant} or two numbers. Write {meant}, or add a space.")
    if re.search(r"[,;]\s*[,;]", text):
        raise line_error(line, "two separators have no number between them. Fill it in.")
    numbers = tuple(_number(line, item) for group in groups for item in group.split(","))
    if not numbers:
        raise line_error(line, "it has no value. Write it as `blocks.0-9 = 0.5`.")
    return numbers[0] if len(numbers) == 1 else numbers


def _number(line: int, text: str) -> float:
    text = text.strip()
    if not _NUMBER.fullmatch(text):
        raise line_error(
            line,
            f"`{text[:60]}` is no number or preset.{suggestion(text.upper(), PRESETS)} "
            "Write `selector = 0.5`, a ramp such as `selector = 0 -> 1`, a preset, or a list of numbers.",
        )
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if abs(value) > LIMIT:
        raise line_error(line, f"{text[:60]} is outside -{LIMIT} to {LIMIT}. For a percentage, write {text[:60]}%.")
    return value
