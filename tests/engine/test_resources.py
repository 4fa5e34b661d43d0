"""Memory that runs out, and a GPU that fails."""

import subprocess
import sys

import pytest
import torch

from support import models
from support.tensors import assert_same, lazy, real_values, relative_error
from weightloom import core

# Allows a little more memory each time, so that the allocation that fails is a different one, until the job is done.
STARVED = """
import re, resource, torch
from weightloom import core
model = lambda n: core.StateDict.from_tensors({"blocks.0.a.weight": torch.randn(n, n)})
small, large = (model(256), model(256)), (model(1536), model(1536))
jobs = {
    "nvfp4": lambda a, b: core.quantize(a, "nvfp4"),
    "extract": lambda a, b: core.extract_lora(a, b, 512, device="cpu"),
    "budget": lambda a, b: core.quantize_to_budget(a, "3MB", workers=1),
}
for name, job in jobs.items():
    core.to_tensors(job(*small), workers=1)
    for spare in range(20, 400, 6):
        used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + spare * 2**20, resource.RLIM_INFINITY))
        try:
            core.to_tensors(job(*large), workers=1)
            break
        except core.WeightloomError as error:
            print(name, error)
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
    print(name, "done")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
@pytest.mark.slow
def test_out_of_memory_is_our_own_error():
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed memory goes back at once
    run = subprocess.run([sys.executable, "-I", "-c", STARVED], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    assert "extract Extract LoRA: out of memory at" in run.stdout and run.stdout.count("done") == 3


BASE, TUNED = (lazy(models.wan(seed, depth=1)) for seed in (0, 1))
JOBS = {
    "della": lambda device: core.merge_deltas(BASE, [TUNED], method="della", device=device),
    "extract": lambda device: core.extract_lora(TUNED, BASE, 4, dtype="fp32", device=device),
}


@pytest.mark.parametrize("job", JOBS)
def test_what_fails_on_the_gpu_is_done_on_the_cpu_and_reported(job, monkeypatch):
    for name, answer in (("is_available", True), ("is_initialized", True), ("current_device", 99)):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    result = JOBS[job]("auto")
    monkeypatch.undo()
    assert_same(core.to_tensors(result, report=result.report), core.to_tensors(JOBS[job]("cpu")))
    assert "computed on the CPU where the GPU failed" in str(result.report)
    assert "on the GPU" not in str(result.report) and "on cuda" not in str(result.report)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU: the GPU paths are not tested")
@pytest.mark.parametrize("job", JOBS)
def test_the_gpu_is_used_and_agrees_with_the_cpu(job):
    results = [JOBS[job](device) for device in ("cpu", "gpu")]
    core.to_tensors(results[1], report=(report := core.Report()))
    assert "computed on the GPU" in str(report) and "failed" not in str(report)
    expected, found = (real_values(core.bake_lora(BASE, it) if job == "extract" else it) for it in results)
    assert max(relative_error(found[key], expected[key]) for key in expected) < 1e-3
