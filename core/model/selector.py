"""The language of every `keys` input. It has no regular expressions, so no workflow can hang the server."""

import re
from fnmatch import fnmatchcase

from ..basics import limits
from ..basics.errors import WeightloomError
from ..basics.wording import some, suggestion
from .anatomy.lora_names import with_dotted_numbers
from .lora_outline import outline_of
from .nicknames import by_nickname
from .prefixes import checkpoint_prefix
from .state_dict import StateDict

_COMPONENTS = ("@diffusion", "@text", "@vae")
_NUMBER_LIST = re.compile(r"[0-9] ?, ?[0-9][-0-9]{0,12}(?![^\s,])")
_RANGE = re.compile(r"([0-9]{1,6})-([0-9]{1,6})")


def select_keys(state_dict: StateDict, keys: str, default: str = "*") -> list[str]:
    """The keys that a selector picks, in the state dict's order. Every term must match something."""
    alternatives = [terms for line in re.split(r"[,\r\n]", keys) if (terms := line.split())]
    limits.enforce(sum(map(len, alternatives)), limits.SELECTOR_TERMS, "terms", "`keys`")
    if listed := _NUMBER_LIST.search(keys):  # on its own, `2` would also pick `ffn.2`
        raise WeightloomError(f"After the comma in `{listed[0]}`, name the stack again, as in `blocks.0, blocks.2`.")
    chosen: set[str] = set()
    excluded: set[str] = set()
    for terms in dict.fromkeys(map(tuple, alternatives)):
        wanted = [_matches(state_dict, term) for term in terms if not term.startswith("!")]
        unwanted = set().union(*(_excluded_by(state_dict, term[1:]) for term in terms if term.startswith("!")))
        if not wanted:
            excluded |= unwanted
        elif picked := set.intersection(*wanted) - unwanted:
            chosen |= picked
        else:
            raise WeightloomError(
                f"No key of {state_dict.name} matches all of `{' '.join(terms)}`. "
                'A space means "and"; write a comma for "or".'
            )
    if not chosen:
        chosen = set(state_dict.tensors if default == "*" else select_keys(state_dict, default))
    selected = [key for key in state_dict.tensors if key in chosen and key not in excluded]
    if not selected:
        raise WeightloomError(f"`{keys.strip()}` leaves no key of {state_dict.name}. Take less away.")
    return selected


def select_weights(state_dict: StateDict, keys: str, default: str = "*") -> list[str]:
    """The selected keys that hold learned values."""
    weights = [key for key in select_keys(state_dict, keys, default) if key in state_dict.anatomy.learned]
    if not weights:
        raise WeightloomError(
            f"`{keys.strip() or default}` selects no weights of {state_dict.name}, only integers, markers or "
            "schedules, which always pass through unchanged. Change `keys`."
        )
    return weights


def _excluded_by(state_dict: StateDict, term: str) -> set[str]:
    """The keys that a `!` term excludes. `model_ema` may match none, so that one workflow fits files without it."""
    if term.rstrip(".*") == "model_ema":
        return _by_name(state_dict, term)
    return _matches(state_dict, term)


def _matches(state_dict: StateDict, term: str) -> set[str]:
    """The keys that one term matches. On a LoRA, its own names are tried first and then its base model's."""
    limits.enforce(len(term), limits.KEY_LENGTH, "characters in a term", "`keys`")
    try:
        return _own_matches(state_dict, term)
    except WeightloomError:
        if state_dict.anatomy.of_kind("lora"):
            outline = outline_of(state_dict)
            if found := _own_matches(outline, term) & outline.lora_keys.keys():
                return {outline.lora_keys[key] for key in found}
        raise


def _own_matches(state_dict: StateDict, term: str) -> set[str]:
    anatomy = state_dict.anatomy
    if term == "@linear":
        found, hint = set(anatomy.linear), " It has no linear layers in repeated blocks: name the tensors in `keys`."
    elif term in ("@entry", "@exit"):
        found, hint = set(anatomy.ends[term]), " It has no such layers outside its blocks."
    elif term in _COMPONENTS:
        found = {key for component in anatomy.of_kind(term[1:]) for key in component.keys}
        found.update(anatomy.beside_diffusion if found and term == "@diffusion" else ())
        hint = f" Its components are: {', '.join(map(str, anatomy.components))}."
    elif term.startswith("@"):
        raise WeightloomError(
            f"Unknown term `{term}` in `keys`. There are {', '.join(_COMPONENTS)}, @linear, @entry and @exit."
        )
    else:
        found = _by_name(state_dict, term) or by_nickname(state_dict, term)
        hint = "" if found else _hint(state_dict, term)
    if not found:
        raise WeightloomError(f"`{term}` matches no key of {state_dict.name}.{hint}")
    return found


def _by_name(state_dict: StateDict, term: str) -> set[str]:
    names = {key: key for key in state_dict.tensors}
    kind, prefix = checkpoint_prefix(term)
    if prefix and not any(key.startswith(prefix) for key in names):
        # The term was written for a file that gives this component a prefix, or another one.
        names = {key: prefix + part.bare(key) for part in state_dict.anatomy.of_kind(kind) for key in part.keys}

    if "*" in term or "?" in term:
        pattern = term.replace("[", "[[]")
        component_of = state_dict.anatomy.component_of
        return {
            key
            for key, name in names.items()
            if fnmatchcase(name, pattern) or fnmatchcase(component_of[key].bare(key), pattern)
        }
    dotted = f".{term.strip('.')}."
    literal = {key for key, name in names.items() if dotted in f".{name}."}
    if state_dict.anatomy.of_kind("lora"):
        names = {key: with_dotted_numbers(name) for key, name in names.items()}
        literal |= {key for key, name in names.items() if dotted in f".{name}."}
    return literal or _by_range(state_dict, names, term)


def _by_range(state_dict: StateDict, names: dict[str, str], term: str) -> set[str]:
    segments = term.strip(".").split(".")
    ranges = {
        position: range(int(match[1]), int(match[2]) + 1)
        for position, segment in enumerate(segments)
        if (match := _RANGE.fullmatch(segment))
    }
    if not ranges:
        return set()

    steps = (r"(\d+)" if position in ranges else re.escape(segment) for position, segment in enumerate(segments))
    pattern = re.compile(r"\.(?=" + r"\.".join(steps) + r"\.)")  # it looks ahead, since matches may overlap
    found: set[str] = set()
    highest = dict.fromkeys(ranges, -1)
    for key, name in names.items():
        for match in pattern.finditer(f".{name}."):
            blocks = dict(zip(ranges, map(int, match.groups()), strict=True))
            if all(block in ranges[position] for position, block in blocks.items()):
                found.add(key)
                highest = {position: max(highest[position], block) for position, block in blocks.items()}
    for position, numbers in ranges.items():
        if found and highest[position] < numbers[-1]:
            raise WeightloomError(
                f"`{term}` goes up to {numbers[-1]}, but in {state_dict.name} it ends at {highest[position]}. "
                "Blocks count from 0, and a range includes both ends."
            )
    return found


def _hint(state_dict: StateDict, term: str) -> str:
    segments = dict.fromkeys(part for key in state_dict.tensors for part in key.split(".") if not part.isdecimal())
    stacks = [f"{stack.bare_name}.{min(stack.blocks)}-{max(stack.blocks)}" for stack in state_dict.anatomy.stacks]
    unknown = next((part for part in term.split(".") if part not in segments and not part[:1].isdecimal()), "")
    near = suggestion(unknown, segments) if unknown else ""
    return near + (f" Its blocks are {some(stacks)}." if stacks else "") + " Inspect lists the keys."
