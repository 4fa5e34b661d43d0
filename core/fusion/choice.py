"""Decides whether a run uses the fused kernels, and says once if numba is missing or broken."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy

from .. import engine
from ..basics.report import Report
from ..basics.wording import require_choice
from ..engine import Entry, Figure, Findings, Progress, Step
from ..engine.plan import inputs_first
from ..engine.worker import Consume
from .rewrite import fused, time_saved

SETTING = "WEIGHTLOOM_KERNELS"
_WORTH_IT = 1e9  # nanoseconds saved: about what it takes to import numba and load the compiled kernels
_told: set[type[Figure]] = set()  # since the program started


def stream(
    outputs: Mapping[str, Step], consume: Consume, progress: Progress | None = None, workers: int | None = None
) -> Findings:
    """The engine's `run_steps`, fused if that pays."""
    setting = os.environ.get(SETTING, "").strip().lower() or "auto"
    require_choice(SETTING, setting, ("auto", "always", "never"))
    is_wanted = setting == "always" or (setting == "auto" and _is_large(outputs))
    news: list[Figure] = [_Missing("")] if is_wanted and not find_spec("numba") else []

    def rewrite(job: Mapping[str, Step]) -> Mapping[str, Step]:
        if is_wanted and not news and _Broken not in _told:
            try:
                return fused(job)
            except Exception as error:  # importing or compiling can fail in any way
                news.append(_Broken(f"{type(error).__name__}: {error}".partition("\n")[0][:200]))
        return job

    findings = engine.run_steps(outputs, consume, progress, workers, rewrite)
    if news and type(news[0]) not in _told:
        _told.add(type(news[0]))
        findings.entries[news[0]] = []
    return findings


def _is_large(outputs: Mapping[str, Step]) -> bool:
    return sum(map(time_saved, inputs_first(list(outputs.values())))) >= _WORTH_IT


@dataclass(frozen=True)
class _Missing(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        # numpy is named so that pip cannot move it, which would break other packs.
        command = f'"{sys.executable}" -m pip install "numba>=0.61" numpy=={numpy.__version__}'
        report.add("Speed", "a job this large is faster with numba. Close ComfyUI, and run this in a terminal:")
        report.add("Command", command)


@dataclass(frozen=True)
class _Broken(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        report.warn(
            f"numba is installed but does not work ({self.origin}). The result is the same without it, only slower. "
            'See "Make it faster" in Save\'s help.'
        )
