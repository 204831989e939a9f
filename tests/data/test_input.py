"""Files as people save them give the pixels of a clean file."""

import struct
import zlib

import imagecodecs
import numpy as np
import oracle
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import mlgen

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (12, 17), dtype=np.uint8)
DEEP = GREY.astype(np.uint16) + 300  # the picture is all in the low bits


def channels(grey, count=3):
    return np.stack([grey] * count, -1)


def opaque(pixels):
    return np.dstack([pixels, np.full(GREY.shape, np.iinfo(pixels.dtype).max, pixels.dtype)])


def pillow(pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    return lambda path: (image.convert(mode) if mode else image).save(path, **options)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def png(pixels):
    return lambda path: path.write_bytes(imagecodecs.png_encode(pixels))


def shuffled_palette(path):
    order = RNG.permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[GREY])
    image.putpalette(channels(order).tobytes())
    image.save(path)


def with_thumbnail(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(DEEP)
        writer.write(GREY[::2, ::2], subfiletype=1)


SAME_PICTURE = {
    "grey.png": pillow(GREY),
    "UPPER.PNG": pillow(GREY),
    "really_bmp.png": pillow(GREY, format="BMP"),
    "rgb.bmp": pillow(GREY, "RGB"),
    "rgba.png": pillow(GREY, "RGBA"),
    "la.png": pillow(GREY, "LA"),
    "palette.png": shuffled_palette,
    "palette.tif": shuffled_palette,
    "cmyk.tif": pillow(GREY, "CMYK"),
    "lossless.webp": pillow(GREY, lossless=True),
    "grey.gif": pillow(GREY),
    "rgb.ppm": pillow(GREY, "RGB"),
    "deep_rgb.ppm": lambda p: p.write_bytes(
        b"P6 17 12 65535 " + channels(257 * GREY.astype(int)).astype(">u2").tobytes()
    ),
    "grey.pgm": pillow(GREY),
    "deep.pgm": pillow(DEEP),
    "text.pgm": lambda p: p.write_text("P2\n# c\n17 12\n65535\n" + " ".join(map(str, DEEP.flat))),
    "deep.png": pillow(DEEP),
    "deep_rgb.png": png(channels(DEEP)),
    "deep_rgba.png": png(opaque(channels(DEEP))),
    "deep_la.png": png(opaque(DEEP)),
    "deep_lzw.tif": tiff(channels(DEEP), compression="lzw"),
    "planar.tif": tiff(np.stack([DEEP] * 3), photometric="rgb", planarconfig="separate"),
    "planar8.tif": tiff(np.stack([GREY] * 3), photometric="rgb", planarconfig="separate"),
    "signed.tif": tiff((GREY.astype(int) - 128).astype(np.int8)),
    "white_is_zero.tif": tiff(255 - GREY, photometric="miniswhite"),
    "deep_white_is_zero.tif": tiff(65535 - DEEP, photometric="miniswhite"),
    "float.TIFF": pillow(GREY.astype(np.float32) * 1e-9),
    "double.tif": tiff(GREY + 1e9),
    "float_rgb.tif": tiff(channels(GREY / np.float32(255)), photometric="rgb"),
    "big_endian.tif": tiff(GREY.astype(np.float32), byteorder=">", compression="zlib"),
    "thumbnail.tif": with_thumbnail,
}


def read_one(path, **options):
    return mlgen.read_patches(path, **options).stack()[0, 0].double().numpy()


def assert_same_picture(pixels, expected, least=1 - 1e-9):
    assert pixels.shape == expected.shape
    assert oracle.correlation(pixels.ravel(), expected.ravel().astype(float)) > least


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_every_encoding_gives_the_same_picture(tmp_path, name):
    SAME_PICTURE[name](tmp_path / name)
    assert_same_picture(read_one(tmp_path), GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "pixels"),
    [("a.jpg", GREY), ("a.png", DEEP), ("a.webp", GREY), ("a.tif", GREY), ("a.tif", DEEP)],
)
def test_exif_orientation_is_applied(tmp_path, name, pixels, orientation):
    reference = Image.fromarray(GREY)
    exif = reference.getexif()
    exif[0x0112] = orientation
    quality = {} if name == "a.tif" else {"quality": 100}
    Image.fromarray(pixels).save(tmp_path / name, exif=exif, lossless=True, **quality)
    upright = np.asarray(ImageOps.exif_transpose(reference))
    assert_same_picture(read_one(tmp_path), upright, 0.999)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_mistyped_exif_tag_is_passed_by(tmp_path, name):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    for block, upright in ((exif, np.rot90(GREY, -1)), (b"Exif\0\0nonsense", GREY)):
        Image.fromarray(GREY).save(tmp_path / name, exif=block, quality=100, lossless=True)
        assert_same_picture(read_one(tmp_path), upright, 0.999)


@pytest.mark.parametrize("image", [GREY, channels(GREY), np.dstack([channels(GREY), ~GREY])])
def test_an_array_of_one_image_is_one_image(tmp_path, image):
    np.save(tmp_path / "a.npy", image)
    np.savez(tmp_path / "a.npz", photo=image)
    torch.save([torch.tensor(image)], tmp_path / "a.pt")
    for name in ("a.npy", "a.npz", "a.pt"):
        np.testing.assert_array_equal(mlgen.read_patches(tmp_path / name).stack(), [[GREY]])


