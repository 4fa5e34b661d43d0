"""Giving the weights of a loaded model what was known of the state dict that it was loaded from."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.source_file import SourceFile
from ..basics.wording import counted
from ..engine import Step
from ..model.matching import match_keys, pair_components
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor
from .to_comfy_keys import to_comfy_keys


def inherit(live: StateDict, given: StateDict, report: Report) -> StateDict:
    """`live`, with the metadata, provenance and quantized sources of the keys that it shares with `given`."""
    if any(it.family.is_convertible for it in given.anatomy.of_kind("diffusion")):
        with suppress(WeightloomError):  # then its keys find no match
            given = to_comfy_keys(given)
    matches = match_keys(live, given, pair_components(live, given))
    before = {key: given.tensors[it] for key, it in matches.items()}
    kept = given.rearranged(Report(), before)
    tensors = {**live.tensors, **_linked_to_sources(live.tensors, before, given.name, report)}
    ours, theirs = live.provenance, kept.provenance
    return replace(live, tensors=tensors, metadata={**kept.metadata, **live.metadata}).with_provenance(
        sources=ours.sources | {replace(file, name="") for file in theirs.sources},
        renumbered={**theirs.renumbered, **ours.renumbered},
        borrowed=ours.borrowed | theirs.borrowed,
    )


def _linked_to_sources(
    live: Mapping[str, LazyTensor], before: Mapping[str, LazyTensor], name: str, report: Report
) -> dict[str, LazyTensor]:
    """Link each widened tensor to its 8-bit or 4-bit source again, so that rounding can keep an edit."""
    result: dict[str, LazyTensor] = {}
    is_intact: dict[SourceFile, bool] = {}
    forgotten = 0
    for key, old in before.items():
        tensor, source = live[key], old.narrow_source
        if not (source and isinstance(tensor, PlainTensor) and tensor.shape == old.shape):
            continue
        if tensor.has_grown or tensor.dtype.bits <= 8:  # the host's own codes are its source
            continue
        files = _files_read_by(source.data_steps.values())
        is_intact |= {file: _is_intact(file) for file in files - is_intact.keys()}
        if all(is_intact[file] for file in files):
            is_edited = old.unedited is not None or not tensor.is_rounded  # only a patch leaves it unrounded
            result[key] = replace(tensor, made_from=source, is_edited=is_edited)
        elif old.unedited:
            forgotten += 1
    if forgotten:
        report.warn(
            f"A file behind {name} has changed or is gone, so what {counted(forgotten, 'layer')} held before your edit "
            "is no longer known. If you quantize this, set `rounding` to `stochastic`, or the edit may be rounded away."
        )
    return result


def _files_read_by(steps: Iterable[Step]) -> set[SourceFile]:
    seen, waiting = set[Step](), list(steps)
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            waiting += step.parents
    return {it for step in seen for it in vars(step).values() if isinstance(it, SourceFile)}


def _is_intact(file: SourceFile) -> bool:
    with suppress(WeightloomError), file.open():
        return True
    return False
