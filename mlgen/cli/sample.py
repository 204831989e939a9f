"""``mlgen sample``"""

import io

import numpy as np
from omegaconf import DictConfig

from mlgen.cli.build import load_checkpoint
from mlgen.cli.output import claim, output_folder, refuse_to_overwrite
from mlgen.cli.schema import SampleConfig
from mlgen.cli.settings import read_settings, to_config, to_object
from mlgen.devices import resolve_device
from mlgen.files import write_atomically
from mlgen.reporting.figures import image_grid, save_picture

RESULTS = ("samples.npy", "samples.png")
MAX_PICTURED = 256


def run(hydra_config: DictConfig) -> None:
    settings, folder = read_settings(hydra_config), output_folder()
    config = to_object(settings, SampleConfig)
    refuse_to_overwrite(folder, RESULTS)
    model = load_checkpoint(config.checkpoint).to(resolve_device(config.device))
    samples = model.sample(config.n, config.seed).cpu()
    stack = io.BytesIO()
    np.save(stack, samples.squeeze(1).float().numpy())
    with claim(folder, RESULTS, to_config(settings, SampleConfig)):
        write_atomically(folder / "samples.npy", stack.getvalue())
        save_picture(image_grid(samples[:MAX_PICTURED], columns=6), folder / "samples.png")
    print(f"Results: {folder / 'samples.png'} and samples.npy")
