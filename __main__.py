"""`python -m weightloom`, or `python custom_nodes/FOLDER` for a clone that was never installed."""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        root = Path(__file__).resolve().parent
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
        spec = importlib.util.spec_from_file_location("weightloom", root / "__init__.py")
        assert spec and spec.loader
        sys.modules["weightloom"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["weightloom"])
    sys.exit(importlib.import_module("weightloom.cli.main").main())
