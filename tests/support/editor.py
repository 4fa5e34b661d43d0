"""ComfyUI's real frontend in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium on PATH: the editor is not tested")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@contextmanager
def opened(browser, server, vue=False, palette="dark", size=(1700, 1100)):
    settings = {"TutorialCompleted": True, "VueNodes.Enabled": vue, "ColorPalette": palette, "Minimap.Visible": False}
    server.call("/api/settings", {f"Comfy.{name}": value for name, value in settings.items()})
    with browser.new_context(viewport=dict(zip(("width", "height"), size, strict=True))) as context:
        context.route(lambda url: not url.startswith((server.url, "blob:", "data:")), lambda route: route.abort())
        editor = Editor(context.new_page(), server)
        yield editor
        assert editor.errors == [], editor.errors


class Editor:
    def __init__(self, page, server):
        self.page, self.server, self.errors = page, server, []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self._note(error.stack or ""))
        page.on("console", lambda it: it.type == "error" and self._note(f"{it.text} {it.location['url']}"))
        page.goto(server.url)
        self.wait_until_ready()

    def _note(self, text):
        if "my-loom-main" in text or "/weightloom/" in text:
            self.errors.append(text)

    def wait_until_ready(self):
        self.page.wait_for_function(
            "() => !!(window.LiteGraph?.registered_node_types.WeightloomLoad && window.app?.graph)"
        )
        self.page.wait_for_function(
            "() => !!app.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
        )
        self.settle()

    def js(self, body, **values):
        """`node(id)`, `widget(id, name)` and the values are in scope."""
        helpers = """const node = (id) => app.graph.getNodeById(id);
            const widget = (id, name) => node(id).widgets.find((it) => it.name === name);"""
        return self.page.evaluate(f"async ({{{', '.join(values)}}}) => {{ {helpers} {body} }}", values)

    def settle(self):
        self.page.wait_for_timeout(700)

    def show(self, graph, columns=4, width=410, height=480):
        """Open an API graph, laid out in rows."""
        self.js(
            """await app.loadApiJson(graph, "test");
            app.graph.nodes.forEach((it, n) => {
              it.pos = [90 + width * (n % columns), 140 + height * Math.floor(n / columns)];
            });
            app.canvas.ds.offset = [0, 0]; app.canvas.ds.scale = 1; app.graph.setDirtyCanvas(true, true);""",
            graph=graph,
            columns=columns,
            width=width,
            height=height,
        )
        self.settle()

    def value(self, node, name):
        return self.js("return widget(id, name).value", id=node[0], name=name)

    def set(self, node, name, value):
        self.js(
            "widget(id, name).value = value; widget(id, name).callback?.(value)", id=node[0], name=name, value=value
        )

    def prompt(self):
        return self.js("return (await app.graphToPrompt()).output")

    def workflow(self):
        return self.js("return JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")

    def queue(self):
        with self.page.expect_response("**/api/prompt") as answer:
            self.js("await app.queuePrompt(0)")
        run = self.server.finish(answer.value.json()["prompt_id"])
        self.settle()
        return run

    def drop(self, path):
        self.js("""window.picker = Object.assign(document.createElement("input"), {type: "file", id: "dropped"});
            document.body.append(picker);""")
        self.page.set_input_files("#dropped", path)
        self.js(
            """const dataTransfer = new DataTransfer();
            dataTransfer.items.add(picker.files[0]); picker.remove();
            app.canvas.canvas.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));"""
        )
        self.settle()
