"""`NeighbourCodes` for an edit on a `NumberGrid`: one pass over a section, or two if it misjudged the dither."""

from typing import Any, cast

import numpy as np
import torch
from numba import types
from numpy import float32, int32
from numpy.typing import NDArray

from ...engine import Workspace
from ...engine.bits import Floats
from ...steps.rounding.edits import FP32_NOISE, LANES, NEAR_A_TIE, Tally, flipped, is_even, near_ties
from ...steps.rounding.grids import SECTION, NumberGrid
from ...steps.rounding.neighbours import NeighbourCodes
from ..terms import DTYPES
from .casts import store
from .compiler import FLOATS, bits_of, float_of, inlined, kernel
from .floats import magnitude
from .random import fill_random
from .sums import TABLE, TILE, Fused, Given, Table, sum_into, summed

_LARGEST = 1e15  # beyond it, squares overflow
_NO_DITHER = np.empty(0, np.int16)
_SIZE, _EXCESS, _NOISE, _SIGNAL = range(0, TILE, LANES)
_VALUES, _UNEDITED, _SCALES = range(TILE, 4 * TILE, TILE)


@inlined
def _choose(
    room: Floats, at: int, grid: Any, dither: Any, dithers_all: bool, codes: Floats, margins: Floats, is_dithered: bool
) -> tuple[int32, int32, int32]:
    """Round one value for each lane. All arrays lie in `room` at fixed distances, so the loop can be vectorised."""
    relative, least, limit = grid
    peak, edited, near = int32(0), int32(0), int32(0)
    values, unedited, scales = room[_VALUES + at :], room[_UNEDITED + at :], room[_SCALES + at :]
    for i in range(len(codes)):
        value, scale = values[i], scales[i]
        quotient = min(max(value / scale if scale != 0 else float32(0), -limit), limit)
        spacing = max(float_of(bits_of(quotient) & 0x7F800000) * relative, least)
        place, edit = quotient / spacing, value - unedited[i]
        is_edited = np.abs(edit) > np.abs(value) * float32(FP32_NOISE)
        edit = edit if is_edited else float32(0)
        below = np.floor(place)
        margin = place - below - float32(0.5)
        peak, edited = max(peak, magnitude(value)), int32(edited + is_edited)
        near = int32(near + (is_edited & (np.abs(margin) < float32(NEAR_A_TIE))))
        if is_dithered:
            push = (float32(dither[i]) + float32(0.5)) * float32(2**-16)
            margin += push if is_edited | dithers_all else float32(0)
            chosen = below + (float32(1) if margin > 0 else float32(0))
        else:
            chosen = np.rint(place)
        error = chosen * (spacing * scale) - value
        room[_SIZE + i] += edit * edit
        room[_EXCESS + i] += error * edit
        room[_NOISE + i] += error * error
        room[_SIGNAL + i] += value * value
        codes[i], margins[i] = np.copysign(chosen * spacing, quotient), margin
    return peak, edited, near


@kernel(
    TABLE, TABLE, types.int64, FLOATS, types.UniTuple(types.float32, 3), types.int16[::1], types.boolean, FLOATS, FLOATS
)
def _choose_section(
    values: Table,
    unedited: Table,
    start: int,
    scales: Floats,
    grid: Any,
    dither: NDArray[np.int16],
    dithers_all: bool,
    codes: Floats,
    margins: Floats,
) -> tuple[Floats, float, int, int]:
    room, peak, edited, near = np.zeros(4 * TILE, float32), int32(0), 0, 0
    room[_SCALES:] = scales[0]
    for first in range(0, len(codes), TILE):
        count = min(TILE, len(codes) - first)
        sum_into(values, start + first, room[_VALUES:][:count])
        sum_into(unedited, start + first, room[_UNEDITED:][:count])
        if len(scales) > 1:
            own = scales[first:]
            for i in range(count):
                room[_SCALES + i] = own[i]
        for at in range(0, count, LANES):
            lanes = slice(first + at, first + at + LANES)
            if len(dither):
                found = _choose(room, at, grid, dither[lanes], dithers_all, codes[lanes], margins[lanes], True)
            else:
                found = _choose(room, at, grid, dither, False, codes[lanes], margins[lanes], False)
            peak, edited, near = max(peak, found[0]), edited + found[1], near + found[2]
    return room[:_VALUES], float_of(peak), edited, near


