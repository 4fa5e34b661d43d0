import re

from ...basics.errors import WeightloomError

_BLOCKS = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_SEPARATORS = re.compile(r"[,;\s]+")
_MOST_STACKS, _MOST_LISTED = 100, 1000


def keep_by_stack(keep: str, stack: str) -> list[tuple[str, str]]:
    """Each stack's name and its list. A list before any `name:` is for `stack`."""
    *heads, last = keep.replace("\uff1a", ":").split(":")
    if len(heads) > _MOST_STACKS:
        raise WeightloomError(f"`keep` names more than {_MOST_STACKS} stacks. Name each one once.")
    names, lists = [stack], []
    for head in map(str.rstrip, heads):
        name = _SEPARATORS.split(head)[-1]
        if not any(map(str.isalpha, name)):
            raise WeightloomError(f"`keep` has `{name}:`, which names no stack. Write `0-2,4` or `blocks: 0-2,4`.")
        names.append(name)
        lists.append(head.removesuffix(name))
    pairs = list(zip(names, [*lists, last], strict=True))
    return pairs[1:] if heads and not _SEPARATORS.sub("", lists[0]) else pairs


def parse_keep(text: str, stacks: str, as_listed: bool) -> list[range]:
    """`0-2,4` as ranges. `stacks` says what there is to keep."""
    tidy = "-".join(map(str.strip, text.replace("\u2013", "-").split("-")))
    ranges: list[range] = []
    for item in filter(None, _SEPARATORS.split(tidy)):
        if not (match := _BLOCKS.fullmatch(item)):
            raise WeightloomError(f"`keep` has `{item}`, which is no block number or range. Write it as in `0-2,4`.")
        low, high = int(match[1]), int(match[2] or match[1])
        if high < low and as_listed:
            raise WeightloomError(f"`keep` has `{item}`, and a range must ascend. List those blocks one by one.")
        if high < low or (ranges and low < ranges[-1].stop and not as_listed):
            raise WeightloomError(
                f"`keep` repeats a block or is out of order at `{item}`. List each once, ascending, or turn "
                "`as_listed` on."
            )
        ranges.append(range(low, high + 1))
    if not ranges:
        raise WeightloomError(f"`keep` is empty. List the blocks to keep, as in `0-2,4`. {stacks}.")
    if as_listed and sum(map(len, ranges)) > _MOST_LISTED:
        raise WeightloomError(f"`keep` lists more than {_MOST_LISTED:,} blocks. List fewer.")
    return ranges


def named_twice(stack: str) -> WeightloomError:
    return WeightloomError(f"`keep` has two lists for {stack}. Join them into one.")
