import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from ...basics.wording import size_text
from ...engine import Progress, estimate_memory
from ...model.state_dict import StateDict
from .drafts import write_together
from .planned import Saved, plan_save


def save(
    state_dict: StateDict,
    path: str | os.PathLike[str],
    shard_size: str = "",
    as_folder: bool = False,
    format: str = "safetensors",
    quant_layout: str = "auto",
    if_exists: str = "number",
    *,
    embedded: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    avoid: Callable[[Path], object] | None = None,
) -> Saved:
    """Write beside the target, flush, check, then rename.

    `embedded` is metadata about this very save. Numbering passes over the paths for which `avoid` is true.
    """
    planned = plan_save(state_dict, path, shard_size, as_folder, format, quant_layout, if_exists, embedded, avoid)
    if dry_run:
        planned.target.check(planned.sources)
        memory = size_text(estimate_memory(planned.files.outputs, workers))
        planned.report.add("Memory", f"about {memory}, besides Python and its libraries")
        return planned.result("Would save", planned.target.path)
    with ExitStack() as folders:
        (finish,) = write_together([planned], folders, progress, workers)
        return finish()
