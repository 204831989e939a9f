"""Each command from the start of its process to its written result, on two sizes of input."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from skimage import data

from benchmarks.memory import megabytes
from benchmarks.timing import Result, Settings
from mlgen.data.letters import render_letters

IMPORTS = "import hydra, kornia, matplotlib.figure, skimage.data, torch, torch.utils.tensorboard"
GIGAPIXEL_SIDE, TILE = 32_768, 512


def timed(folder: Path, *arguments: str, **variables: str) -> tuple[float, float]:
    """The seconds and the peak anonymous megabytes of a Python process."""
    start, peak = time.perf_counter(), 0.0
    command, environment = [sys.executable, *arguments], os.environ | variables
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak = max(peak, megabytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak


def measure(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder, device = Path(name), f"device={settings.device}"
        times = {"mlgen train": timed(folder, "-m", "mlgen", "train", device, NUMBA_CACHE_DIR=name)}
        times["importing its dependencies"] = timed(folder, "-c", IMPORTS)
        times["mlgen --help"] = timed(folder, "-m", "mlgen", "--help")
        yield Result("a first run", {name: own[0] for name, own in times.items()})

        for size in (1, 10):
            _write_inputs(folder / str(size), size * (settings.patches or 1000))
        for title, words in COMMANDS.items():
            runs = {}
            for size in (10, 1):
                own = words.format(size=size).split()
                run = f"hydra.run.dir={title}{size}"
                runs["ten times the input" if size == 10 else "the input"] = timed(
                    folder, "-m", "mlgen", *own, device, run
                )
            peaks = {f"MB, {name}": own[1] for name, own in runs.items()}
            yield Result(
                f"{title}: mlgen {words}", {name: own[0] for name, own in runs.items()}, peaks
            )


COMMANDS = {
    "train": "train data.path={size}/patches.npy poses=shifts fit.max_iter=10 fit.tol=0 "
    "fit.kernel=fused",
    "score": "score checkpoint=train1 data.path={size}/patches.npy",
    "align": "align checkpoint=train1 data.path={size}/patches.npy",
    "clusters": "train model=clusters model.n_clusters=8 data.path={size}/patches.npy",
    "detector": "train model=detector data.path={size}/scenes data.boxes={size}/boxes.csv",
    "detect": "detect checkpoint=detector1 data.path={size}/scenes",
    "evaluate": "evaluate checkpoint=detector1 data.path={size}/scenes data.boxes={size}/boxes.csv",
    "sample": "sample checkpoint=train1 n={size}00",
    "compose": "compose data.path={size}/letters.npy",
    "parse": "parse checkpoint=compose1 data.path={size}/letters.npy overlays=4",
}


def _write_inputs(folder: Path, count: int) -> None:
    random, faces = np.random.default_rng(0), 255 * data.lfw_subset()[:100]
    (folder / "scenes").mkdir(parents=True)
    noisy = faces[np.arange(count) % 100] + random.normal(0, 8, (count, 25, 25))
    np.save(folder / "patches.npy", noisy.clip(0, 255).astype(np.uint8))
    alphabets = [render_letters(jitter_seed=seed) for seed in range(max(1, count // 500))]
    np.save(folder / "letters.npy", np.concatenate(alphabets))
    lines = ["name,x0,y0,x1,y1"]
    for number in range(max(2, count // 300)):
        scene = Image.fromarray(np.roll(data.gravel(), 37 * number, 1))
        for x, y in 100 * np.stack(np.divmod(random.permutation(25)[:4], 5), 1) + 20:
            scene.paste(
                Image.fromarray(random.choice(faces).astype(np.uint8)).resize((50, 50)), (x, y)
            )
            lines.append(f"{number}.png,{x},{y},{x + 50},{y + 50}")
        scene.save(folder / "scenes" / f"{number}.png")
    (folder / "boxes.csv").write_text("\n".join(lines))


def gigapixel(settings: Settings) -> Iterator[Result]:
    """A tiled TIFF of one photograph over and over, scanned for the face in it."""
    side, tile = settings.patches or GIGAPIXEL_SIDE, data.camera()
    count = -(-side // TILE)
    with tempfile.TemporaryDirectory() as name:
        folder, device = Path(name), f"device={settings.device}"
        shape: Any = {"shape": (count * TILE,) * 2, "dtype": np.uint8, "tile": (TILE, TILE)}
        tifffile.imwrite(folder / "large.tif", (tile for _ in range(count**2)), **shape)
        Image.fromarray(tile).save(folder / "one.png")
        (folder / "boxes.csv").write_text("name,x0,y0,x1,y1\none.png,150,60,290,210")
        train = "train model=detector data.path=one.png data.boxes=boxes.csv hydra.run.dir=run"
        detect = "detect checkpoint=run data.path=large.tif hydra.run.dir=out"
        timed(folder, "-m", "mlgen", *train.split())
        taken, peak = timed(folder, "-m", "mlgen", *detect.split(), device)
        boxes = len((folder / "out/detections.csv").read_text().splitlines()) - 1
        figures = {"anonymous MB": peak, "boxes for each copy": boxes / count**2}
        yield Result(
            f"a tiled TIFF of {(count * TILE) ** 2 / 1e9:.2f} gigapixels",
            {"detect": taken},
            figures,
        )
