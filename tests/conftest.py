import os
from contextlib import suppress

# Before torch is imported. Its idle threads would spin on a core that another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from xdist.scheduler import LoadFileScheduling

from support.comfy import find_comfy, find_oldest_comfy, running

_NO_COMFY = "no ComfyUI was found: set COMFYUI_DIR"
_NO_OLDEST = "no ComfyUI 0.3.64 was found: set COMFYUI_OLDEST_DIR"


def _server(folder, reason, tmp_path_factory):
    if folder is None:
        pytest.skip(reason)
    with running(folder, tmp_path_factory.mktemp("comfy")) as server:
        yield server


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    yield from _server(find_comfy(), _NO_COMFY, tmp_path_factory)


@pytest.fixture(scope="session")
def oldest_comfy(tmp_path_factory):
    yield from _server(find_oldest_comfy(), _NO_OLDEST, tmp_path_factory)


@pytest.fixture(params=["comfy", "oldest_comfy"])
def any_comfy(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def links(tmp_path_factory):
    link = tmp_path_factory.mktemp("links") / "link"
    with suppress(OSError):
        link.symlink_to(link.parent)
    if not link.is_symlink():
        pytest.skip("symbolic links cannot be made here")


class _EditorAsOneFile(LoadFileScheduling):
    """Its files share their windows, which each worker would have to open again."""

    def _split_scope(self, nodeid):
        return "editor" if nodeid.startswith("tests/editor/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _EditorAsOneFile(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_terminal_summary(terminalreporter):
    for folder, reason in ((find_comfy(), _NO_COMFY), (find_oldest_comfy(), _NO_OLDEST)):
        if folder is None:
            terminalreporter.write_line(f"NOT TESTED in the real host: {reason}.", yellow=True, bold=True)
