"""Attention layers in UNets and VAEs that diffusers saved before version 0.17."""

import re

_CURRENT = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD = re.compile(rf"(\.attentions\.[0-9]+\.)({'|'.join(_CURRENT)})(?=\.(weight|bias)$)")


def current_name(key: str) -> str:
    return _OLD.sub(lambda match: match[1] + _CURRENT[match[2]], key)
