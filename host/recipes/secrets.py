"""Telling passwords, keys and tokens from other values, by the names that they go under."""

import re
from functools import lru_cache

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

_ADDRESS = re.compile(r"""(://|%(?:25)*3A%(?:25)*2F)([^\s"<>]+)""", re.IGNORECASE)
_LOGIN = re.compile(r"(?![\w-]+\.[\w.-]+(?::\d+)?[/?]).*@")  # up to the last `@`, unless a host comes first
_AFTER_THE_PATH = re.compile(r"[?#&;]|://|%(?:25)*(?:3A|3F|23|40)", re.IGNORECASE)
_BARE_LOGIN = re.compile(r"(?<![\w.:/-])[\w.-]{1,64}:(?![\\/])[^\s\"]{1,128}@(?=[\w-]+[.:/])")
_BARE_QUERY = re.compile(r"""(?<![^\s"'])([^\s"'?#/]*/[^\s"'?#]*)[?#][\w.%\[\]-]+=[^\s"']*""")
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
    """True for names such as `api_key`, `hfToken` and `Password 2`, but not `keys`, `max_tokens` or `tokenizer`."""
    words = [word.lower() for word in _WORD.findall(name[:200])]
    if _ANYWHERE.search("".join(words)):
        return True
    *before, last = [word for word in words if word not in _FILLERS] or [""]
    if last == "pass":  # as in `first_pass`
        return not before or before[-1] in ("user", "db", "ftp", "smtp", "proxy")
    return last in _WORDS or (last in ("token", "key") and not any(map(_HARMLESS.fullmatch, before)))


def without_logins(text: str) -> str:
    """The text without its URLs' logins, queries and fragments, and without API keys of well-known forms."""
    return _KNOWN_FORMS.sub("", _BARE_QUERY.sub(r"\1", _BARE_LOGIN.sub("", _ADDRESS.sub(_public_address, text))))


def _public_address(match: re.Match[str]) -> str:
    start, rest = match.groups()
    login = it[0] if (it := _LOGIN.match(rest)) else ""
    if start != "://" or "?" in login or "#" in login:  # there is no telling which part is the host
        return start
    return start + _HOOK.sub(r"\1", _AFTER_THE_PATH.split(rest.removeprefix(login), maxsplit=1)[0])


def without_named_secrets(text: str) -> str:
    """The text without the value of a secret's `name = value`, `name: value`, `"name": "value"` or `--name value`."""
    kept, position = [], 0
    for pair in _PAIR.finditer(text):
        name, before = pair["name"], text[pair.start() - 1 : pair.start()]
        is_prose = not pair["quote"] and name.lower() in ("key", "pass", "cookie", "cookies", "pat")
        if pair.start() < position or is_prose or not (pair["sign"].strip() or name.startswith("--")):
            continue
        if not is_secret(name) or _WEIGHT.match(text, pair.end()):
            continue
        is_a_line = before in ("", "\n") and pair["sign"].strip()
        if value := (is_a_line and _REST_OF_LINE.match(text, pair.end())) or _VALUE.match(text, pair.end()):
            kept.append(text[position : pair.end()] + (value[1] or "") * 2)
            position = value.end()
    return "".join(kept) + text[position:]
