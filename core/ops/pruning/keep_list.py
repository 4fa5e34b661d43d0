import re

from ...errors import WeightloomError

_BLOCKS = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


def parse_keep(text: str, stacks: str) -> list[range]:
    """`0-2,4` as ranges. `stacks` says what there is to keep."""
    tidy = "-".join(map(str.strip, text.replace("\u2013", "-").split("-")))
    ranges: list[range] = []
    for item in filter(None, re.split(r"[,;\s]+", tidy)):
        if not (match := _BLOCKS.fullmatch(item)):
            raise WeightloomError(f"`keep` has `{item}`, which is no block number or range. Write it as in `0-2,4`.")
        low, high = int(match[1]), int(match[2] or match[1])
        if high < low or (ranges and low < ranges[-1].stop):
            raise WeightloomError(f"`keep` repeats a block or is out of order at `{item}`. List each once, ascending.")
        ranges.append(range(low, high + 1))
    if not ranges:
        raise WeightloomError(f"`keep` is empty. List the blocks to keep, as in `0-2,4`. {stacks}.")
    return ranges
