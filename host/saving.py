"""One run of Save: a file for each result of a sweep, all planned before the first is written."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from .. import core, host
from ..core.engine import Progress
from ..core.files.containers import DEFAULT, container_for, container_of
from ..core.files.listing import is_weights
from ..core.files.saving.drafts import write_together
from ..core.files.saving.file_plan import shard_limit
from ..core.files.saving.planned import PlannedSave, plan_save
from ..core.files.saving.target import candidates, check_space
from . import saved_files, targets
from .embedding import Embedded, Origin, embedded_workflow
from .recipes.recipe import embedded_metadata
from .sweeps import names, table
from .sweeps.grid import Cell, Item, cell_text, naming
from .sweeps.values import matches
from .targets import PlannedOutput

_MOST_TOGETHER = 8  # files in one run; a cancel loses them all


@dataclass(frozen=True)
class OutputFile:
    state_dict: core.StateDict
    filename: str
    cell: Cell
    embed_workflow: bool
    full_hash: bool
    options: dict[str, Any]  # of `core.save` and `plan_save`

    @cached_property
    def path(self) -> Path:
        return saved_files.path_for(self.state_dict, self.filename)

    def target(self, node_id: str, label: str) -> PlannedOutput:
        as_folder = self.options["as_folder"] or shard_limit(self.options["shard_size"]) is not None
        container = container_for(self.filename, self.options["format"])
        path = next(candidates(Path(os.path.abspath(self.path)), container, as_folder))
        label += f" (with {cell_text(self.cell)})" if self.cell else ""
        sources = frozenset(it.path for it in self.state_dict.provenance.sources)
        return PlannedOutput(path, node_id, label, self.options["if_exists"], sources)

    def planned(self, origin: Origin, taken: Sequence[PlannedOutput]) -> core.Saved:
        saved = core.save(self.state_dict, self.path, dry_run=True, avoid=targets.avoiding(taken), **self.options)
        return self._with_workflow_rows(saved, self._workflow(origin))

    def verdict(self) -> core.Report:
        container, layout = container_for(self.filename, self.options["format"]), self.options["quant_layout"]
        container.spell(self.state_dict, layout, core.Report())  # raises if that kind of file cannot hold it
        return host.current().verdict(self.state_dict, container.loader, layout, stops=True)

    def to_write(self, origin: Origin, taken: Sequence[PlannedOutput], progress: Progress) -> PlannedSave:
        model, embedded = self.state_dict, {}
        if workflow := self._workflow(origin):
            sources = model.provenance.sources
            embedded = embedded_metadata(workflow.graph, workflow.drawing, sources, self.full_hash, progress)
        return plan_save(model, self.path, embedded=embedded, avoid=targets.avoiding(taken), **self.options)

    def finished(self, origin: Origin, finish: Callable[[], core.Saved], verdict: core.Report) -> core.Saved:
        target = self.target(origin.node_id, origin.label)
        is_replaced = target.if_exists == "replace" and os.path.lexists(target.path)
        saved = finish()
        targets.written(origin.graph).append((replace(target, path=saved.path, if_exists="stop"), is_replaced))
        saved.report.insert(1, verdict)
        return self._with_workflow_rows(saved, self._workflow(origin))

    def _workflow(self, origin: Origin) -> Embedded | None:
        if not (self.embed_workflow and host.current().embeds_workflows and origin.node_id in origin.graph):
            return None
        own_inputs = {"filename": self.filename} | {name: self.options[name] for name in ("format", "if_exists")}
        return embedded_workflow(origin, self.cell, own_inputs, self.state_dict.metadata)

    def _with_workflow_rows(self, saved: core.Saved, workflow: Embedded | None) -> core.Saved:
        if workflow and container_for(self.filename, self.options["format"]).holds_metadata:
            saved.report.rows += workflow.rows
        return saved


def files_for(items: Sequence[Item]) -> list[OutputFile]:
    asked = [names.name_for(it.inputs["filename"], it.cell, it.inputs["state_dict"]) for it in items]
    files = [_file(item.cell, name, item.inputs) for item, name in zip(items, names.distinct(asked), strict=True)]
    for file, name in zip(files, asked, strict=True):
        if file.filename != name.strip() and file.options["if_exists"] == "replace":
            file.options["if_exists"] = "number"  # the user never named the file that may be there
        _require_out_of_reach(file)
    return files


def _require_out_of_reach(file: OutputFile) -> None:
    """Refuse a file that its own Sweep's pattern matches: the results would double on every run."""
    for pattern in filter(None, (it.value.pattern for it in file.cell)):
        name = Path(os.path.relpath(file.path, host.current().output_folder())).as_posix()
        if any(matches(name + ending, pattern) for ending in ("", ".safetensors", ".gguf")):
            raise core.WeightloomError(
                f"{name} would be among the Sweep's `{pattern}`, and the next run would work on it again. Give "
                "`filename` a folder of its own, as in `converted/{model}`."
            )


