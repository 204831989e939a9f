"""Annotation files as tools and spreadsheets write them."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import mlgen
from mlgen.data.boxes.reading import boxes_beside
from mlgen.data.boxes.writing import FORMATS, write_boxes

BOX = [10, 20, 50, 40]
VOC = """<annotation><filename>old name.jpg</filename><size><width>0</width><height>0</height>
</size><object><name>café</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>40</ymax>
</bndbox></object></annotation>"""
CVAT = """<annotations><image name="x/a.png" width="100" height="80">
<box label="café" xtl="20" ytl="10" xbr="40" ybr="50" rotation="90"/></image></annotations>"""
COCO = {
    "images": [{"id": 7, "file_name": "C:\\data\\A.PNG", "width": 100, "height": 80}],
    "categories": [{"id": 3, "name": "café"}],
    "annotations": [
        {"image_id": 7, "category_id": 3, "bbox": [10, 20, 40, 20]},
        {"image_id": 7, "category_id": 3, "bbox": [0, 0, 9, 9], "iscrowd": 1},
    ],
}
POLYGON = {"label": "café", "shape_type": "polygon", "points": [[50, 40], [10, 30], [30, 20]]}
SAVED = {
    "voc": {"a.xml": VOC},
    "cvat": {"annotations.xml": CVAT},
    "coco with a BOM": {"all.json": "\ufeff" + json.dumps(COCO)},
    "labelme": {"a.json": json.dumps({"imagePath": "../a.png", "shapes": [POLYGON]})},
    "yolo": {"a.txt": "1 0.3 0.375 0.4 0.25\r\n\r\n", "classes.txt": "tea\ncafé\n"},
    "yolo polygons": {
        "../labels/a.txt": "0 0.5 0.5 0.1 0.3 0.3 0.25",
        "../data.yaml": "names:\n  0: café",
    },
    "spreadsheet": {
        "b.csv": "\ufeffMy boxes\r\nFilename;Class;xmin;ymin;xmax;ymax\r\n"
        "a.png;café;10,0;20;50;40\r\n;;;;;"
    },
}


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    for name in ("a.png", "b.v2.png"):
        Image.new("L", (100, 80)).save(folder / name)
    return folder


@pytest.mark.parametrize("files", SAVED.values(), ids=SAVED)
def test_each_format_gives_the_same_box(images, files):
    for name, text in files.items():
        (images / name).write_text(text, "utf-8", newline="")
    for boxes in (boxes_beside(images), mlgen.read_boxes((images / next(iter(files))).resolve())):
        assert list(boxes.labels) == ["café"]
        assert boxes.corners[0].tolist() == pytest.approx(BOX)
        assert list(boxes.by_image(mlgen.ImageFolder(images).names)) == [0]


@pytest.mark.parametrize("form", FORMATS)
def test_boxes_survive_a_round_trip(images, tmp_path, form):
    corners = (
        (torch.rand(5, 2, 2, generator=torch.manual_seed(0)) * 40).double().cumsum(1).flatten(1)
    )
    labels, sizes = (
        ["=a b", "<é>", "<é>", "=a b", "<é>"],
        dict.fromkeys(("a.png", "b.v2.png"), (80, 100)),
    )
    write_boxes(
        mlgen.Boxes(["b.v2.png"] * 5, labels, corners, sizes), range(5), labels[:2], form, tmp_path
    )
    again = mlgen.read_boxes(tmp_path / FORMATS[form], images)
    assert (list(again.names), list(again.labels), again.images) == (
        ["b.v2.png"] * 5,
        labels,
        sizes,
    )
    torch.testing.assert_close(again.corners, corners)


def test_captions_and_other_tables_are_not_boxes(images):
    (images / "a.txt").write_text("a photograph of a small cat")
    (images / "a.json").write_text('{"camera": 1}')
    (images / "list.csv").write_text("name,label\na.png,cat")
    assert boxes_beside(images) is None


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("b.csv", "name,x0,y0,x1,y1\na.png,50,20,40,20", "not width and height"),
        ("b.csv", "name,x0,y0,x1,y1\na.png,1,,40,20", "line 2 has an empty cell"),
        ("b.csv", "name,x0,y0,x1,y1\nc.png,1,2,40,20", "not among the images"),
        ("b.csv", "name,x0,y0,x1,y1\na.png,101,2,140,20", "outside"),
        ("a.txt", "0 30 30 40 20", "not pixels"),
        ("a.xml", VOC[:-9], "a.xml cannot be read"),
        ("a.xml", CVAT.replace('"100"', '"200"'), "drawn on an image of 80x200"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(images, name, text, cause):
    Path(images, name).write_text(text, "utf-8")
    with pytest.raises(mlgen.InputError, match=cause):
        mlgen.fit(
            mlgen.Detector(), mlgen.ImageFolder(images), boxes=mlgen.read_boxes(images / name)
        )
