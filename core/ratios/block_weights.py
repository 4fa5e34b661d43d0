from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted
from ..model.lora_outline import Outline, outline_of
from ..model.nicknames import is_for_text
from ..model.selector import select_keys
from ..model.state_dict import StateDict
from .curves import sample_curve
from .pasted_lists import Slots, conventions, note_convention, trunk_slots
from .rules import Rule, line_error, parse_rules

KeySelector = Callable[[str], list[str]]


class BlockWeights:
    """`selector = value` rules, of which the last that matches wins. They fit whatever model they are used on."""

    def __init__(self, rules: str = "", default: float = 0.5) -> None:
        self.rules = parse_rules(rules)
        self.default = default

    def resolve(self, state_dict: StateDict, report: Report | None = None) -> dict[str, float]:
        if not state_dict.anatomy.of_kind("lora"):
            return self._values(state_dict, partial(select_keys, state_dict), report)
        outline = outline_of(state_dict)
        values = self.on_outline(state_dict, outline, report)
        return {key: values[name] for name, key in outline.lora_keys.items()}

    def on_outline(self, lora: StateDict, outline: Outline, report: Report | None = None) -> dict[str, float]:
        """Resolve a LoRA's weights. Selectors try the base's names first, so that curves span all its blocks."""

        def select(selector: str) -> list[str]:
            with suppress(WeightloomError):
                return select_keys(outline, selector)
            chosen = set(select_keys(lora, selector))
            return [name for name, key in outline.lora_keys.items() if key in chosen]

        return self._values(outline, select, report)

    def _values(self, state_dict: StateDict, select: KeySelector, report: Report | None) -> dict[str, float]:
        values = dict.fromkeys(state_dict.tensors, self.default)
        for rule in self.rules:
            try:
                for keys, value in _assignments(rule, state_dict, select, report or Report()):
                    values |= dict.fromkeys(keys, value)
            except WeightloomError as error:
                raise line_error(rule.line, str(error)) from None
        return values

    def __repr__(self) -> str:
        return f"<BlockWeights: {counted(len(self.rules), 'rule')}>"


def _assignments(
    rule: Rule, state_dict: StateDict, select: KeySelector, report: Report
) -> Iterator[tuple[Sequence[str], float]]:
    value = rule.value
    if is_for_text(rule.selector or "") and not state_dict.anatomy.of_kind("text"):
        report.add("BASE", f"{state_dict.name} has no text encoder, so that rule does nothing")
        return
    if isinstance(value, float | int):
        yield select(rule.selector or ""), value
        return
    chains = [trunk_slots(state_dict)] if rule.selector is None else _chains(state_dict, set(select(rule.selector)))
    if not any(chains):
        raise WeightloomError(f"a curve or list needs blocks, and it covers none of {state_dict.name}. Give a number.")
    for slots in chains:
        if callable(value):
            yield from zip(slots, sample_curve(value, len(slots)), strict=True)
            continue
        known = conventions(state_dict) if rule.selector is None else {len(slots): ("one a selected block", slots)}
        if len(value) not in known:
            lengths = "; ".join(f"{length} ({name})" for length, (name, _) in sorted(known.items()))
            raise WeightloomError(
                f"the list has {counted(len(value), 'number')}, and {state_dict.name} takes {lengths}."
            )
        note_convention(report, len(value), known[len(value)][0])
        yield from zip(known[len(value)][1], value, strict=True)


def _chains(state_dict: StateDict, selected: set[str]) -> list[Slots]:
    """The selected blocks in order. Each component and each side branch is a chain of its own."""
    anatomy = state_dict.anatomy
    chains: dict[object, Slots] = defaultdict(list)
    for block in anatomy.blocks:
        if keys := [key for key in block.keys if key in selected]:
            chains[block.stack.component if block.is_in_trunk else block.stack].append(keys)
    if sum(map(len, chains.values())) == 1:  # within one block, a curve runs along the stack inside it
        for stack in reversed(anatomy.stacks):
            inner: Slots = [
                keys for block in stack.blocks.values() if (keys := [key for key in block if key in selected])
            ]
            if len(inner) > 1 and sum(map(len, inner)) == len(selected):
                return [inner]
    return list(chains.values())
