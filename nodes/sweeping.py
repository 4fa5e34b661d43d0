import hashlib

from .. import core, host
from ..core.toolkit import counted, some, suggestion
from ..host.sweeps.grid import AXES, Cell, Item, combinations, users
from ..host.sweeps.values import MOST_COMBINATIONS, Value, read_axis
from . import schema
from .node import ListNode, Node, Result
from .profiles import Calibrate
from .schema import ANY, Input, Output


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
        columns = list(zip(*found, strict=True))
        for number, axis in enumerate(AXES):
            values = list(dict.fromkeys(columns[number])) if number < len(columns) else []
            wired = list(users(self.prompt, self.node_id, axis))
            if wired and not values:
                raise core.WeightloomError(f"`{axis}` is wired to `{wired[0][1]}`, but has no values. Type some.")
            for node_id, name in wired:
                self._require_fit(axis, values, self.prompt[node_id]["class_type"], name)
            if values:
                report.add(axis, some([" ".join(it.text.split()) for it in values], 20))
            if values and not wired:
                report.warn(f"`{axis}` is wired to nothing. Drag its output onto the input that it is for.")
        host.session().last_runs.remember(self.prompt, self.node_id, (x, y))
        return report, ([it[0].typed for it in found], [it[1].typed if it[1:] else "" for it in found])

    def cells(self) -> list[Cell]:
        return []

    @classmethod
    def IS_CHANGED(cls, x: str | None = "", y: str | None = "", **_: object) -> str:
        """A folder may have gained a model."""
        try:
            return hashlib.sha256(repr([read_axis(it or "", "") for it in (x, y)]).encode(errors="replace")).hexdigest()
        except core.WeightloomError:
            return "broken"  # the run will say how

    @staticmethod
    def _require_fit(axis: str, values: list[Value], node_type: str, name: str) -> None:
        from . import NODE_CLASS_MAPPINGS

        ours = NODE_CLASS_MAPPINGS.get(node_type)
        spec = ours.INPUTS.get(name) if ours else _foreign_input(node_type, name)
        if spec is None:
            return
        for value in values:
            try:
                if not spec.is_widget:
                    raise core.WeightloomError(
                        "That takes a wire, not a value. For models, wire the Sweep into a Load."
                    )
                accepted = spec.accepted(name, value.typed)
                if ours:
                    ours.check({name: accepted})
                if callable(spec.type) and spec.default is not None and accepted not in (choices := spec.type()):
                    raise core.WeightloomError(f"It is none of its choices.{suggestion(str(accepted), choices)}")
            except core.WeightloomError as error:
                where, hint = f"`{name}` of {ours.TITLE if ours else node_type}", _hint(spec, value)
                raise core.WeightloomError(
                    f"`{value.text[:80]}` in `{axis}` does not fit {where}: {error}{hint}"
                ) from None


def _hint(spec: Input, value: Value) -> str:
    if "min" not in spec.options or not isinstance(value.typed, str):
        return ""
    presets = " For presets and rules, wire the Sweep into Block Weights." * (spec.type == schema.WEIGHT)
    return f" List numbers on one line or one a line, and write a range like `0 to 1 in 5`.{presets}"


def _foreign_input(node_type: str, name: str) -> Input | None:
    """ComfyUI checks no value that comes by wire."""
    kind, options = host.current().input_of(node_type, name) or ("*", {})
    if isinstance(kind, list | tuple):
        return Input(lambda: list(map(str, kind)), "", "")
    if kind in ("INT", "FLOAT"):
        return schema.number("", 0 if kind == "INT" else 0.0, options.get("min", -(2**64)), options.get("max", 2**64))
    return schema.switch("", False) if kind == "BOOLEAN" else None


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
