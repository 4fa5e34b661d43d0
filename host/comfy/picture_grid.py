"""Labelling the pictures of a sweep: with their values, and with how far each is from a reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...core import Report, WeightloomError
from ...core.basics.wording import size_text
from ..sweeps.grid import Cell, relevant_settings
from .contact_sheet import contact_sheet
from .pictures import as_shown


@dataclass(frozen=True)
class Tile:
    """One result in a grid."""

    frames: torch.Tensor
    cell: Cell
    name: str  # its caption, if no Sweep made it
    distance: float | None
    file_size: int | None

    @property
    def captions(self) -> list[str]:
        return list(map(str, relevant_settings(self.cell))) or [self.name]

    @property
    def footer(self) -> str:
        size = f", {size_text(self.file_size)}" if self.file_size else ""
        return "" if self.distance is None else f"{100 * self.distance:.3g}% off{size}"


def picture_grid(tiles: Sequence[Tile], report: Report) -> torch.Tensor:
    report.rows += [(", ".join(it.captions), it.footer) for it in tiles if it.footer]
    across = len({it.captions[0] for it in tiles})
    return contact_sheet(
        [it.frames for it in tiles], [it.captions for it in tiles], across, [it.footer for it in tiles]
    )


def distance(frames: torch.Tensor, reference: torch.Tensor | None) -> float | None:
    """The root mean square of the differences between the pixels, where black is 1 from white."""
    if reference is None:
        return None
    if frames.shape[:3] != reference.shape[:3]:
        ours, theirs = (f"{len(it)} of {it.shape[2]} by {it.shape[1]} pixels" for it in (frames, reference))
        raise WeightloomError(
            f"The pictures are {ours}, and those of `reference` are {theirs}. Make both with the same latent and VAE."
        )
    squares = ((as_shown(one) - as_shown(other)).square().mean() for one, other in zip(frames, reference, strict=True))
    return math.sqrt(sum(map(float, squares)) / len(frames))
