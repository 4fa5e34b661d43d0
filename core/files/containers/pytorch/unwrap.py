"""Finding the state dict among all else that a training run saves."""

import re
from collections.abc import Mapping
from typing import Any

from ....basics import limits
from ....basics.errors import WeightloomError
from ....basics.report import Report
from ....basics.wording import some
from .inert_pickle import BadPickle, Call, Global

_WRAPPERS = (
    *("state_dict", "model_state_dict", "model", "module", "net"),
    *("params_ema", "params", "ema", "model_ema", "ema_state_dict", "state_dict_ema"),
)
_TRAINING_STATE = ("optimizer", "optimizers", "optimizer_states", "optimizer_state_dict", "lr_schedulers", "callbacks")
_BOOKKEEPING = re.compile(r"step|epoch|loss|rng|random|scaler|optim|loops")


def find_tensors(root: Any, where: object, report: Report) -> dict[str, Call]:
    """The calls that would rebuild each tensor, by key."""
    if isinstance(root, Call) and (_as_tensor(root) or not root.items):
        what = "one tensor with no name" if _as_tensor(root) else f"a whole Python object ({root.name})"
        raise WeightloomError(
            f"{where} holds {what}, not a state dict. Weightloom runs no code from a file: "
            "save it as `torch.save(model.state_dict(), ...)`."
        )
    walk = _Walk(where)
    walk.visit(root, ())
    tensors, path = walk.tensors, []
    while wrapper := _wrapper(tensors):
        others = dict.fromkeys(key[0] for key in tensors if key[0] != wrapper)
        if unknown := [name for name in others if name not in _WRAPPERS and not _BOOKKEEPING.search(name)]:
            report.warn(f"Tensors beside `{wrapper}` are left out: {some(unknown)}.")
        tensors = {key[1:]: call for key, call in tensors.items() if key[0] == wrapper}
        path.append(wrapper)
        report.add("Unwrapped", ".".join(path) + (f", not {some(others)}" if others else ""))
    if walk.foreign:
        report.add("Passed over", some(walk.foreign, 6))
    named = {".".join(key): call for key, call in tensors.items()}
    if len(named) < len(tensors):
        raise BadPickle("two of its tensors have the same name")
    return named


def _wrapper(tensors: Mapping[tuple[str, ...], Call]) -> str | None:
    """The entry that holds the model: a known name, with more tensors than lie beside it."""
    beside = sum(len(key) == 1 for key in tensors)
    for name in _WRAPPERS:
        inside = sum(key[0] == name and len(key) > 1 for key in tensors)
        if inside and inside >= beside:
            return name
    return None


def _as_tensor(value: Any) -> Call | None:
    for _ in range(limits.NESTING):
        match value:
            case Call("torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", [inner, *_]):
                value = inner
            case Call("torch._tensor._rebuild_from_type_v2", [Global(function), _, arguments, _]):
                value = Call(function, arguments)
            case Call(name) if name.startswith("torch._utils._rebuild_"):
                return value
            case _:
                break
    return None


class _Walk:
    def __init__(self, where: object) -> None:
        self.tensors: dict[tuple[str, ...], Call] = {}
        self.foreign: dict[str, None] = {}
        self._where = where
        self._visits = 0
        self._ancestors: set[int] = set()

    def visit(self, value: Any, path: tuple[str, ...]) -> None:
        if tensor := _as_tensor(value):
            self.tensors[path] = tensor
            limits.enforce(len(self.tensors), limits.TENSORS, "tensors", self._where)
            limits.enforce(sum(map(len, path)), limits.KEY_LENGTH, "characters in a key", self._where)
            return
        if isinstance(value, Call | Global):
            self.foreign[value.name] = None
        children = value.items if isinstance(value, Call) else value
        if not isinstance(children, dict | list) or id(children) in self._ancestors:
            return
        limits.enforce(len(path), limits.NESTING, "levels of nesting", self._where)
        self._visits += 1 + len(children)  # shared references can stand for far more than the pickle holds
        limits.enforce(self._visits, 4 * limits.TENSORS, "objects", self._where)
        self._ancestors.add(id(children))
        named = children.items() if isinstance(children, dict) else enumerate(children)
        for name, child in named:
            if not path and name in _TRAINING_STATE:
                self.foreign[str(name)] = None
            else:
                self.visit(child, (*path, str(name)))
        self._ancestors.remove(id(children))
