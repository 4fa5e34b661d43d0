"""Decides, from shapes alone, what is computed together and what must be held in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from . import memory
from .bits import FLOATS
from .stage import Stage
from .step import Step

_ALIGNMENT = 64


@dataclass
class Job:
    """The work for one tensor, or for a few that share steps. Held stages come first."""

    held_stages: list[Stage]
    output_stages: list[Stage]
    offsets: dict[Step, int]  # where each held result lies in the job's block of memory
    held_bytes: int
    has_arithmetic: bool
    sources: set[Step]  # in which NaN or inf is a fault, since no later step replaces it
    guarded: set[Step]  # whose NaN or inf would stop the job anyway, so that they need no separate check


def group(outputs: Mapping[str, Step]) -> list[list[str]]:
    """Put outputs that share a computed step or a large source together, so that it is computed or read once."""
    leader = {key: key for key in outputs}

    def find(key: str) -> str:
        while leader[key] != key:
            leader[key] = leader[leader[key]]
            key = leader[key]
        return key

    first_user: dict[Step, str] = {}
    for key, output in outputs.items():
        pending = [output]
        while pending:
            step = pending.pop()
            if step in first_user:
                leader[find(key)] = find(first_user[step])
            elif step.parents or step.is_whole or not step.is_small:
                first_user[step] = key
                pending += step.parents
    groups = defaultdict(list)
    for key in outputs:
        groups[find(key)].append(key)
    return list(groups.values())


def plan(outputs: Iterable[Step]) -> Job:
    """Plan a job. A result that several passes need is held if it fits, and else is read or computed in each."""
    outputs = list(outputs)
    limit = memory.MOST_HELD
    choices: list[Callable[[Step], bool]] = [
        lambda step: True,
        lambda step: bool(step.parents),  # a file that was just read is still in the page cache
        lambda step: step.nbytes <= limit // 2,
        lambda step: step.nbytes <= limit // 16,
    ]
    for may_hold in choices:
        job = _plan(outputs, may_hold)
        if job.held_bytes <= limit:
            return job
    return min((_plan(outputs, it) for it in choices), key=lambda job: job.held_bytes)


def _plan(outputs: list[Step], may_hold: Callable[[Step], bool]) -> Job:
    by_length: dict[int, Stage] = {}
    users: dict[Step, set[Stage]] = defaultdict(set)
    for step in dict.fromkeys(outputs):
        stage = by_length.setdefault(step.numel, Stage([]))
        stage.results.append(step)
        users[step].add(stage)
    output_stages = list(by_length.values())

    order = inputs_first(list(users))
    needed_whole = {parent for step in order for parent in step.whole_inputs}
    held_stages = []
    for step in reversed(order):
        stages = users[step]
        if step.is_whole or step.is_summary or step in needed_whole or (len(stages) > 1 and may_hold(step)):
            held_stages.append(Stage([step]))
            stages = {held_stages[-1]}
        for stage in stages:
            stage.steps.append(step)
        for parent in step.parents:
            users[parent] |= stages
    held_stages.reverse()
    for stage in held_stages + output_stages:
        stage.steps.reverse()

    offsets, held_bytes = _lay_out(held_stages, users)
    held_bytes += max(step.working_bytes for step in order)  # reserved, and never touched
    has_arithmetic = any(step.is_arithmetic for step in order)
    sources = {step for step in order if step.is_source and step.dtype in FLOATS}
    sources -= set(inputs_first([step for step in order if step.replaces_non_finite]))
    return Job(held_stages, output_stages, offsets, held_bytes, has_arithmetic, sources, _guarded(order, outputs))


def _guarded(order: list[Step], outputs: list[Step]) -> set[Step]:
    """The steps whose every value reaches, undisguised, a step that stops at NaN and inf."""
    guarded = {step for step in outputs if step.stops_non_finite and not step.hides_non_finite}
    for step in reversed(order):
        is_clear = step in guarded and not (step.is_arithmetic and step.hides_non_finite)
        if is_clear or (step.is_summary and step.stops_non_finite):
            guarded.update(it for it in step.inputs if it.numel <= step.length)
    return guarded


def inputs_first(outputs: list[Step]) -> list[Step]:
    """Sort steps topologically, deepest branch first to keep few chunks alive. Chains are too long for recursion."""
    order: list[Step] = []
    seen: set[Step] = set()
    pending = [(step, False) for step in reversed(outputs)]
    while pending:
        step, parents_done = pending.pop()
        if parents_done:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            pending.append((step, True))
            deepest_first = sorted(step.parents, key=lambda parent: -parent.depth)
            pending += [(parent, False) for parent in reversed(deepest_first)]
    return order


def _lay_out(stages: list[Stage], users: Mapping[Step, set[Stage]]) -> tuple[dict[Step, int], int]:
    """Place held results in one block. Each gives its slot up after the last stage that reads it."""
    position = {stage: index for index, stage in enumerate(stages)}
    offsets: dict[Step, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # offsets, by slot size
    expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
    total = 0
    for index, stage in enumerate(stages):
        (step,) = stage.results
        size = -(-step.nbytes // _ALIGNMENT) * _ALIGNMENT
        if not free[size]:
            free[size].append(total)
            total += size
        offsets[step] = free[size].pop()
        last_use = max(position.get(user, len(stages)) for user in users[step])
        expiring[last_use].append((size, offsets[step]))
        for slot_size, offset in expiring.pop(index, ()):
            free[slot_size].append(offset)
    return offsets, total
