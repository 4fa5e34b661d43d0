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
BENCHMARKS = (
    "speed",
    "steps",
    "scale",
    "flat",
    "sharing",
    "rounding",
    "carrying",
    "merging",
    "ingredients",
    "loras",
    "blocks",
    "sweeps",
    "bridges",
)
# Each task's commands. `-I` keeps our `nodes` folder off the import path.
PYTEST = ["-I", "-m", "pytest", "--dist", "loadfile", "--no-loadscope-reorder"]
TASKS = {
    "demo": [["-I", "-m", "weightloom", "demo"]],
    "quick": [[*PYTEST, "-n", "2", "--quick"]],
    "test": [[*PYTEST, "-n", "3"]],  # for two cores: the browser tests mostly wait
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["tools/type_check.py"]],
    **{name: [[f"benchmarks/{name}.py"]] for name in BENCHMARKS},
    "fidelity": [["benchmarks/fidelity_of_digits.py"], ["benchmarks/fidelity.py"]],
}
INSTALLS = {
    "demo": [["--editable", ".[fast]"]],
    "development": [["--editable", ".[test,fast,lint]"], ["--no-deps", *PEERS]],
}


def run(commands: list[list[str]]) -> None:
    for command in commands:
        if status := subprocess.call([PYTHON, *command], cwd=ROOT):
            sys.exit(status)


def install(name: str) -> None:
    """Only if the requirements have changed since the last time: pip is slow, and needs the network."""
    if not PYTHON.exists():
        print(f"Setting up {VENV}. Installing torch takes a few minutes, once.", flush=True)
        venv.create(VENV, with_pip=True)
    stamp, wanted = VENV / f"installed-{name}", repr((ROOT, INSTALLS[name], (ROOT / "pyproject.toml").read_bytes()))
    if not stamp.exists() or stamp.read_bytes() != wanted.encode():
        run([["-m", "pip", "install", "--quiet", *what] for what in INSTALLS[name]])
        stamp.write_bytes(wanted.encode())


def main() -> int:
    if len(sys.argv) < 2 or (task := sys.argv[1]) not in TASKS:
        print(f"usage: python tools/in_venv.py {'|'.join(TASKS)} [ARGUMENTS]", file=sys.stderr)
        return 2
    install("demo" if task == "demo" else "development")
    run([[*command, *sys.argv[2:]] for command in TASKS[task]])
    return 0


if __name__ == "__main__":
    sys.exit(main())
