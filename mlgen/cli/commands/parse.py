"""``mlgen parse``"""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from omegaconf import DictConfig

from mlgen.cli.build import build_input, load_checkpoint
from mlgen.cli.runs.journal import Entry, Journal, Stream
from mlgen.cli.schema import ParseConfig
from mlgen.compositions.inference.parses import Node, Parse
from mlgen.compositions.library import CompositionLibrary
from mlgen.core.devices import resolve_device
from mlgen.core.errors import check_range
from mlgen.core.images.pictures import encoded
from mlgen.data.patch_files import PatchFiles
from mlgen.reporting.overlays import overlay

PARSES, FEATURES = "parses.json", "features.npy"
AT_ONCE, PIXELS_AT_ONCE = 256, 2**19


def run(hydra_config: DictConfig) -> None:
    journal = Journal("parse", hydra_config, ParseConfig, [PARSES, FEATURES])
    if journal.progress.finished:
        return
    config = journal.config
    check_range("overlays", config.overlays, 0)
    library = load_checkpoint(config.checkpoint, config, CompositionLibrary)
    library.to(resolve_device(config.device))
    source = build_input(journal.as_trained(config.data, library.metadata), library.primitives)
    journal.check(library, source)

    def entries() -> Iterator[Entry]:
        for rows in journal.blocks(AT_ONCE):
            files = source.read(rows)
            gains = (files.saved_sizes().double() / files.sizes().clamp(min=1)).tolist()
            for row, parse in enumerate(_in_order(library, files, config)):
                if (index := rows[row]) < journal.progress.done:
                    continue
                text = json.dumps(_entry(files.names[row], parse, *gains[row]))
                row_bytes = parse.features.float().numpy().tobytes()
                parts = [(",\n" * bool(index) + text).encode(), row_bytes]
                shown = {}
                if index < config.overlays:
                    figure = overlay(library, files[row], parse, files.names[row])
                    shown[f"{index:05d}.png"] = encoded(figure)
                yield Entry(1, parts, {"parsed": bool(parse.trees)}, shown)

    width = sum(library.feature_counts)
    streams = Stream(lambda _: b"[\n", b"\n]\n"), Stream.of_array(width)
    journal.write(streams, entries())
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
        yield from library.parse(some, config.groupings, config.seed)


def _entry(name: str, parse: Parse, tall: float, wide: float) -> dict[str, Any]:
    def in_original_pixels(node: Node) -> Node:
        x, y = (node.x + 0.5) * wide - 0.5, (node.y + 0.5) * tall - 0.5
        children = tuple(map(in_original_pixels, node.children))
        return Node(node.layer, node.type, float(f"{x:.10g}"), float(f"{y:.10g}"), children)

    trees = [asdict(replace(tree, root=in_original_pixels(tree.root))) for tree in parse.trees]
    return {"name": name, "n_primitives": len(parse.points), "trees": trees}
