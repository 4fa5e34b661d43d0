from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import chain, repeat
from typing import Any, ClassVar

from .. import host
from ..core import Report, StateDict, WeightloomError
from ..core.basics.printable import printable
from ..host.links import Graph
from ..host.messages import shortening
from ..host.sweeps.fields import filled_texts
from ..host.sweeps.grid import AXES, Cell, Item, cell_text, cells_for, field_values, naming, without_repeats
from ..host.sweeps.values import require_within_limit
from .schema import STATE_DICT, Input, Output

Result = tuple[Report, tuple[Any, ...]]
_SHOWN_ID = 100  # characters
_MADE_OF_JSON_TYPES = {"CONDITIONING": list, "LATENT": dict}


class Node:
    """Turns a declaration into what ComfyUI expects of a node class."""

    TITLE: ClassVar[str]
    DESCRIPTION: ClassVar[str]
    INPUTS: ClassVar[dict[str, Input]]  # saved workflows depend on this order: new widgets go at the end
    OUTPUTS: ClassVar[tuple[Output, ...]] = (Output("state_dict", STATE_DICT, "The result. Nothing is computed yet."),)
    NEEDS_COMFY: ClassVar[bool] = False

    CATEGORY = "Weightloom"
    FUNCTION = "execute"
    OUTPUT_NODE = False
    HAS_INTERMEDIATE_OUTPUT = True  # so that a cached node still shows its report
    RETURN_TYPES: ClassVar[tuple[str, ...]]
    RETURN_NAMES: ClassVar[tuple[str, ...]]
    OUTPUT_TOOLTIPS: ClassVar[tuple[str, ...]]
    OUTPUT_IS_LIST: ClassVar[tuple[bool, ...]]

    label: str  # names this node in messages that a sink raises on its behalf
    node_id: str
    prompt: Graph
    cell: Cell = ()  # the values of a sweep that it is running with
    extra_pnginfo: dict[str, Any]

    def __init_subclass__(cls) -> None:
        cls.RETURN_TYPES = tuple(output.type for output in cls.OUTPUTS)
        cls.RETURN_NAMES = tuple(output.name for output in cls.OUTPUTS)
        cls.OUTPUT_IS_LIST = tuple(output.is_list for output in cls.OUTPUTS)
        cls.OUTPUT_TOOLTIPS = tuple(output.tooltip for output in cls.OUTPUTS)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        return {
            "required": {name: spec.declared() for name, spec in cls.INPUTS.items() if spec.is_required},
            "optional": {name: spec.declared() for name, spec in cls.INPUTS.items() if not spec.is_required},
            "hidden": {"unique_id": "UNIQUE_ID", "prompt": "PROMPT", "extra_pnginfo": "EXTRA_PNGINFO"},
        }

    @classmethod
    def widgets(cls) -> dict[str, Any]:
        """Each widget's default, in the order in which the editor stores their values."""
        return {name: spec.default for name, spec in cls.INPUTS.items() if spec.is_widget}

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        """Raise for widget values that are wrong whatever the wires carry. Linked widgets are absent."""

    @classmethod
    def _validation_result(cls, **widgets: Any) -> bool | str:
        """Run `check`, and answer as `VALIDATE_INPUTS` must: True, or the error's message."""
        try:
            cls.check({name: str(value) for name, value in widgets.items() if value is not None})
        except WeightloomError as error:
            return str(error)
        return True

    def execute(
        self,
        /,
        unique_id: str | None = None,
        prompt: Graph | None = None,
        extra_pnginfo: dict[str, Any] | None = None,
        **given: Any,
    ) -> dict[str, Any]:
        self.placed(unique_id, prompt, extra_pnginfo)
        with shortening():
            report, outputs = self.call_at(host.current().place_in_list() if prompt else 0, "run", given)
        return _answer([report], outputs)

    def placed(self, node_id: str | None, prompt: Graph | None, extra_pnginfo: dict[str, Any] | None) -> "Node":
        self.node_id, self.prompt = str(node_id), prompt or {}
        self.extra_pnginfo = extra_pnginfo if isinstance(extra_pnginfo, dict) else {}
        self.label = self.TITLE if node_id is None else f"{self.TITLE} #{printable(self.node_id[:_SHOWN_ID])}"
        return self

    def call_for_lists(self, method: str, lists: Mapping[str, list[Any]]) -> tuple[list[Report], tuple[list[Any], ...]]:
        """Call the node as ComfyUI does: once for each item of the longest list. A shorter one repeats its last."""
        results = [self.call_at(place, method, given) for place, given in enumerate(_zipped(lists))]
        columns = zip(*(outputs for _, outputs in results), strict=True)
        pairs = zip(self.OUTPUTS, columns, strict=False)
        outputs = (list(chain(*it) if output.is_list else it) for output, it in pairs)
        return [report for report, _ in results], tuple(outputs)

    def call_at(self, place: int, method: str, given: dict[str, Any]) -> Result:
        """`call` for one result of a sweep, whose values go into its report or its error."""
        cells = self.cells()
        self.cell = cell = cells[place] if place < len(cells) else ()
        with naming(cell):
            report, outputs = self.call(method, self._as_typed(given, cell))
        return (replace(report, rows=[("With", cell_text(cell)), *report.rows]) if cell_text(cell) else report), outputs

    def _as_typed(self, given: dict[str, Any], cell: Cell) -> dict[str, Any]:
        """Give each swept input its value as text or as a number. One wire carries only one of `1.1` and `1.10`."""
        given = dict(given)
        if self.node_id in self.prompt:
            given |= filled_texts(self.prompt[self.node_id], field_values(cell))
        for setting in cell:
            value, wire = setting.value, [setting.sweep, AXES.index(setting.axis)]
            for name, spec in self.INPUTS.items():
                is_wired = self.prompt[self.node_id]["inputs"].get(name) == wire
                if is_wired and given.get(name) in (value.text, value.typed):
                    given[name] = value.text if spec.takes_text else value.typed
        return given

    def cells(self) -> list[Cell]:
        return cells_for(self.prompt, self.node_id)

    def call(self, method: str, given: dict[str, Any]) -> Result:
        """`run`, `plan` or `preview`, with every input checked and the defaults filled in."""
        result: StateDict | Result = getattr(self, method)(**self.accepted(given))
        return (result.report, (result,)) if isinstance(result, StateDict) else result

    def accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        if missing := [name for name, spec in self.INPUTS.items() if spec.is_required and given.get(name) is None]:
            raise WeightloomError(f"{self.TITLE} has nothing in `{missing[0]}`. Connect it, or fill it in.")
        for name, spec in self.INPUTS.items():
            if not spec.is_widget and _is_typed_in(given.get(name), spec):
                raise WeightloomError(f"{self.TITLE} has a value in `{name}`, which takes only a wire. Connect it.")
        return {
            name: spec.accepted(name, given[name]) if name in given else spec.default
            for name, spec in self.INPUTS.items()
        }

    def run(self, *args: Any, **inputs: Any) -> StateDict | Result:
        raise NotImplementedError

    def plan(self, *args: Any, **inputs: Any) -> StateDict | Result:
        """`run` without moving data, for a dry run. Only sinks differ."""
        return self.run(**inputs)

    def preview(self, *args: Any, **inputs: Any) -> StateDict | Result:
        """What the editor draws before any run."""
        return self.plan(**inputs)


