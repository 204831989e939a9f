"""Sort simulated particles, beside RELION's 2D classification. docs/sorting.md has the results.

scripts/run python scripts/compare_alignment.py PARTICLES.npz ... [--relion "ARGUMENTS" ...]

Each archive holds ``images`` and their true ``labels``. Everything runs on one thread.
"""

import argparse
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import mrcfile
import numpy as np
import starfile
from comparisons.matching import accuracy

from mlgen.data.microscopy import write_star

RELION = """--o relion/run --i plain.star --particle_diameter {side} --K {count} --tau2_fudge 2
    --flatten_solvent --zero_mask --oversampling 1 --psi_step 12 --offset_range 5 --offset_step 2
    --iter 25 --norm --scale --pool 30 --j 1 --random_seed 1 --dont_check_norm"""


def cpu_seconds(folder: Path, *command: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=alone, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def of_mlgen(folder: Path, labels: np.ndarray) -> float:
    mlgen = sys.executable, "-m", "mlgen"
    own = "poses=circle", f"model.n_templates={labels.max() + 1}", "hydra.run.dir=run"
    training = cpu_seconds(folder, *mlgen, "train", "data.path=stack.mrcs", *own)
    own = "checkpoint=run", "data.path=stack.mrcs", "hydra.run.dir=aligned"
    aligning = cpu_seconds(folder, *mlgen, "align", *own)
    found = accuracy(_classes(folder / "aligned/particles.star"), labels)
    print(
        f"  mlgen: {found:.3f} in {training:.0f} CPU s, and {aligning:.0f} s to align", flush=True
    )
    return found


def check_star(folder: Path) -> None:
    """RELION's own tool applies the poses."""
    own = "--i", "aligned/particles.star", "--o", "applied", "--apply_transformation"
    cpu_seconds(folder, "relion_stack_create", *own)
    stack, classes = mrcfile.read(next(folder.glob("applied*.mrcs"))), _classes(folder / own[1])
    averages = enumerate(np.load(folder / "aligned/averages.npy"))
    each = [np.corrcoef(stack[classes == n].mean(0).ravel(), a.ravel())[0, 1] for n, a in averages]
    print(f"  averages from the STAR file correlate with mlgen's at {min(each):.3f} or more")


def of_relion(folder: Path, labels: np.ndarray, side: int, more: str) -> None:
    frames, zeros = [(Path("stack.mrcs"), n) for n in range(len(labels))], np.zeros(len(labels))
    write_star(
        folder / "plain.star",
        frames,
        zeros,
        zeros[:, None].repeat(2, 1),
        zeros.astype(int),
        1,
        side,
    )
    (folder / "relion").mkdir(exist_ok=True)
    # RELION takes the last of repeated arguments.
    usual = RELION.format(side=side - 2, count=labels.max() + 1).split()
    seconds = cpu_seconds(folder, "relion_refine", *usual, *shlex.split(more))
    last = max((folder / "relion").glob("run_it*_data.star"), key=os.path.getmtime)
    print(
        f"  RELION {more}: {accuracy(_classes(last), labels):.3f} in {seconds:.0f} CPU s",
        flush=True,
    )


def _classes(star: Path) -> np.ndarray:
    table = starfile.read(star)["particles"].sort_values("rlnImageName")
    return table["rlnClassNumber"].to_numpy() - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archives", nargs="+", type=Path)
    parser.add_argument("--relion", nargs="+", default=[], help="a run on the first for each")
    given, found = parser.parse_args(), []
    for path in given.archives:
        print(path.name)
        with tempfile.TemporaryDirectory() as name, np.load(path) as archive:
            images, labels, folder = archive["images"], archive["labels"], Path(name)
            standard = ((images - images.mean()) / images.std()).astype(np.float32)
            mrcfile.write(folder / "stack.mrcs", standard, voxel_size=1.0)
            found.append(of_mlgen(folder, labels))
            if given.relion and path == given.archives[0]:
                check_star(folder)
                for more in given.relion:
                    of_relion(folder, labels, images.shape[-1], more)
    print(f"mlgen's mean accuracy: {mean(found):.3f}")


if __name__ == "__main__":
    main()
