"""Runs mypy on a copy of the source under its import name: a checkout's folder may be called anything."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

with tempfile.TemporaryDirectory() as scratch:
    for source in (
        ROOT.glob("*.py"),
        *(ROOT.glob(f"{folder}/**/*.py") for folder in ("core", "host", "nodes", "graphs", "cli")),
    ):
        for path in source:
            copy = Path(scratch, "weightloom", path.relative_to(ROOT))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
    for folder in ("benchmarks", "tools"):
        shutil.copytree(ROOT / folder, Path(scratch, folder))
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    status = subprocess.call([sys.executable, "-m", "mypy", *map(str, options), "."], cwd=scratch)
sys.exit(status)
