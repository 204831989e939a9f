"""``mlgen align``"""

import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from mlgen.cli.build import build_source
from mlgen.cli.runs.journal import Entry, Journal, Stream, partial_name
from mlgen.cli.runs.output import check_folder
from mlgen.cli.runs.scoring import SCORES, Scoring
from mlgen.cli.schema import AlignConfig
from mlgen.core.files import write_atomically
from mlgen.core.images.pictures import image_grid
from mlgen.core.images.resizing import resize
from mlgen.data import microscopy
from mlgen.reporting.figures import save_picture
from mlgen.reporting.tables import read_columns
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.poses.placements import Placements, cut_at

ALIGNED, AVERAGES, PICTURE = "aligned.npy", "averages.npy", "averages.png"
MRC_STACK, MRC_AVERAGES, STAR = "aligned.mrcs", "averages.mrcs", "particles.star"
SUMMED_AT_ONCE = 2**24  # numbers


def run(hydra_config: DictConfig) -> None:
    journal = Journal("align", hydra_config, AlignConfig, [SCORES, ALIGNED])
    if journal.progress.finished:
        return
    scoring = Scoring(journal, TemplateMixture)
    model, source = scoring.model, scoring.source
    size = round(model.box_size[0]), round(model.box_size[1])
    # The patches are cut as they were saved, so that a coarse model loses none of their detail.
    resized = model.resize.resolution if model.resize else scoring.data.size
    saved = build_source(replace(scoring.data, size=None), model.channels, whole=True)
    window = model.extractor.pixels(model.size)
    common = resized and [
        round(n * own / seen) for n, own, seen in zip(resized, size, window, strict=True)
    ]
    is_mrc = source.is_mrc and model.channels == 1
    if journal.ranks.leads:
        more = [AVERAGES, PICTURE, *[MRC_STACK, MRC_AVERAGES, STAR] * is_mrc]
        check_folder(journal.folder, [] if journal.in_place else more)
        journal.results += more

    def entries(block: range) -> Iterator[Entry]:
        rows, matches, text = scoring.matched(block)
        files = saved.read(rows)
        if common:
            matches = matches.zoomed(torch.tensor(common) / files.sizes().double())
        patches = files.map(partial(resize, size=common)) if common else files
        aligned = cut_at(patches, matches, size, torch.float32).cpu().numpy()
        yield Entry(len(rows), [text, aligned.tobytes()])

    def conclude(table: Path) -> None:
        aligned = np.load(journal.folder / partial_name(ALIGNED), mmap_mode="r")
        columns = read_columns(table)
        averages = _averages(aligned, classes := columns["template"].long(), len(model.templates))
        np.save(content := io.BytesIO(), averages.numpy())
        write_atomically(journal.folder / AVERAGES, content.getvalue())
        counts = classes[classes >= 0].bincount(minlength=len(averages)).tolist()
        captions = [f"{number}: {count} images" for number, count in enumerate(counts)]
        save_picture(
            image_grid(averages.view(len(counts), -1, *size), captions), journal.folder / PICTURE
        )
        if is_mrc:
            _for_relion(scoring, aligned, averages, columns)

    streams = [scoring.stream, Stream.of_array(*[model.channels] * (model.channels > 1), *size)]
    block = max(1, min(scoring.block, SUMMED_AT_ONCE // (size[0] * size[1])))
    journal.write(streams, journal.entries(block, entries), conclude)
    if journal.ranks.leads:
        print(f"Aligned {len(source)} patches, at {size[0]}x{size[1]} pixels.")
        print(f"Results: {journal.folder}")


def _averages(aligned: np.ndarray, classes: Tensor, count: int) -> Tensor:
    """A class without patches has zeros."""
    sums, step = (
        torch.zeros(count + 1, *aligned.shape[1:]).double(),
        SUMMED_AT_ONCE // aligned[0].size + 1,
    )
    for start in range(0, len(aligned), step):
        some = torch.from_numpy(aligned[start : start + step].astype(np.float64))
        sums.index_add_(0, classes[start : start + step] + 1, some)
    counts = (classes + 1).bincount(minlength=count + 1).clamp(min=1)
    return (sums.movedim(0, -1) / counts).movedim(-1, 0)[1:].float().contiguous()


def _for_relion(
    scoring: Scoring, aligned: np.ndarray, averages: Tensor, columns: dict[str, Tensor]
) -> None:
    folder, frames = scoring.journal.folder, scoring.source.mrc_frames()
    pixel, shape = microscopy.header_of(frames[0][0])
    microscopy.write_stack(folder / MRC_STACK, aligned, pixel)
    microscopy.write_stack(folder / MRC_AVERAGES, averages.numpy(), pixel)
    poses = scoring.model.poses
    if poses.mirror or poses.scales != (1,) or shape[0] != shape[1]:
        print(f"There is no {STAR}: RELION takes square images, and has no scale and no mirror.")
        return
    flips = torch.zeros(len(aligned), dtype=torch.bool)
    where = Placements(columns["scale"], columns["rotation"], columns["x"], columns["y"], flips)
    # RELION turns about pixel N // 2, which for an even N is half a pixel past the middle.
    past = (1 - aligned.shape[-1] % 2) / 2
    where = where.moved(torch.tensor([1, 0, past, past], dtype=torch.float64))
    origins = shape[0] // 2 - torch.stack([where.x, where.y], 1)
    poses_and_classes = where.rotation.numpy(), origins.numpy(), columns["template"].long().numpy()
    microscopy.write_star(folder / STAR, frames, *poses_and_classes, pixel, shape[0])
