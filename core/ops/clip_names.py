"""Converting CLIP between transformers' names and OpenCLIP's. ComfyUI reads only one at each checkpoint prefix."""

from collections import defaultdict

from ..basics.errors import WeightloomError
from ..basics.wording import some
from ..families.spellings import open_clip
from ..families.spellings.translation import Place, Translation
from ..model import rows
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor
from .to_comfy_keys import assembled

_TRANSLATION = Translation(open_clip.SPELLING, {})
_PROJECTION, _LINEAR_PROJECTION = "text_projection", "text_projection.weight"  # each is the other's transpose
_OUTSIDE_THE_TABLE = (_PROJECTION, _LINEAR_PROJECTION, "logit_scale")
_REBUILT = ("text_model.embeddings.position_ids", "attn_mask")  # by every program that loads the model


def with_open_clip_names(clip: StateDict) -> dict[str, LazyTensor]:
    if _has_open_clip_names(clip):
        return dict(clip.tensors)
    places = {key: _TRANSLATION.place(_in_text_model(key)) for key in _layers(clip)}
    _require_placed(clip, [key for key, place in places.items() if place is None])
    groups: dict[str, list[tuple[Place | None, str]]] = defaultdict(list)
    for key, place in places.items():
        assert place
        groups[place.name.replace(".in_proj.", ".in_proj_")].append((place, key))
    tensors = {name: assembled(clip, name, members, "Combine") for name, members in groups.items()}
    tensors |= {key: clip.tensors[key] for key in _OUTSIDE_THE_TABLE if key in clip.tensors}
    if linear := tensors.pop(_LINEAR_PROJECTION, None):
        tensors.setdefault(_PROJECTION, rows.transposed(linear))
    return tensors


def with_transformers_names(clip: StateDict) -> dict[str, LazyTensor]:
    if _has_open_clip_names(clip):
        tensors = _split(clip) | {key: clip.tensors[key] for key in _OUTSIDE_THE_TABLE if key in clip.tensors}
    else:
        tensors = {_in_text_model(key): tensor for key, tensor in clip.tensors.items()}
    if projection := tensors.pop(_PROJECTION, None):  # where a file has both, ComfyUI takes this one
        tensors[_LINEAR_PROJECTION] = rows.transposed(projection)
    return tensors


def _split(clip: StateDict) -> dict[str, LazyTensor]:
    layers = _layers(clip)
    pieces = {key: _TRANSLATION.pieces(key.replace(".in_proj_", ".in_proj."), it.rows) for key, it in layers.items()}
    _require_placed(clip, [key for key, own in pieces.items() if not own])
    return {
        piece.name: rows.part(layers[key], piece.rows) if len(own) > 1 else layers[key]
        for key, own in pieces.items()
        for piece in own
    }


def _has_open_clip_names(clip: StateDict) -> bool:
    return any(key.startswith("transformer.resblocks.") for key in clip.tensors)


def _in_text_model(key: str) -> str:
    """The key under `text_model.`, which some versions of transformers leave out."""
    return f"text_model.{key}" if key.startswith(("embeddings.", "encoder.", "final_layer_norm.")) else key


def _layers(clip: StateDict) -> dict[str, LazyTensor]:
    return {key: it for key, it in clip.tensors.items() if _in_text_model(key) not in _OUTSIDE_THE_TABLE + _REBUILT}


def _require_placed(clip: StateDict, unknown: list[str]) -> None:
    if unknown:
        raise WeightloomError(
            f"{clip.name} needs other names in this checkpoint, and has keys that are no part of CLIP's text "
            f"encoder: {some(unknown)}. Drop those with Select first."
        )
