"""Telling passwords, keys and tokens from other values, by the names that they go under."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..links import Graph, is_link

Place = tuple[str, str]  # a node's id and one of its inputs

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_WORDS = {"pwd", "pass", "pat", "auth", "authorization", "bearer", "cookie", "cookies", "jwt", "webhook"}
_ANYWHERE = re.compile(
    r"pass(?:word|wd|phrase|code)|secret(?!ar)|credential|(?:api|access|private|licen[cs]e|auth|app)key"
    r"|(?:api|access|auth|refresh|hf|bot)token(?!i[sz])|sessionid|connectionstring"
)
_FILLERS = {"value", "string", "str", "text", "input", "override", "optional", "opt", "header", "url", "here"}
# With one of these words, a `token` or a `key` belongs to a tokenizer, a model or a lookup.
_HARMLESS = re.compile(
    r"max|min|num|per|[be]os|pad|unk|sep|cls|mask|start|end|stop|special|trigger|class|placeholder|"
    r"sort|cache|json|dict|tensor|layer|block|weight|attn|attention|to|metadata|chroma|colou?r|low|high"
)
_CARRIER = re.compile(r"(?:value|text|str|string|input|any|on_true|on_false)(?:_?\w?\d?)", re.IGNORECASE)

_ADDRESS = re.compile(r"""://[^\s"<>]+""")
_LOGIN = re.compile(r"(?<=://)(?:[^/]{1,500}@|[^/:@]{1,200}:(?!\d+[/?#])[^@]{1,200}@)")
_PATH_IN_ADDRESS = re.compile(r"(?<==)[A-Za-z](?::|%3A)(?:[\\/]|%5C|%2F)[^&#]*", re.IGNORECASE)
_BARE_LOGIN = re.compile(r"(?<![\w.:/-])[\w.-]{1,64}:[^\s@/\"]{1,128}@(?=[\w-]+[.:/])")
_PARAMETER = re.compile(r"(?<=[?&#;])([\w.\[\]%-]{1,64})=[^&#;]+")
_SIGNATURES = ("sig", "signature", "code", "sid", "session", "ticket")
_HOOK = re.compile(r"(/api/webhooks/|hooks\.slack\.com/\w+/|/bot(?=\d+:))[^?#]+")
_PAIR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,64})(?P<quote>\\{0,8}["'])?(?P<sign>[ \t]{0,40}[:=][ \t]*| +(?!-))"""
)
_VALUE = re.compile(r"""(\\{0,8}["'])(?:\\.|[^\\\n]){0,8000}?\1|(?:(?:Bearer|Basic|Token) +)?[^\s"']+""")
_REST_OF_LINE = re.compile(r"""()[^\s"'][^\n]*""")
_WEIGHT = re.compile(r"-?\d?\.?\d{1,2}(?![\w.])")  # as in the prompt `(token:1.2)`, or in block weights
_KNOWN_FORMS = re.compile(
    r"(?<![\w/\\-])(?:sk-|hf_|gh[pousr]_|github_pat_|r8_|xox[abp]-|AIza)[\w-]{0,40}?[A-Za-z0-9]{20}[\w-]*(?![\w-]|\.\w)"
    r"|\bBearer +[\w.~+/=-]{16,}"
)


@lru_cache(1024)
def is_secret(name: str) -> bool:
    """`api_key`, `hfToken` and `Password 2` are. `keys`, `max_tokens` and `tokenizer` are not."""
    words = [word.lower() for word in _WORD.findall(name[:200])]
    if _ANYWHERE.search("".join(words)):
        return True
    *before, last = [word for word in words if word not in _FILLERS] or [""]
    if last == "pass":  # as in `first_pass`
        return not before or before[-1] in ("user", "db", "ftp", "smtp", "proxy")
    return last in _WORDS or (last in ("token", "key") and not any(map(_HARMLESS.fullmatch, before)))


def secret_places(graph: Graph, also: Iterable[Place] = ()) -> set[Place]:
    """The inputs that are named as secrets, and those from which a wire carries the value there."""
    pending = [*also, *((node_id, name) for node_id, it in graph.items() for name in it["inputs"] if is_secret(name))]
    pending += [
        place for node_id, node in graph.items() if is_secret(title_of(node)) for place in _carriers(graph, node_id)
    ]
    places: set[Place] = set()
    while pending:
        if (place := pending.pop()) not in places:
            places.add(place)
            if is_link(link := graph[place[0]]["inputs"].get(place[1])) and link[0] in graph:
                is_sweep = graph[link[0]]["class_type"] == "WeightloomSweep"
                pending += [(link[0], "y" if link[1] else "x")] if is_sweep else _carriers(graph, link[0])
    return places


def title_of(node: dict[str, Any]) -> str:
    meta = node.get("_meta")
    return title if isinstance(meta, dict) and isinstance(title := meta.get("title"), str) else ""


def _carriers(graph: Graph, node_id: str) -> list[Place]:
    """The inputs that a primitive, a switch or a node that joins texts passes on."""
    return [(node_id, name) for name in graph[node_id]["inputs"] if _CARRIER.fullmatch(name)]


def without_logins(text: str) -> str:
    """Addresses lose their passwords and tokens. So does any text that has the form of a well-known key."""
    return _KNOWN_FORMS.sub("", _BARE_LOGIN.sub("", _ADDRESS.sub(_public_address, text)))


def _public_address(match: re.Match[str]) -> str:
    def parameter(it: re.Match[str]) -> str:
        return f"{it[1]}=" if is_secret(it[1]) or it[1].lower().rpartition("-")[2] in _SIGNATURES else it[0]

    return _PARAMETER.sub(parameter, _HOOK.sub(r"\1", _PATH_IN_ADDRESS.sub("", _LOGIN.sub("", match[0]))))


def without_named_secrets(text: str) -> str:
    """`name = value`, `name: value`, `"name": "value"` and `--name value` lose the value if the name is a secret's."""
    kept, position = [], 0
    for pair in _PAIR.finditer(text):
        name, before = pair["name"], text[pair.start() - 1 : pair.start()]
        is_prose = not pair["quote"] and name.lower() in ("key", "pass", "cookie", "cookies", "pat")
        if pair.start() < position or is_prose or not (pair["sign"].strip() or name.startswith("--")):
            continue
        if not is_secret(name) or before in ("?", "&", "#") or _WEIGHT.match(text, pair.end()):
            continue  # `without_logins` sees to addresses
        is_a_line = before in ("", "\n") and pair["sign"].strip()
        if value := (is_a_line and _REST_OF_LINE.match(text, pair.end())) or _VALUE.match(text, pair.end()):
            kept.append(text[position : pair.end()] + (value[1] or "") * 2)
            position = value.end()
    return "".join(kept) + text[position:]
