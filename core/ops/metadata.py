from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from ..basics import limits
from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.wording import some
from ..model.modelspec import PREFIX, required_entries, still_borrowed
from ..model.renumbering import ENTRY
from ..model.state_dict import StateDict, without_stale
from ..quant.names import HEADER


def edit_metadata(
    state_dict: StateDict, entries: Mapping[str, str] | None = None, remove: Iterable[str] = ()
) -> StateDict:
    """Remove the entries that match the globs in `remove`, then set `entries`, with what `modelspec` entries need."""
    entries, patterns = dict(entries or {}), dict.fromkeys(remove)
    limits.enforce(len(patterns), limits.SELECTOR_TERMS, "names", "`remove`")
    limits.enforce(max(map(len, patterns), default=0), limits.KEY_LENGTH, "characters in a name", "`remove`")
    lasting = without_stale(entries)
    if ours := [name for name in entries if name == HEADER or name not in lasting]:
        raise WeightloomError(f"{some(ours)} describes one exact file, so only Save may write it. Leave it out.")
    if fixed := [name for name in (*entries, *patterns) if name in state_dict.provenance.typed_metadata]:
        raise WeightloomError(
            f"{some(fixed)} tells programs how to read this GGUF, and cannot be edited. Leave it out."
        )
    if "config" in entries:  # ComfyUI crashes on anything else
        parse_object(entries["config"], "The metadata entry `config`")

    report, metadata = Report(), dict(state_dict.metadata)
    renumbered = state_dict.provenance.renumbered
    if ENTRY in patterns and renumbered:  # only by its name: `*` must not make blocks meet the wrong ones
        del patterns[ENTRY]
        renumbered = {}
        report.add("Forgotten", "which blocks Prune kept, so they now go by their new numbers")
    for pattern in patterns:
        glob = pattern.replace("[", "[[]")
        # A glob may take the product of both lengths, and a file's names can be of any length.
        names = [name for name in state_dict.metadata if fnmatchcase(name[: limits.KEY_LENGTH], glob)]
        if not names and pattern != "*":
            raise WeightloomError(
                f"`{pattern}` matches no metadata of {state_dict.name}, which has "
                f"{some(state_dict.metadata, 12) or 'none'}. Correct `remove`."
            )
        for name in names:
            metadata.pop(name, None)
    kept = without_stale(metadata)
    if removed := [name for name in state_dict.metadata if name not in kept]:
        report.add("Removed", some(removed, 8))
    report.add("Set", some(entries, 8) or "nothing")
    metadata |= entries
    if any(name.startswith(PREFIX) for name in entries):
        if lacking := {name: value for name, value in required_entries(state_dict).items() if name not in metadata}:
            report.add("Filled in", ", ".join(f"{name.removeprefix(PREFIX)} = {it}" for name, it in lacking.items()))
        metadata |= lacking
        if f"{PREFIX}architecture" not in metadata:
            report.add("Unknown", f"{PREFIX}architecture, without which some programs show none of this")
    borrowed = still_borrowed(state_dict, entries)
    return state_dict.edited(report, metadata=metadata).with_provenance(borrowed=borrowed, renumbered=renumbered)
