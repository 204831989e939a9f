"""Time a scan with 72 plain filters beside OpenCV, and measure a 24-megapixel scan's memory.

scripts/run python scripts/benchmark_scanning.py [--device cuda] [--large DETECTOR]
"""

import argparse
import statistics

import cv2
import numpy as np
import torch
from skimage import data
from timing import hardware, peak_megabytes, seconds

import mlgen
from mlgen.devices import resolve_device
from mlgen.templates.scanning.scanner import as_image


def beside_opencv(device: torch.device, repeats: int) -> None:
    image = np.hstack([data.camera(), data.brick()])[:, :768].astype(np.float32)
    corners = np.random.default_rng(0).integers(100, 400, (72, 2))
    filters = np.stack([image[y : y + 30, x : x + 40] for y, x in corners])
    model = mlgen.TemplateMixture(72, (30, 40))
    model.templates.data = torch.from_numpy(filters)[:, None]
    model.to(device)
    scan = mlgen.Scan(min_scale=1, max_scale=1, rotations=[0])
    cv2.setNumThreads(torch.get_num_threads())
    jobs = {
        # From the pixels to boxes, with the filters' spectra made anew each time.
        "mlgen": lambda: model.scanner().detect(as_image(image, "image"), scan, threshold=400),
        "opencv": lambda: [
            cv2.matchTemplate(image, f, cv2.TM_CCOEFF_NORMED).max() for f in filters
        ],
    }
    rounds = [{name: seconds(job, device) for name, job in jobs.items()} for _ in range(repeats)]
    ours, theirs = (statistics.median(round_[name] for round_ in rounds) for name in jobs)
    print(f"768x512, 72 filters of 30x40: mlgen {ours:.3f} s, OpenCV {theirs:.3f} s")
    print(f"mlgen / OpenCV: {ours / theirs:.2f}")


def large(checkpoint: str, device: torch.device) -> None:
    model, image = mlgen.load(checkpoint), np.tile(data.camera(), (8, 12))[:4000, :6000]
    if not isinstance(model, mlgen.TemplateMixture):
        raise SystemExit(f"{checkpoint} holds no mixture of templates")
    taken = seconds(lambda: model.to(device).detect([image]), device)
    print(f"6000x4000, default scan: {taken:.0f} s; the process took {peak_megabytes():.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--large", metavar="DETECTOR", help="scan 24 megapixels with it instead")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    print(f"{hardware(device)}; torch {torch.__version__}")
    if arguments.large:
        large(arguments.large, device)
    else:
        beside_opencv(device, arguments.repeats)


if __name__ == "__main__":
    main()
