import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from ..basics.errors import NonFinite, WeightloomError
from ..basics.report import Report
from ..basics.wording import some
from .bits import FLOATS, peak
from .figures import Entry, Figure
from .memory import Budget, Buffer, is_out_of_memory
from .plan import Job, Stage, plan
from .step import CHUNK, Span, Step
from .workspace import Workspace

Consume = Callable[[str, int, torch.Tensor], None]  # key, first element, chunk (valid during the call)


class _CopiedNonFinite(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        report.warn(f"NaN or inf was copied unchanged from {some(sorted({origin for (origin,) in entries}), 10)}.")


class Worker:
    """Runs one job at a time, on one thread."""

    def __init__(self, consume: Consume, budget: Budget, stop: threading.Event) -> None:
        self.work = Workspace(stop)
        self.bytes_done = 0
        self._consume = consume
        self._budget = budget
        self._held: dict[Step, torch.Tensor] = {}
        self._has_arithmetic = self._checks_sources = False

    def run(self, outputs: Mapping[str, Step]) -> None:
        job = plan(outputs.values())
        keys = defaultdict(list)
        for key, step in outputs.items():
            keys[step].append(key)
        self.work.key = next(iter(outputs))
        self._has_arithmetic = job.has_arithmetic
        try:
            self._run(job, keys, checks_sources=not job.checks_itself)
        except NonFinite:
            if job.checks_itself:  # once more and with care, in case an input is to blame
                self._run(job, defaultdict(list), checks_sources=True)
            raise

    def _run(self, job: Job, keys: Mapping[Step, list[str]], checks_sources: bool) -> None:
        self._checks_sources = checks_sources
        with self._budget.block(job.held_bytes) as block:
            try:
                for stage in job.held_stages:
                    (step,) = stage.results
                    self._hold(stage, block[job.offsets[step] :][: step.nbytes].view(step.dtype))
                for stage in job.output_stages:
                    self._emit(stage, keys)
            finally:
                self._held.clear()
                self.work.end_job()

    def _hold(self, stage: Stage, destination: torch.Tensor) -> None:
        (step,) = stage.results
        stride = max(step.numel, 1) if step.is_whole else CHUNK
        for start in range(0, step.numel, stride):
            self._pull(stage, start, min(start + stride, step.numel), destination)
        self._held[step] = destination

    def _emit(self, stage: Stage, keys: Mapping[Step, list[str]]) -> None:
        numel = stage.results[0].numel
        for start in range(0, numel, CHUNK):
            chunks, buffers = self._pull(stage, start, min(start + CHUNK, numel), None)
            for step, chunk in zip(stage.results, chunks, strict=True):
                for key in keys[step]:
                    self._consume(key, start, chunk)
                    self.bytes_done += chunk.nbytes
            for buffer in buffers:
                self.work.pool.give_back(buffer)

    def _pull(
        self, stage: Stage, start: int, stop: int, destination: torch.Tensor | None
    ) -> tuple[list[torch.Tensor], list[Buffer]]:
        """One range of each of the stage's results, and the buffers that they lie in."""
        wanted = [(step, start, stop) for step in stage.results]
        program, readers = _trace(stage, wanted)
        chunks: dict[Span, torch.Tensor] = {}
        buffers: dict[Span, Buffer] = {}

        def fetch(span: Span) -> torch.Tensor:
            return chunks[span] if span in chunks else self._held[span[0]][span[1] : span[2]]

        for span, needs in program:
            step, low, high = span
            if destination is not None and step is stage.results[0]:
                chunks[span] = destination[low:high]
            else:
                chunks[span], buffers[span] = self.work.pool.lend(high - low, step.dtype)
            given = [fetch(need) for need in needs] + [self._held[parent] for parent in step.whole_inputs]
            self._fill(step, chunks[span], low, given)
            for need in needs:
                readers[need] -= 1
                if readers[need] == 0 and need in buffers:
                    self.work.pool.give_back(buffers.pop(need))
        return [fetch(span) for span in wanted], list(buffers.values())

    def _fill(self, step: Step, out: torch.Tensor, start: int, given: Sequence[torch.Tensor]) -> None:
        self.work.check_stop()
        try:
            step.fill(out, start, given, self.work)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WeightloomError(
                f"{step.origin}: out of memory at {self.work.key}. Close other programs, unload ComfyUI's models, "
                "or leave that tensor out with `!` in `keys`."
            ) from None
        self.work.end_step()
        if self._checks_sources and step.is_source and step.dtype in FLOATS and not math.isfinite(peak(out)):
            if self._has_arithmetic:
                raise WeightloomError(
                    f"{step.origin} holds NaN or inf, which would spoil {self.work.key}. "
                    "Use an undamaged copy of that model, or leave the tensor out with `!` in `keys`."
                )
            self.work.add(_CopiedNonFinite(""), step.origin)


def _trace(stage: Stage, wanted: list[Span]) -> tuple[list[tuple[Span, Sequence[Span]]], dict[Span, int]]:
    """Work back from the results: each range to compute, once and inputs first, and how many read it."""
    readers: dict[Span, int] = {}
    asked: dict[Step, list[Span]] = defaultdict(list)

    def ask(spans: Sequence[Span]) -> None:
        for span in spans:
            if span not in readers:
                readers[span] = 0
                asked[span[0]].append(span)
            readers[span] += 1

    ask(wanted)
    program = []
    for step in reversed(stage.steps):
        for span in asked[step]:
            needs = step.needs(span[1], span[2])
            program.append((span, needs))
            ask(needs)
    return program[::-1], readers
