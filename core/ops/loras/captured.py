"""How much of a change a LoRA holds, by squared norm. Only the data tells, so the sink reports it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...basics.report import Report
from ...engine import Entry, Figure, Step, Workspace, totals
from ...steps.functions import Summary
from ...steps.pieces import Pieces


@dataclass(frozen=True)
class Captured(Figure):
    """Each entry holds the squared norm kept, the squared norm of the change, and whether the layer is factored."""

    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        factored = [(kept, whole) for kept, whole, is_factored in entries if is_factored and whole]
        arriving, everything, _ = totals(entries)
        texts = []
        if everything and not all(is_factored for *_, is_factored in entries):
            texts.append(f"{arriving / everything:.1%} of the whole change reaches ComfyUI through its LoRA loader")
        if factored:
            kept, whole = totals(factored)
            least = min(kept / whole for kept, whole in factored)
            texts.append(
                f"{kept / whole:.1%} of the factored layers' change was kept, by squared norm, and {least:.1%} in "
                "the worst layer"
            )
        report.add(self.origin, ". ".join(texts) or "the weights do not differ")


class Unfactored(Step):
    """Counts the differences that have no factors: those that arrive whole, and those that are lost."""

    is_whole = True

    def __init__(self, arriving: Sequence[Step], lost: Sequence[Step], origin: str) -> None:
        joined = (Pieces([(it, 0, it.numel) for it in group], origin) for group in (lost, arriving) if group)
        squares = [Summary(lambda it: it.double().square().sum(), [step], 1, origin) for step in joined]
        super().__init__(1, torch.float32, origin, whole_inputs=squares)

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        lost, *arriving = map(float, given)
        work.add(Captured(self.origin), sum(arriving), lost + sum(arriving), False)
        out.zero_()
