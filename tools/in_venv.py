"""Runs the demo, the tests, the linters or a benchmark in `.venv`, which it sets up first. It needs only Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# Oracles and contenders. Most of what they depend on is of no use to us.
PEERS = ["mergekit==0.1.5", "sd-mecha==1.1.8", "convert_to_quant==1.3.4", "mlxtend==0.25.0"]
BENCHMARKS = ("speed", "steps", "scale", "flat", "rounding", "loras", "blocks", "sweeps", "bridges")
# The extras that each task needs, and its commands. `-I` keeps our `nodes` folder off the import path.
TASKS = {
    "demo": ("[fast]", [["-I", "-m", "weightloom", "demo"]]),
    "test": ("[test,fast]", [["-I", "-m", "pytest", "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"]]),
    "lint": ("[lint]", [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["tools/type_check.py"]]),
    **{name: ("[test,fast]", [[f"benchmarks/{name}.py"]]) for name in BENCHMARKS},
    "fidelity": ("[test,fast]", [["benchmarks/fidelity_of_digits.py"], ["benchmarks/fidelity.py"]]),
}


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        print(f"usage: python tools/in_venv.py {'|'.join(TASKS)} [ARGUMENTS]", file=sys.stderr)
        return 2
    extras, commands = TASKS[sys.argv[1]]
    if not PYTHON.exists():
        print(f"Setting up {VENV}. Installing torch takes a few minutes, once.", flush=True)
        venv.create(VENV, with_pip=True)
    installs = [["--editable", f".{extras}"], *([["--no-deps", *PEERS]] if "test" in extras else [])]
    steps = [["-m", "pip", "install", "--quiet", *what] for what in installs]
    for step in steps + [[*command, *sys.argv[2:]] for command in commands]:
        if status := subprocess.call([PYTHON, *step], cwd=ROOT):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