@kernel(TABLE, types.int64, types.int64)
def _checksum(table: Table, start: int, count: int) -> Any:
    buffer, total = np.empty(TILE, float32), int32(0)
    for first in range(0, count, TILE):
        tile = buffer[: count - first]
        sum_into(table, start + first, tile)
        for i in range(len(tile)):
            total = int32(total + bits_of(tile[i]))
    return total & 0xFFFFFFFF


class FusedNeighbours(Fused):
    plain: NeighbourCodes
    temporaries = 2
    _expects_dither = False  # as in the last section. It is a guess, which changes no result

    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        plain, count, first = self.plain, given.counts[0], start - start % SECTION
        scales = summed(given.tables[2], 0, given.counts[2], work) if plain.is_scaled else torch.ones(1)
        is_stored_as_it_goes = self.dtype in DTYPES[1:] and count == len(out)
        codes = work.scratch(min(count, SECTION) if is_stored_as_it_goes else count)
        margins = work.scratch(min(count, SECTION)).numpy()
        tallies = []
        for offset in range(0, count, SECTION):
            size = min(SECTION, count - offset)
            part = codes.numpy()[0 if is_stored_as_it_goes else offset :][:size]
            own = plain.scales(scales, first % plain.run + offset, size).ravel()
            if 1 < len(own) < size:  # the kernel takes one scale for all values, or one for each
                own = np.repeat(own, plain.run)
            tallies.append(self._section(given, first, offset, own, part, margins[:size], work))
            if is_stored_as_it_goes:
                store(part, out.data_ptr(), offset, DTYPES.index(self.dtype))
        if None in tallies:
            return False
        if not is_stored_as_it_goes:
            out.copy_(codes[start - first :][: len(out)])
        for tally in filter(None, tallies):
            plain.record(tally, work)
        return True

    def _section(
        self, given: Given, first: int, offset: int, scales: Floats, codes: Floats, margins: Floats, work: Workspace
    ) -> Tally | None:
        """Fill `codes`. Returns None if the values are too large for the kernel."""
        plain, tables, mode = self.plain, given.tables[:2], self.plain.rounding.mode
        grid = cast(NumberGrid, plain.grid)
        numbers = tuple(map(float32, (grid.relative_spacing, grid.least_spacing, grid.limit)))

        def choose(is_dithered: bool) -> Any:
            dither = _NO_DITHER
            if is_dithered:
                raw = np.empty(len(codes) // 4 + 1, np.uint64)
                fill_random(plain.generator(first + offset, _checksum(tables[1], offset, len(codes))), raw)
                dither = raw.view(np.int16)[: len(codes)]
            return _choose_section(*tables, offset, scales, numbers, dither, mode == "stochastic", codes, margins)

        guess = self._expects_dither
        lanes, peak, edited, near = choose(guess)
        if not peak <= _LARGEST:
            return None
        self._expects_dither = needs_dither = mode == "stochastic" or (mode == "auto" and not is_even(edited, near))
        if needs_dither != guess:
            lanes, *_ = choose(needs_dither)
        tally = Tally(*lanes.reshape(-1, LANES).sum(1, dtype=np.float64).tolist())
        if plain.must_flip(tally):
            ties = near_ties(margins)
            values, unedited = (summed(table, offset, len(codes), work).numpy()[ties] for table in tables)
            section = grid.section(values, unedited, scales if len(scales) == 1 else scales[ties])
            chosen = codes[ties] / cast(Floats, section.spacing)
            codes[ties] = section.codes(flipped(section, chosen, margins[ties], tally))
        return tally

    def _ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(low, high) for _, low, high in self.plain.needs(start, stop)]


fused = FusedNeighbours
