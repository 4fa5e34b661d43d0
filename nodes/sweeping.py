import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import core, host
from ..core.basics.wording import counted, some, suggestion
from ..host.links import Graph
from ..host.sweeps.fields import field_users
from ..host.sweeps.grid import AXES, Cell, combinations, users
from ..host.sweeps.values import MOST_COMBINATIONS, Value, read_axis
from . import schema
from .node import Node, Result
from .schema import ANY, STATE_DICT, Input, Output


@dataclass(frozen=True)
class Socket:
    """An input that a Sweep is wired to. ComfyUI neither checks nor converts a value that comes by wire."""

    node_type: str
    name: str
    ours: type[Node] | None

    @cached_property
    def declared(self) -> tuple[Any, Mapping[str, Any]]:
        """The type and the options that another pack declares for this input."""
        return host.current().input_of(self.node_type, self.name)

    def given(self, value: Value) -> object:
        if self.ours:
            return value.text if self.spec and self.spec.takes_text else value.typed
        return value.given_to(self.declared[0])

    @cached_property
    def spec(self) -> Input | None:
        if self.ours:
            return self.ours.INPUTS.get(self.name)
        kind, options = self.declared
        if isinstance(kind, list | tuple):
            return Input(lambda: list(map(str, kind)), "", "")
        if kind in ("INT", "FLOAT"):
            low, high = options.get("min", -(2**64)), options.get("max", 2**64)
            return schema.number("", 0 if kind == "INT" else 0.0, low, high)
        if kind == "STRING":
            return schema.text("", multiline=bool(options.get("multiline")))
        return schema.switch("", False) if kind == "BOOLEAN" else None

    @property
    def takes_lists(self) -> bool:
        """Whether one value may hold commas, as prompts, rules and lists of blocks do."""
        return bool(self.spec and self.spec.options.get("multiline"))

    def require_fit(self, axis: str, values: Sequence[Value]) -> None:
        if (spec := self.spec) is None:
            return
        for value in values:
            try:
                self._check(spec, value)
            except core.WeightloomError as error:
                where = f"`{self.name}` of {self.ours.TITLE if self.ours else self.node_type}"
                typed, hint = (value.pattern or value.text)[:80], self._hint(spec, value)
                raise core.WeightloomError(f"`{typed}` in `{axis}` does not fit {where}: {error}{hint}") from None

    def _check(self, spec: Input, value: Value) -> None:
        if not spec.is_widget:
            raise core.WeightloomError("That takes a wire, not a value. For models, wire the Sweep into a Load.")
        accepted = spec.accepted(self.name, self.given(value))
        if self.ours:
            self.ours.check({self.name: accepted})
        if callable(spec.type) and spec.default is not None and accepted not in (choices := spec.type()):
            raise core.WeightloomError(f"It is none of its choices.{suggestion(str(accepted), choices)}")

    def _hint(self, spec: Input, value: Value) -> str:
        if not self.ours and (value.pattern or "*" in value.text):
            return " A `*` works only with Weightloom's Load. For this node, write the names one a line."
        if "min" not in spec.options or not isinstance(value.typed, str):
            return ""
        presets = " For presets and rules, wire the Sweep into Block Weights." if spec.type == schema.WEIGHT else ""
        return f" List numbers on one line or one a line, and write a range like `0 to 1 in 5`.{presets}"


def for_sockets(value: Value, sockets: Sequence[Socket]) -> object:
    """The value to put on the wire. Other packs' inputs decide its type, since ours read it from the prompt."""
    deciding = [it for it in sockets if not it.ours and it.spec] or [it for it in sockets if not it.ours] or sockets
    texts = [it for it in deciding if isinstance(it.given(value), str)]
    others = [it for it in deciding if it not in texts]
    if texts and others and not texts[0].ours:
        raise core.WeightloomError(
            f"`{texts[0].name}` of {texts[0].node_type} needs text, and `{others[0].name}` of {others[0].node_type} "
            "does not. Put a node that makes text of a number before the first."
        )
    return (others or texts)[0].given(value) if deciding else value.typed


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
        "state_dict": schema.state_dict(
            "Only for `{x}` and `{y}` in a text: the model, on its way to that node.", False
        ),
    }
    OUTPUTS = (
        *(Output(axis, ANY, f"Wire it into the input that `{axis}` is for.", is_list=True) for axis in AXES),
        Output("state_dict", STATE_DICT, "Nodes after this can have `{x}` and `{y}` in rules and keys.", is_list=True),
    )

    def run(self, x: str, y: str, state_dict: core.StateDict | None) -> Result:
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
            if values and not wired and not any(field_users(self.prompt, self.node_id, axis)):
                report.warn(f"`{axis}` is wired to nothing. Drag its output onto the input that it is for.")
            if len(values) > 1 and "," in text and "\n" not in text.strip() and any(it.takes_lists for it in wired):
                report.warn(f"`{axis}` was split at its commas. If it is one value, put `---` on a line below it.")
            outputs.append([for_sockets(it, wired) for it in column] or [""] * len(found))
        host.session().last_runs.remember(self.prompt, self.node_id, (x, y))
        return report, (*outputs, [state_dict] * len(found))

    def cells(self) -> list[Cell]:
        return []

    @classmethod
    def IS_CHANGED(cls, x: str | None = "", y: str | None = "", unique_id: str = "", **_: object) -> str:
        """Changes when a folder gains a model, or a wire leads to an input that the values were not checked for."""
        graph = host.current().running_graph()
        wires = [sorted({(it.node_type, it.name) for it in _sockets(graph, unique_id, axis)}) for axis in AXES]
        fields = [any(field_users(graph, unique_id, axis)) for axis in AXES]
        try:
            values = [read_axis(it or "", "") for it in (x, y)]
        except core.WeightloomError:
            return "broken"  # the run will say how
        return hashlib.sha256(repr((values, wires, fields)).encode(errors="replace")).hexdigest()


def _sockets(graph: Graph, sweep: str, axis: str) -> list[Socket]:
    from . import NODE_CLASS_MAPPINGS

    found = ((graph[node_id]["class_type"], name) for node_id, name in users(graph, sweep, axis))
    return [Socket(node_type, name, NODE_CLASS_MAPPINGS.get(node_type)) for node_type, name in found]
