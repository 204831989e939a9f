"""``mlgen parse``"""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from omegaconf import DictConfig

from mlgen.cli.build import build_input, load_checkpoint
from mlgen.cli.runs.journal import Entry, Journal, Stream
from mlgen.cli.schema import ParseConfig
from mlgen.compositions.inference.parses import Parse, Tree
from mlgen.compositions.inference.poses import poses_of
from mlgen.compositions.library import CompositionLibrary
from mlgen.core.devices import resolve_device
from mlgen.core.errors import check_range
from mlgen.core.images.pictures import encoded
from mlgen.data.patch_files import PatchFiles
from mlgen.reporting.overlays import overlay
from mlgen.reporting.tables import OBJECT_FIELDS, PART_FIELDS, header, object_rows, part_rows

FILES = "parses.json", "features.npy", "objects.csv", "parts.csv"
AT_ONCE, PIXELS_AT_ONCE = 256, 2**19


def run(hydra_config: DictConfig) -> None:
    journal = Journal("parse", hydra_config, ParseConfig, list(FILES))
    if journal.progress.finished:
        return
    config = journal.config
    check_range("overlays", config.overlays, 0)
    poses_of(**vars(config.scan))  # refuses bad ones before anything is read
    library = load_checkpoint(config.checkpoint, config, CompositionLibrary)
    library.to(resolve_device(config.device))
    source = build_input(journal.as_trained(config.data, library.metadata), library.primitives)
    journal.check(library, source)

    def entries(rows: range) -> Iterator[Entry]:
        files = source.read(rows)
        gains = (files.saved_sizes().double() / files.sizes().clamp(min=1)).tolist()
        for row, parse in enumerate(_in_order(library, files, config)):
            if (index := rows[row]) < journal.progress.done:
                continue
            name, trees = files.names[row], [_as_saved(tree, *gains[row]) for tree in parse.trees]
            entry = {"name": name, "n_primitives": len(parse.points), "trees": trees}
            text = ",\n" * bool(index) + json.dumps(entry, default=vars)
            parts = [text.encode(), parse.features.float().numpy().tobytes()]
            parts += [object_rows(name, trees), part_rows(name, trees)]
            shown = {}
            if index < config.overlays:
                shown[f"{index:05d}.png"] = encoded(overlay(library, files[row], parse, name))
            yield Entry(1, parts, {"parsed": bool(parse.trees)}, shown)

    width = sum(library.feature_counts)
    streams = [Stream(lambda _: b"[\n", b"\n]\n"), Stream.of_array(width)]
    streams += [Stream(lambda _: header(OBJECT_FIELDS)), Stream(lambda _: header(PART_FIELDS))]
    journal.write(streams, journal.entries(AT_ONCE, entries))
    if journal.ranks.leads:
        parsed = journal.progress.totals["parsed"]
        print(f"Parsed {len(source)} images; {parsed} have a tree. Each has {width} features.")
        print(f"Results: {journal.folder}")


def _in_order(
    library: CompositionLibrary, files: PatchFiles, config: ParseConfig
) -> Iterator[Parse]:
    """A library takes images in order of size, so it gets only a batch's worth at a time."""
    pixels = files.sizes().prod(1).numpy()
    batches = (pixels.cumsum() - pixels) // PIXELS_AT_ONCE
    for batch in np.unique(batches):
        some = files.take(np.flatnonzero(batches == batch))
        yield from library.parse(some, config.groupings, config.seed, **vars(config.scan))


def _as_saved(tree: Tree, tall: float, wide: float) -> Tree:
    def move(x: float, y: float) -> tuple[float, float]:
        return float(f"{(x + 0.5) * wide - 0.5:.10g}"), float(f"{(y + 0.5) * tall - 0.5:.10g}")

    return replace(tree, root=tree.root.moved(move))
