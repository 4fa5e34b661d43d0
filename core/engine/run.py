"""Starts the workers and watches them from the calling thread."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import groupby

import torch

from . import memory
from .bits import as_integers
from .figures import Findings
from .passes import Crew
from .plan import group, plan
from .stage import Stage
from .step import Step
from .worker import Consume, Rewrite, Worker

Progress = Callable[[int, int], None]  # bytes done, bytes in all; it cancels the run by raising

POLL_SECONDS = 0.1
_MOST_COPIERS, _MOST_WORKERS = 4, 16
_SLACK = 2**22  # bytes a worker: buffers are rounded up, and the allocator keeps some of what is freed
_THREAD_COUNT = threading.Lock()  # held while torch's default is not the host's


def run_steps(
    outputs: Mapping[str, Step],
    consume: Consume,
    progress: Progress | None = None,
    workers: int | None = None,
    rewrite: Rewrite = dict,
) -> Findings:
    """Compute every output and hand its chunks to `consume`, in order within a key, from any worker."""
    batches = deque(_batches(outputs))
    total = sum(step.nbytes for step in outputs.values())
    stop = threading.Event()
    budget = memory.Budget(memory.HELD_BUDGET)
    count = workers or worker_count(outputs)
    crew = Crew(count)
    all_workers = [Worker(consume, budget, crew, stop) for _ in range(count)]
    with _THREAD_COUNT:
        torch.get_num_threads()  # a thread takes the default at its first call, which must not be a worker's 1

    def own_jobs() -> Iterator[list[str]]:
        with suppress(IndexError):
            while not stop.is_set():
                yield from batches.popleft()

    def work(worker: Worker) -> None:
        with torch.inference_mode(), ExitStack() as ending:
            ending.callback(worker.work.close_files)
            checked = time.monotonic()
            for keys in own_jobs():
                if time.monotonic() - checked > POLL_SECONDS:  # so that a source that changes is soon noticed
                    worker.work.close_files()
                    checked = time.monotonic()
                worker.run({key: outputs[key] for key in keys}, rewrite)
            crew.out_of_jobs()
            while crew.is_busy:
                worker.help_out()

    with ThreadPoolExecutor(len(all_workers), "weightloom", _use_one_thread) as pool:
        try:
            running = {pool.submit(work, worker) for worker in all_workers}
            while running:
                ended, running = wait(running, POLL_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if progress:
                    progress(sum(worker.bytes_done for worker in all_workers), total)
        except BaseException:
            stop.set()
            raise
    return Findings(found for worker in all_workers for found in worker.found)


def _batches(outputs: Mapping[str, Step]) -> Iterator[list[list[str]]]:
    """The jobs, with a run of small ones as one batch: two workers on those would only fight over the GIL."""
    for are_small, jobs in groupby(group(outputs), lambda keys: all(outputs[key].is_small for key in keys)):
        run = list(jobs)
        yield from [run] if are_small else ([job] for job in run)


def gathering(outputs: Mapping[str, Step]) -> tuple[dict[str, torch.Tensor], Consume]:
    """A flat tensor for each output, and the consumer that fills them."""
    flat = {key: memory.allocate(step.numel, step.dtype) for key, step in outputs.items()}

    def keep(key: str, start: int, chunk: torch.Tensor) -> None:
        as_integers(flat[key])[start : start + len(chunk)] = as_integers(chunk)

    return flat, keep


def read_whole(outputs: Mapping[str, Step]) -> dict[str, torch.Tensor]:
    """Compute a few small outputs, such as tags or samples, into flat tensors."""
    flat, keep = gathering(outputs)
    if outputs:
        run_steps(outputs, keep, workers=1)
    return flat


def estimate_memory(outputs: Mapping[str, Step], workers: int | None = None) -> int:
    """Estimate the peak memory of `run_steps`, in bytes."""
    jobs = [plan(outputs[key] for key in keys) for keys in group(outputs)]
    count = workers or worker_count(outputs)
    held = sorted((job.held_bytes for job in jobs), reverse=True)[:count]
    largest = (max(job.held_stages + job.output_stages, key=Stage.chunk_bytes) for job in jobs)
    chunks = sorted((it.chunk_bytes() for it in largest for _ in range(min(count, it.ranges or 1))), reverse=True)
    return max([*held, min(sum(held), memory.HELD_BUDGET)]) + sum(it + _SLACK for it in chunks[:count])


def _use_one_thread() -> None:
    """Limit torch to one thread in this worker. That also sets the default, which a helper thread restores."""
    with _THREAD_COUNT:
        restore = threading.Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
        torch.set_num_threads(1)
        restore.start()
        restore.join()


def worker_count(outputs: Mapping[str, Step]) -> int:
    """A plain copy gets fewer workers: it is bound by the disk, which more threads would only make seek."""
    is_copy = not any(step.parents for step in outputs.values())
    return min(os.cpu_count() or 1, _MOST_COPIERS if is_copy else _MOST_WORKERS)