def _file(cell: Cell, filename: str, inputs: dict[str, Any]) -> OutputFile:
    options = {name: value for name, value in inputs.items() if name != "filename"}
    state_dict, embed_workflow, full_hash = map(options.pop, ("state_dict", "embed_workflow", "full_hash"))
    if cell and not is_weights(filename) and (needed := container_of(state_dict)) is not DEFAULT:
        options["format"] = needed.name  # a sweep of formats may need several kinds of file
    return OutputFile(state_dict, filename, cell, embed_workflow, full_hash, options)


def write_all(files: Sequence[OutputFile], origin: Origin, taken: Sequence[PlannedOutput]) -> list[saved_files.Written]:
    """Check all the files, then write each. `taken` are the targets of the whole run."""
    is_swept = len(files) > 1 or bool(files[0].cell)
    requests = [repr((it.path, it.embed_workflow, it.full_hash, it.options, it.cell)) for it in files]
    earlier = (saved_files.earlier(it.state_dict, request) for it, request in zip(files, requests, strict=True))
    done = {place: it for place, it in enumerate(earlier) if it}

    def note(place: int, result: saved_files.Written) -> None:
        done[place] = result
        saved_files.remember(files[place].state_dict, requests[place], result)

    verdicts = _verdicts({place: it for place, it in enumerate(files) if place not in done}, is_swept)
    pending = deque(_batches(files, verdicts))
    while pending:
        batch = pending.popleft()
        with ExitStack() as folders, host.current().progress(origin.label) as progress:
            try:
                with naming(files[batch[0]].cell):
                    planned = [files[place].to_write(origin, taken, progress) for place in batch]
                    finishers = write_together(planned, folders, progress)
            except core.WeightloomError:
                if len(batch) == 1:
                    raise
                pending.extendleft([place] for place in reversed(batch))  # to find the one to blame
                continue
            for place, finish in zip(batch, finishers, strict=True):
                with naming(files[place].cell):
                    note(place, saved_files.Written(files[place].finished(origin, finish, verdicts[place]), []))

    unmeasured = [place for place in sorted(done) if not done[place].rows and (is_swept or files[place].full_hash)]
    for batch in _batches(files, unmeasured):
        with host.current().progress(origin.label) as progress:
            rows = table.measured([(files[place].state_dict, done[place].saved) for place in batch], progress)
        for place, own in zip(batch, rows, strict=True):
            note(place, replace(done[place], rows=own))
    return [done[place] for place in sorted(done)]


def _batches(files: Sequence[OutputFile], places: Iterable[int]) -> Iterator[list[int]]:
    """Neighbours that are made from the same files go into one run, which reads those once."""
    for _, alike in groupby(places, lambda place: files[place].state_dict.provenance.sources):
        while batch := list(islice(alike, _MOST_TOGETHER)):
            yield batch


def _verdicts(files: dict[int, OutputFile], is_swept: bool) -> dict[int, core.Report]:
    """Each file's verdict, asked once for files that are alike. It raises if any of them cannot be written."""
    verdicts, known, nbytes = {}, {}, 0
    for place, file in files.items():
        model = file.state_dict
        outline = repr((list(model.tensors.items()), dict(model.metadata), model.name, file.options, file.path.suffix))
        with naming(file.cell):
            if outline not in known:
                known[outline] = file.verdict()
            if is_swept:
                planned = core.save(model, file.path, dry_run=True, avoid=host.current().namesakes, **file.options)
                nbytes += 0 if planned.path.exists() else planned.nbytes
        verdicts[place] = known[outline]
    if first := next(iter(files.values()), None):
        check_space(next(folder for folder in first.path.parents if folder.is_dir()), nbytes)
    return verdicts
