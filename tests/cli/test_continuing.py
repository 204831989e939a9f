"""Nothing is lost when a command is stopped, requeued, or writes beside its data."""

import errno
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from released.pin import HERE

import mlgen
from mlgen.cli.commands import parse
from mlgen.cli.runs import journal, scoring
from mlgen.cli.runs.training import MixtureTraining

RELEASED = HERE / "0.2.0"
INPUTS = dict(np.load(RELEASED / "inputs.npz"))
ONE_POSE = ("scan.min_scale=1", "scan.max_scale=1", "scan.rotations=[0]")
JOBS = {
    "score": ("plain", INPUTS["patches"][:7]),
    "detect": ("detector", [np.roll(INPUTS["scene"], n, 1) for n in range(7)], *ONE_POSE),
    "parse": ("library_gradient", INPUTS["shapes"], "overlays=1", "groupings=2"),
}
TRAIN = ("train", "background=iid", "model.n_templates=2", "fit.max_iter=4", "fit.tol=0")


def write_images(folder, images):
    Path(folder).mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{index}.png")


@pytest.fixture(params=JOBS)
def job(request, command, monkeypatch):
    """A command's arguments, over seven images that it works on two at a time."""
    monkeypatch.setattr(scoring, "FILES_AT_ONCE", 2)
    monkeypatch.setattr(parse, "AT_ONCE", 3)
    name, images, *settings = JOBS[request.param]
    write_images("images", images)
    shutil.copy(RELEASED / f"{name}.pt", "model.pt")
    return request.param, "checkpoint=model.pt", "data.path=images", *settings


@pytest.fixture
def stopped(command, monkeypatch):
    """Run a command until four images are done. A kill leaves a part of the next behind."""

    def run(*arguments, killed=False):
        append = journal.Journal._append

        def until_four(self, files, entry, **options):
            if self.progress.done < 4:
                return append(self, files, entry, **options)
            files[0].write(b"half a row")
            if killed:
                patch.setattr(journal.Journal, "_save", lambda *_: None)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(journal, "SAVE_SECONDS", 0 if killed else 1e3)
            patch.setattr(journal.Journal, "_append", until_four)
            with pytest.raises(SystemExit, match="130"):
                command(*arguments)

    return run


@pytest.fixture
def counted(monkeypatch):
    """How many images each entry added."""
    counts, append = [], journal.Journal._append

    def counting(self, files, entry, **options):
        counts.append(entry.count)
        append(self, files, entry, **options)

    monkeypatch.setattr(journal.Journal, "_append", counting)
    return counts


def results(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path for path in files}
    dated = (".", "events.out.")
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith(dated)}


@pytest.mark.parametrize("killed", [False, True])
def test_a_stopped_command_continues_to_the_same_files(job, command, stopped, counted, killed):
    whole = command(*job, "hydra.run.dir=whole")
    stopped(*job, "hydra.run.dir=run", killed=killed)
    assert not results("run").keys() & {"scores.csv", "detections.csv", "parses.json"}
    for folder, more in (("copy", ["hydra.run.dir=copy"]), ("run", [])):
        counted.clear()
        printed = command(job[0], "resume=run", *more)
        assert sum(counted) == 3
        assert results(folder) == results("whole")
        assert printed.splitlines()[0] == whole.splitlines()[0]
    assert "already finished" in command(job[0], "resume=run")


def test_a_run_continues_only_with_what_it_began_with(job, command, stopped, refusal):
    stopped(*job, "hydra.run.dir=run")
    before, original = results("run"), Path("images/0.png").read_bytes()
    assert "data.key=a" in refusal(job[0], "resume=run", "data.key=a")
    assert "resume=" in refusal(*job, "data.key=a", "hydra.run.dir=run")
    assert "name the folder" in refusal(job[0], "resume=images")
    shutil.copy("images/1.png", "images/0.png")
    assert "images differ" in refusal(job[0], "resume=run")
    Path("images/0.png").write_bytes(original)
    other = mlgen.load("model.pt")
    next(other.buffers()).mul_(0.5)
    mlgen.save(other, "other.pt")
    assert "checkpoint differs" in refusal(job[0], "resume=run", "checkpoint=other.pt")
    assert results("run") == before


