"""The programs in scripts/."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from planted import write_face_set
from planted_things import scenes
from skimage import data

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


@pytest.mark.slow
def test_the_gpu_check_is_rehearsed_with_the_benchmark(tmp_path):
    pytest.importorskip("cv2")
    command = [sys.executable, SCRIPTS / "check_gpu", "--device", "cpu", "--json", "report.json"]
    code = subprocess.run(command, cwd=tmp_path).returncode
    report = json.loads((tmp_path / "report.json").read_text())
    assert (code, report["passed"]) == (0, True), report
    tests, commands, times = (section["results"] for section in report["sections"].values())
    assert tests == {"passed": 1, "skipped": 0, "failed": {}}
    assert {"train", "score", "detect", "sample", "compose", "parse"} < set(commands)
    assert times["hardware"] == report["hardware"]
    assert {"unpadded products", "torch path", "scikit-learn"} < set(times["eyes"][0]["ratios"])
    assert "OpenCV" in times["noses"][0]["ratios"]


def test_a_section_that_crashes_or_hangs_keeps_the_rest(tmp_path, monkeypatch):
    from gpu_checks import main

    begin = f"import os; open({str(tmp_path / 'a.json')!r}, 'w').write('[1]'); "
    codes = {
        "crash": (begin + "os._exit(3)", 60),
        "hang": ("import time; time.sleep(99)", 1),
        "after": ("pass", 60),
    }
    sections = [main.Section(n, ["-c", c], tmp_path / "a.json", s) for n, (c, s) in codes.items()]
    monkeypatch.setattr(main, "sections", lambda *_: sections)
    monkeypatch.setattr(sys, "argv", ["check_gpu", "--device=cpu", f"--json={tmp_path}/r.json"])
    with pytest.raises(SystemExit, match="True"):
        main.main()
    found = json.loads((tmp_path / "r.json").read_text())["sections"]
    assert [section["status"] for section in found.values()] == ["failed", "timed out", "passed"]
    assert found["crash"]["results"] == [1]


def test_a_command_that_differs_on_the_device_fails_its_check(tmp_path, monkeypatch):
    from gpu_checks import commands

    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(commands, "mlgen_main", lambda: None)
    for tested, passes in (
        ([3, 4.001], True),
        ([3, 4.1], False),
        ([3], False),
        ([3, np.nan], False),
    ):
        by_role = {"reference": np.array([3, 4]), "tested": np.array(tested)}
        check = commands.Check("a", [], lambda folder, by_role=by_role: by_role[folder.name], 1e-3)
        assert commands.compare(check, "cuda", tmp_path)["passed"] is passes


@pytest.mark.usefixtures("few_false_alarms")
@pytest.mark.slow
def test_the_detectors_are_compared(tmp_path, faces, monkeypatch, capsys):
    import compare_detectors

    monkeypatch.setattr(sys, "argv", ["compare_detectors", str(tmp_path), "--only", "eyes"])
    with pytest.raises(SystemExit):
        compare_detectors.main()
    assert "lacks imm, london" in capsys.readouterr().err
    write_face_set(tmp_path / "imm", faces[:20])
    write_face_set(tmp_path / "london", faces[20:28])
    for name, image in (
        ("kodak", data.camera()),
        ("bsd68", data.coins()),
        ("animal_faces", faces[0]),
    ):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "a.png")
    real_tasks, methods = compare_detectors.face_tasks, compare_detectors.Methods
    small = compare_detectors.PARTS["eyes"].resized((12, 16))
    monkeypatch.setitem(compare_detectors.PARTS, "eyes", small)
    monkeypatch.setattr(compare_detectors, "Methods", lambda *given: methods(*given, count=200))
    monkeypatch.setattr(
        compare_detectors,
        "face_tasks",
        lambda *given: {"a": real_tasks(*given)["IMM to IMM"][:1]},
    )
    compare_detectors.main()
    lines = capsys.readouterr().out.splitlines()[3:]
    rows = {line[:20].strip(): line[20:].replace("/", "").split() for line in lines}
    assert {"correlation", "detector", "HOG"} < set(rows)
    for photographs, elsewhere, mean, _ in (map(float, row) for row in rows.values()):
        assert mean == pytest.approx((photographs + elsewhere) / 2, abs=0.06)
    assert float(rows["detector, plain EM"][2]) < min(50, float(rows["correlation"][2]))
    assert float(rows["detector"][2]) < float(rows["correlation"][2])


def test_the_tasks_are_compared(tmp_path, monkeypatch, capsys):
    pytest.importorskip("cv2")
    import compare_on_tasks

    for seed, split in enumerate(("train", "test")):
        (folder := tmp_path / "arrows" / split).mkdir(parents=True)
        images, boxes = scenes(seed, 2)
        for index, image in enumerate(images):
            Image.fromarray(image).save(folder / f"{index}.png")
        table = np.column_stack([boxes.names, boxes.corners])
        np.savetxt(f"{folder}.csv", table, "%s", ",", header="name,x0,y0,x1,y1", comments="")
    monkeypatch.setattr(sys, "argv", ["compare", str(tmp_path), "--only", "gradients", "opencv"])
    compare_on_tasks.main()
    _, *precisions = capsys.readouterr().out.split("Average precision")[1].splitlines()[2].split()
    assert len(precisions) == 2
    assert min(map(float, precisions)) > 0.9
