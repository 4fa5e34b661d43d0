"""Inspect's report, cut to fit a screen."""

from itertools import groupby

from ..core import Report
from ..core.basics.wording import counted

_MOST_ALIKE, _WIDEST_METADATA = 4, 100


def brief(report: Report, has_keys: bool) -> Report:
    """It lists tensors only if `keys` asked for some."""
    short = Report(warnings=report.warnings, detail=report.detail if has_keys else [])
    for label, rows in groupby(report.rows, lambda it: it[0]):
        texts = [text for _, text in rows]
        for text in texts[:_MOST_ALIKE]:
            is_cut = label == "Metadata" and len(text) > _WIDEST_METADATA
            short.add(label, f"{text[: _WIDEST_METADATA - 3]}..." if is_cut else text)
        if len(texts) > _MOST_ALIKE:
            short.add(label, f"and {len(texts) - _MOST_ALIKE:,} more")
    if not has_keys:
        short.add("More", f"`inspect --all` shows every row in full, and {counted(len(report.detail), 'tensor')}")
    return short
