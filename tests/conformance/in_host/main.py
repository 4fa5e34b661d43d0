"""Runs checks on every case, in ComfyUI's own Python. It prints each check's failure for each case, as JSON.

python main.py COMFYUI_FOLDER MODULE [CASE ...]
"""

import gc
import importlib
import importlib.util
import json
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path

folder, module, *chosen = sys.argv[1:]
warnings.simplefilter("ignore")
gc.set_threshold(200_000)  # networks are very many small objects
sys.dont_write_bytecode = True
sys.path.insert(0, folder)
importlib.import_module("comfy.cli_args").args.cpu = True
importlib.import_module("torch").set_num_threads(1)
importlib.import_module("vocabularies").read_each_once()
logging.root.addHandler(logging.NullHandler())

spec = importlib.util.spec_from_file_location("weightloom", Path(__file__).parents[3] / "__init__.py")
sys.modules["weightloom"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["weightloom"])

if os.environ.get("WEIGHTLOOM_DYNAMIC_VRAM"):
    sys.path.append(str(Path(__file__).parents[2]))
    importlib.import_module("comfy.sd")
    importlib.import_module("support.dynamic_vram").enter()

suite, failures = importlib.import_module(module), {}
for name in chosen or suite.CASES:
    for check in suite.CHECKS:
        try:
            check(name)
            failure = ""
        except Exception as error:
            failure = f"{traceback.extract_tb(error.__traceback__)[-1].line}: {error!r}"[:700]
        failures.setdefault(check.__name__, {})[name] = failure
print(json.dumps({"failures": failures, "uncovered": sorted(suite.uncovered())}))
