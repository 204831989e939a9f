"""``mlgen detect``"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from PIL import Image

from mlgen.cli.build import build_scanner, build_source, build_thresholds, load_finder
from mlgen.cli.runs.journal import OVERLAYS, Entry, Journal, Stream
from mlgen.cli.runs.output import check_folder
from mlgen.cli.schema import DataConfig, DetectConfig
from mlgen.core.errors import check_range
from mlgen.core.images.pictures import encoded
from mlgen.core.images.storage import LargeImage
from mlgen.data.boxes.reading import read_table_of_boxes
from mlgen.data.boxes.writing import FORMATS, check_format, write_boxes
from mlgen.reporting import tables
from mlgen.reporting.board import EVENT_FILES, Board
from mlgen.templates.scanning.blocks import detect_in
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.scan import Scan

DETECTIONS, COUNTS = "detections.csv", "counts.csv"
HEADERS = (*tables.DETECTION_FIELDS, *tables.CORNER_FIELDS), ("label", "count")
OVERLAY_SIDE, BOARD_SIDE, ON_BOARD = 2048, 768, 16
READ_AHEAD = 64


def run(hydra_config: DictConfig) -> None:
    journal = Journal("detect", hydra_config, DetectConfig, [DETECTIONS, COUNTS])
    if journal.progress.finished:
        return
    config = journal.config
    scan = Scan(**vars(config.scan))
    check_range("overlays", config.overlays, 0)
    model = load_finder(config)
    source = build_source(DataConfig(**vars(config.data)), model.channels, whole=True)
    journal.check(model, source)
    if journal.ranks.leads:
        journal.results.append(EVENT_FILES)
    if config.format is not None and journal.ranks.leads:
        check_format(config.format, source.names)
        check_folder(journal.folder, [] if journal.in_place else [FORMATS[config.format]])
        journal.results.append(FORMATS[config.format])

    def image_of(index: int) -> Any:
        return (source.folder and source.folder.large(index)) or source.image(index)

    @cache
    def size_of(index: int) -> Any:
        return (
            image.size
            if isinstance(image := image_of(index), LargeImage)
            else tuple(image.shape[1:])
        )

    # The first images are read ahead, so that a folder of bad files stops the command at once.
    for index in range(len(source.folder or ()))[journal.progress.done :][:READ_AHEAD]:
        size_of(index)
    chosen = cache(lambda: build_thresholds(model, config, config.top_k))
    thresholds = [
        journal.once(f"threshold {kind}", lambda kind=kind: chosen()[kind])  # type: ignore[misc]
        for kind in range(len(model.labels))
    ]
    scanner, near_misses = build_scanner(model, config, config.top_k), list[tuple[float, str]]()

    def entries(rows: range) -> Iterator[Entry]:
        name, side = source.names[index := rows.start], OVERLAY_SIDE * (index < config.overlays)
        found = detect_in(scanner, image_of(index), name, scan, thresholds, config.top_k, side)
        texts = [tables.detection_rows(name, found), tables.count_rows(name, found)]
        shown = {f"{index:05d}.jpg": encoded(found.picture(), "jpeg", quality=90)} if side else {}
        miss = _near_miss(name, found.nearest) if found.nearest else None
        yield Entry(1, texts, {"boxes": len(found), "images": bool(found)}, shown, miss)

    def noted(entry: Entry) -> Entry:
        near_misses[:] = sorted([*near_misses, *[entry.remark] * bool(entry.remark)])[-1:]
        return entry

    def conclude(table: Path) -> None:
        _show_overlays(journal.folder)
        if config.format is not None:
            sizes = {name: size_of(index) for index, name in enumerate(source.names)}
            boxes = replace(read_table_of_boxes(table), images=sizes)
            ratios = tables.read_log_ratios(table).tolist()
            write_boxes(boxes, ratios, model.labels, config.format, journal.folder)

    streams = [Stream(lambda _, own=own: tables.header(own)) for own in HEADERS]  # type: ignore[misc]
    journal.write(streams, map(noted, journal.entries(1, entries)), conclude)
    if not journal.ranks.leads:
        return
    totals, levels = journal.progress.totals, ", ".join(f"{t:.1f}" for t in thresholds)
    print(
        f"Boxes above a log ratio of {levels}: {totals['boxes']}, "
        f"in {totals['images']} of {len(source)} images."
    )
    if near_misses and not totals["boxes"]:
        print(near_misses[0][1])
    print(f"Results: {journal.folder / DETECTIONS}")


def _near_miss(name: str, nearest: Detections) -> tuple[float, str]:
    ratio, x, y = (float(value) for value in (nearest.log_ratio, nearest.x, nearest.y))
    return ratio, (
        f"The nearest candidate has a log ratio of {ratio:.1f}, at ({x:.0f}, {y:.0f}) in {name!r}. "
        "Overlays draw each image's nearest in red; threshold= or top_k=1 reports it."
    )


def _show_overlays(folder: Path) -> None:
    if paths := sorted((folder / OVERLAYS).glob("[0-9]*.jpg"))[:ON_BOARD]:
        with closing(Board(folder)) as board:
            for path in paths:
                with Image.open(path) as picture:
                    picture.thumbnail((BOARD_SIDE, BOARD_SIDE))
                    board.picture(f"{OVERLAYS}/{path.stem}", picture)
