"""Landmark files, cutting, and the download."""

import bz2
import hashlib
import math
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from PIL import Image
from planted import write_face_set
from scipy.ndimage import rotate

import mlgen
from mlgen.data.faces import london
from mlgen.data.faces.face import POINTS, Face
from mlgen.data.faces.parts import PARTS, cut, cut_parts, cut_posed_noses
from mlgen.data.faces.sets import read_faces

ORIGINALS = Path(__file__).parents[3] / "shared" / "data" / "london_originals"
EXPECTED = {"right_eye": (30.5, 32), "left_eye": (69.5, 32), "nose": (50, 54), "mouth": (50, 72.5)}


@pytest.fixture
def table(tmp_path, faces):
    return write_face_set(tmp_path / "set", faces[:4]) / "landmarks.csv"


def semicolons(text):
    return text.replace(",", ";").replace(".5", ",5")


@pytest.mark.parametrize(
    "respell",
    [
        str,
        semicolons,
        lambda text: "sep=;\n" + semicolons(text),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: "My faces, 2026\n\n" + text.replace("\n", ",,\n,,,\n"),
        lambda text: text.replace("right_eye_", "Right Eye ").replace("image", "IMAGE"),
        lambda text: text.replace("00.png,0", "00.png,00").replace("01.png,0", ".\\01.png,0.0"),
        lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(table, respell):
    table.write_bytes(respell(table.read_text()).encode())
    found = read_faces(table.parent, POINTS).faces
    assert [face.image.name for face in found] == ["00.png", "01.png", "02.png", "03.png"]
    assert [face.person for face in found] == ["0", "0", "1", "1"]
    assert all(face.points == EXPECTED for face in found)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("02.png", "gone.png", r"line 4.*gone\.png"),
        ("02.png", "01.png", "second time"),
        ("02.png,1,30.5", "02.png,1,", r"line 4: 02\.png has no right_eye"),
        ("02.png,1,30.5", "02.png,1,left", "line 4: right_eye_x is 'left'"),
        ("02.png,1,30.5", '02.png,1,"1,305"', "thousands"),
        ("02.png,1,30.5", "02.png,1,30,5", "line 4 has 11 cells"),
        ("02.png,1,30.5", "02.png,1,305", "outside"),
        ("02.png,1,30.5", "02.png,1,90", "swap the eyes"),
        ("30.5,32,69.5,32", "0.3,0.3,0.7,0.3", "in pixels"),
        ("left_eye_y", "other", "no column left_eye_y"),
        ("mouth_y", "mouth_x", "twice"),
    ],
)
def test_a_bad_table_is_named_with_its_line(table, old, new, words):
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(mlgen.InputError, match=rf"landmarks\.csv.*{words}"):
        cut_parts(read_faces(table, PARTS["eyes"].needed).faces, PARTS["eyes"])


def test_tem_files(table):
    table.unlink()
    points = np.zeros((189, 2))
    points[[0, 1, 54, 60, 96, 101]] = [
        (30.5, 32),
        (69.5, 32),
        (48, 54),
        (52, 54),
        (50, 70),
        (50, 75),
    ]
    text = "189\r\n" + "".join(f"{x}\t{y}\r\n" for x, y in points) + "1\r\n0\r\n2\r\n4 5\r\n"
    table.with_name("00.png").rename(table.with_name("007_03.PNG"))
    table.with_name("007_03.tem").write_text(text)
    found = read_faces(table.parent, POINTS)
    assert [(face.person, face.points) for face in found.faces] == [("007", EXPECTED)]
    assert "01.png has no landmarks" in found.left_out[0]
    table.with_name("01.tem").write_text(text[:200])
    with pytest.raises(mlgen.InputError, match=r"01\.tem .*189"):
        read_faces(table.parent, POINTS)
    table.with_name("01.png").unlink()
    with pytest.raises(mlgen.InputError, match=r"01\.tem has no image"):
        read_faces(table.parent, POINTS)


@pytest.mark.parametrize("colour", [True, False])
def test_made_up_feret_files(tmp_path, faces, colour):
    image = Image.fromarray(faces[0]).resize((100, 100))
    stems = ["00001_930831_fa_a", "00002_930831_fb", "00002_930831_pl"]
    keys = ["right_eye_coordinates=", "left_eye_coordinates=", "nose_coordinates="]
    if not colour:
        stems = ["00001fa010_930831", "00002fb010_930831", "00002pl010_930831"]
        keys = ["right_eye_coords= ", "left_eye_coords= ", "nose_tip_coords= "]
    for stem, count in zip(stems, (3, 2, 3), strict=True):
        picture = tmp_path / "images" / stem[:5] / (stem + (".ppm" if colour else ".tif"))
        truth = (
            tmp_path
            / "ground_truths/name_value"
            / stem[:5]
            / (stem + (".txt" if colour else ".gnd"))
        )
        for path in (picture, truth):
            path.parent.mkdir(parents=True, exist_ok=True)
        image.convert("RGB" if colour else "L").save(picture)
        if colour:
            Path(f"{picture}.bz2").write_bytes(bz2.compress(picture.read_bytes()))
            picture.unlink()
        lines = [key + value for key, value in zip(keys, ("30 32", "70 32", "50 54"), strict=True)]
        truth.write_text("\n".join(["id=cfrS00001", *lines[:count]]))
    assert [face.person for face in read_faces(tmp_path, POINTS[:2]).faces] == ["00001", "00002"]
    found = read_faces(tmp_path, PARTS["noses"].needed)
    assert "has no nose point" in found.left_out[0]
    assert found.faces[0].points == {"right_eye": (30, 32), "left_eye": (70, 32), "nose": (50, 54)}
    assert cut_parts(found.faces, PARTS["noses"]).patches.std() > 5


