"""Time and memory beside the peers, on Linux: `python tools/in_venv.py speed`. It needs 30 GB of disk."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from contenders import CONTENDERS, graph_of, peak_memory, reset_peak_memory, wake_free_memory
from jobs import JOBS, Job, add_job_arguments, make_inputs

from weightloom import core

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.comfy import find_comfy, python_of, running

OURS, BARE, HOSTED = "weightloom", "bare I/O", "weightloom in ComfyUI"
ONCE_IF_SLOWER = 15  # seconds


def prepare_cache(files: list[Path], cold: bool) -> None:
    buffer = bytearray(2**22)
    for path in files:
        with path.open("rb", 0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def in_own_process(name: str, job: str, folder: Path, out: Path, size: int) -> tuple[float, int]:
    comfy = find_comfy() if name.startswith("ComfyUI") else None
    command = [python_of(comfy) if comfy else sys.executable, Path(__file__).with_name("contenders.py"), name, job]
    done = subprocess.run([*command, folder, out, str(size)], cwd=comfy or out, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"exit {done.returncode}: {done.stderr.strip()[-300:]}")
    seconds, memory = (out / "measured.txt").read_text().split()
    return float(seconds), int(memory)


def in_comfy(server: Any, job: Job, folder: Path, out: Path, waits: list[float]) -> tuple[float, int]:
    """By the server's own clock. Meanwhile we time how long it takes to answer, seldom enough not to slow it."""
    graph = graph_of(job, folder, f"{out.name}/{time.time_ns()}")
    wake_free_memory()
    idle, prompt = reset_peak_memory(server.process.pid), server.queue(graph)
    calls, history = [], None
    while not history:
        time.sleep(0.4)
        asked, history = time.time(), server.call(f"/history/{prompt}")
        calls.append((asked, time.time()))
    events = server.finish(prompt).events
    started, ended = (events[f"execution_{name}"]["timestamp"] / 1000 for name in ("start", "success"))
    waits += [min(answered, ended) - asked for asked, answered in calls]  # after a prompt, ComfyUI collects garbage
    return ended - started, peak_memory(server.process.pid) - idle


def measure(name: str, names: list[str], folder: Path, options: argparse.Namespace, server: Any) -> None:
    job, scratch = JOBS[name], options.folder / "output"
    runs: dict[str, list[tuple[float, int]]] = defaultdict(list)
    notes: dict[str, str] = defaultdict(str)
    waits: list[float] = []
    reference, out = scratch / "reference", scratch / "run"
    shutil.rmtree(scratch, ignore_errors=True)
    reference.mkdir(parents=True)
    in_own_process(OURS, name, folder, reference, 0)
    expected = core.load(reference)
    for _ in range(options.runs):
        for who in names:
            if notes[who].startswith("failed") or (who != OURS and runs[who] and runs[who][0][0] > ONCE_IF_SLOWER):
                continue
            out.mkdir()
            prepare_cache(job.files(folder), options.cold)
            try:
                result = (
                    in_comfy(server, job, folder, out, waits)
                    if who == HOSTED
                    else in_own_process(who, name, folder, out, expected.nbytes)
                )
                if who != BARE and not runs[who]:
                    notes[who] = f"{core.compare(expected, core.load(out)).total.relative_error:.1e}"
                runs[who].append(result)
            except RuntimeError as error:
                notes[who] = f"failed: {error}"
            shutil.rmtree(out)

    times = {who: median(seconds for seconds, _ in found) for who, found in runs.items() if found}
    for who in names:
        figures = ["", "", "", "", ""]
        if found := runs[who]:
            spread = f"{min(found)[0]:.1f} to {max(found)[0]:.1f}" if len(found) > 1 else "one run"
            memory = f"{max(memory for _, memory in found) / 1e6:,.0f} MB"
            figures = [f"{times[who]:.2f}", spread, *(f"{times[who] / times[it]:.2f}" for it in (BARE, OURS)), memory]
        answers = f"; answers within {1000 * max(waits):.0f} ms" if who == HOSTED else ""
        print(f"| {job.title} | {who} | {' | '.join(figures)} | {notes[who]}{answers} |", flush=True)
    if unable := [who for who, (_, jobs) in CONTENDERS.items() if name not in jobs]:
        print(f"| {job.title} | not run: {', '.join(unable)} | | | | | | |", flush=True)
    shutil.rmtree(scratch)


def main() -> None:
    parser = add_job_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the inputs from the page cache before each run")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    folder = make_inputs(options.folder, options.jobs)
    print("| Job | Contender | Seconds | Range | Against bare I/O | Against ours | Rise in memory | Differs by |")
    print("|---" * 8 + "|")
    with ExitStack() as stack:
        server = None
        if comfy := find_comfy():
            for leftover in ("custom_nodes", "user"):
                shutil.rmtree(options.folder / leftover, ignore_errors=True)
            server = stack.enter_context(running(comfy, options.folder))
        for name in options.jobs:
            able = [who for who, (_, jobs) in CONTENDERS.items() if name in jobs and (comfy or "ComfyUI" not in who)]
            names = [OURS, BARE, *[HOSTED] * bool(server), *([] if options.no_peers else able[2:])]
            measure(name, names, folder, options, server)


if __name__ == "__main__":
    main()
