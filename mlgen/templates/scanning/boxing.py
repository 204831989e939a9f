"""From the peaks of a scan to boxes in the image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlgen.core.boxes import areas
from mlgen.templates.scanning.copies import CHECKED, LEAST, gain_of, matched
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.head import BoxHead, turned
from mlgen.templates.scanning.peaks import EveryWindow, Peaks
from mlgen.templates.scanning.tiles import Tile
from mlgen.templates.scanning.views import View

LEAST_SHOWN = 0.35  # of a box's area, for it to count as in the image
COLUMNS = 13  # of the rows that ``boxed`` gives


class Sighting(NamedTuple):
    """What a tile leaves for its peaks' boxes to be made from."""

    peaks: Peaks
    centres: np.ndarray  # (n, 2) u and v
    windows: Tensor | None  # for a detector's regression
    view: View
    pose: int
    scale: float

    @classmethod
    def of(cls, tile: Tile, peaks: Peaks, scale: float, with_windows: bool) -> "Sighting":
        centres = np.column_stack(
            [tile.u.numpy()[peaks.x.cpu().numpy()], tile.v.numpy()[peaks.y.cpu().numpy()]]
        )
        windows = tile.windows(peaks.y, peaks.x) if with_windows else None
        return cls(peaks, centres, windows, tile.view, tile.pose, scale)


def boxed(
    sightings: Sequence[Sighting], finder: EveryWindow, window: Sequence[int], head: BoxHead | None
) -> Tensor:
    """Rows for ``detections_of``, from one class's peaks in views that differ only in scale."""
    kind, view = sightings[0].peaks.kind, sightings[0].view
    correlations, members = (
        torch.cat([own.peaks.correlations for own in sightings]).T,
        finder.members[kind],
    )
    terms = finder.terms(sightings[0].pose, correlations[..., None], members)[..., 0].double()
    best, ratio, correlations = (
        terms.argmax(0),
        terms.logsumexp(0).cpu(),
        correlations[:: finder.rank],
    )
    correlation = correlations.gather(0, best[None])[0].cpu().double()
    template, zeros = members.start + best, torch.zeros_like(ratio)
    u, v = torch.from_numpy(np.concatenate([own.centres for own in sightings])).T
    at_scale = ratio.new_tensor([own.scale for own in sightings for _ in range(len(own.centres))])
    scale, angle, mirrored = at_scale.clone(), zeros.clone(), zeros.clone()
    upright = own = ratio.new_tensor(window[::-1]).expand(len(ratio), 2)
    if head is not None:
        windows = torch.cat([own.windows for own in sightings if own.windows is not None])
        refined = head.refined(kind, template, windows, at_scale.to(windows))
        columns = torch.column_stack([*refined, *head.angles(members, correlations)]).cpu().double()
        shift, upright, own = columns[:, :6].split(2, 1)
        scale, prior, angle, mirrored = columns[:, 6:].T
        u, v, ratio = u + shift[:, 0], v + shift[:, 1], ratio + prior
    # From here on, lengths are those of the first view.
    growth = at_scale / sightings[0].scale
    u, v, upright, own = u * growth, v * growth, upright * growth[:, None], own * growth[:, None]
    if head is not None and head.icons is not None:  # those come a view at a time
        rows = ratio.topk(min(CHECKED, len(ratio))).indices
        places = torch.stack([u, v, scale / at_scale], 1)[rows].to(view.pixels)
        found = matched(head.icons[kind].float(), view, places)
        places, agreement = (each.cpu().double() for each in found)
        rows, places = rows[is_copy := agreement > LEAST], places[is_copy]
        ratio[rows] += gain_of(agreement[is_copy])
        u[rows], v[rows], correlation[rows] = places[:, 0], places[:, 1], agreement[is_copy]
        upright[rows] = own[rows] = head.shapes[members.start, :2].cpu() * places[:, 2:]
        scale[rows], angle[rows], mirrored[rows] = at_scale[rows] * places[:, 2], 0, 0
    if view.mirrored:
        angle, mirrored = -angle, 1 - mirrored
    zoom, (x, y) = ratio.new_tensor(view.zoom[::-1]), view.to_image(u, v)
    pose = template.cpu(), scale, view.rotation + angle, x - 0.5, y - 0.5, *(own / zoom).T
    rest = correlation, mirrored, zeros + kind, *turned(upright / zoom, view.rotation).T
    return torch.stack([ratio, *pose, *rest], 1)[correlation > 0]


def detections_of(rows: Tensor, size: Sequence[int], labels: Sequence[str]) -> Detections:
    """Best first, with the upright boxes cut to the image."""
    rows = rows[rows[:, 0].argsort(descending=True, stable=True)]
    centres, halves = rows[:, 4:6] + 0.5, rows[:, 11:] / 2
    whole = torch.cat([centres - halves, centres + halves], 1)
    upright = whole.clamp(min=0).minimum(rows.new_tensor([size[1], size[0]] * 2))
    shown = areas(upright) >= LEAST_SHOWN * areas(whole)
    ratio, template, *pose, mirrored, kind = rows[shown, :11].T
    names = "scale", "rotation", "x", "y", "width", "height", "correlation"
    return Detections(
        ratio,
        template.long(),
        **dict(zip(names, pose, strict=True)),
        mirrored=mirrored.bool(),
        label=kind.long(),
        upright=upright[shown],
        labels=labels,
    )
