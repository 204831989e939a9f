"""``mlgen sample``"""

import io
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import nn
from torch.nn.functional import pad

from mlgen.cli.build import load_checkpoint
from mlgen.cli.runs.output import began_in, check_folder, claim, folder_for
from mlgen.cli.schema import SampleConfig
from mlgen.cli.settings import read_settings, to_config, to_object
from mlgen.compositions.library import CompositionLibrary
from mlgen.core.devices import resolve_device
from mlgen.core.files import write_atomically
from mlgen.core.images.pictures import image_grid
from mlgen.reporting.compositions import samples_figure
from mlgen.reporting.figures import save_picture

RESULTS = ("samples.npy", "samples.png")
MAX_PICTURED = 256


def run(hydra_config: DictConfig) -> None:
    settings = read_settings(hydra_config)
    config, record = to_object(settings, SampleConfig), to_config(settings, SampleConfig)
    folder = folder_for(record)
    protected = () if began_in(folder, record) else RESULTS  # a requeued job draws them again
    check_folder(folder, protected)
    model: Any = load_checkpoint(config.checkpoint, config, nn.Module)
    model.to(resolve_device(config.device))
    if isinstance(model, CompositionLibrary):
        tables = [rows.cpu() for rows in model.sample(config.n, config.seed)]
        array = torch.cat([pad(rows, (1, 0), value=index) for index, rows in enumerate(tables)])
        picture: Any = samples_figure(model, tables[:MAX_PICTURED])
    else:
        samples = model.sample(config.n, config.seed).cpu()
        array, picture = samples.squeeze(1), image_grid(samples[:MAX_PICTURED], columns=6)
    with claim(folder, protected, record, RESULTS):
        np.save(saved := io.BytesIO(), array.float().numpy())
        write_atomically(folder / "samples.npy", saved.getvalue())
        save_picture(picture, folder / "samples.png")
    print(f"Results: {folder / 'samples.png'} and samples.npy")