def drawn_face(path, degrees, distance):
    """A mirror-symmetric pattern around two eyes, turned counter-clockwise."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    y, x = np.mgrid[:500, :500] - 250.0
    u, v = (cos * x - sin * y) / distance, (sin * x + cos * y) / distance
    Image.fromarray(pattern(np.abs(u), v).astype(np.float32)).save(path)
    dx, dy = distance / 2 * cos, -distance / 2 * sin
    points = {
        "right_eye": (250 - dx, 250 - dy),
        "left_eye": (250 + dx, 250 + dy),
        "nose": (250, 250),
    }
    return Face(path, "1", points, "test")


def pattern(u, v):
    return np.sin(7 * u + 3 * v) + np.cos(9 * v)


@pytest.mark.parametrize(("degrees", "distance"), [(0, 50), (20, 170), (-35, 90)])
def test_eyes_are_level_to_scale_and_the_left_is_mirrored(tmp_path, degrees, distance):
    right, left = cut_parts(
        [drawn_face(tmp_path / "a.tif", degrees, distance)], PARTS["eyes"]
    ).patches
    y, x = np.mgrid[:30, :40]
    for eye in (right, left):
        np.testing.assert_allclose(
            eye[0], pattern(0.5 - (x - 19.5) / 50, (y - 14.5) / 50), atol=0.04
        )


def test_cutting_does_not_alias():
    stripes = torch.arange(600.0).double().remainder(2).expand(600, -1)
    face = Face(Path(), "1", {"right_eye": (200, 300), "left_eye": (411, 303)}, "test")
    assert cut(stripes, face, "right_eye", PARTS["eyes"]).std() < 0.02


def test_posed_noses_are_turned_counter_clockwise_and_have_the_papers_sizes(tmp_path):
    face = drawn_face(tmp_path / "a.tif", 15, 100)
    sizes = np.array([patch.shape[1:] for patch in cut_posed_noses([face], 499, 0).patches])
    assert (sizes.min(0).tolist(), sizes.max(0).tolist()) == ([16, 18], [30, 33])
    image = mlgen.ImageFolder(face.image)[0].double()
    upright, turned = (cut(image, face, "nose", PARTS["noses"], a)[0].numpy() for a in (0, 10))
    expected = rotate(upright, 10, reshape=False)
    assert oracle.correlation(turned[4:-4, 4:-4].ravel(), expected[4:-4, 4:-4].ravel()) > 0.99


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves ``tmp_path / "site"`` on loopback; returns the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    (tmp_path / "site").mkdir()
    running = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site"))
    threading.Thread(target=running.serve_forever, daemon=True).start()
    monkeypatch.setenv("MLGEN_LONDON_URL", f"http://127.0.0.1:{running.server_port}")
    monkeypatch.setenv("MLGEN_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield asked
    running.shutdown()
    running.server_close()


def test_the_set_is_downloaded_once_and_checked(server, tmp_path, monkeypatch, capsys):
    digests = {name: hashlib.sha256(name.encode()).hexdigest() for name in ("a.jpg", "a.tem")}
    monkeypatch.setattr(london, "checksums", lambda: digests)
    for name in digests:
        (tmp_path / "site" / name).write_text(name)
    folder = london.fetch_london()
    assert london.fetch_london() == folder == tmp_path / "cache" / "london"
    assert server == ["/a.jpg", "/a.tem"]
    assert "DeBruine and Jones" in capsys.readouterr().err

    (folder / "a.tem").write_text("damaged")
    assert (london.fetch_london() / "a.tem").read_text() == "a.tem"
    (folder / "a.tem").unlink()
    (tmp_path / "site" / "a.tem").write_text("changed")
    with pytest.raises(mlgen.InputError, match=r"a\.tem has the wrong checksum"):
        london.fetch_london()
    assert not (folder / "a.tem").exists()


@pytest.mark.skipif(not ORIGINALS.is_dir(), reason="needs two of the London set's original faces")
def test_the_makers_files_pass_the_checksums_and_train(server, tmp_path, monkeypatch, command):
    assert len(london.checksums()) == 204
    digests = {name: digest for name, digest in london.checksums().items() if name < "003"}
    monkeypatch.setattr(london, "checksums", lambda: digests)
    for name in digests:
        (tmp_path / "site" / name).symlink_to(ORIGINALS / name)
    assert "on 4 patches" in command("train", "experiment=eyes", "model.n_templates=2")


def test_offline_one_line_says_what_to_fetch_and_where_to_put_it(
    server, refusal, monkeypatch, tmp_path
):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLGEN_LONDON_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        message = refusal("train", "experiment=eyes")
    assert "debruine/webmorphR.stim" in message
    assert str(tmp_path / "cache" / "london") in message
