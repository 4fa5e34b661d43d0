"""What workers and a sweep's files share, on Linux: `python tools/in_venv.py sharing`. It needs 3 GB in /dev/shm."""

import os
import re
import shutil
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median

from fidelity import row, table
from machine import wake_free_memory

from weightloom import core, host
from weightloom.cli.command_graph import run_graph
from weightloom.cli.demo.random_wan import random_model, wan_shapes
from weightloom.cli.host import FolderHost

FORMATS = "fp8_e4m3fn_scaled, int8_rotated, Q8_0, Q5_K_M, Q4_K_M"


def seconds_to_save(model: core.StateDict, path: Path, workers: int) -> float:
    wake_free_memory()
    started = time.perf_counter()
    saved = core.save(model, path, workers=workers)
    seconds = time.perf_counter() - started
    saved.path.unlink()
    return seconds


def one_tensor(folder: Path) -> None:
    shapes = {"blocks.0.ffn.0.weight": (32768, 4096)}
    a, b, c = (core.load(core.save(random_model(shapes, seed), folder / f"one_{seed}").path) for seed in range(3))
    cores = len(os.sched_getaffinity(0))
    table("One tensor of 134 million values", "Job", "Workers", "Seconds", "Times as fast as one")
    for name, model in (("q4_k.gguf", core.quantize(a, "Q4_K_S")), ("ties", core.merge_deltas(a, [b, c]))):
        timed = partial(seconds_to_save, model, folder / name)
        timed(cores)  # loads the kernels
        rounds = [{it: timed(it) for it in (1, 2, 4, 8, 16) if it <= cores} for _ in range(5)]
        for workers in rounds[0]:
            gain = median(it[1] / it[workers] for it in rounds)
            row(name, workers, f"{median(it[workers] for it in rounds):.2f}", f"{gain:.2f}")


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def sweep(folder: Path) -> None:
    for seed in (0, 1):
        core.save(random_model(wan_shapes(3, 1536, 8960), seed), folder / "checkpoints" / str(seed))
    table("A Sweep of a merge, which is saved, measured and hashed", "Formats", "Read", "Seconds")
    for formats in (FORMATS.partition(",")[0], FORMATS):
        nodes = [
            *(("Load", {"checkpoint": f"checkpoints/{seed}.safetensors"}) for seed in (0, 1)),
            ("Blend", {"state_dict_a": ["0", 0], "state_dict_b": ["1", 0]}),
            ("Sweep", {"x": formats}),
            ("Quantize", {"state_dict": ["2", 0], "format": ["3", 0]}),
            ("Save", {"state_dict": ["4", 0], "filename": "out/{x}"}),
        ]
        graph = {str(n): {"class_type": f"Weightloom{kind}", "inputs": it} for n, (kind, it) in enumerate(nodes)}
        before, started = bytes_read(), time.perf_counter()
        with host.using(FolderHost(folder, folder)), redirect_stdout(StringIO()):
            run_graph(graph)
        row(formats, f"{(bytes_read() - before) / 1e9:.2f} GB", f"{time.perf_counter() - started:.1f}")
        shutil.rmtree(folder / "out")


if __name__ == "__main__":
    os.environ["WEIGHTLOOM_KERNELS"] = "always"
    for measure in (one_tensor, sweep):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
            measure(Path(scratch))
