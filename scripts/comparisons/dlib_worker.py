"""Runs in the Python that has dlib: one training set comes in, and then images to scan."""

import pickle
import sys
import time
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
    run = dlib.simple_object_detector.run_multiple
    with suppress(EOFError):
        while True:
            question = pickle.load(sys.stdin.buffer)
            if len(question) > 2:  # to be timed, with so many filters and at this size
                image, (count, (height, width)) = pixels(question), question[2:]
                start = time.perf_counter()
                run([detector] * count, dlib.resize_image(image, height, width), 0, 0.0)
                answer(time.perf_counter() - start)
                continue
            found, scores, _ = run([detector], pixels(question), 0, -1.0)
            rows = zip(found, scores, strict=True)
            answer([[b.left(), b.top(), b.right(), b.bottom(), score] for b, score in rows])


if __name__ == "__main__":
    main()
