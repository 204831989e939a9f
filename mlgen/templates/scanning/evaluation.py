"""How well a scan's boxes match the true ones, by class and over images."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageDraw
from torch import Tensor

from mlgen.core.boxes import DEFAULT_LABEL, Boxes, Ranking, assign
from mlgen.core.errors import InputError
from mlgen.core.images.affine import cut
from mlgen.core.images.pictures import as_picture
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import as_tensor
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner

BEST_BOXES = 100  # of a class in an image, that the average precision is taken over, as in COCO
WORST_KEPT, THUMBNAIL = 16, 96


class Mistake(NamedTuple):
    log_ratio: float  # of a false alarm, or of the best box on a missed thing
    name: str
    picture: Tensor  # (3, THUMBNAIL, THUMBNAIL) around the box


class Evaluation:
    """``add`` each image's best boxes, whatever their scores. Each class has its ``thresholds``."""

    def __init__(self, labels: Sequence[str], thresholds: Sequence[float]) -> None:
        self.labels, self.thresholds = labels, torch.tensor(thresholds, dtype=torch.float64)
        self.rows: list[Tensor] = []  # class, log ratio, hit, weight
        self.n_true = torch.zeros(len(labels), dtype=torch.float64)
        self.count_errors: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(self.n_true))
        self.misses: list[Mistake] = []
        self.false_alarms: list[Mistake] = []

    def add(
        self,
        name: str,
        image: Tensor,
        found: Detections,
        corners: Tensor,
        kinds: Tensor,
        core: Tensor | None = None,
        weight: float = 1.0,
    ) -> None:
        """Only what is centred in the box ``core`` counts, and ``weight`` times."""
        for kind, threshold in enumerate(self.thresholds.tolist()):
            own, truth = found[found.label == kind], corners[kinds == kind].double()
            own = own[: max(BEST_BOXES, int((own.log_ratio > threshold).sum()))]
            taken, counts = assign(own.upright, truth), _within(truth, core)
            kept = _within(
                torch.cat([truth, own.upright])[
                    taken.where(taken >= 0, len(truth) + torch.arange(len(own)))
                ],
                core,
            )
            own, taken = own[kept], taken[kept]
            ones, above = torch.ones_like(own.log_ratio), own.log_ratio > threshold
            self.rows.append(
                torch.stack([kind * ones, own.log_ratio, taken >= 0, weight * ones], 1)
            )
            self.n_true[kind] += weight * int(counts.sum())
            self.count_errors[name][kind] += weight * int(above.sum() - counts.sum())

            best = torch.full((len(truth),), -torch.inf, dtype=torch.float64)
            best[taken[taken >= 0]] = own.log_ratio[taken >= 0]
            missed, wrong = counts & (best <= threshold), own[above & (taken < 0)]
            self.misses = _worst(self.misses, best[missed], truth[missed], name, image, 1)
            self.false_alarms = _worst(
                self.false_alarms, wrong.log_ratio, wrong.upright, name, image, -1
            )

    def ranking(self, kind: int) -> Ranking:
        rows = torch.cat(self.rows)
        _, scores, hits, weights = rows[rows[:, 0] == kind].T
        return Ranking(scores, hits.bool(), float(self.n_true[kind]), weights)

    def metrics(self) -> dict[str, Any]:
        """Means over the classes that have true boxes, and under ``labels`` each one's own."""
        errors = torch.stack(list(self.count_errors.values())).abs().mean(0).tolist()
        each = {
            label: self.ranking(kind).summary(float(self.thresholds[kind]))
            | {"count_error": errors[kind]}
            for kind, label in enumerate(self.labels)
        }
        present = list(compress(each.values(), self.n_true > 0)) or list(each.values())
        return {key: mean(own[key] for own in present) for key in present[0]} | {"labels": each}

    def __str__(self) -> str:
        return "\n".join(
            f"{label}: average precision {own['ap50']:.2f}; precision {own['precision']:.2f}, "
            f"recall {own['recall']:.2f}, F1 {own['f1']:.2f}; "
            f"count error {own['count_error']:.1f} an image."
            for label, own in self.metrics()["labels"].items()
        )


def evaluate(
    scanner: Scanner,
    scan: Scan,
    thresholds: Sequence[float],
    images: Any,
    boxes: Boxes,
    labels: Sequence[str] | None,
) -> Evaluation:
    """An image that the boxes do not name is empty, unless their format would have listed it."""
    names = list(getattr(images, "names", map(str, range(len(images)))))
    kinds, rows = _kinds(boxes, scanner.labels, labels), boxes.by_image(names)
    evaluation = Evaluation(scanner.labels, thresholds)
    for index in rows if boxes.lists_empty else range(len(names)):
        image = as_image(images[index], names[index], scanner.extractor.channels)
        name, own = rows.get(index, ("", []))
        if name:
            boxes.check_size(name, own, image.shape[1:])
        most = max(BEST_BOXES * len(thresholds), 2 * len(own))
        found = scanner.detect(image, scan, -torch.inf, most)[0]
        if len(found) == most and found.log_ratio[-1] > min(thresholds):
            found = scanner.detect(image, scan, min(thresholds))[0]
        evaluation.add(names[index], image, found, boxes.corners[own], kinds[own])
    return evaluation


def _kinds(boxes: Boxes, known: Sequence[str], chosen: Sequence[str] | None) -> Tensor:
    """Each box's class in the model, or -1."""
    present, numbers = sorted(set(boxes.labels)), {label: n for n, label in enumerate(known)}
    if list(known) == [DEFAULT_LABEL] and (chosen or len(present) == 1):
        numbers = dict.fromkeys(chosen or present, 0)
    elif chosen:
        numbers = {label: n for label, n in numbers.items() if label in chosen}
    if present and not numbers.keys() & present:
        raise InputError(
            f"the model finds {', '.join(known)}, but the boxes are of {', '.join(present)}; "
            "rename them, or for a model from crops choose some with `labels`"
        )
    return torch.tensor([numbers.get(label, -1) for label in boxes.labels], dtype=torch.long)


def _within(boxes: Tensor, core: Tensor | None) -> Tensor:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    if core is None:
        return torch.ones(len(boxes), dtype=torch.bool)
    return ((centres >= core[:2]) & (centres < core[2:])).all(1)


def _worst(
    kept: list[Mistake], scores: Tensor, boxes: Tensor, name: str, image: Tensor, sign: int
) -> list[Mistake]:
    rows = (sign * scores).argsort()[:WORST_KEPT]
    new = [Mistake(float(scores[row]), name, _thumbnail(image, boxes[row])) for row in rows]
    return sorted(kept + new, key=lambda mistake: sign * mistake.log_ratio)[:WORST_KEPT]


def _thumbnail(image: Tensor, box: Tensor) -> Tensor:
    side = 2 + round(1.6 * float((box[2:] - box[:2]).max()))
    corner = ((box[:2] + box[2:] - side) / 2).round()
    part = cut(image[None], corner.flip(0).long().tolist(), (side, side)).nan_to_num().clamp(0, 1)
    part = part if len(image) == 3 else part.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    picture = as_picture(resize(part, (THUMBNAIL, THUMBNAIL))[0])
    ImageDraw.Draw(picture).rectangle(
        ((box - corner.repeat(2)) * THUMBNAIL / side).tolist(), outline="lime"
    )
    return as_tensor(np.array(picture)).permute(2, 0, 1)
