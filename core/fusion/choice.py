"""Decides whether a run uses the fused kernels, and says once if numba is missing or broken."""

import math
import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy

from .. import engine
from ..basics.report import Report
from ..basics.wording import require_choice
from ..engine import Entry, Figure, Findings, Progress, Step
from ..engine.run import POLL_SECONDS, worker_count
from ..engine.worker import Consume
from .loading import Kernels
from .rewrite import fused, time_saved

SETTING = "WEIGHTLOOM_KERNELS"
# Seconds that the kernels must save each worker, by an estimate that can be twice too high.
# Loading them takes about one, and compiling takes a core for about twenty.
_WORTH_FUSING, _WORTH_LOADING, _WORTH_COMPILING = 0.02, 3.0, 30.0
_LONGEST_LOAD = 4  # seconds; after that, numba is compiling after all
_kernels = Kernels()
_told: set[type[Figure]] = set()  # since the program started


def stream(
    outputs: Mapping[str, Step], consume: Consume, progress: Progress | None = None, workers: int | None = None
) -> Findings:
    """The engine's `run_steps`, fused where that pays. Jobs take the plain steps until the kernels are ready."""
    setting = os.environ.get(SETTING, "").strip().lower() or "auto"
    require_choice(SETTING, setting, ("auto", "always", "never"))
    is_forced = setting == "always"
    savings = time_saved(step for step in outputs.values() if is_forced or not step.is_small)
    seconds = math.inf if is_forced else sum(savings.values()) / 1e9 / (workers or worker_count(outputs))
    if setting == "never" or seconds < _WORTH_FUSING:
        return engine.run_steps(outputs, consume, progress, workers)
    is_large, has_numba = seconds >= _WORTH_LOADING, bool(find_spec("numba"))
    is_wanted = has_numba and is_large and (seconds >= _WORTH_COMPILING or _kernels.are_compiled)
    if is_wanted and is_forced:
        _kernels.load(savings)
    elif is_wanted:
        _wait_for_loading(savings, progress)

    def rewrite(job: Mapping[str, Step]) -> Mapping[str, Step]:
        if is_wanted:
            _kernels.prepare(savings)
        is_worth_it = is_forced or not all(step.is_small for step in job.values())
        return fused(job) if is_worth_it and _kernels.are_loaded(savings) else job

    findings = engine.run_steps(outputs, consume, progress, workers, rewrite)
    if is_large and has_numba and not _kernels.are_compiled:  # for the next job
        _kernels.prepare(savings)
    news = _Broken(_kernels.failure) if has_numba else _Missing("")
    if is_large and (_kernels.failure or not has_numba) and type(news) not in _told:
        _told.add(type(news))
        findings.notices.append(news)
    return findings


def _wait_for_loading(names: Collection[str], progress: Progress | None) -> None:
    """Loading holds the GIL, so workers could do little meanwhile. A cancel does not wait."""
    _kernels.prepare(names)
    deadline = time.monotonic() + _LONGEST_LOAD
    while _kernels.are_loading and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 4)
        if progress:
            progress(0, 1)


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
