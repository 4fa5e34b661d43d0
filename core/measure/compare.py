import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, some
from ..engine import Figure, Findings, Progress, Step, Workspace
from ..engine.bits import peak
from ..fusion import stream
from ..model.alignment import Alignment
from ..model.anatomy.blocks import layer_kind
from ..model.selector import select_weights
from ..model.state_dict import StateDict
from ..ops.loras.differences import as_differences

_WORST = 10


@dataclass
class Difference:
    """Sums that measure how far B is from A. Those of several tensors can be added."""

    a_squared: float = 0.0
    b_squared: float = 0.0
    error_squared: float = 0.0
    largest: float = 0.0

    @classmethod
    def of(cls, parts: Iterable["Difference"]) -> "Difference":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "Difference") -> None:
        self.a_squared += other.a_squared
        self.b_squared += other.b_squared
        self.error_squared += other.error_squared
        self.largest = max(self.largest, other.largest)

    @property
    def relative_error(self) -> float:
        """|A - B| / |A|, or 1 where only A is zero."""
        return math.sqrt(self.error_squared / self.a_squared) if self.a_squared else float(self.error_squared > 0)

    @property
    def cosine(self) -> float:
        a, b = math.sqrt(self.a_squared), math.sqrt(self.b_squared)
        return 1 - (self.error_squared - (a - b) ** 2) / (2 * a * b) if a and b else float(a == b)

    def __str__(self) -> str:
        return (
            f"error {100 * self.relative_error:.3g}%, cosine {self.cosine:.6f}, largest difference {self.largest:.3g}"
        )


@dataclass(frozen=True)
class Comparison:
    tensors: dict[str, Difference]
    total: Difference
    report: Report


class _Measure(Step):
    def __init__(self, a: Step, b: Step, figure: Figure, label: str) -> None:
        super().__init__(a.numel, torch.float32, label, [a, b])
        self._figure = figure

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        torch.sub(*given, out=out)
        square = work.scratch(len(out))
        a, b, error = (float(torch.mul(chunk, chunk, out=square).sum()) for chunk in (*given, out))
        work.add(self._figure, Difference(a, b, error, peak(out)))


def compare(
    state_dict_a: StateDict,
    state_dict_b: StateDict,
    keys: str = "",
    *,
    label: str = "Compare",
    progress: Progress | None = None,
    workers: int | None = None,
) -> Comparison:
    """Measure B's real values against A's. Of two LoRAs, it measures the changes that they make."""
    steps, conclude = plan_comparison(state_dict_a, state_dict_b, keys, label)
    return conclude(stream(steps, lambda *_: None, progress, workers))


def plan_comparison(
    a: StateDict, b: StateDict, keys: str = "", label: str = "Compare"
) -> tuple[Mapping[str, Step], Callable[[Findings], Comparison]]:
    """The steps to run, and the function that makes the comparison of their findings."""
    numbering = Report()
    if are_loras := bool(a.anatomy.of_kind("lora") and b.anatomy.of_kind("lora")):
        a, b = as_differences(a, b, keys, numbering, label)
        keys = ""
    selected = select_weights(a, keys)
    alignment = Alignment(a, b, ("A", "B"))
    shared = list(filter(alignment.meets_weight, selected))
    for key in shared:
        a.tensors[key].require_shape()
        alignment.partner(key).require_shape()
    alike = dict.fromkeys(filter(alignment.shapes_fit, shared))
    if not alike:
        raise WeightloomError(
            f"{a.name} and {b.name} share no selected weight of one shape. The first has {some(selected, 2)}; "
            f"the other has {some(b.tensors, 2)}. Compare models of one architecture and spelling."
        )
    if not are_loras:  # a LoRA need not cover every block
        alignment.require_known_blocks(selected, b.name)
    steps = {key: _Measure(a.tensors[key].values, alignment.partner(key).values, Figure(key), label) for key in alike}
    notes = Report()
    for title, names in (
        ("Only in A", [key for key in selected if key not in alignment.matches]),
        ("Only in B", [key for key in alignment.only_in_other if key in b.anatomy.learned]),
        ("Integers, not compared", a.anatomy.integer_matrices),
        ("Other shape", [key for key in shared if key not in alike]),
    ):
        if names:
            notes.add(title, f"{len(names):,}: {some(names)}")
    notes.extend(numbering)
    notes.extend(alignment.report)
    return steps, partial(_comparison, a, list(steps), notes)


def _comparison(a: StateDict, keys: Sequence[str], notes: Report, findings: Findings) -> Comparison:
    tensors = {key: Difference.of(part for (part,) in findings.entries[Figure(key)]) for key in keys}
    total = Difference.of(tensors.values())
    changed = sum(it.largest > 0 for it in tensors.values())
    report = Report([("Overall", str(total)), ("Differing", f"{changed:,} of {counted(len(tensors), 'tensor')}")])
    report.extend(notes)
    report.extend(findings.report)
    _break_down(a, tensors, report)
    return Comparison(tensors, total, report)


def _break_down(state_dict: StateDict, tensors: dict[str, Difference], report: Report) -> None:
    blocks: dict[str, Difference] = {str(block): Difference() for block in state_dict.anatomy.blocks}
    kinds: dict[str, Difference] = defaultdict(Difference)
    cells: dict[tuple[str, str], Difference] = defaultdict(Difference)
    for key, difference in tensors.items():
        block = state_dict.anatomy.block_of.get(key)
        row, column = (str(block), layer_kind(block, key)) if block else ("outside blocks", "other")
        for sums in (blocks.setdefault(row, Difference()), kinds[column], cells[row, column]):
            sums.add(difference)
    rows = {row for row, _ in cells}
    blocks = {name: sums for name, sums in blocks.items() if name in rows}
    ranked = sorted(tensors, key=lambda key: -tensors[key].relative_error)
    worst = {key: tensors[key] for key in ranked[:_WORST] if tensors[key].largest}
    for title, table in (
        ("Worst tensors", worst),
        ("By layer kind", dict(sorted(kinds.items()))),
        ("By block", blocks),
    ):
        if table:
            width = max(map(len, table))
            report.detail += [title, *(f"  {name:<{width}}  {sums}" for name, sums in table.items())]
    errors = [
        [cells[row, kind].relative_error if (row, kind) in cells else None for kind in sorted(kinds)] for row in blocks
    ]
    report.view["heat_map"] = {"blocks": list(blocks), "kinds": sorted(kinds), "errors": errors}
