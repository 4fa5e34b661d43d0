"""The config, tokenizer and other small files that travel with a model."""

import os
from fnmatch import fnmatch
from pathlib import Path

from ..basics import limits
from ..basics.source_file import SourceFile
from ..model.config import CONFIG, PEFT_CONFIG
from .containers import stands_alone
from .listing import is_weights, models_among, originals, walk
from .shards import stem_of

STANDARD_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "adapter_model")
_WELL_KNOWN = ("*config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "*.jinja", "README.md", "LICENSE*")
# What libraries write beside a model. These mean nothing without it, unlike a README or notes.
GENERATED = (
    CONFIG,
    PEFT_CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
)
_OTHER_WEIGHTS = (".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".index.json")
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".aria2", ".tmp")


def find_side_files(entry: Path, owns_folder: bool = True) -> dict[str, SourceFile]:
    """Find a model's side files: none unless the folder is its own, and only well-known names without a config."""
    folder = entry.parent
    _, _, names = next(os.walk(folder), ("", [], []))
    if not owns_folder:  # PEFT's two files belong together wherever they are put, and the config has the strength
        is_pair = stem_of(entry.name) == "adapter_model" and PEFT_CONFIG in names
        return {PEFT_CONFIG: SourceFile.at(folder / PEFT_CONFIG)} if is_pair else {}
    is_alone = (CONFIG in names or PEFT_CONFIG in names) and len(originals(models_among(folder, names))) == 1
    if stands_alone(entry.name) or (stem_of(entry.name) not in STANDARD_STEMS and not is_alone):
        return {}
    if CONFIG not in names:
        paths = [folder / name for name in names if any(fnmatch(name, pattern) for pattern in _WELL_KNOWN)]
    else:
        paths = []
        for current, subfolders, files in walk(folder):
            if current != folder and any(map(_holds_weights, files)):  # another model's folder
                subfolders.clear()
                continue
            subfolders[:] = [name for name in subfolders if not (current / name).is_symlink()]
            paths += [current / name for name in files if _is_side_file(name)]
            limits.enforce(len(paths), limits.SIDE_FILES, "files beside the model", folder)
    return {path.relative_to(folder).as_posix(): SourceFile.at(path) for path in sorted(paths) if path.is_file()}


def _holds_weights(name: str) -> bool:
    return is_weights(name) or name.lower().endswith(_OTHER_WEIGHTS)


def _is_side_file(name: str) -> bool:
    return not (name.startswith(".") or _holds_weights(name) or name.lower().endswith(_UNFINISHED))
