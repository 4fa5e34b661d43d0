import pytest

from support.editor import chromium, opened


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=["canvas", "vue"])
def editor(request, browser, comfy):
    with opened(browser, comfy, vue=request.param == "vue") as editor:
        yield editor
