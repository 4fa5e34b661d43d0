from dataclasses import asdict
from typing import Any, ClassVar

from ..core import Report, StateDict, WeightloomError
from ..core.toolkit import printable
from ..host.links import Graph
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

    label: str  # names this node in messages that a sink raises on its behalf
    node_id: str
    prompt: Graph
    extra_pnginfo: dict[str, Any]

    def __init_subclass__(cls) -> None:
        cls.RETURN_TYPES = tuple(output.type for output in cls.OUTPUTS)
        cls.RETURN_NAMES = tuple(output.name for output in cls.OUTPUTS)
        cls.OUTPUT_TOOLTIPS = tuple(output.tooltip for output in cls.OUTPUTS)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        return {
            "required": {name: spec.declared() for name, spec in cls.INPUTS.items() if spec.is_required},
            "optional": {name: spec.declared() for name, spec in cls.INPUTS.items() if not spec.is_required},
            "hidden": {"unique_id": "UNIQUE_ID", "prompt": "PROMPT", "extra_pnginfo": "EXTRA_PNGINFO"},
        }

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        """Raise for widget values that are wrong whatever the wires carry. Linked widgets are absent."""

    @classmethod
    def _verdict(cls, **widgets: Any) -> bool | str:
        """`check`, as `VALIDATE_INPUTS` answers."""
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
        report, outputs = self.placed(unique_id, prompt, extra_pnginfo).call("run", given)
        return {"ui": {"text": [str(report)], "weightloom": [asdict(report)]}, "result": outputs}

    def placed(self, node_id: str | None, prompt: Graph | None, extra_pnginfo: dict[str, Any] | None) -> "Node":
        self.node_id, self.prompt = str(node_id), prompt or {}
        self.extra_pnginfo = extra_pnginfo if isinstance(extra_pnginfo, dict) else {}
        self.label = self.TITLE if node_id is None else f"{self.TITLE} #{printable(self.node_id[:_SHOWN_ID])}"
        return self

    def call(self, method: str, given: dict[str, Any]) -> Result:
        """`run`, `plan` or `preview`, with every input checked and the defaults filled in."""
        if missing := [name for name, spec in self.INPUTS.items() if spec.is_required and given.get(name) is None]:
            raise WeightloomError(f"{self.TITLE} has nothing in `{missing[0]}`. Connect it, or fill it in.")
        for name, spec in self.INPUTS.items():
            if not spec.is_widget and _is_typed_in(given.get(name), spec):
                raise WeightloomError(f"{self.TITLE} has a value in `{name}`, which takes only a wire. Connect it.")
        inputs = {
            name: spec.accepted(name, given[name]) if name in given else spec.default
            for name, spec in self.INPUTS.items()
        }
        result: StateDict | Result = getattr(self, method)(**inputs)
        return (result.report, (result,)) if isinstance(result, StateDict) else result

    def run(self, *args: Any, **inputs: Any) -> StateDict | Result:
        raise NotImplementedError

    def plan(self, *args: Any, **inputs: Any) -> StateDict | Result:
        """`run` without moving data, for a dry run. Only sinks differ."""
        return self.run(**inputs)

    def preview(self, *args: Any, **inputs: Any) -> StateDict | Result:
        """What the editor draws before any run."""
        return self.plan(**inputs)


def _is_typed_in(value: Any, socket: Input) -> bool:
    """ComfyUI passes on whatever an API workflow holds in place of a link."""
    is_json = isinstance(value, str | int | float | list | dict)
    return is_json and not isinstance(value, _MADE_OF_JSON_TYPES.get(str(socket.type), ()))
