"""The one place where JSON is read: headers, indexes, configs, tags and workflows."""

import json
from typing import Any

from . import limits
from .errors import WeightloomError

Json = dict[str, Any]


def parse_object(data: bytes | str, where: object, most_bytes: int = limits.JSON_BYTES) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, -16 or -32, with or without a byte order mark."""
    limits.enforce(len(data), most_bytes, "bytes of JSON", where)
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        # Counted before parsing: each costs some fifty bytes of memory for its one byte of text.
        limits.enforce(sum(map(text.count, ",[{")), limits.JSON_VALUES, "JSON values", where)
        value = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise WeightloomError(f"{where} is not valid JSON: {error}. Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise WeightloomError(f"{where} should hold a JSON object, in braces. Check that it is the right file.")
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in contents for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise _too_deep(where)


def json_file(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _too_deep(where: object) -> WeightloomError:
    return WeightloomError(
        f"{where}: its JSON is nested more than {limits.NESTING} deep, which is the limit. Check where it came from."
    )
