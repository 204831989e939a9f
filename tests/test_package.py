import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_importing_mlgen_is_light():
    heavy = {"hydra", "tensorboard", "matplotlib", "sklearn", "numba", "triton"}
    code = f"import sys, mlgen; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, check=True, cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "from mlgen.cli import main; print(main.config_folder()); main.main()"
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    printed = subprocess.check_output(
        [sys.executable, "-c", code, "train", "background=iid", "hydra.run.dir=run"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        text=True,
    )
    assert printed.startswith(str(tmp_path / "site" / "mlgen" / "configs"))
    assert (tmp_path / "run" / "model.pt").exists()
