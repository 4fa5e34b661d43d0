import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from ..basics.errors import NonFinite, WeightloomError
from ..basics.report import Report
from ..basics.wording import some
from .bits import FLOATS, peak
from .figures import Entry, Figure
from .memory import Budget, Buffer, is_out_of_memory
from .plan import Job, plan
from .stage import Stage
from .step import Span, Step
from .workspace import Workspace

Consume = Callable[[str, int, torch.Tensor], None]  # key, first element, chunk (valid during the call)
Rewrite = Callable[[Mapping[str, Step]], Mapping[str, Step]]  # swaps in other steps that give the same bytes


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
        self._filled: Counter[Step] = Counter()  # the elements that each step has computed in this job
        self._repeated: set[Step] = set()  # steps whose figures an earlier stage has already recorded
        self._has_arithmetic = self._checks_sources = False
        self._excused: set[Step] = set()

    def run(self, outputs: Mapping[str, Step], rewrite: Rewrite) -> None:
        rewritten = rewrite(outputs)
        job = plan(rewritten.values())
        keys = defaultdict(list)
        for key, step in rewritten.items():
            keys[step].append(key)
        self.work.key = next(iter(outputs))
        self._has_arithmetic = job.has_arithmetic
        try:
            self._run(job, keys, checks_sources=not job.checks_itself)
        except NonFinite:
            if job.checks_itself:  # run again with the sources checked, in case an input is to blame
                self._run(plan(outputs.values()), defaultdict(list), checks_sources=True)
            raise

    def _run(self, job: Job, keys: Mapping[Step, list[str]], checks_sources: bool) -> None:
        self._checks_sources, self._excused = checks_sources, job.excused
        with self._budget.block(job.held_bytes) as block:
            try:
                for stage in job.held_stages:
                    (step,) = stage.results
                    self._hold(stage, block[job.offsets[step] :][: step.nbytes].view(step.dtype))
                for stage in job.output_stages:
                    self._emit(stage, keys)
            finally:
                self._held.clear()
                self._filled.clear()

    def _hold(self, stage: Stage, destination: torch.Tensor) -> None:
        (step,) = stage.results
        if step.is_summary:
            destination.zero_()
        for start, stop in self._ranges(stage):
            self._pull(stage, start, stop, destination)
        self._held[step] = destination

    def _emit(self, stage: Stage, keys: Mapping[Step, list[str]]) -> None:
        for start, stop in self._ranges(stage):
            chunks, buffers = self._pull(stage, start, stop, None)
            for step, chunk in zip(stage.results, chunks, strict=True):
                for key in keys[step]:
                    self._consume(key, start, chunk)
                    self.bytes_done += chunk.nbytes
            for buffer in buffers:
                self.work.pool.give_back(buffer)

    def _ranges(self, stage: Stage) -> list[tuple[int, int]]:
        self._repeated = {step for step in stage.steps if self._filled[step] >= step.length}
        length, stride = stage.length, stage.stride
        return [(start, min(start + stride, length)) for start in range(0, length, stride)]

    def _pull(
        self, stage: Stage, start: int, stop: int, destination: torch.Tensor | None
    ) -> tuple[list[torch.Tensor], list[Buffer]]:
        """Compute one range of each of the stage's results. Return the chunks, and the buffers to give back."""
        program, readers = stage.trace(start, stop)
        chunks: dict[Span, torch.Tensor] = {}
        buffers: dict[Span, Buffer] = {}

        def fetch(span: Span) -> torch.Tensor:
            return chunks[span] if span in chunks else self._held[span[0]][span[1] : span[2]]

        for span, needs in program:
            step, low, high = span
            if destination is not None and step is stage.results[0]:
                chunks[span] = destination if step.is_summary else destination[low:high]
            else:
                chunks[span], buffers[span] = self.work.pool.lend(high - low, step.dtype)
            given = [fetch(need) for need in needs] + [self._held[parent] for parent in step.whole_inputs]
            self.work.is_repeating = step in self._repeated
            self._fill(step, chunks[span], low, given)
            self._filled[step] += high - low
            for need in needs:
                readers[need] -= 1
                if readers[need] == 0 and need in buffers:
                    self.work.pool.give_back(buffers.pop(need))
        return [fetch((step, start, stop)) for step in stage.results], list(buffers.values())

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
        is_checked = self._checks_sources and step.is_source and step not in self._excused
        if is_checked and step.dtype in FLOATS and not math.isfinite(peak(out)):
            if self._has_arithmetic:
                raise WeightloomError(
                    f"{step.origin} holds NaN or inf, which would spoil {self.work.key}. "
                    "Use an undamaged copy of that model, put a Cast with `replace_nan` and `dequantize` after its "
                    "Load, or leave the tensor out with `!` in `keys`."
                )
            self.work.add(_CopiedNonFinite(""), step.origin)
