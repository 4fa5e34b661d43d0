"""Runs checks on every case, in ComfyUI's own Python. It prints each suite's failures, as JSON.

python main.py COMFYUI_FOLDER SUITE[,SUITE ...] [CASE ...]
"""

import gc
import importlib
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

folder, suites, *chosen = sys.argv[1:]
warnings.simplefilter("ignore")
gc.set_threshold(200_000)  # networks are very many small objects
logging.root.addHandler(logging.NullHandler())
sys.path.append(str(Path(__file__).parents[2]))
base = tempfile.TemporaryDirectory()
importlib.import_module("support.in_host").enter_comfy(folder, base.name)
importlib.import_module("torch").set_num_threads(1)
importlib.import_module("vocabularies").read_each_once()
if os.environ.get("WEIGHTLOOM_DYNAMIC_VRAM"):
    importlib.import_module("comfy.sd")
    importlib.import_module("support.dynamic_vram").enter()


def failure_of(check, name):
    try:
        check(name)
    except Exception as error:
        return f"{name}: {check.__name__}: {traceback.extract_tb(error.__traceback__)[-1].line}: {error!r}"[:800]


def result_of(suite):
    failures = [failure_of(check, name) for name in chosen or suite.CASES for check in suite.CHECKS]
    result = {"checked": len(failures), "failures": [it for it in failures if it]}
    return result | ({"uncovered": sorted(suite.uncovered())} if hasattr(suite, "uncovered") else {})


print(json.dumps({name: result_of(importlib.import_module(f"{name}_checks")) for name in suites.split(",") if name}))
