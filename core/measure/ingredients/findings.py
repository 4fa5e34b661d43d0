"""What Find Ingredients found, as JSON and in words."""

import json
from dataclasses import asdict, dataclass, field

from ...basics.report import Report
from ...basics.wording import some


@dataclass
class Ingredients:
    """Distances and the remainder are relative to the model's norm."""

    shares: dict[str, float] = field(default_factory=dict)  # by name; empty if nothing explains the model
    remainder: float = 1.0  # with no shares, the distance to the nearest candidate
    remainder_is: str = "unexplained"  # or `nothing`, `rounding`, `low rank` or `small`
    rank: int | None = None
    blocks: dict[str, dict[str, float] | None] = field(default_factory=dict)  # if shares differ; None where unclear
    copies: list[str] = field(default_factory=list)
    quantized_copies: list[str] = field(default_factory=list)
    stand_ins: dict[str, list[str]] = field(default_factory=dict)  # by ingredient: its copies, which fit as well
    undecided: list[str] = field(default_factory=list)  # they explain it, but the samples cannot tell their shares
    nearest: dict[str, float] = field(default_factory=dict)
    also_differs_in: list[str] = field(default_factory=list)  # if its large layers are those of one other model
    searched: int = 0
    report: Report = field(default_factory=Report)

    def as_json(self) -> str:
        return json.dumps({name: it for name, it in asdict(self).items() if name != "report"}, indent=1)

    def describe(self, encoding: str) -> None:
        """Put the findings at the head of the report. `encoding` is the model's commonest."""
        report = Report([self._verdict(encoding)])
        if self.copies or self.quantized_copies or report.rows[0][0] == "A copy of":
            report.add("By samples", "Compare reads every weight, so use it before you delete a file")
        if any(share < 0 for share in self.shares.values()):
            report.add("Below 0", "that one was subtracted, or else one of these was made from this model")
        for name, others in self.stand_ins.items():
            report.add("Or its copy", f"{some(others)} for {name}")
        for title, names in (("Copies", self.copies), ("Quantized copies", self.quantized_copies)):
            if names:
                report.add(title, some(names, 8))
        if self.nearest and not self.shares:
            report.add("Nearest", ", ".join(f"{name} ({_percent(it)} away)" for name, it in self.nearest.items()))
        if self.blocks:
            report.add("By block", "the shares differ, and those above are means")
            width = max(map(len, self.blocks))
            report.detail = [f"{name:<{width}}  {_listed(it) if it else 'unclear'}" for name, it in self.blocks.items()]
            cells = [[it and it[name] for name in self.shares] for it in self.blocks.values()]
            report.view["shares"] = {"blocks": list(self.blocks), "models": list(self.shares), "shares": cells}
        report.extend(self.report)
        self.report = report

    def _verdict(self, encoding: str) -> tuple[str, str]:
        if not self.searched:
            return "Not found", "there is no other model of the same layout to search"
        if self.undecided:
            return (
                "Unclear",
                f"it is close to {some(self.undecided, 8)}, but the samples cannot tell how much of each is in it",
            )
        if not self.shares:
            return "Not found", "no mix of the models that were searched explains this one"
        left = _percent(self.remainder)
        (first, share), *others = self.shares.items()
        if not others and abs(share - 1) < 0.02 and not self.blocks and self.remainder_is in ("nothing", "rounding"):
            rounded = f", rounded to {encoding}" if self.remainder_is == "rounding" else ""
            if self.also_differs_in:
                return "Much like", f"{first}{rounded}, but it differs in {some(self.also_differs_in)}"
            return "A copy of", first + rounded
        remainder = {
            "nothing": "nothing else",
            "rounding": f"a remainder of {left}, as rounding to {encoding} leaves",
            "low rank": f"a remainder of {left} that has rank {self.rank}, as a baked LoRA would",
            "small": f"a remainder of {left}, which is small beside the differences between the models",
        }
        return "Made of", f"{_listed(self.shares)}, and {remainder[self.remainder_is]}"


def _listed(shares: dict[str, float]) -> str:
    return ", ".join(f"{round(100 * share)}% {name}" for name, share in shares.items())


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
