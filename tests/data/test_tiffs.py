"""TIFFs as instruments and editors save them."""

import pickle
from contextlib import suppress

import numpy as np
import oracle
import pytest
import tifffile
from PIL import Image
from skimage import color, data

import mlgen

PHOTO = data.astronaut()[70:134, 180:260]
LUMA = PHOTO @ [0.299, 0.587, 0.114]
GREY = LUMA.round().astype(np.uint8)
OTHER = data.gravel()[:64, :80]
FRAMES = np.random.default_rng(0).integers(0, 4096, (6, 9, 11), dtype=np.uint16)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def pages(*parts, **shared):
    def write(path):
        with tifffile.TiffWriter(path) as writer:
            for pixels, options in parts:
                writer.write(pixels, **options, **shared)

    return write


def pillow(mode, **options):
    return lambda path: Image.fromarray(PHOTO).convert(mode).save(path, **options)


PREVIEW = OTHER[::4, ::4], {"subfiletype": 1}
FOUR = np.dstack([PHOTO, OTHER])
EXTRA = {"photometric": "rgb", "extrasamples": ["unspecified"]}
PLANES = {"photometric": "rgb", "planarconfig": "separate"}
# name: (how to write it, the least correlation with the picture)
FORMS = {
    **{
        name: (tiff(PHOTO, compression=name), 0.9999)
        for name in ("lzw", "zlib", "packbits", "zstd", "lzma", "jpeg2000", "webp")
    },
    "predictor": (tiff(LUMA.astype("f4"), compression="zlib", predictor=True), 0.9999),
    "jpeg": (tiff(PHOTO, compression="jpeg", compressionargs={"level": 95}), 0.998),
    "libtiff jpeg": (pillow("RGB", compression="jpeg", quality=95), 0.998),
    "fax": (lambda p: Image.fromarray(GREY > 128).save(p, compression="group4"), 0.8),
    "tiled": (tiff(PHOTO, tile=(48, 48), compression="lzw"), 0.9999),
    "bigtiff": (tiff(PHOTO.astype(">u2"), bigtiff=True), 0.9999),
    "planar tiles": (tiff(PHOTO.transpose(2, 0, 1), tile=(16, 16), **PLANES), 0.9999),
    "cmyk": (pillow("CMYK"), 0.9999),
    "ycbcr": (pillow("YCbCr"), 0.9999),
    "lab": (tiff((2.55 * color.rgb2lab(PHOTO)).clip(0).astype("u1"), photometric="cielab"), 0.99),
    "palette": (pillow("P"), 0.95),
    "infrared": (tiff(FOUR, **EXTRA), 0.9999),
    "deep infrared": (tiff(FOUR.astype("u2") * 16, **EXTRA), 0.9999),
    "planar infrared": (tiff(FOUR.transpose(2, 0, 1), **EXTRA | PLANES), 0.9999),
    "two extra bands": (
        tiff(np.dstack([FOUR, OTHER]), photometric="rgb", extrasamples=[0, 0]),
        0.9999,
    ),
    "grey and a band": (
        tiff(np.dstack([GREY, OTHER]), photometric="minisblack", extrasamples=[0]),
        0.9999,
    ),
    "bands": (tiff(FOUR, photometric="minisblack", planarconfig="contig"), 0.95),
    "alpha": (
        tiff(np.dstack([0 * PHOTO, 255 - GREY]), photometric="rgb", extrasamples=["unassalpha"]),
        0.9999,
    ),
    "premultiplied": (
        tiff(np.dstack([GREY // 2, 255 - GREY // 2]), photometric=1, extrasamples=["assocalpha"]),
        0.9999,
    ),
    "preview first": (pages(PREVIEW, (PHOTO, {})), 0.9999),
    "plain preview first": (pages(PREVIEW, (PHOTO, {}), metadata=None), 0.9999),
    "pyramid": (pages((PHOTO, {"subifds": 1}), (PHOTO[::2, ::2], {"subfiletype": 1})), 0.9999),
    "below its preview": (
        pages((PREVIEW[0], {"subfiletype": 1, "subifds": 1}), (PHOTO, {}), metadata=None),
        0.9999,
    ),
    "with a mask": (
        pages((PHOTO, {}), (OTHER > 9, {"subfiletype": 4, "photometric": "mask"}), metadata=None),
        0.9999,
    ),
    "imagej composite": (
        tiff(PHOTO.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX", "mode": "composite"}),
        0.99,
    ),
    "ome channels": (
        tiff(PHOTO.transpose(2, 0, 1), ome=True, photometric=1, metadata={"axes": "CYX"}),
        0.99,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_one_picture(tmp_path, name):
    write, least = FORMS[name]
    write(tmp_path / "a.tif")
    files = mlgen.read_patches(tmp_path)
    assert (files.names, files.stack().shape) == (["a.tif"], (1, 1, 64, 80))
    assert oracle.correlation(files.stack().double().numpy().ravel(), LUMA.ravel()) > least


def by_pillow(path):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(path, save_all=True, append_images=others)


STACKS = {
    "shaped": tiff(FRAMES),
    "pages": tiff(FRAMES, metadata=None, compression="lzw"),
    "page by page": pages(*[(frame, {}) for frame in FRAMES]),
    "previews between": pages(*[p for f in FRAMES for p in ((f, {}), PREVIEW)], metadata=None),
    "pillow": by_pillow,
    "imagej": tiff(FRAMES, imagej=True, metadata={"axes": "ZYX"}),
    "imagej, axes not named": tiff(FRAMES, imagej=True),
    "imagej, one page": tiff(FRAMES, imagej=True, truncate=True, metadata={"axes": "TYX"}),
    "hyperstack": tiff(FRAMES.reshape(2, 3, 9, 11), imagej=True, metadata={"axes": "TZYX"}),
    "channels": tiff(np.stack([FRAMES] * 2, 1), imagej=True, metadata={"axes": "TCYX"}),
    "colour": tiff(np.stack([FRAMES] * 3, -1), photometric="rgb"),
    "ome": tiff(FRAMES, ome=True),
    "volume": tiff(FRAMES, volumetric=True, tile=(2, 16, 16), metadata=None),
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", STACKS)
def test_a_stack_gives_its_frames_in_order(tmp_path, name, mapped, monkeypatch):
    monkeypatch.setattr(mlgen.data.tiffs, "HELD_BYTES", 0 if mapped else 2**20)
    STACKS[name](tmp_path / "a.tif")
    files = mlgen.read_patches(tmp_path / "a.tif")
    np.testing.assert_array_equal(files.stack()[:, 0], FRAMES)
    assert files.names == list("012345")


def test_a_folder_lists_a_stack_s_frames_whatever_their_sizes(tmp_path):
    frames = [GREY, GREY[:32, :40], OTHER]
    pages(*[(frame, {}) for frame in frames], metadata=None)(tmp_path / "a.tif")
    Image.fromarray(GREY).save(tmp_path / "b.png")
    folder = mlgen.ImageFolder(tmp_path)
    assert folder.names == ["a.tif#0", "a.tif#1", "a.tif#2", "b.png"]
    for index in (2, 0, 3, 1):
        np.testing.assert_array_equal(folder[index], [*frames, GREY][index])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(folder))[2], OTHER)


@pytest.mark.parametrize("name", ["shaped", "pages", "pillow", "imagej"])
def test_a_stack_that_is_cut_short_is_not_taken_for_a_shorter_one(tmp_path, name):
    STACKS[name](path := tmp_path / "a.tif")
    whole = path.read_bytes()
    for length in range(100, len(whole) - 40, 37):
        path.write_bytes(whole[:length])
        with suppress(mlgen.InputError):  # what is lost may be only pages' repeated headers
            np.testing.assert_array_equal(mlgen.read_patches(path).stack()[:, 0], FRAMES)


@pytest.mark.parametrize(
    ("dtype", "text"), [("i2", "-9999"), ("u2", "0"), ("f4", "-3.4028234663852886e+38")]
)
def test_a_no_data_value_is_missing(tmp_path, dtype, text):
    pixels = GREY.astype(dtype) + 1
    pixels[3:5, 7] = float(text)
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, text)])
    expected = GREY + 1.0
    expected[3:5, 7] = np.nan
    np.testing.assert_array_equal(mlgen.ImageFolder(tmp_path)[0], expected)
    np.testing.assert_array_equal(mlgen.read_patches(tmp_path, whole=True)[0][0], expected)
    with pytest.raises(mlgen.InputError, match="no-data"):
        mlgen.read_patches(tmp_path)