def test_images_of_falling_sizes_are_kept_as_they_are_parsed(command, monkeypatch):
    write_images("images", [INPUTS["shapes"][0][: 48 - index] for index in range(4)])
    ladders, seen = mlgen.CompositionLibrary._found, []

    def until_two(*arguments):
        for ladder in ladders(*arguments):
            seen.append(ladder)
            if len(seen) > 2:
                raise KeyboardInterrupt
            yield ladder

    monkeypatch.setattr(parse, "PIXELS_AT_ONCE", 2000)
    monkeypatch.setattr(mlgen.CompositionLibrary, "_found", until_two)
    job = ("parse", f"checkpoint={RELEASED}/library_gradient.pt", "data.path=images", "overlays=0")
    with pytest.raises(SystemExit, match="130"):
        command(*job, "hydra.run.dir=run")
    assert len(np.load("run/features.partial.npy")) == 2


def test_a_bad_file_keeps_what_came_before_it(command, refusal, monkeypatch):
    monkeypatch.setattr(parse, "AT_ONCE", 3)
    write_images("images", INPUTS["shapes"])
    Path("images/4.png").write_bytes(b"")
    job = ("parse", f"checkpoint={RELEASED}/library_gradient.pt", "data.path=images", "overlays=0")
    assert "4.png" in refusal(*job, "hydra.run.dir=run")
    kept = np.load("run/features.partial.npy")
    Path("images/4.png").unlink()
    command("parse", "resume=run")
    names = [entry["name"] for entry in json.loads(Path("run/parses.json").read_text())]
    assert names == [f"{index}.png" for index in (0, 1, 2, 3, 5, 6)]
    assert len(kept) == 3
    np.testing.assert_array_equal(np.load("run/features.npy")[:3], kept)


@pytest.mark.parametrize("named", [[], ["hydra.run.dir=outputs/a/b"]])
def test_a_requeued_job_continues(job, command, stopped, counted, named, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    stopped(*job, *named, killed=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    counted.clear()
    command(*job, *named)
    assert sum(counted) == 3
    assert "already finished" in command(*job, *named)
    assert len(list(Path("outputs").glob("*/*"))) == 1


@pytest.mark.parametrize("named", [[], ["hydra.run.dir=outputs/a/b"]])
def test_a_requeued_training_continues(command, refusal, face_folder, named, monkeypatch):
    train, recorded, steps = (*TRAIN, f"data.path={face_folder}"), MixtureTraining._recorded, []

    def stopping_once(self, board):
        for iteration in recorded(self, board):
            yield iteration
            steps.append(iteration.step)
            if len(steps) == 2:
                raise KeyboardInterrupt

    command(*train, "hydra.run.dir=whole")
    monkeypatch.setattr(MixtureTraining, "_recorded", stopping_once)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with pytest.raises(SystemExit, match="130"):
        command(*train, *named)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command(*train, *named)
    assert "already finished" in command(*train, *named)
    assert steps == [1, 2, 3, 4]
    (folder,) = Path("outputs").glob("*/*")
    torch.testing.assert_close(*(mlgen.load(run).state_dict() for run in (folder, "whole")))
    assert "earlier result" in refusal(*train, "seed=1", f"hydra.run.dir={folder}")


def test_only_a_requeued_job_draws_its_samples_again(command, refusal, monkeypatch):
    sample = ("sample", f"checkpoint={RELEASED}/plain.pt", "hydra.run.dir=run")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    command(*sample)
    before = results("run")
    assert "earlier result" in refusal(*sample)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    Path("run/samples.png").unlink()
    command(*sample)
    assert results("run") == before
    assert "earlier result" in refusal(*sample, "seed=1")


def test_results_beside_the_data_hide_none_of_it_and_join_none_of_it(command, faces):
    write_images("data/monday", faces[:9])
    write_images("data/monday/late", faces[9:12])
    names = mlgen.read_patches("data").names
    here = ("data.path=data/monday", "hydra.run.dir=data/monday")
    command(*TRAIN, *here)
    command("score", "checkpoint=data/monday", *here)
    command("detect", f"checkpoint={RELEASED}/plain.pt", *ONE_POSE, *here)
    command("sample", "checkpoint=data/monday", here[1])
    files = mlgen.read_patches("data")
    assert (files.names, files.passed_over) == (names, [])
    assert len(mlgen.read_patches("data/monday")) == len(names)


def test_an_unwritable_folder_is_reported_before_any_input_is_read(refusal, monkeypatch):
    def read_only(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    for name in ("train", "compose", "score", "detect", "parse"):
        assert "cannot write to" in refusal(name, "data.path=missing", "hydra.run.dir=locked")
    assert "cannot write to" in refusal("sample", "checkpoint=missing", "hydra.run.dir=locked")
