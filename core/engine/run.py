"""Starts the workers and watches them from the calling thread."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import groupby

import torch

from ..report import Report
from ..wording import some
from . import memory
from .plan import group, plan
from .step import CHUNK, Step
from .worker import Consume, Worker

Progress = Callable[[int, int], None]  # bytes done, bytes in all; it cancels the run by raising

POLL_SECONDS = 0.1
_MOST_WORKERS = 4


def stream(
    outputs: Mapping[str, Step], consume: Consume, progress: Progress | None = None, workers: int | None = None
) -> Report:
    """Compute every output and hand its chunks to `consume`, in order within a key, from any worker."""
    jobs = deque(group(outputs))
    total = sum(step.nbytes for step in outputs.values())
    stop = threading.Event()
    budget = memory.Budget(memory.HELD_BUDGET)
    crew = [Worker(consume, budget, stop) for _ in range(_crew_size(workers))]
    host_threads = torch.get_num_threads()
    all_started = threading.Barrier(len(crew) + 1)

    def work(worker: Worker) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(1)
        all_started.wait()
        with torch.inference_mode():
            while not stop.is_set():
                try:
                    keys = jobs.popleft()
                except IndexError:
                    return
                worker.run({key: outputs[key] for key in keys})

    with ThreadPoolExecutor(len(crew), "weightloom") as pool:
        try:
            running = {pool.submit(work, worker) for worker in crew}
            all_started.wait()
            # The workers' setting also became the default of every later thread in the host's process.
            torch.set_num_threads(host_threads)
            while running:
                ended, running = wait(running, POLL_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if progress:
                    progress(sum(worker.bytes_done for worker in crew), total)
        except BaseException:
            stop.set()
            all_started.abort()
            raise
    return _findings(crew)


def estimate_memory(outputs: Mapping[str, Step], workers: int | None = None) -> int:
    """Roughly the most that `stream` would have in use at once."""
    jobs = [plan(outputs[key] for key in keys) for keys in group(outputs)]
    held = sorted((job.held_bytes for job in jobs), reverse=True)[: _crew_size(workers)]
    steps = [step for job in jobs for stage in job.held_stages + job.output_stages for step in stage.steps]
    chunks = max((4 * min(step.numel, CHUNK) * (len(step.inputs) + 3) for step in steps), default=0)
    return max([*held, min(sum(held), memory.HELD_BUDGET)]) + chunks * _crew_size(workers)


def _crew_size(workers: int | None) -> int:
    return workers or min(os.cpu_count() or 1, _MOST_WORKERS)


def _findings(crew: list[Worker]) -> Report:
    report = Report()
    counts: Counter[tuple[str, str]] = sum((worker.work.counts for worker in crew), Counter())
    for (origin, event), number in sorted(counts.items()):
        report.add(origin, f"{number:,} {'value' if number == 1 else 'values'} {event}")
    shares = sorted(share for worker in crew for share in worker.work.shares)
    for (origin, event), alike in groupby(shares, key=lambda share: share[:2]):
        part, whole = (sum(column) for column in zip(*(share[2:] for share in alike), strict=True))
        report.add(origin, f"{part / whole:.1%} {event}" if whole else "the two models do not differ")
    if spoiled := sorted(origin for worker in crew for origin in worker.copied_non_finite):
        report.warn(f"NaN or inf was copied unchanged from {some(spoiled, 10)}.")
    return report
