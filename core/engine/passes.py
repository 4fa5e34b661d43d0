"""Lets idle workers share the stage that another is running, so that one large tensor can use every core."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .figures import Entry, Figure
from .stage import Stage
from .step import Step


@dataclass
class RunningJob:
    keys: Mapping[Step, list[str]]  # of each output
    name: str  # for messages
    checked: set[Step]  # the sources to search for NaN and inf
    has_arithmetic: bool
    held: dict[Step, torch.Tensor] = field(default_factory=dict)
    filled: Counter[Step] = field(default_factory=Counter)  # the elements that each step has computed
    figures: list[tuple[Step, Figure, Entry]] = field(default_factory=list)


class Pass:
    """A stage as it runs. Its ranges are computed in any order, and end in turn, so the result is always the same."""

    def __init__(self, job: RunningJob, stage: Stage, destination: torch.Tensor | None) -> None:
        self.job, self.stage, self.destination = job, stage, destination
        self.repeated = {step for step in stage.steps if job.filled[step] >= step.length}  # their figures are recorded
        self.count = stage.ranges
        self.error: BaseException | None = None
        self._taken = self._ended = 0
        self._changed = threading.Condition()

    @property
    def has_more(self) -> bool:
        return self._taken < self.count and self.error is None

    def take(self) -> int | None:
        """The number of a range, which its taker must `end`."""
        with self._changed:
            if not self.has_more:
                return None
            self._taken += 1
            return self._taken - 1

    def is_turn_of(self, number: int) -> bool:
        return self._ended == number

    def wait_for_turn(self, number: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._ended == number)

    def end(self, number: int, error: BaseException | None) -> None:
        self.wait_for_turn(number)
        with self._changed:
            self.error = self.error or error
            self._ended += 1
            self._changed.notify_all()

    def finish(self) -> None:
        """Wait for the helpers, since they write into the job's memory. Raises the earliest range's error."""
        self.wait_for_turn(self._taken)
        if self.error:
            raise self.error


class Crew:
    """The passes that have ranges to spare, and the count of workers that may yet offer one."""

    def __init__(self, size: int) -> None:
        self._busy = size
        self._offers: list[Pass] = []
        self._changed = threading.Condition()

    @property
    def is_busy(self) -> bool:
        return self._busy > 0

    def offer(self, shared: Pass) -> None:
        with self._changed:
            self._offers.append(shared)
            self._changed.notify_all()

    def withdraw(self, shared: Pass) -> None:
        with self._changed:
            self._offers.remove(shared)
            self._changed.notify_all()

    def out_of_jobs(self) -> None:
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()

    def pass_to_help(self, most_seconds: float) -> Pass | None:
        """Waits for a change if there is none."""
        with self._changed:
            found = next((it for it in self._offers if it.has_more), None)
            if found is None and self.is_busy:
                self._changed.wait(most_seconds)
            return found
