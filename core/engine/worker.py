import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from ..basics.errors import NonFinite, WeightloomError
from ..basics.report import Report
from ..basics.wording import some
from .bits import peak
from .figures import Entry, Figure, Found
from .memory import Budget, Buffer, is_out_of_memory
from .passes import Crew, Pass, RunningJob
from .plan import Job, inputs_first, plan
from .step import Span, Step
from .workspace import Workspace

Consume = Callable[[str, int, torch.Tensor], None]  # key, first element, chunk (valid during the call)
Rewrite = Callable[[Mapping[str, Step]], Mapping[str, Step]]  # swaps in other steps that give the same bytes
_PATIENCE = 0.01  # seconds that an idle worker waits before it looks again


class _CopiedNonFinite(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        report.warn(f"NaN or inf was copied unchanged from {some(sorted({origin for (origin,) in entries}), 10)}.")


class Worker:
    """Runs one job at a time on one thread, or a range of another worker's job."""

    def __init__(self, consume: Consume, budget: Budget, crew: Crew, stop: threading.Event) -> None:
        self.work = Workspace(stop)
        self.bytes_done = 0
        self.found: list[Found] = []
        self._consume, self._budget, self._crew = consume, budget, crew

    def run(self, outputs: Mapping[str, Step], rewrite: Rewrite) -> None:
        name, rewritten = next(iter(outputs)), rewrite(outputs)
        job = plan(rewritten.values())
        keys = defaultdict(list)
        for key, step in rewritten.items():
            keys[step].append(key)
        running = RunningJob(keys, name, job.sources - job.guarded, job.has_arithmetic)
        try:
            self._run(job, running)
        except NonFinite:
            if job.sources & job.guarded:  # run again with all sources checked, in case an input is to blame
                job = plan(outputs.values())
                self._run(job, RunningJob(defaultdict(list), name, job.sources, job.has_arithmetic))
            raise
        if running.figures:
            users = _users(rewritten)
            self.found += [(users[step], figure, entry) for step, figure, entry in running.figures]

    def help_out(self) -> None:
        """Work on another's pass, or wait a little for one."""
        self.work.check_stop()
        if shared := self._crew.pass_to_help(_PATIENCE):
            self._work_on(shared)

    def _run(self, job: Job, running: RunningJob) -> None:
        with self._budget.block(job.held_bytes, self.help_out) as block:
            for stage in job.held_stages:
                (step,) = stage.results
                destination = block[job.offsets[step] :][: step.nbytes].view(step.dtype)
                self._lead(Pass(running, stage, destination.zero_() if step.is_summary else destination))
                running.held[step] = destination
            for stage in job.output_stages:
                self._lead(Pass(running, stage, None))
        running.held.clear()

    def _lead(self, own: Pass) -> None:
        if own.count > 1:
            self._crew.offer(own)
        self._work_on(own)
        if own.count > 1:
            self._crew.withdraw(own)
        own.finish()

    def _work_on(self, shared: Pass) -> None:
        while (number := shared.take()) is not None:
            try:
                self._pull(shared, number)
            except BaseException as error:  # the pass's leader raises it
                shared.end(number, error)
            else:
                shared.end(number, None)

    def _pull(self, shared: Pass, number: int) -> None:
        """Compute one range of each of the stage's results, and hand them on in turn."""
        job, stage, destination = shared.job, shared.stage, shared.destination
        start, stop = number * stage.stride, min((number + 1) * stage.stride, stage.length)
        program, readers = stage.trace(start, stop)
        chunks: dict[Span, torch.Tensor] = {}
        buffers: dict[Span, Buffer] = {}
        figures = []
        self.work.key = job.name

        def fetch(span: Span) -> torch.Tensor:
            return chunks[span] if span in chunks else job.held[span[0]][span[1] : span[2]]

        for span, needs in program:
            step, low, high = span
            if destination is None or step is not stage.results[0]:
                chunks[span], buffers[span] = self.work.pool.lend(high - low, step.dtype)
            elif not step.is_summary:
                chunks[span] = destination[low:high]
            elif step.join and not shared.is_turn_of(number):  # it is gathered apart, and joined in its turn
                chunks[span], buffers[span] = self.work.pool.lend(step.numel, step.dtype)
                chunks[span].zero_()
            else:
                shared.wait_for_turn(number)
                chunks[span] = destination
            given = [fetch(need) for need in needs] + [job.held[parent] for parent in step.whole_inputs]
            self._fill(step, chunks[span], low, given, job)
            if added := self.work.end_step():
                figures += [(step, *it) for it in added if step not in shared.repeated]
            for need in needs:
                readers[need] -= 1
                if readers[need] == 0 and need in buffers:
                    self.work.pool.give_back(buffers.pop(need))

        shared.wait_for_turn(number)
        job.figures += figures
        for (step, low, high), _ in program:
            job.filled[step] += high - low
        for step in stage.results if shared.error is None else ():
            chunk = fetch((step, start, stop))
            if destination is None:
                for key in job.keys[step]:
                    self._consume(key, start, chunk)
                    self.bytes_done += chunk.nbytes
            elif step.join and chunk is not destination:
                step.join(destination, chunk)
        for buffer in buffers.values():
            self.work.pool.give_back(buffer)

    def _fill(self, step: Step, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], job: RunningJob) -> None:
        self.work.check_stop()
        try:
            step.fill(out, start, given, self.work)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WeightloomError(
                f"{step.origin}: out of memory at {job.name}. Close other programs, unload ComfyUI's models, "
                "or leave that tensor out with `!` in `keys`."
            ) from None
        if step in job.checked and not math.isfinite(peak(out)):
            if job.has_arithmetic:
                raise WeightloomError(
                    f"{step.origin} holds NaN or inf, which would spoil {job.name}. "
                    "Use an undamaged copy of that model, put a Cast with `replace_nan` and `dequantize` after its "
                    "Load, or leave the tensor out with `!` in `keys`."
                )
            self.work.add(_CopiedNonFinite(""), step.origin)


def _users(outputs: Mapping[str, Step]) -> dict[Step, list[str]]:
    users = defaultdict(list)
    for key, output in outputs.items():
        for step in inputs_first([output]):
            users[step].append(key)
    return users
