"""Every release's checkpoints open, and give what they gave. released/pin.py made them."""

import numpy as np
import pytest
import torch
from released.pin import HERE, LONGER, results

import mlgen

RELEASES = {path.parent.name: torch.load(path) for path in sorted(HERE.glob("*/outputs.pt"))}


@pytest.mark.parametrize(
    ("release", "name"),
    [(r, name) for r, outputs in RELEASES.items() for name in outputs["models"]],
)
def test_a_released_checkpoint_gives_its_results(release, name, tmp_path):
    pinned, inputs = RELEASES[release]["models"][name], np.load(HERE / release / "inputs.npz")
    model = mlgen.load(HERE / release / f"{name}.pt")
    mlgen.save(model, tmp_path / "again.pt")
    tolerance = 1e-3 if name.startswith("library") else 1e-4
    for each in (model, mlgen.load(tmp_path / "again.pt")):
        found = results(each, name, inputs, pinned["input"])
        # Between AVX2 and AVX-512, a release's own detector score moves by 1e-5 of its size.
        torch.testing.assert_close(found, pinned["results"], atol=tolerance, rtol=3e-5)
        assert len(each.sample(2)) == 2


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_run_is_taken_further_as_it_would_have_been(release, command):
    command("train", f"resume={HERE / release}", LONGER, "device=cpu", "hydra.run.dir=longer")
    templates = mlgen.load("longer").templates.detach()
    torch.testing.assert_close(templates, RELEASES[release]["longer"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_released_detector_s_bare_state_dict_loads(release):
    model = mlgen.Detector(2, (25, 25), one_sided=release != "0.2.0")
    model.load_state_dict(torch.load(HERE / release / "detector.pt")["state_dict"])
    expected = RELEASES[release]["models"]["detector"]["results"]["scores"]
    patches = np.load(HERE / release / "inputs.npz")["patches"]
    torch.testing.assert_close(model(patches), expected, atol=1e-4, rtol=3e-5)
