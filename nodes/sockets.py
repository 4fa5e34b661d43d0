"""The inputs that a Sweep is wired to. ComfyUI neither checks nor converts a value that comes by wire."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .. import host
from ..core import WeightloomError
from ..core.toolkit import CAST_DTYPES, suggestion
from ..host.sweeps.values import Value
from . import schema
from .node import Node
from .schema import Input


@dataclass(frozen=True)
class Socket:
    node_type: str
    name: str
    ours: type[Node] | None

    @cached_property
    def spec(self) -> Input | None:
        if self.ours:
            return self.ours.INPUTS.get(self.name)
        kind, options = host.current().input_of(self.node_type, self.name) or ("*", {})
        if isinstance(kind, list | tuple):
            return Input(lambda: list(map(str, kind)), "", "")
        if kind in ("INT", "FLOAT"):
            return schema.number(
                "", 0 if kind == "INT" else 0.0, options.get("min", -(2**64)), options.get("max", 2**64)
            )
        if kind == "STRING":
            return schema.text("", multiline=bool(options.get("multiline")))
        return schema.switch("", False) if kind == "BOOLEAN" else None

    @property
    def takes_lists(self) -> bool:
        """Prompts, rules and lists of blocks have commas of their own."""
        return bool(self.spec and self.spec.options.get("multiline"))

    def require_fit(self, axis: str, values: Sequence[Value]) -> None:
        if (spec := self.spec) is None:
            return
        for value in values:
            try:
                self._check(spec, value)
            except WeightloomError as error:
                where = f"`{self.name}` of {self.ours.TITLE if self.ours else self.node_type}"
                typed, hint = (value.pattern or value.text)[:80], self._hint(spec, value)
                raise WeightloomError(f"`{typed}` in `{axis}` does not fit {where}: {error}{hint}") from None

    def _check(self, spec: Input, value: Value) -> None:
        if not spec.is_widget:
            raise WeightloomError("That takes a wire, not a value. For models, wire the Sweep into a Load.")
        accepted = spec.accepted(self.name, value.typed)
        if self.ours:
            self.ours.check({self.name: accepted})
        if callable(spec.type) and spec.default is not None and accepted not in (choices := spec.type()):
            raise WeightloomError(f"It is none of its choices.{suggestion(str(accepted), choices)}")

    def _hint(self, spec: Input, value: Value) -> str:
        if not self.ours and (value.pattern or "*" in value.text):
            return " A `*` works only with Weightloom's Load. For this node, write the names one a line."
        if self.node_type == "WeightloomQuantize" and value.text in CAST_DTYPES:
            return " For that one, use a Cast with a Save of its own."
        if "min" not in spec.options or not isinstance(value.typed, str):
            return ""
        presets = " For presets and rules, wire the Sweep into Block Weights." * (spec.type == schema.WEIGHT)
        return f" List numbers on one line or one a line, and write a range like `0 to 1 in 5`.{presets}"


def for_sockets(values: Sequence[Value], sockets: Sequence[Socket]) -> list[object]:
    """Our inputs take a number as text too. Other packs' need their own type."""
    typed: list[object] = [it.typed for it in values]
    foreign = [(it, it.spec) for it in sockets if not it.ours and it.spec]
    texts = [it for it, spec in foreign if spec.type == "STRING"]
    if not texts or all(isinstance(it, str) for it in typed):
        return typed
    if others := [it for it, spec in foreign if spec.type != "STRING"]:
        raise WeightloomError(
            f"`{texts[0].name}` of {texts[0].node_type} needs text, and `{others[0].name}` of {others[0].node_type} "
            "does not. Put a node that makes text of a number before the first."
        )
    return [str(it.typed) if it.text.endswith("%") else it.text for it in values]
