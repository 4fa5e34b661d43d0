from importlib.resources import files

import pytest
from playwright.sync_api import expect

from support.comfy import find_comfy, running
from support.editor import WINDOWS, chromium, opened

expect.set_options(timeout=15_000)


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def newer_comfy(tmp_path_factory):
    """The same ComfyUI, with the frontend that the `test` extra pins."""
    frontend = files("comfyui_frontend_package") / "static"
    with running(find_comfy(), tmp_path_factory.mktemp("newer"), "--front-end-root", frontend) as server:
        yield server


@pytest.fixture(scope="package", params=WINDOWS)
def window(request, browser):
    """Loading the frontend costs more than most tests."""
    server = request.getfixturevalue("comfy" if request.param.startswith("own") else "newer_comfy")
    with opened(browser, server, vue=request.param.endswith("vue")) as editor:
        yield editor


@pytest.fixture
def editor(window):
    """Any console error of ours fails the test."""
    yield window
    errors, window.errors[:] = list(window.errors), []
    window.page.keyboard.press("Escape")
    window.close_tabs()
    assert errors == []
