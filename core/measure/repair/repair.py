import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, size_text
from ...engine import Progress
from ...model.state_dict import StateDict
from ...ops.loras.bake import bake_lora
from ..listening import outline_of_network
from .changes import Changes
from .pairing import Pair, check_repairable, find_original_blocks, path_of
from .probing import ResidualWriter, find_writers, hooked
from .refitting import Calls, Refitter, Track
from .stepping import ForwardCall, Stepper


@torch.no_grad()
def repair(
    pruned: StateDict,
    network: torch.nn.Module,
    fitting: Sequence[ForwardCall],
    held_out: Sequence[ForwardCall],
    fresh: Sequence[ForwardCall],
    *,
    folder: Path | None = None,
    label: str = "Repair",
    progress: Progress | None = None,
) -> tuple[StateDict, StateDict]:
    """The repaired model, and the change as a LoRA. `network` is the original, and is left as it was.

    Each call is the positional and the named arguments of a forward pass, as `recording` gives them. The fits are made
    on `fitting`, kept or not by `held_out`, and reported on `fresh`. Work in progress waits in `folder`.
    """
    if not (fitting and held_out and fresh):
        raise WeightloomError(
            "Repair needs calls of the model to fit on, to check on and to report on. One list is empty."
        )
    report = Report()
    original = outline_of_network(network)
    calls = Calls(fitting, held_out)
    check_repairable(pruned, network)
    changes = Changes(pruned, folder, label)
    stepper = Stepper(network, [path_of(block) for block in original.anatomy.trunk], fitting[0])
    _require_room(2 * len(calls.all) * stepper.stream_bytes, folder or Path(tempfile.gettempdir()))
    pairs = find_original_blocks(pruned, original, network, partial(stepper.run, fitting[0], stepper.order), report)
    plan = list(_blocks_to_refit(stepper.order, pairs))
    done = 0

    def poll() -> None:
        if progress:
            progress(done, len(plan))

    kept = [it.path for it in pairs]
    writers: dict[tuple[str, ...], list[ResidualWriter]] = {}
    original_track, pruned_track = (Track(stepper, calls.all, folder, poll) for _ in range(2))
    if earlier := [path for path in stepper.order[: stepper.order.index(plan[0][0].path)] if path in kept]:
        pruned_track.advance(kept, earlier[-1])
    for pair, last in plan:
        original_track.advance(stepper.order, last)
        block = network.get_submodule(pair.path)
        refitter = Refitter(block, pair.path, original_track, pruned_track, calls, poll)
        if (kind := tuple(name for name, _ in block.named_modules())) not in writers:
            writers[kind] = find_writers(block, list(pair.keys), refitter.run)
        changes.start_from_pruned(pair, [it.layer for it in writers[kind]])
        with hooked(block, changes.starts(pair)):
            refitter.refit(writers[kind], [layer for layer, key in pair.keys.items() if changes.has_bias(key)])
            with refitter.repaired():
                pruned_track.advance([pair.path], pair.path)
        changes.add(pair, refitter.fits)
        done += 1

    before, after = _errors(stepper, fresh, pairs, changes, poll)
    if not after < before:
        raise WeightloomError(
            f"Repair cannot improve {pruned.name}: its prediction is {before:.1%} off, and would be {after:.1%} off. "
            "Give it more `samples`, drop other blocks, or leave Repair out."
        )
    lora = changes.as_lora()
    result = bake_lora(pruned, lora, label=label)
    report.add("Error", f"{before:.1%} -> {after:.1%} of the prediction, on fresh inputs")
    report.add("Refitted", f"{counted(changes.layers, 'layer')} in {changes.blocks} of {counted(len(kept), 'block')}")
    report.add("LoRA", size_text(lora.nbytes))
    report.view["errors"] = [before, after]
    return replace(result, report=report), replace(lora, report=report)


def _require_room(needed: int, folder: Path) -> None:
    """Raise if the disk cannot hold both tracks. The corrections come on top, but their size is not known yet."""
    if (free := shutil.disk_usage(folder).free) < needed:
        raise WeightloomError(
            f"Repair needs over {size_text(needed)} in {folder}, which has {size_text(free)} free. Use fewer "
            "`samples` or `steps` or a smaller latent, or start ComfyUI with `--temp-directory` and a folder on "
            "another drive."
        )


def _blocks_to_refit(order: Sequence[str], pairs: Sequence[Pair]) -> Iterator[tuple[Pair, str]]:
    """From the first gap on, each kept block with the last of the original's blocks that it stands for."""
    kept = {pair.path: pair for pair in pairs}
    last: dict[str, str] = {}
    for path in order:
        previous = next(reversed(last), "")
        if path in kept:
            last[path] = path
        elif previous.rpartition(".")[0] == path.rpartition(".")[0]:
            last[previous] = path
    for path, its_last in last.items():
        if not kept.keys() >= set(order[: order.index(its_last) + 1]):
            yield kept[path], its_last


def _errors(
    stepper: Stepper, calls: Sequence[ForwardCall], pairs: Sequence[Pair], changes: Changes, poll: Callable[[], None]
) -> list[float]:
    """The prediction's relative error before and after the repair, with the corrections rounded as stored."""
    kept, sums = [pair.path for pair in pairs], torch.zeros(3, dtype=torch.float64)
    for call in calls:
        poll()
        predictions = [stepper.run(call, stepper.order)[0].float()]
        with ExitStack() as registered:
            for hooks in (changes.starts, changes.hooks):
                for pair in pairs:
                    registered.enter_context(hooked(stepper.network.get_submodule(pair.path), hooks(pair)))
                predictions.append(stepper.run(call, kept)[0])
        wanted, before, after = predictions
        sums += torch.stack([it.square().sum() for it in (wanted, before - wanted, after - wanted)]).cpu()
    if not sums[0].isfinite():
        raise WeightloomError("The original produced NaN or inf. Check that it samples at all.")
    return [math.sqrt(it) for it in sums[1:] / sums[0]]
