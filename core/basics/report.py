from dataclasses import dataclass, field
from typing import Any

from .printable import printable


@dataclass
class Report:
    """What an operation did or will do: labelled rows, warnings, and lines of detail."""

    rows: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    detail: list[str] = field(default_factory=list)
    view: dict[str, Any] = field(default_factory=dict)  # JSON for the editor to draw

    def add(self, label: str, text: str) -> None:
        self.rows.append((label, text))

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def extend(self, other: "Report") -> None:
        self.rows += other.rows
        self.detail += other.detail
        self.view |= other.view
        self.warnings = list(dict.fromkeys(self.warnings + other.warnings))

    def insert(self, position: int, other: "Report") -> None:
        self.rows[position:position] = other.rows
        self.warnings = list(dict.fromkeys(other.warnings + self.warnings))

    def __str__(self) -> str:
        width = max((len(label) for label, _ in self.rows), default=0)
        lines = [f"{label:<{width}}  {text}" for label, text in self.rows]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        if self.detail:
            lines += ["", *self.detail]
        return "\n".join(map(printable, lines))
