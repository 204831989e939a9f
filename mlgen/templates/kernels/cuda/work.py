"""A chunk's windows, listed for the Triton programs.

The windows of a *segment* share a patch size, a warp and an overlap, so nothing in it is padded
and its templates' moments are constants. Its *rows* run over patches, and in each over places.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.patches import Size
from mlgen.core.images.ranges import stretch_losslessly
from mlgen.templates.poses.places import Places
from mlgen.templates.scoring.chunks import Chunks, Piece
from mlgen.templates.scoring.score import window_log_priors

ROWS = 64  # in a tile
PROGRAMS = 1024  # for a chunk, if it has that many tiles: several for each multiprocessor
MAX_NUMBERS = 2**30  # in any array, as the programs index in 32 bits


class Segments(NamedTuple):
    """For one size of patch. All but the last two have an entry for each segment."""

    warp: np.ndarray
    overlap: np.ndarray  # v * J + j
    first: np.ndarray  # of its places
    length: np.ndarray
    pixels: np.ndarray  # how many the overlap has
    log_prior: np.ndarray  # -log(pixels) / 2 - log(the warp's number of places)
    places: np.ndarray  # (poses, 3) the canvas's top and left, and the anchor's flat position
    fits: np.ndarray  # (V,)


def segments_of(places: Places, size: Size) -> Segments:
    own = places.windows(size)
    corners = np.stack([own.top, own.left, own.anchor_y * size[1] + own.anchor_x], 1)
    order = np.argsort(own.overlap, kind="stable")
    overlap, first, length = np.unique(own.overlap[order], return_index=True, return_counts=True)
    warp, count, of_warp = (v[order[first]] for v in (own.warp, own.counts, own.places))
    log_prior = window_log_priors(torch.from_numpy(count), torch.from_numpy(of_warp)).numpy()
    fits = places.fits(size)
    return Segments(warp, overlap, first, length, count, log_prior, corners[order], fits)


@dataclass(frozen=True)
class Work:
    table: Tensor  # (programs, COLUMNS), as named in ``programs``
    constants: Tensor  # (programs, 2) count and log prior
    places: Tensor
    pixels: Tensor  # the patches end to end
    gains: Tensor  # (n,) from these pixels to the patches' own units
    fits: Tensor  # (patterns, V) each distinct set of warps that fit a patch
    n_poses: int  # the most in any patch


def work_for(
    pieces: list[Piece], chunks: Chunks, segments: Callable[[Size], Segments], pull_numbers: int
) -> Work:
    own = [segments(piece.group.size) for piece in pieces]
    fits, patterns = np.unique([each.fits for each in own], axis=0, return_inverse=True)
    n_poses = max(len(each.places) for each in own)
    rows = sum(len(piece) * len(each.places) for piece, each in zip(pieces, own, strict=True))
    programs = max(1, min(PROGRAMS, _room(chunks) // 2 // pull_numbers))
    share = ROWS * -(-rows // (ROWS * programs))  # of one program
    tables, constants, pixel, patch, place = [], [], 0, 0, 0
    for piece, each, pattern in zip(pieces, own, patterns.ravel(), strict=True):
        (height, width), ends = piece.group.size, len(piece) * each.length
        parts = -(-ends // share)
        i = np.arange(len(parts)).repeat(parts)
        begin = share * (np.arange(len(i)) - (np.cumsum(parts) - parts)[i])
        columns = np.broadcast_arrays(
            *(pixel, patch, height, width, each.warp[i], each.overlap[i]),
            *(pattern * len(each.fits) + each.warp[i], place + each.first[i], each.length[i]),
            *(n_poses, each.first[i], begin, np.minimum(begin + share, ends[i])),
        )
        tables.append(np.stack(columns, 1))
        constants.append(np.stack([each.pixels[i], each.log_prior[i]], 1))
        pixel += len(piece) * chunks.places.channels * height * width
        patch, place = patch + len(piece), place + len(each.places)

    def joined(arrays: list[np.ndarray], dtype: torch.dtype) -> Tensor:
        return upload(torch.as_tensor(np.concatenate(arrays), dtype=dtype), chunks.device)

    uploaded = (upload(piece.read().detach(), chunks.device) for piece in pieces)
    pixels, gains = zip(*(stretch_losslessly(p, torch.float32) for p in uploaded), strict=True)
    return Work(
        table=joined(tables, torch.int32),
        constants=joined(constants, torch.float32),
        places=joined([each.places for each in own], torch.int32),
        pixels=torch.cat([part.flatten() for part in pixels]),
        gains=torch.cat(gains),
        fits=joined([fits], torch.float64),
        n_poses=n_poses,
    )


def plan(
    chunks: Chunks, segments: Callable[[Size], Segments], blocks: int, pull_numbers: int
) -> Iterator[list[Piece]]:
    """Chunks that fit the budget, when each program takes ``pull_numbers`` for its own sums."""
    room = _room(chunks)

    def capacity(size: Size) -> int:
        pixels = chunks.places.channels * size[0] * size[1]
        return room // (2 * pixels + (blocks + 2) * len(segments(size).places))

    for pieces in chunks.plan(capacity):
        run: list[Piece] = []
        programs = 0
        for piece in pieces:
            own = len(segments(piece.group.size).warp)
            if run and (programs + own) * pull_numbers > room // 2:
                yield run
                run, programs = [], 0
            run.append(piece)
            programs += own
        yield run


def _room(chunks: Chunks) -> int:
    """How many numbers the patches may take, and the sums too: 4 bytes each, and 8 for a copy."""
    return min(chunks.memory.half(chunks.device) // 24, MAX_NUMBERS)
