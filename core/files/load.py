import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..basics import limits
from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.source_file import SourceFile
from ..basics.wording import counted, some
from ..model.config import CONFIG, PEFT_CONFIG
from ..model.loadability import names_fault
from ..model.prefixes import PEFT
from ..model.provenance import Provenance
from ..model.renumbering import ENTRY, from_metadata
from ..model.state_dict import StateDict
from ..model.summary import summary
from .containers import CONTAINERS, stands_alone
from .containers.gguf.mmproj import find_mmproj, vision_from
from .layers.lost_scales import with_lost_codes_barred
from .layers.scale_files import find_scale_file, scales_from
from .listing import find_models, models_among, originals
from .shards import find_set, is_index, read_index, read_set, stem_of
from .side_files import find_side_files


def load(path: str | os.PathLike[str], *, name: str | None = None, side_files: bool = True) -> StateDict:
    """Read the headers of a file, of a set of shards (by its index or any shard), or of a folder's one model."""
    entry = find_entry(path)
    files = find_set(entry)
    contents = read_set(files)
    if not contents.tensors:
        raise WeightloomError(f"{entry} holds no tensors. Pick a model's file.")
    beside = find_side_files(entry, side_files)
    config = {}
    if CONFIG in beside:
        limits.enforce(beside[CONFIG].size, limits.JSON_BYTES, "bytes of JSON", beside[CONFIG].path)
        config = parse_object(beside[CONFIG].read(), beside[CONFIG].path)
    scale_file = find_scale_file(entry)
    scales = scales_from(scale_file, contents.tensors, contents.report) if scale_file else {}
    join = CONTAINERS[contents.container].join
    tensors, entries = join(contents.tensors | scales, contents.metadata, config, entry, contents.report)
    mmproj = find_mmproj(entry)
    vision = vision_from(mmproj, tensors, entries, entry, contents.report)
    tensors |= vision
    metadata = {name: value for name, value in entries.items() if isinstance(value, str)}
    typed = {name: value for name, value in entries.items() if isinstance(value, bytes)}

    report = Report()
    folder = PurePosixPath(name or "").parent
    named = [replace(file, name=str(folder / shard)) for shard, file in files.shards.items()]
    companions = [file for file, found in ((scale_file, scales), (mmproj, vision)) if file and found]
    named += [replace(file, name=str(folder / file.path.name)) for file in companions]
    sources = frozenset([*named, files.entry, *beside.values()])
    provenance = Provenance(name or entry.name, stem_of(entry.name), sources, typed_metadata=typed)
    state_dict = StateDict(tensors, metadata, beside, provenance, report)
    report.extend(summary(state_dict))
    # To Comfy Keys may well follow. If it does not, Save or To Model says so.
    mendable = [names_fault(it.family) for it in state_dict.anatomy.components if it.family.is_convertible]
    report.warnings = [it for it in report.warnings if it not in mendable]
    shards = len(files.shards)
    report.add("Files", counted(shards, f"{contents.container} {'file' if shards == 1 else 'shard'}"))
    report.extend(contents.report)
    is_pefts = any(key.startswith(PEFT) for key in tensors) and not any(".alpha" in it for it in tensors)
    if is_pefts and PEFT_CONFIG not in beside and entry.with_name(PEFT_CONFIG).exists():
        report.warn(
            f"The {PEFT_CONFIG} beside {state_dict.name} may be another file's, and is not used. If it is this one's, "
            "it has the strength: put the two in a folder of their own."
        )
    state_dict = with_lost_codes_barred(state_dict)
    if ENTRY not in metadata:
        return state_dict
    renumbered = from_metadata(metadata[ENTRY], state_dict.anatomy, state_dict.name, report)
    report.rows += sorted(("Blocks", f"{stack} was {record}") for stack, record in renumbered.items())
    return state_dict.with_provenance(renumbered=renumbered)


def files_of(entry: Path, side_files: bool = True) -> list[SourceFile]:
    """Every file that `load` would use, without reading a header."""
    files = find_set(entry)
    beside = [find_scale_file(entry), find_mmproj(entry), *find_side_files(entry, side_files).values()]
    return [files.entry, *files.shards.values(), *filter(None, beside)]


def find_entry(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(given))
    if not os.path.isdir(path):
        return path
    _, _, files = next(os.walk(path), ("", [], []))
    here = models_among(path, files)
    models = originals(here if not all(map(stands_alone, here)) else find_models(path))
    if len(models) != 1:
        for index in filter(is_index, models):  # a damaged index looks like a model apart from its shards
            read_index(SourceFile.at(path / index))
        found = f"{len(models)} separate models: {some(models, 12)}. Name one" if models else "no model. Check the path"
        raise WeightloomError(f"{path} holds {found}.")
    return path / models[0]
