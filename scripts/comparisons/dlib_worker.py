"""Runs in the Python that has dlib: one training set comes in, and then images to scan."""

import pickle
import sys
from contextlib import suppress
from typing import Any

import dlib
import numpy as np


def pixels(image: Any) -> np.ndarray:
    return np.frombuffer(image[1], np.uint8).reshape(image[0]).copy()


def answer(value: Any) -> None:
    pickle.dump(value, sys.stdout.buffer, 4)
    sys.stdout.buffer.flush()


def main() -> None:
    options = dlib.simple_object_detector_training_options()
    options.detection_window_size, images, choices = pickle.load(sys.stdin.buffer)
    options.C, options.num_threads, options.upsample_limit = 5, 1, 0
    options.add_left_right_image_flips, options.max_runtime_seconds = False, 30
    for choice in choices:
        boxes = [[dlib.rectangle(*box) for box in own] for own in choice]
        with suppress(RuntimeError):  # it refuses boxes that its pyramid cannot give
            detector = dlib.train_simple_object_detector(list(map(pixels, images)), boxes, options)
            break
    else:
        sys.exit("dlib accepts none of these boxes")
    answer(None)
    with suppress(EOFError):
        while True:
            image = pixels(pickle.load(sys.stdin.buffer))
            found, scores, _ = dlib.simple_object_detector.run_multiple([detector], image, 0, -1.0)
            rows = zip(found, scores, strict=True)
            answer([[b.left(), b.top(), b.right(), b.bottom(), score] for b, score in rows])


if __name__ == "__main__":
    main()
