"""When numba is used, and what is said when it cannot be. Each case has a process of its own."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest

from support import models
from support.tensors import lazy, refused
from weightloom import core
from weightloom.core.fusion import choice

pytestmark = pytest.mark.slow

# Prints a line for each of two saves.
SAVES = """
import hashlib, sys, torch
from pathlib import Path
from weightloom import core
from weightloom.core.fusion import choice
{before}
torch.manual_seed(0)
a, b = (core.StateDict.from_tensors({{f"blocks.{{n}}.a.weight": torch.randn(96, 96) for n in range(4)}}) for _ in "ab")
for _ in range(2):
    saved = core.save(core.quantize(core.merge([a, b], [0.3, 0.7])), sys.argv[1], if_exists="replace")
    digest = hashlib.sha256(saved.path.read_bytes()).hexdigest()
    print(digest, "weightloom.core.fusion.kernels.casts" in sys.modules, ascii(str(saved.report)))
"""
DOUBLING = """
from pathlib import Path
from numba import int64
from weightloom.core.fusion.kernels.compiler import kernel

def is_from_the_cache():
    doubled = kernel(int64)(lambda it: 2 * it)
    assert doubled(21) == 42
    return bool(doubled.stats.cache_hits)

assert not is_from_the_cache() and is_from_the_cache()
for pattern in ("*.nbc", "*.nbi", "*.nbc.crc"):
    (path,) = Path().rglob(pattern)
    for start in (None, *range(0, path.stat().st_size, 2048)):
        data = path.read_bytes()
        path.write_bytes(data[:4] if start is None else data[:start] + b"\\xa5" * 512 + data[start + 512 :])
        assert not is_from_the_cache() and is_from_the_cache(), (pattern, start)
print("sound")
"""
# A job that counts as large, with a numba whose compiler has run.
LARGE = """
choice._WORTH_FUSING = choice._WORTH_LOADING = 0
choice._LONGEST_LOAD = 100
choice._kernels._marker = Path(sys.executable)
"""
# The first large job ever. Afterwards it waits for the compiler, and says whether that filled the cache.
FIRST = """
import atexit
choice._WORTH_FUSING = choice._WORTH_LOADING = choice._WORTH_COMPILING = 0
choice._kernels._marker = Path(sys.argv[1]).with_name("compiled")

def afterwards():
    assert choice._kernels._compiler.wait() == 0 and choice._kernels._marker.exists()
    from weightloom.core.fusion.kernels import blocks, casts
    print("compiled", bool(casts.store.stats.cache_hits and blocks._errors.stats.cache_hits), "")

atexit.register(afterwards)
"""


def saves(folder, before="", setting=""):
    command = [sys.executable, "-I", "-c", SAVES.format(before=before), folder / "out"]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"WEIGHTLOOM_KERNELS": setting})
    assert run.returncode == 0, run.stderr
    return [line.split(" ", 2) for line in run.stdout.splitlines()]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    (digest, is_fused, report), _ = saves(tmp_path_factory.mktemp("plain"), LARGE, " Never")
    assert is_fused == "False" and "numba" not in report
    return digest


@pytest.mark.parametrize(("before", "is_fused"), [(LARGE, "True"), ("", "False")])
def test_only_a_large_job_is_fused(before, is_fused, plain, tmp_path):
    pytest.importorskip("numba")
    for digest, found, report in saves(tmp_path, before):
        assert (digest, found) == (plain, is_fused) and "numba" not in report


def test_the_first_job_does_not_wait_for_the_compiler(plain, tmp_path):
    pytest.importorskip("numba")
    first, _, compiled = saves(tmp_path, FIRST)
    assert first[:2] == [plain, "False"] and compiled[:2] == ["compiled", "True"]


def test_a_cancel_does_not_wait_for_the_kernels(monkeypatch):
    pytest.importorskip("numba")
    released, kernels = threading.Event(), choice.Kernels()
    monkeypatch.setattr(kernels, "load", lambda names: released.wait(60))
    monkeypatch.setattr(kernels, "are_loaded", lambda names: False)
    monkeypatch.setattr(kernels, "_marker", Path(sys.executable))
    for name, value in (("_kernels", kernels), ("_WORTH_FUSING", 0), ("_WORTH_LOADING", 0)):
        monkeypatch.setattr(choice, name, value)
    with pytest.raises(ZeroDivisionError):
        core.to_tensors(core.quantize(lazy(models.wan(depth=1))), progress=lambda *_: 1 / 0)
    assert kernels.are_loading
    released.set()


def test_a_large_job_without_it_mentions_it_once(plain, tmp_path):
    first, second = saves(tmp_path, f"{LARGE}sys.modules['numba'] = None")
    assert first[0] == second[0] == plain
    assert f"numpy=={numpy.__version__}" in first[2]
    assert "faster with numba" in first[2] and "Warning" not in first[2] and "numba" not in second[2]


@pytest.mark.parametrize(
    "fault", ["raise ImportError('Numba needs NumPy 2.2 or less.')", "raise OSError('No DLL')", ""]
)
def test_a_broken_numba_is_reported_once(fault, plain, tmp_path):
    (tmp_path / "numba.py").write_text(fault)
    first, second = saves(tmp_path, f"{LARGE}sys.path.insert(0, {str(tmp_path)!r})")
    assert first[0] == second[0] == plain
    assert first[2].count("Warning: numba is installed but does not work") == 1 and fault[-8:-2] in first[2]
    assert "Warning" not in second[2]


def test_damage_anywhere_in_the_cache_is_found_and_compiled_again(tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "doubling.py").write_text(DOUBLING)
    run = subprocess.run([sys.executable, "doubling.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "sound\n", run.stderr


def test_a_misspelt_setting_is_refused(monkeypatch):
    monkeypatch.setenv("WEIGHTLOOM_KERNELS", "off")
    with refused("WEIGHTLOOM_KERNELS", "never"):
        core.to_tensors(lazy(models.wan(depth=1)))
