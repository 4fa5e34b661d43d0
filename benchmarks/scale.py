"""Full-size models under a hard limit on memory, on Linux: `python tools/in_venv.py scale`. It needs 16 GB of disk.

The large inputs are sparse files of zeros, so reading them costs no disk time. The outputs are really written.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from machine import peak_memory, reset_peak_memory
from safetensors.torch import save_file

from weightloom import core
from weightloom.cli.demo.random_wan import wan_shapes
from weightloom.core.families.spellings.table import Shapes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.layouts import sparse_file

MEMORY_LIMIT = 2 * 10**9
IMPORT = "import time, numpy, torch, tqdm; t = time.perf_counter(); import weightloom; print(time.perf_counter() - t)"


def umt5_xxl() -> Shapes:
    block = {f"0.SelfAttention.{letter}": (4096, 4096) for letter in "qkvo"}
    block |= {"1.DenseReluDense.wi_0": (10240, 4096), "1.DenseReluDense.wi_1": (10240, 4096)}
    block |= {"1.DenseReluDense.wo": (4096, 10240)}
    blocks = {f"encoder.block.{n}.layer.{name}.weight": shape for n in range(24) for name, shape in block.items()}
    return {"shared.weight": (256384, 4096), **blocks}


def sparse(shapes: Shapes) -> Callable[[Path], object]:
    return lambda path: sparse_file(path, {key: ("F32", shape) for key, shape in shapes.items()})


def small(count: int) -> Callable[[Path], object]:
    return lambda path: save_file(
        {f"blocks.{n // 10}.layer{n % 10}.weight": torch.randn(8, 8) for n in range(count)}, path
    )


Finish = Callable[[core.StateDict], core.StateDict]
CASES: dict[str, tuple[Callable[[Path], object], Finish]] = {
    "Wan 1.3B, merge, scaled fp8": (sparse(wan_shapes(30, 1536, 8960)), core.quantize),
    "Wan 14B with 4 blocks, merge, scaled fp8": (sparse(wan_shapes(4, 5120, 13824)), core.quantize),
    "Wan 14B, merge, scaled fp8": (sparse(wan_shapes(40, 5120, 13824)), core.quantize),
    "UMT5-XXL, merge, bf16": (sparse(umt5_xxl()), core.cast),
    "5,000 small tensors, merge, bf16": (small(5_000), core.cast),
    "50,000 small tensors, merge, bf16": (small(50_000), core.cast),
}


def run_case(name: str, folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    idle, started = reset_peak_memory(), time.perf_counter()
    models = [core.load(folder / f"{number}.safetensors") for number in (0, 1)]
    result = CASES[name][1](core.merge(models, [0.7, 0.3]))
    saved = core.save(result, folder / "out")
    seconds, rise = time.perf_counter() - started, peak_memory() - idle
    saved.path.unlink()

    def cancel(done: int, total: int) -> None:
        if done > min(total // 2, 10**9):
            raise KeyboardInterrupt(time.perf_counter())

    try:
        core.save(result, folder / "out", progress=cancel)
    except KeyboardInterrupt as asked:
        sizes = f"2 x {models[0].nbytes / 1e9:.3g} GB | {saved.nbytes / 1e9:.3g} GB"
        print(f"| {name} | {sizes} | {seconds:.1f} | {rise / 1e6:.0f} MB | {time.perf_counter() - asked.args[0]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build")
    parser.add_argument("--case", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        run_case(options.case, options.folder)
        return
    print("| Job | Read | Written | Seconds | Rise in memory | Seconds to cancel |\n" + "|---" * 6 + "|", flush=True)
    options.folder.mkdir(exist_ok=True)
    for name, (make, _) in CASES.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for number in (0, 1):
                make(Path(folder, f"{number}.safetensors"))
            subprocess.run([sys.executable, __file__, "--case", name, "--folder", folder], check=True)
    imports = [float(subprocess.check_output([sys.executable, "-I", "-c", IMPORT])) for _ in range(5)]
    print(f"\nImporting the pack beside torch takes {1000 * median(imports):.0f} ms.")


if __name__ == "__main__":
    main()
