"""ComfyUI's real frontend in Chromium."""

import itertools
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from support.comfy import find_comfy
from support.tiers import full_tier_only

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Nothing but loopback is reached. A Playwright route would do that too, but takes every request through Python.
_FLAGS += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

WINDOWS = ["own-canvas", "newer-vue", "own-vue", "newer-canvas"]
# pytest gathers the tests of a window by its position, so these must be how WINDOWS begins.
in_one_window = pytest.mark.parametrize("window", WINDOWS[:1], indirect=True)
once_per_frontend = pytest.mark.parametrize("window", WINDOWS[:2], indirect=True)


@contextmanager
def chromium():
    full_tier_only()
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium on PATH: the editor is not tested")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@contextmanager
def opened(browser, server, vue=False, palette="dark", size=(1700, 1100)):
    viewport = dict(zip(("width", "height"), size, strict=True))
    with browser.new_context(viewport=viewport, permissions=["clipboard-read", "clipboard-write"]) as context:
        editor = Editor(context.new_page(), server, vue, palette)
        yield editor
        assert editor.errors == [], editor.errors


def restart(server, request):
    """Kill it, and start it again at the same address, for the rest of the tests."""
    server.process.kill()
    server.process.wait()
    with (server.base / "log.txt").open("a") as log:
        server.process = subprocess.Popen(server.process.args, cwd=find_comfy(), stdout=log, stderr=log)
    request.config.add_cleanup(server.process.wait)
    request.config.add_cleanup(server.process.kill)
    server.wait_until(server.is_up, seconds=180)


