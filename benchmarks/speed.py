"""Time and memory beside the peers, on Linux: `python tools/in_venv.py speed`. It needs 30 GB of disk."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from contenders import CONTENDERS, graph_of
from jobs import JOBS, Workload, add_job_arguments, make_inputs, values_in
from machine import AnonymousMemory, processor_seconds, wake_free_memory

from weightloom import core

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.comfy import find_comfy, python_of, running

OURS, BARE, PLAIN, *PEERS = CONTENDERS
FLOOR = "the floor"
HOSTED = "weightloom in ComfyUI"
ONCE_IF_SLOWER = 15  # seconds


def prepare_cache(files: list[Path], cold: bool) -> None:
    buffer = bytearray(2**22)
    for path in files:
        with path.open("rb", 0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


class Run(NamedTuple):
    seconds: float
    processor_seconds: float
    memory: int


def in_own_process(name: str, job: str, folder: Path, out: Path, size: int) -> Run:
    comfy, log = find_comfy() if name.startswith("ComfyUI") else None, out.with_name("log.txt")
    command = [python_of(comfy) if comfy else sys.executable, Path(__file__).with_name("contenders.py"), name, job]
    with log.open("w") as file:
        process = subprocess.Popen([*command, folder, out, str(size)], cwd=comfy or out, stdout=file, stderr=file)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    wake_free_memory(2**33 if name in PEERS else 2**32)
    with AnonymousMemory(process.pid) as memory:
        os.kill(process.pid, signal.SIGCONT)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    if process.wait():
        raise RuntimeError(f"exit {process.returncode}: {log.read_text().strip()[-300:]}")
    seconds, processor = map(float, (out / "measured.txt").read_text().split())
    return Run(seconds, processor, memory.rise)


def in_comfy(server: Any, job: Workload, folder: Path, out: Path, waits: list[float]) -> Run:
    """By the server's own clock. Meanwhile we time how long it takes to answer, seldom enough not to slow it."""
    graph = graph_of(job, folder, f"{out.name}/{time.time_ns()}")
    wake_free_memory()
    used, calls, history = processor_seconds(server.process.pid), [], None
    with AnonymousMemory(server.process.pid) as memory:
        prompt = server.queue(graph)
        while not history:
            time.sleep(0.4)
            asked, history = time.time(), server.call(f"/history/{prompt}")
            calls.append((asked, time.time()))
    events = server.finish(prompt).events
    started, ended = (events[f"execution_{name}"]["timestamp"] / 1000 for name in ("start", "success"))
    waits += [min(answered, ended) - asked for asked, answered in calls]  # after a prompt, ComfyUI collects garbage
    return Run(ended - started, processor_seconds(server.process.pid) - used, memory.rise)


def weights_of(path: Path) -> core.StateDict:
    """Without the record of a pruning, which a script's file lacks, so that Compare pairs the blocks by number."""
    model = core.load(path)
    return core.edit_metadata(model, remove=model.metadata)


def floor(job: Workload, bare: list[Run]) -> float:
    """The processor time of bare I/O and of one pass over the values in cache, divided among the cores."""
    values, started = np.ones(2**16, np.float32), time.thread_time()
    for _ in range(round(values_in(job) / len(values))):
        np.multiply(values, 1, out=values)
    one_pass = time.thread_time() - started
    return (median(run.processor_seconds for run in bare) + one_pass) / len(os.sched_getaffinity(0))


def measure(name: str, names: list[str], folder: Path, options: argparse.Namespace, server: Any) -> None:
    job = JOBS[name]
    runs: dict[str, list[Run]] = defaultdict(list)
    notes: dict[str, str] = defaultdict(str)
    waits: list[float] = []
    reference, out = options.folder / "output" / "reference", options.folder / "output" / "run"
    size = 0
    for _ in range(options.runs):
        for who in names:
            is_slow = who not in (OURS, HOSTED) and runs[who] and runs[who][0].seconds > ONCE_IF_SLOWER
            if is_slow or notes[who].startswith("failed"):
                continue
            out.mkdir()
            prepare_cache(job.files(folder), options.cold)
            try:
                if who == HOSTED:
                    result = in_comfy(server, job, folder, out, waits)
                else:
                    result = in_own_process(who, name, folder, out, size)
                if not size:  # ours goes first
                    size = core.load(out.rename(reference)).nbytes
                elif who not in (OURS, BARE) and not runs[who]:
                    notes[who] = f"{core.compare(weights_of(reference), weights_of(out)).total.relative_error:.1e}"
                runs[who].append(result)
            except RuntimeError as error:
                notes[who] = f"failed: {error}"
            shutil.rmtree(out, ignore_errors=True)

    times = {who: median(run.seconds for run in found) for who, found in runs.items() if found}
    times[FLOOR] = floor(job, runs[BARE])
    for who in names:
        figures = [""] * 7
        if found := runs[who]:
            figures = [
                f"{times[who]:.2f}",
                f"{min(found).seconds:.1f} to {max(found).seconds:.1f}" if len(found) > 1 else "one run",
                f"{median(run.processor_seconds for run in found):.1f}",
                *(f"{times[who] / times[it]:.2f}" for it in (BARE, FLOOR, OURS)),
                f"{max(run.memory for run in found) / 1e6:,.0f} MB",
            ]
        answers = f"; answers within {1000 * max(waits):.0f} ms" if who == HOSTED else ""
        print(f"| {job.title} | {who} | {' | '.join(figures)} | {notes[who]}{answers} |", flush=True)
    if unable := [who for who, (_, jobs) in CONTENDERS.items() if name not in jobs]:
        print(f"| {job.title} | not run: {', '.join(unable)} | | | | | | | | |", flush=True)
    shutil.rmtree(reference)


def main() -> None:
    parser = add_job_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the inputs from the page cache before each run")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--skip", action="append", default=[], choices=[PLAIN, HOSTED, *PEERS])
    parser.add_argument("--write-to", type=Path, help="another disk for the results, such as /dev/shm")
    options = parser.parse_args()
    folder = make_inputs(options.folder, options.jobs)
    against = " | ".join(f"Against {it}" for it in (BARE, FLOOR, OURS))
    print(f"| Job | Contender | Seconds | Range | Processor | {against} | Rise in memory | Differs by |")
    print("|---" * 10 + "|")
    with ExitStack() as stack:
        link, server = options.folder / "output", None
        link.unlink(missing_ok=True)
        link.symlink_to(stack.enter_context(TemporaryDirectory(dir=options.write_to or options.folder)))
        if comfy := find_comfy():
            for leftover in ("custom_nodes", "user"):
                shutil.rmtree(options.folder / leftover, ignore_errors=True)
            os.environ["WEIGHTLOOM_KERNELS"] = "always"  # as in a server that has loaded them for an earlier job
            server = stack.enter_context(running(comfy, options.folder))
        for name in options.jobs:
            able = [who for who in PEERS if name in CONTENDERS[who][1] and (comfy or "ComfyUI" not in who)]
            names = [OURS, BARE, PLAIN, *[HOSTED] * bool(server), *([] if options.no_peers else able)]
            measure(name, [who for who in names if who not in options.skip], folder, options, server)


if __name__ == "__main__":
    main()
