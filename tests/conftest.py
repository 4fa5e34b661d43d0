import os
from contextlib import suppress

# Before torch is imported. Its idle threads would spin on a core that another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Or each worker and each ComfyUI would compile its sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch
from xdist.scheduler import LoadFileScheduling

from support import tiers
from support.comfy import find_comfy, find_gguf_pack, find_oldest_comfy, running


@pytest.fixture(autouse=True)
def seeded():
    """So that no test's random numbers depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    with running(find_comfy(), tmp_path_factory.mktemp("comfy")) as server:
        yield server


@pytest.fixture(scope="session")
def oldest_comfy(tmp_path_factory):
    with running(find_oldest_comfy(), tmp_path_factory.mktemp("comfy")) as server:
        yield server


@pytest.fixture(scope="session")
def comfy_with_flags(tmp_path_factory):
    """One server for all the tests that need a flag."""
    with running(find_comfy(), tmp_path_factory.mktemp("comfy"), "--disable-metadata", "--cache-classic") as server:
        yield server


@pytest.fixture(params=["comfy", "oldest_comfy"])
def any_comfy(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def gguf_pack():
    tiers.full_tier_only()
    return find_gguf_pack() or pytest.skip("ComfyUI-GGUF is neither in ComfyUI's custom_nodes nor beside it")


@pytest.fixture
def links(tmp_path_factory):
    link = tmp_path_factory.mktemp("links") / "link"
    with suppress(OSError):
        link.symlink_to(link.parent)
    if not link.is_symlink():
        pytest.skip("symbolic links cannot be made here")


class _ByServer(LoadFileScheduling):
    """Tests that share servers and windows go to one worker, or each would have to start its own."""

    def _split_scope(self, nodeid):
        if nodeid.startswith("tests/editor/"):
            return "newer frontend" if "newer-" in nodeid else "own frontend"
        return "host" if nodeid.startswith("tests/host/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _ByServer(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only what is fast and needs no host, browser or download")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes too long for the quick tier")
    tiers.is_quick = config.getoption("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        tiers.full_tier_only()


def pytest_report_teststatus(report):
    """Counted apart, so that a skip still means that this machine lacks something."""
    return (tiers.LEFT_OUT, "", "") if report.skipped and tiers.LEFT_OUT in str(report.longrepr) else None


def pytest_terminal_summary(terminalreporter):
    hosts = {"COMFYUI_DIR": find_comfy(), "COMFYUI_OLDEST_DIR": find_oldest_comfy()}
    for variable, folder in hosts.items():
        if folder is None and not tiers.is_quick:
            terminalreporter.write_line(f"NOT TESTED in a real host: set {variable}.", yellow=True, bold=True)
