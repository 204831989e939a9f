"""``mlgen parse``"""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from tqdm import tqdm

from mlgen.cli.build import as_trained, build_input, load_library
from mlgen.cli.output import claim, output_folder, refuse_to_overwrite
from mlgen.cli.schema import ParseConfig
from mlgen.cli.settings import read_settings, to_config, to_object
from mlgen.compositions.parses import Node, Parse
from mlgen.devices import resolve_device
from mlgen.errors import InputError
from mlgen.files import write_array, write_atomically
from mlgen.reporting.figures import save_picture
from mlgen.reporting.overlays import overlay

RESULTS = ("parses.json", "features.npy", "overlays")


def run(hydra_config: DictConfig) -> None:
    settings, folder = read_settings(hydra_config), output_folder()
    config = to_object(settings, ParseConfig)
    if config.overlays < 0:
        raise InputError(f"overlays={config.overlays}: give 0 or more")
    refuse_to_overwrite(folder, RESULTS)
    library = load_library(config.checkpoint).to(resolve_device(config.device))
    files = build_input(as_trained(config.data, library.metadata), library.primitives)

    gains = (files.original_sizes.double() / files.sizes().clamp(min=1)).tolist()
    features = np.empty((len(files), sum(library.feature_counts)), np.float32)
    # Kept as text, which takes a fraction of the memory of the trees.
    entries, pictured, parsed = [""] * len(files), {}, 0
    parses = library.iter_parses(files, config.groupings, config.seed)
    for index, parse in tqdm(parses, total=len(files), leave=False, disable=None):
        features[index] = parse.features.numpy()
        entries[index] = json.dumps(_entry(files.names[index], parse, *gains[index]))
        parsed += bool(parse.trees)
        if index < config.overlays:
            pictured[index] = parse

    with claim(folder, RESULTS, to_config(settings, ParseConfig)):
        write_atomically(folder / "parses.json", ("[\n" + ",\n".join(entries) + "\n]\n").encode())
        write_array(folder / "features.npy", features)
        shown = files.select(torch.arange(len(files)) < config.overlays)
        for index, image in enumerate(shown.unstacked()):
            figure = overlay(library.cpu(), image, pictured[index], files.names[index])
            save_picture(figure, folder / "overlays" / f"{index:05d}.png")
    print(
        f"Parsed {len(files)} images; {parsed} have a tree. Each has {features.shape[1]} features."
    )
    print(f"Results: {folder}")


def _entry(name: str, parse: Parse, tall: float, wide: float) -> dict[str, Any]:
    def in_original_pixels(node: Node) -> Node:
        x, y = (node.x + 0.5) * wide - 0.5, (node.y + 0.5) * tall - 0.5
        children = tuple(map(in_original_pixels, node.children))
        return Node(node.layer, node.type, float(f"{x:.10g}"), float(f"{y:.10g}"), children)

    trees = [asdict(replace(tree, root=in_original_pixels(tree.root))) for tree in parse.trees]
    return {"name": name, "n_primitives": len(parse.points), "trees": trees}
