"""What of a model's side files may go into a folder that is made to be published."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from ...basics import limits
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...basics.wording import some
from ..side_files import GENERATED

_VOCABULARY = re.compile(r"tokenizer|vocab|merges|_tokens|\.(?:model|tiktoken|jinja)$")  # any word may be in one
_NEEDED = (*GENERATED, "model_index.json", "scheduler_config.json", "processor_config.json", "modules.json")
_WORKFLOW = re.compile(r'"(?:class_type|widgets_values|last_node_id)"\s*:')
# Narrower than the rule for a workflow: a whole file is at stake, and model cards speak of tokens and show examples.
_SECRET = re.compile(
    r"(?:password|passwd|secret|(?:api|access|secret|private|wandb)[_-]?key|(?:hf|hub|api|access|auth|[?&])[_-]?token)"
    r"""["']?[ \t]*[:=][ \t]*["']?(?!(?:null|none|true|false)\b|your|os\.|(?:hf_|sk-)?(?:xxx|\.\.|\*))[\w!@%+/-]"""
    r"""|(?:token|key)["']?[ \t]*[:=][ \t]*["']?(?=[a-z]{0,99}\d)[a-z0-9]{20}"""
    r"|\b(?:sk-|hf_|gh[pousr]_|github_pat_|r8_|xox[abp]-|AIza|Bearer )(?!xxx)[\w-]{0,40}?[a-z0-9]{20}"
    r"|://[^\s/:@]{1,200}:(?!\d+/)[^\s@]{1,200}@",
    re.IGNORECASE,
)
# Libraries note where the base model lay. A name on the Hub, such as `org/model`, has no such beginning.
_IN_A_CONFIG = re.compile(r'("(?:_|base_model_)?name_or_path"\s*:\s*)("(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^"\\\n])*")')
_IN_A_CARD = re.compile(r"base_model:.*(?:\n[ \t]*- .*)*")
_FOLDERS = re.compile(r"""(?<![^\s:"'\[])(?!(?<=:)//)(?=[A-Za-z]:[\\/]|[~.]{0,2}[\\/]).{0,999}[\\/](?=[^\s\\/"'])""")
_FIRST_BYTES = 4096


def shareable(files: Mapping[str, SourceFile | bytes], has_code: bool, report: Report) -> dict[str, SourceFile | bytes]:
    """Drop side files with secrets or workflows, and cut local paths. With `has_code`, Python files are needed."""
    kept = dict(files)
    for name, content in files.items():
        last = PurePosixPath(name).name.lower()
        is_vocabulary = _VOCABULARY.search(last)
        text = "" if is_vocabulary and not last.endswith("config.json") else _text(content)
        is_workflow = last.endswith(".json") and _WORKFLOW.search(text)
        if not is_vocabulary and (is_workflow or _SECRET.search(text)):
            if last not in _NEEDED and not (has_code and last.endswith(".py")):
                cause = "is a workflow" if is_workflow else "seems to hold a password, a key or a token"
                report.add("Left out", f"{name}, which {cause}. Copy it yourself if it may be shared")
                del kept[name]
                continue
            if not is_workflow:
                report.warn(
                    f"{name} seems to hold a password, a key or a token, and is copied since the model needs it. "
                    "Take that out of the copy before you share the folder."
                )
        if (cut := _without_folders(last, text)) != text:
            kept[name] = cut.encode(errors="replace")
            report.add("Updated", f"{name}: a path on this computer is cut to its last name")
    if kept:
        report.add("Copied", some(kept, len(kept)))
    return kept


def _text(content: SourceFile | bytes) -> str:
    """Decode a file, or return "" if it is binary."""
    for size in (_FIRST_BYTES, limits.JSON_BYTES):
        data = content[:size] if isinstance(content, bytes) else content.read(0, min(size, content.size))
        if "\0" in (text := data.decode(json.detect_encoding(data), "replace")):
            return ""
    return text


def _without_folders(name: str, text: str) -> str:
    def in_a_config(field: re.Match[str]) -> str:
        path = json.loads(field[2], strict=False)
        return field[1] + json.dumps(_FOLDERS.sub("", path).rstrip("\\/")) if _FOLDERS.match(path) else field[0]

    if name == "readme.md":
        return _IN_A_CARD.sub(lambda field: _FOLDERS.sub("", field[0]), text)
    return _IN_A_CONFIG.sub(in_a_config, text) if name.endswith("config.json") else text