class ListNode(Node):
    """A node that sees all of a sweep at once. Its methods get the inputs and the settings for each result."""

    INPUT_IS_LIST = True

    def execute(self, /, **lists: Any) -> dict[str, Any]:  # type: ignore[override]
        self.placed(*(lists.pop(name, [None])[0] for name in ("unique_id", "prompt", "extra_pnginfo")))
        with shortening():
            report, outputs = self._call("run", lists)
        return _answer([report], outputs)

    def call_for_lists(self, method: str, lists: Mapping[str, list[Any]]) -> tuple[list[Report], tuple[list[Any], ...]]:
        report, outputs = self._call(method, lists)
        pairs = zip(self.OUTPUTS, outputs, strict=False)
        return [report], tuple(it if output.is_list else [it] for output, it in pairs)

    def call(self, method: str, given: dict[str, Any]) -> Result:
        report, outputs = self.call_for_lists(method, {name: [value] for name, value in given.items()})
        return report[0], tuple(it[0] for it in outputs)

    def _call(self, method: str, lists: Mapping[str, list[Any]]) -> Result:
        each, cells = _zipped(lists), self.cells()
        if len(cells) != len(each) and method != "preview":  # another node has made the list, or changed it
            cells = cells * len(each) if len(cells) == 1 else []
        items = []
        for given, cell in zip(each, chain(cells, repeat(())), strict=False):
            with naming(cell):
                items.append(Item(self.accepted(self._as_typed(given, cell)), cell))
        result: Result = getattr(self, method)(items=without_repeats(items))
        return result


def _zipped(lists: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    if empty := [name for name, items in lists.items() if not items]:
        raise WeightloomError(f"`{empty[0]}` got an empty list. Check the node that feeds it.")
    places = range(max(map(len, lists.values()), default=1))
    require_within_limit(len(places))  # a Sweep that is fed a list makes its values once for each item
    return [{name: items[min(place, len(items) - 1)] for name, items in lists.items()} for place in places]


def _answer(reports: list[Report], outputs: tuple[Any, ...]) -> dict[str, Any]:
    return {"ui": {"text": list(map(str, reports)), "weightloom": list(map(asdict, reports))}, "result": outputs}


def _is_typed_in(value: Any, socket: Input) -> bool:
    """Whether a socket got a JSON value, since ComfyUI passes on whatever an API workflow has in place of a link."""
    is_json = isinstance(value, str | int | float | list | dict)
    return is_json and not isinstance(value, _MADE_OF_JSON_TYPES.get(str(socket.type), ()))
