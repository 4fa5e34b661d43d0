"""A real ComfyUI, started with its own Python on loopback, and driven over HTTP."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.graphs import Graph
from support.tensors import written
from support.tiers import full_tier_only

PACK = Path(__file__).parents[2]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Context width, pooled width and latent shape.
_SAMPLING = {
    "wan": (4096, 0, "1,16,2,8,8"),
    "flux": (32, 16, "1,16,8,8"),
    "pixart": (4096, 0, "1,4,40,40"),
    "unet": (768, 0, "1,4,8,8"),
}


def find_comfy():
    if "COMFYUI_DIR" in os.environ:
        return _if_comfy(Path(os.environ["COMFYUI_DIR"]))
    return _if_comfy(PACK.parent.parent) or _if_comfy(Path.home() / "comfy" / "ComfyUI")


def find_oldest_comfy():
    return _if_comfy(Path(os.environ.get("COMFYUI_OLDEST_DIR", Path.home() / "comfy" / "ComfyUI-0.3.64")))


def find_gguf_pack():
    comfy = find_comfy()
    places = [comfy / "custom_nodes" / "ComfyUI-GGUF", comfy.parent / "ComfyUI-GGUF"] if comfy else []
    return next((place for place in places if (place / "loader.py").is_file()), None)


def _if_comfy(folder):
    return folder if (folder / "main.py").is_file() and (folder / "comfy").is_dir() else None


def python_of(comfy):
    """Whatever starts a host asks here first, so this is where tests leave that cannot have one."""
    full_tier_only()
    if comfy is None:
        pytest.skip("that ComfyUI was not found: set COMFYUI_DIR, or COMFYUI_OLDEST_DIR for 0.3.64")
    places = [f"{venv}/{exe}" for venv in (".venv", "venv") for exe in ("bin/python", "Scripts/python.exe")]
    places.append("../python_embeded/python.exe")
    own = next((comfy / place for place in places if (comfy / place).exists()), sys.executable)
    return os.environ.get("COMFYUI_PYTHON", own)


def printed_in(comfy, *arguments, **environment):
    """The lines that ComfyUI's own Python prints, when it is run with these arguments."""
    command = [python_of(comfy), *arguments]
    done = subprocess.run(command, cwd=comfy, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


@contextmanager
def running(comfy, base, *flags):
    """The pack is copied in under a folder name that is no Python name, as clones often are."""
    python, pack = python_of(comfy), base / "custom_nodes" / "my-loom-main"
    shutil.copytree(PACK, pack, ignore=shutil.ignore_patterns(".*", "tests", "*.nb?", "models", "output", "build"))
    shutil.copy(Path(__file__).with_name("probe_nodes.py"), base / "custom_nodes")
    if gguf_pack := find_gguf_pack():
        shutil.copytree(gguf_pack, base / "custom_nodes" / "ComfyUI-GGUF", ignore=shutil.ignore_patterns(".*"))
    (base / "user").mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, "main.py", "--cpu", "--disable-api-nodes", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--base-directory", base, "--database-url", "sqlite:///:memory:", *flags]
    with (base / "log.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=comfy, stdout=log, stderr=log)
    try:
        server = Server(f"http://127.0.0.1:{port}", base, process)
        server.wait_until(server.is_up, seconds=180)
        yield server
    finally:
        process.kill()
        process.wait()


class Failure(Exception):
    def __init__(self, node, message):
        super().__init__(f"node {node}: {message}")
        self.node, self.message = node, message


class Server:
    def __init__(self, url, base, process):
        self.url, self.base, self.process = url, base, process
        self.models, self.output = base / "models", base / "output"

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request, timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return json.loads(error.read())

    def is_up(self):
        try:
            return self.call("/system_stats")
        except OSError:
            return None

    def log(self):
        return (self.base / "log.txt").read_text(errors="replace")

    def wait_until(self, condition, seconds=300):
        start = time.monotonic()
        while not (value := condition()):
            waited = time.monotonic() - start
            assert self.process.poll() is None and waited < seconds, self.log()[-3000:]
            time.sleep(min(0.02 + waited / 20, 0.2))  # each question takes the server from its work
        return value

    def add(self, name, tensors, metadata=None):
        written(self.models / name, tensors, metadata)
        return name

    def queue(self, graph, **extra):
        answer = self.call("/prompt", {"prompt": graph, "client_id": "tests", **extra})
        for node, fault in answer.get("node_errors", {}).items():
            raise Failure(node, "; ".join(error["details"] for error in fault["errors"]))
        assert "prompt_id" in answer, answer
        return answer["prompt_id"]

    def finish(self, prompt_id):
        history = self.wait_until(lambda: self.call(f"/history/{prompt_id}").get(prompt_id))
        events = dict(history["status"]["messages"])
        if error := events.get("execution_error"):
            raise Failure(error["node_id"], error["exception_message"])
        return Run(self, history["outputs"], events)

    def run(self, graph, **extra):
        return self.finish(self.queue(graph, **extra))

    def sample_file(self, name, family):
        """Through the stock loader. `name` is within diffusion_models."""
        graph = Graph()
        latent = sample(graph, graph.stock("UNETLoader", unet_name=name, weight_dtype="default"), family)
        return self.run(graph).tensors(latent)["samples"]


class Run:
    def __init__(self, server, outputs, events):
        self.server, self.outputs, self.events = server, outputs, events
        self.cached = set(events.get("execution_cached", {}).get("nodes", ()))

    def text(self, node):
        return self.outputs[node[0]]["text"][0]

    def tensors(self, node):
        return load_file(self.outputs[node[0]]["file"][0])

    def each(self, node):
        """What a ProbeKeep got from a list."""
        return [load_file(file)["samples"] for file in self.outputs[node[0]]["file"]]


def sample(graph, model, family, positive=None):
    """Two steps of the stock KSampler. Returns the node that keeps the latent."""
    width, pooled, shape = _SAMPLING[family]
    inputs = graph.stock("ProbeInputs", width=width, pooled=pooled, shape=shape)
    settings = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    prompts = {"positive": positive or inputs, "negative": inputs}
    latent = graph.stock("KSampler", model=model, latent_image=[inputs[0], 1], **prompts, **settings)
    return graph.stock("ProbeKeep", value=latent)
