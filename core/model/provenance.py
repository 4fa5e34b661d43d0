"""Where a state dict came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..basics.source_file import SourceFile
from .renumbering import Renumbering


@dataclass(frozen=True)
class Provenance:
    """What is known of a state dict beyond its contents.

    An operation passes on that of its first input, and adds the source files of all the others.
    """

    name: str = "the state dict"  # for messages
    stem: str = "model"  # what its shards are called
    sources: frozenset[SourceFile] = frozenset()  # every file that it was made from
    renumbered: Mapping[str, Renumbering] = field(default_factory=dict)  # for each stack that was ever pruned
    typed_metadata: Mapping[str, bytes] = field(default_factory=dict)  # what only a GGUF can hold, as it holds it
    borrowed: frozenset[str] = frozenset()  # metadata that names the maker of a model that this one was merged from

    def joined(self, *others: "Provenance") -> "Provenance":
        return replace(self, sources=self.sources.union(*(other.sources for other in others)))
