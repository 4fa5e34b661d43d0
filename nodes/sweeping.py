import hashlib

from .. import core, host
from ..core.toolkit import counted, some
from ..host.links import Graph
from ..host.sweeps.grid import AXES, Cell, Item, combinations, users
from ..host.sweeps.values import MOST_COMBINATIONS, read_axis
from . import schema
from .node import ListNode, Node, Result
from .profiles import Calibrate
from .schema import ANY, Input, Output
from .sockets import Socket, for_sockets


class Sweep(Node):
    TITLE = "Sweep"
    DESCRIPTION = (
        "Runs the nodes after it once for each value, or for each pair of an x and a y, up to "
        f"{MOST_COMBINATIONS} times. It plugs into any number, choice or text."
    )
    INPUTS = {
        "x": schema.text(
            "Values with commas between them, such as `0.2, 0.5`; a range such as `0 to 1 in 5`; one value a line; "
            "or a folder of models, such as `checkpoints/mine/*`.",
            multiline=True,
        ),
        "y": schema.text("Values for a second input, or empty.", multiline=True),
    }
    OUTPUTS = tuple(Output(axis, ANY, f"Wire it into the input that `{axis}` is for.", is_list=True) for axis in AXES)

    def run(self, x: str, y: str) -> Result:
        found = combinations(x, y)
        report = core.Report([("Results", counted(len(found), "combination") if y.strip() else str(len(found)))])
        columns, outputs = list(zip(*found, strict=True)), []
        for number, (axis, text) in enumerate(zip(AXES, (x, y), strict=True)):
            column = columns[number] if number < len(columns) else ()
            values, wired = list(dict.fromkeys(column)), _sockets(self.prompt, self.node_id, axis)
            if wired and not values:
                raise core.WeightloomError(f"`{axis}` is wired to `{wired[0].name}`, but has no values. Type some.")
            for socket in wired:
                socket.require_fit(axis, values)
            if values:
                report.add(axis, some([" ".join(it.text.split()) for it in values], 20))
            if values and not wired:
                report.warn(f"`{axis}` is wired to nothing. Drag its output onto the input that it is for.")
            if len(values) > 1 and "," in text and "\n" not in text.strip() and any(it.takes_lists for it in wired):
                report.warn(f"`{axis}` was split at its commas. If it is one value, put `---` on a line below it.")
            outputs.append(for_sockets(column, wired) or [""] * len(found))
        host.session().last_runs.remember(self.prompt, self.node_id, (x, y))
        return report, tuple(outputs)

    def cells(self) -> list[Cell]:
        return []

    @classmethod
    def IS_CHANGED(cls, x: str | None = "", y: str | None = "", unique_id: str = "", **_: object) -> str:
        """A folder may have gained a model, or a wire may lead to an input that the values were not checked for."""
        graph = host.current().running_graph()
        wires = [sorted({(it.node_type, it.name) for it in _sockets(graph, unique_id, axis)}) for axis in AXES]
        try:
            values = [read_axis(it or "", "") for it in (x, y)]
        except core.WeightloomError:
            return "broken"  # the run will say how
        return hashlib.sha256(repr((values, wires)).encode(errors="replace")).hexdigest()


def _sockets(graph: Graph, sweep: str, axis: str) -> list[Socket]:
    from . import NODE_CLASS_MAPPINGS

    found = ((graph[node_id]["class_type"], name) for node_id, name in users(graph, sweep, axis))
    return [Socket(node_type, name, NODE_CLASS_MAPPINGS.get(node_type)) for node_type, name in found]


class SampleGrid(ListNode):
    TITLE = "Sample Grid"
    DESCRIPTION = (
        "Samples each model of a sweep with the same seed and prompt, and lays the pictures side by side with their "
        "values. Only one model is in memory at a time."
    )
    NEEDS_COMFY = True
    INPUTS = {
        "state_dict": schema.state_dict("The models to compare: any node after a Sweep."),
        "positive": Input("CONDITIONING", "As for KSampler.", is_required=True),
        "negative": Input("CONDITIONING", "As for KSampler.", is_required=True),
        "latent_image": Input("LATENT", "As for KSampler.", is_required=True),
        "vae": Input("VAE", "Without it, a checkpoint's own is used, or else the grid shows rough previews."),
        "seed": Input(
            "INT",
            "The same for every picture.",
            0,
            options={"min": 0, "max": 2**64 - 1, "control_after_generate": False},
        ),
        "steps": schema.number("As for KSampler.", 20, 1, 10000),
        "cfg": schema.number("As for KSampler.", 8.0, 0, 100),
        "sampler_name": Calibrate.INPUTS["sampler_name"],
        "scheduler": Calibrate.INPUTS["scheduler"],
        "denoise": schema.number("As for KSampler.", 1.0, 0, 1),
    }
    OUTPUTS = (
        Output("grid", "IMAGE", "One picture, with the values along its edges. Of a video, it has the middle frame."),
        Output("images", "IMAGE", "Each result's own pictures or frames.", is_list=True),
        Output("latents", "LATENT", "Each result, as KSampler gives it.", is_list=True),
    )

    def run(self, items: list[Item]) -> Result:
        from ..host.comfy.sample_grid import sample_grid

        return (report := core.Report()), sample_grid(items, self.label, self.node_id, report)
