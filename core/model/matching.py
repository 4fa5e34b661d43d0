"""Finding the same tensor in two models, whatever prefix or spelling each uses."""

from ..families.old_diffusers import current_name
from .anatomy import Component
from .prefixes import without_wrappers
from .state_dict import StateDict


def plain_name(component: Component, key: str) -> str:
    """Normalize a key for matching. Tools differ in wrappers, and ComfyUI saves `norm.scale` as `norm.weight`."""
    name = without_wrappers(current_name(component.bare(key)))
    return name.removesuffix("scale") + "weight" if name.endswith("norm.scale") else name


def pair_components(first: StateDict, other: StateDict) -> dict[Component, Component]:
    """Pair each component of `first` with the most similar one of its kind in `other`."""

    def shapes(state_dict: StateDict) -> dict[Component, dict[str, tuple[int, ...]]]:
        return {
            component: {plain_name(component, key): state_dict.tensors[key].shape for key in component.keys}
            for component in state_dict.anatomy.components
        }

    candidates = []
    theirs = shapes(other)
    for ours, our_shapes in shapes(first).items():
        for component, their_shapes in theirs.items():
            if component.kind == ours.kind and (shared := our_shapes.keys() & their_shapes.keys()):
                alike = sum(our_shapes[name] == their_shapes[name] for name in shared)
                candidates.append(((ours.prefix == component.prefix, alike, len(shared)), ours, component))
    pairs: dict[Component, Component] = {}
    for _, ours, component in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if ours not in pairs and component not in pairs.values():
            pairs[ours] = component
    return pairs


def match_keys(first: StateDict, other: StateDict, pairs: dict[Component, Component]) -> dict[str, str]:
    """For each key of `first` that `other` has, its name there."""
    matches = {key: key for key in first.tensors if key in other.tensors}
    for ours, theirs in pairs.items():
        unmatched = {plain_name(theirs, key): key for key in theirs.keys if key not in first.tensors}
        for key in ours.keys:
            if key not in matches and (name := plain_name(ours, key)) in unmatched:
                matches[key] = unmatched.pop(name)
    for component in first.anatomy.components:
        for copy, original in component.family.tied.items():
            for key in component.keys:
                shared = key.removesuffix(copy) + original
                if key.endswith(copy) and key not in matches and shared in matches:
                    matches[key] = matches[shared]
    return matches
