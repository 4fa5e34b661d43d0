from collections.abc import Callable, Mapping

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, require_choice, some
from ..files.containers.container import check_keys
from ..lora.strength import after_renaming
from ..model.selector import select_keys
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, QuantizedTensor


def _prefix(key: str, find: str, replace: str) -> str:
    find, replace = (f"{text.strip('.')}." if text else "" for text in (find, replace))
    return replace + key.removeprefix(find) if key.startswith(find) else key


def _segments(key: str, find: str, replace: str) -> str:
    parts, wanted, renamed = key.split("."), find.strip(".").split("."), []
    while parts:
        matches = parts[: len(wanted)] == wanted
        renamed.append(replace.strip(".") if matches else parts[0])
        del parts[: len(wanted) if matches else 1]
    return ".".join(filter(None, renamed))


MATCHES: dict[str, Callable[[str, str, str], str]] = {"prefix": _prefix, "segments": _segments, "text": str.replace}


def rename(
    state_dict: StateDict, find: str = "", replace: str = "", match: str = "prefix", keys: str = ""
) -> StateDict:
    """Change key names. With `prefix`, an empty `find` adds a prefix and an empty `replace` strips one."""
    require_choice("match", match, MATCHES)
    find, replace = find.strip(), replace.strip()
    check_keys([find, replace], "Rename")
    if not find and (match != "prefix" or not replace):
        raise WeightloomError("Rename has nothing to look for. Fill in `find`, or add a prefix through `replace`.")
    names = {}
    for key in select_keys(state_dict, keys):
        if (name := MATCHES[match](key, find, replace)) != key:
            check_keys([name], "Rename")  # at once, since each may have grown a thousandfold
            names[key] = name
    if not names:
        raise WeightloomError(
            f"`{find}` as {match} changes no key of {state_dict.name}, whose keys are like "
            f"{some(state_dict.tensors, 2)}. Check `find` and `match`."
        )
    report = Report([("Renamed", f"{len(names):,} of {counted(len(state_dict.tensors), 'tensor')}")])
    report.add("For example", " -> ".join(next(iter(names.items()))))
    result = state_dict.rearranged(report, renamed(state_dict.tensors, names), after="Rename")
    return after_renaming(state_dict, result, {key: names.get(key, key) for key in state_dict.tensors})


def renamed(tensors: Mapping[str, LazyTensor], names: Mapping[str, str]) -> dict[str, LazyTensor]:
    check_keys(list(names.values()), "Rename")
    owners: dict[str, str] = {}
    for key, tensor in tensors.items():
        name = names.get(key, key)
        if not name or owners.setdefault(name, key) != key:
            clash = f"and {owners[name]} would both be called {name}" if name else "would have no name left"
            raise WeightloomError(f"{key} {clash}. Make the rename narrower, or drop one first with Select.")
        if isinstance(tensor, QuantizedTensor) and name.rpartition(".")[2] != key.rpartition(".")[2]:
            raise WeightloomError(
                f"{key} is quantized, and as {name} no loader would find its scale. Keep the key's last segment."
            )
    return {name: tensors[key] for name, key in owners.items()}