def test_colour_becomes_luma_and_transparency_white(tmp_path):
    colours = RNG.integers(0, 256, (12, 17, 3), dtype=np.uint8)
    Image.fromarray(colours).save(tmp_path / "colour.png")
    luma = colours @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(read_one(tmp_path / "colour.png"), luma, atol=1e-4)
    Image.fromarray(np.dstack([0 * colours, 255 - GREY])).save(tmp_path / "ink.png")
    np.testing.assert_allclose(read_one(tmp_path / "ink.png"), GREY, atol=1e-4)


def test_folders_are_searched_in_order_past_what_is_not_data(tmp_path):
    images = ["a b/z.png", "a b/é [1].JPG", "b.png", "run/mine.png"]
    for name in [*images, ".hidden/x.png", "run/templates.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(GREY).save(tmp_path / name)
    for name in ("._b.png", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_text("x")
    (tmp_path / "run" / ".mlgen").mkdir()
    (tmp_path / "a b" / "loop").symlink_to(tmp_path)
    files = mlgen.read_patches(tmp_path)
    assert (files.names, files.passed_over) == (images, ["notes.txt"])


STACK = RNG.integers(0, 256, (5, 6, 7), dtype=np.uint8)
TENSOR = torch.tensor(STACK)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", STACK),
        ("a.NPY", np.asfortranarray(STACK.astype(">f4"))),
        ("a.npy", STACK[:, None]),
        ("a.npy", STACK[..., None]),
        ("a.npy", channels(STACK)),
        ("a.npy", np.stack([STACK, STACK, STACK, ~STACK], -1)),
        ("a.npz", {"images": STACK, "labels": np.arange(5)}),
        ("a.pt", TENSOR.float().requires_grad_()),
        ("a.pt", TENSOR.bfloat16()[:, None].expand(-1, 3, -1, -1)),
        ("a.pt", list(TENSOR)),
        ("a.pt", (TENSOR, torch.arange(5))),
        ("a.pt", {"patches": TENSOR, "names": list("abcde")}),
    ],
)
def test_stacks_in_every_layout(tmp_path, name, content):
    with (tmp_path / name).open("wb") as file:
        if name.endswith(".pt"):
            torch.save(content, file)
        elif name.endswith(".npz"):
            np.savez_compressed(file, **content)
        else:
            np.save(file, content)
    files = mlgen.read_patches(tmp_path / name)
    np.testing.assert_array_equal(files.stack()[:, 0], STACK)
    assert files.names == list("01234")


def test_an_archive_of_several_stacks_needs_a_key(tmp_path):
    np.savez(tmp_path / "a.npz", train=STACK, test=STACK[:2])
    with pytest.raises(mlgen.InputError, match=r"train, test.*read_patches\(key"):
        mlgen.read_patches(tmp_path / "a.npz")
    assert len(mlgen.read_patches(tmp_path / "a.npz", key="test")) == 2


def test_resizing_is_anti_aliased_and_keeps_flat_patches_flat(tmp_path):
    stripes = np.tile([0.0, 1.0], (90, 45))
    np.save(tmp_path / "a.npy", np.stack([stripes, np.full((90, 90), 0.1)]))
    resized = mlgen.read_patches(tmp_path / "a.npy", size=(10, 13)).stack()
    assert resized.shape == (2, 1, 10, 13)
    assert (resized[0] - 0.5).abs().max() < 0.05
    assert len(resized[1].unique()) == 1


def header_only(side):
    def write(path):
        pillow(GREY)(path)
        content = bytearray(path.read_bytes())
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        path.write_bytes(content)

    return write


def truncated(write):
    def write_half(path):
        write(path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])

    return write_half


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("a.png", lambda path: path.write_bytes(b""), "cannot be read"),
        ("a.png", truncated(pillow(GREY)), "cannot be read"),
        ("a.jpg", truncated(pillow(GREY, quality=100)), "cannot be read"),
        ("a.tif", truncated(tiff(DEEP)), "cannot be read"),
        ("a.png", header_only(2000), "read_patches.size"),
        ("a.png", header_only(10_000), "limit"),
        ("a.png", header_only(60_000), "limit"),
        ("a.png", tiff(STACK), "5 images"),
        ("a.gif", pillow(GREY, save_all=True, append_images=[Image.fromarray(~GREY)]), "2 frames"),
        ("a.tif", tiff(np.full((4, 4), np.nan, np.float32)), "NaN"),
        ("a.npy", lambda path: np.save(path, STACK + np.inf), "NaN"),
        ("a.npy", truncated(lambda path: np.save(path, STACK)), "truncated"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "pickled"),
        ("a.npy", lambda path: np.save(path, GREY[0]), "N, H, W"),
        ("a.npy", lambda path: np.save(path, np.ones((2, 5, 9, 9))), "channels"),
        ("a.npy", lambda path: np.save(path, np.ones((2, 3, 9, 3))), "either end"),
        ("a.npy", lambda path: np.save(path, STACK[:0]), "no patches"),
        ("a.npy", lambda path: np.save(path, STACK * 1j), "real numbers"),
        ("empty", lambda path: path.mkdir(), "no images"),
        ("missing", lambda path: None, "does not exist"),
    ],
)
def test_bad_files_are_named_in_one_line(tmp_path, name, write, words):
    write(tmp_path / name)
    with pytest.raises(mlgen.InputError, match=words) as refusal:
        mlgen.read_patches(tmp_path / name)
    assert str(tmp_path / name) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_patches_of_one_size_have_that_median_size(tmp_path):
    """A detector's default size is this median, and torch's misreads a broadcast tensor."""
    np.save(tmp_path / "crops.npy", np.random.default_rng(0).random((300, 12, 9)))
    files = mlgen.read_patches(tmp_path / "crops.npy")
    for sizes in (files.sizes(), files.original_sizes):
        assert sizes.median(0).values.tolist() == [12, 9]
