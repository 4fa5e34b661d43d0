"""Where our processor time goes in the jobs of the speed benchmark: `python tools/in_venv.py steps`."""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from contenders import weightloom
from jobs import JOBS, add_job_arguments, make_inputs
from machine import wake_free_memory

from weightloom.core.engine.worker import Worker
from weightloom.core.files.saving.writer import Writer


def profile(name: str, folder: Path) -> Counter[str]:
    spent: list[tuple[str, float]] = []

    def timed(method: Callable[..., None], label: str = "") -> Callable[..., None]:
        def call(owner: Any, subject: Any, *rest: Any) -> None:
            started = time.thread_time()
            method(owner, subject, *rest)
            spent.append((label or type(getattr(subject, "plain", subject)).__name__, time.thread_time() - started))

        return call

    with (
        tempfile.TemporaryDirectory(dir=folder.parent) as out,
        patch.object(Worker, "_fill", timed(Worker._fill)),
        patch.object(Writer, "write", timed(Writer.write, "writing")),
    ):
        work = weightloom(JOBS[name], folder, Path(out))
        wake_free_memory()
        work()
    totals: Counter[str] = Counter()
    for label, seconds in spent:
        totals[label] += round(1e6 * seconds)
    return totals


if __name__ == "__main__":
    options = add_job_arguments(argparse.ArgumentParser(description=__doc__)).parse_args()
    inputs = make_inputs(options.folder, options.jobs)
    # The first run of each brings its inputs into the page cache.
    profiles = {name: [profile(name, inputs) for _ in range(2)][-1] for name in options.jobs}
    for job, microseconds in profiles.items():
        print(f"{JOBS[job].title}: " + ", ".join(f"{step} {it / 1e6:.2f} s" for step, it in microseconds.most_common()))
