"""OpenCV's template matching and dlib's HOG detector, learned from a task's boxes."""

import pickle
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import nms

import mlgen

MOST_TEMPLATES, MATCHED_SIDE, DLIB_SIDE = 10, 32, 64
DLIB_SPANS = ((0.65, 99), (0.8, 1.6), (1, 1))  # of the boxes' sizes, until it accepts them
SCALES = (0.7, 0.84, 1.0, 1.2, 1.4)


class Finder(NamedTuple):
    find: Callable[[Image.Image], Tensor]  # (n, 5) corners and a score
    threshold: float
    seconds: Callable[[np.ndarray, int], float] | None = None  # of a scan with so many filters


class Split:
    def __init__(self, task: Path, name: str) -> None:
        self.images = mlgen.ImageFolder(task / name)
        self.boxes = mlgen.read_boxes(task / f"{name}.csv")
        sides = self.boxes.corners[:, 2:] - self.boxes.corners[:, :2]
        self.side = float(sides.prod(1).sqrt().median())

    def __iter__(self) -> Iterator[tuple[Image.Image, Tensor]]:
        rows = self.boxes.by_image(self.images.names)
        for index, path in enumerate(self.images.paths):
            own = rows[index][1] if index in rows else []
            yield Image.open(path).convert("RGB"), self.boxes.corners[own].float()


def zoomed(image: Image.Image, zoom: float) -> np.ndarray:
    size = round(image.width * zoom), round(image.height * zoom)
    return np.array(image.resize(size, Image.Resampling.BILINEAR))


def train_opencv(train: Split) -> Finder:
    """Up to ten crops are the templates, in colour, at five scales."""
    import cv2

    cv2.setNumThreads(1)
    zoom = min(1.0, MATCHED_SIDE / train.side)
    crops = [zoomed(image.crop(box), zoom) for image, own in train for box in own.tolist()]
    crops = crops[:: -(-len(crops) // MOST_TEMPLATES)]

    def find(image: Image.Image) -> Tensor:
        parts = [np.zeros((0, 5))]
        for scale in SCALES:
            view = zoomed(image, zoom / scale)
            for crop in (c for c in crops if np.less_equal(c.shape, view.shape).all()):
                scores = cv2.matchTemplate(view, crop, cv2.TM_CCOEFF_NORMED)
                y, x = np.nonzero((scores == cv2.dilate(scores, np.ones((5, 5)))) & (scores > 0.2))
                corners = np.stack([x, y, x + crop.shape[1], y + crop.shape[0]], 1) * scale / zoom
                parts.append(np.column_stack([corners, scores[y, x]]))
        rows = torch.from_numpy(np.concatenate(parts)).float()
        rows = rows[rows[:, 4].argsort(descending=True)[:10_000]]
        return rows[nms(rows[:, :4], rows[:, 4], 0.3)]

    return Finder(find, 0.8)  # the threshold of OpenCV's tutorial


def train_dlib(python: Path, train: Split) -> Finder:
    """Its boxes must have one shape. It scans down to 0.6 of the examples' size."""
    command = [python, Path(__file__).with_name("dlib_worker.py")]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(question: Any) -> Any:
        assert worker.stdin
        assert worker.stdout
        pickle.dump(question, worker.stdin, 4)
        worker.stdin.flush()
        return pickle.load(worker.stdout)

    side = min(DLIB_SIDE, max(40.0, train.side))
    zoom, sides = side / 0.6 / train.side, train.boxes.corners[:, 2:] - train.boxes.corners[:, :2]
    shape = (sides / sides.prod(1, keepdim=True).sqrt()).median(0)[0].float()

    def plain(image: Image.Image) -> tuple[tuple[int, ...], bytes]:
        return (pixels := zoomed(image, zoom)).shape, pixels.tobytes()

    def reshaped(image: Image.Image, boxes: Tensor, least: float, most: float) -> list[list[int]]:
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        sizes = (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True).sqrt()
        halves = sizes.clamp(least * train.side, most * train.side) * shape / 2
        if least > 0.7:  # and within the image, and apart
            centres = centres.maximum(halves).minimum(torch.tensor(image.size) - halves)
        boxes = zoom * torch.cat([centres - halves, centres + halves], 1)
        return boxes[nms(boxes, sizes[:, 0], 0.3 if least > 0.7 else 1)].round().long().tolist()

    choices = [[reshaped(*pair, *span) for pair in train] for span in DLIB_SPANS]
    ask((round(side**2), [plain(image) for image, _ in train], choices))
    scale = torch.tensor([zoom] * 4 + [1])

    def seconds(image: np.ndarray, count: int) -> float:
        size = [round(zoom * length) for length in image.shape[:2]]
        return float(ask((image.shape, image.tobytes(), count, size)))

    return Finder(lambda image: torch.tensor(ask(plain(image))).view(-1, 5) / scale, 0.0, seconds)