class Editor:
    """Methods that a user could do go through the real mouse and keyboard. `js` is for setting up and for looking."""

    def __init__(self, page, server, vue, palette):
        self.page, self.server, self.vue, self.errors = page, server, vue, []
        self._settings = {"TutorialCompleted": True, "VueNodes.Enabled": vue, "ColorPalette": palette}
        self._settings |= {"Minimap.Visible": False}
        self._numbers, self._last_click = itertools.count(1), 0
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: self._note(error.stack or ""))
        page.on("console", lambda it: it.type == "error" and self._note(f"{it.text} {it.location['url']}"))
        page.on("dialog", lambda dialog: dialog.accept())
        self.reload()

    def reload(self):
        self.server.call("/api/settings", {f"Comfy.{name}": value for name, value in self._settings.items()})
        self.page.wait_for_timeout(0 if self.page.url == "about:blank" else 1200)  # the draft is stored with a delay
        self.page.goto(self.server.url, timeout=90_000)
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
        self.page.wait_for_timeout(250)
        self.next_frame()

    def next_frame(self):
        self.js("await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def open(self, workflow):
        """In a tab of its own. Returns the tab's name."""
        name = f"tab {next(self._numbers)}"
        self.js("await app.loadGraphData(workflow, true, true, name)", workflow=workflow, name=name)
        self.settle()
        return name

    def show(self, graph):
        """Open an API graph, laid out in columns that fit the window."""
        self.js(  # for an input that is left out, ComfyUI takes the value of the last node that had this id
            """await app.loadApiJson(graph, "layout");
            for (const [id, { class_type, inputs }] of Object.entries(graph)) {
              for (const { name, value } of LiteGraph.createNode(class_type).widgets ?? []) {
                const isGiven = name in inputs && !Array.isArray(inputs[name]);
                if (!isGiven && widget(id, name).value !== value) widget(id, name).value = value;
              }
            }""",
            graph=graph,
        )
        workflow, x, y = self.js("return JSON.parse(JSON.stringify(app.graph.serialize()))"), 0, 0
        for node in sorted(workflow["nodes"], key=lambda node: int(node["id"])):
            node["size"] = [380, node["size"][1] + (130 if "Merge" in node["type"] else 30)]
            x, y = (x + 430, 0) if y and y + node["size"][1] > 1100 else (x, y)
            node["pos"], y = [x, y], y + node["size"][1] + 70
        workflow["extra"] = {"ds": {"scale": 0.75, "offset": [130, 190]}}
        workflow.pop("id", None)
        return self.open(workflow)

    def add(self, class_type, position):
        added = self.js(
            """const it = Object.assign(LiteGraph.createNode(type), { pos });
            app.graph.add(it);
            return [String(it.id)]""",
            type=class_type,
            pos=position,
        )
        self.settle()
        return added

    @contextmanager
    def requests(self, route):
        urls = []

        def note(request):
            if route in request.url:
                urls.append(request.url)

        self.page.on("request", note)
        yield urls
        self.page.remove_listener("request", note)

    def close_tabs(self):
        self.js(
            """const store = app.extensionManager.workflow;
            const others = store.openWorkflows.filter((tab) => tab !== store.activeWorkflow);
            for (const tab of others) await store.closeWorkflow(tab);"""
        )

    def switch_to(self, tab):
        self.page.locator(".workflow-tab", has_text=re.compile(rf"{tab}(?!\d)")).click()
        self.page.wait_for_function("(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=tab)
        self.page.mouse.move(800, 1075)  # ComfyUI takes no keys while a hovered tab shows its picture
        self.page.locator("[role=dialog]:visible").first.wait_for(state="hidden")
        self.settle()

    def panel(self, node):
        """Of the node as it is now, and not of an earlier one with its id."""
        mark = next(self._numbers)
        self.js("widget(id, 'weightloom_panel').element.classList.add(`seen-${mark}`)", id=node[0], mark=mark)
        return self.page.locator(f".seen-{mark}")

    def point(self, node, x, y):
        """On the screen. Negative numbers count from the right, and reach into the title."""
        return self.js(
            """const { pos, size } = node(id);
            return app.canvasPosToClientPos([pos[0] + (x < 0) * size[0] + x, pos[1] + y])""",
            id=node[0],
            x=x,
            y=y,
        )

    def click(self, point, **options):
        self.page.wait_for_timeout(max(0, 300 - 1000 * (time.monotonic() - self._last_click)))  # or it is a double one
        self.page.mouse.click(*point, **options)
        self._last_click = time.monotonic()
        self.settle()

    def click_nothing(self):
        self.click((800, 1075))

    def select(self, *nodes):
        self.click_nothing()
        self.page.keyboard.down("Shift")
        for node in nodes:
            self.click(self.point(node, -60, -15))
        self.page.keyboard.up("Shift")

    def press(self, keys):
        self.page.keyboard.press(keys, delay=60)
        self.settle()
        self.page.wait_for_function("() => !app.extensionManager.workflow.activeWorkflow.changeTracker._restoringState")

    def drag(self, start, end):
        """Vue looks at the mouse once a frame, which on a busy machine is slower than these calls."""
        self.page.mouse.move(*start)
        self.next_frame()
        self.page.mouse.down()
        self.next_frame()
        self.page.mouse.move(*end, steps=4)
        self.next_frame()
        self.page.mouse.up()
        self.settle()

    def socket(self, node, name=None):
        """An input by its name, or else the first output."""
        return self.js(
            """const it = node(id);
            return app.canvasPosToClientPos(name ? it.getInputPos(it.findInputSlot(name)) : it.getOutputPos(0))""",
            id=node[0],
            name=name,
        )

    def wire(self, source, target, name):
        self.drag(self.socket(source), self.socket(target, name))

    def unwire(self, node, name):
        self.drag(self.socket(node, name), (900, 1040))  # any nearer the edge, and the view scrolls

    def field(self, node, name, x=-100):
        y = (
            self.socket(node, name)[1]
            if self.vue
            else self.point(node, 0, self.js("return widget(id, name).y + 10", id=node[0], name=name))[1]
        )
        return self.point(node, x, 0)[0], y

    def type(self, node, name, text):
        self.click(self.field(node, name))
        self.page.keyboard.press("Control+a")
        self.page.keyboard.type(text)
        self.press("Enter")
        self.click_nothing()

    def value(self, node, name):
        return self.js("return widget(id, name).value", id=node[0], name=name)

    def set(self, node, name, value):
        self.js(
            """widget(id, name).value = value; widget(id, name).callback?.(value);
            app.canvas.emitBeforeChange(); app.canvas.emitAfterChange()""",
            id=node[0],
            name=name,
            value=value,
        )

    def prompt(self):
        return self.js("return (await app.graphToPrompt()).output")

    def workflow(self):
        return self.js("return JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")

    def inputs(self):
        return {node_id: node["inputs"] for node_id, node in self.prompt().items()}

    def start(self):
        with self.page.expect_response("**/api/prompt") as answer:
            self.page.get_by_test_id("queue-button").click()
        return answer.value.json()

    def queue(self):
        answer = self.start()
        assert "prompt_id" in answer, answer
        try:
            return self.server.finish(answer["prompt_id"])
        finally:
            self.settle()

    def saved(self):
        """Run, and give each Save's file, in the order of their ids."""
        texts = [
            it["text"][0]
            for _, it in sorted(self.queue().outputs.items(), key=lambda it: it[0].zfill(9))
            if "text" in it
        ]
        return [self.server.base / it.splitlines()[0].split(maxsplit=1)[1] for it in texts if it.startswith("Saved")]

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
