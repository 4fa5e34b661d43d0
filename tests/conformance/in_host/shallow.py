"""Building a network costs by the block, and most blocks are copies."""

import re

from weightloom import core

# These are pruned with a warning: some other depths are those of a known model.
ONLY_TO_KNOWN_DEPTHS = re.compile(r"input_blocks\.\d+\.1\.transformer_blocks")


def shallow(model):
    """Each stack that may be pruned keeps its first two blocks, its last, and one of every other build."""
    if any(stack.facts.divides for stack in model.anatomy.stacks):  # their depths must stay in proportion
        return model
    keep = []
    for stack in model.anatomy.stacks:
        blocks, builds = list(stack.blocks), {}
        for block, keys in stack.blocks.items():
            builds.setdefault(frozenset((stack.inner(key), model.tensors[key].shape) for key in keys), block)
        kept = sorted({*blocks[:2], blocks[-1], *builds.values()})
        if kept != blocks and not (stack.facts.fixed_because or ONLY_TO_KNOWN_DEPTHS.fullmatch(stack.name)):
            keep.append(f"{stack.name}: {','.join(map(str, kept))}")
    return core.prune(model, "\n".join(keep)) if keep else model
