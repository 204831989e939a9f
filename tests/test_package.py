import os
import subprocess
import sys
import zipfile
from dataclasses import fields
from pathlib import Path

import pytest

import mlgen
from mlgen.cli import schema

ROOT = Path(__file__).parents[1]


def test_importing_mlgen_is_light():
    heavy = {"hydra", "tensorboard", "matplotlib", "sklearn", "numba", "triton", "timm", "pandas"}
    code = f"import sys, mlgen; mlgen.fit; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("words", ["--help", "train --help", "parse no.such=1"])
def test_help_and_a_mistyped_setting_do_not_wait_for_torch(words, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from mlgen.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *words.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert "mlgen" in done.stdout or "no.such" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("section", "kind"),
    [
        (schema.PosesConfig, mlgen.Poses),
        (schema.FitConfig, mlgen.FitOptions),
        (schema.MemoryConfig, mlgen.Memory),
        (schema.ScanConfig, mlgen.Scan),
        (schema.LearnConfig, mlgen.LearnOptions),
        (schema.BackgroundConfig, mlgen.backgrounds.Natural),
        (schema.BackgroundConfig, mlgen.backgrounds.GRF),
    ],
)
def test_the_settings_have_the_library_s_defaults(section, kind):
    elsewhere = {"seed", "device", "start", "memory", "distributed", "validation", "photographs"}
    own = {f.name: f.default for f in fields(kind) if f.name not in elsewhere}
    shown = {k: tuple(v) if isinstance(v, list) else v for k, v in vars(section()).items()}
    assert own
    assert own.items() <= shown.items()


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
