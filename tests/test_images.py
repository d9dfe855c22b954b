import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from rslr.images.decoding import UnreadableImages, cached_pixels, from_files

SIDE = 16
COLOUR = np.kron([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [200, 200, 40]]], np.ones((32, 48, 1))).astype("u1")
GREY = np.kron([[0, 80], [160, 240]], np.ones((32, 48))).astype("u1")


def corners(path):
    """The decoded colour in the middle of each quarter."""
    return from_files(path.parent, [path.name]).decode(0, SIDE)[:, 4::8, 4::8].transpose(1, 2, 0).astype(int)


def expected(picture):
    return np.broadcast_to(np.atleast_3d(picture)[16::32, 24::48], (2, 2, 3))


@pytest.mark.parametrize("name", ["a.JPG", "a.jpeg", "a.png", "a.webp", "a.bmp", "a.tiff", "a.gif", "été 1.jpg"])
def test_formats(tmp_path, name):
    Image.fromarray(COLOUR).save(tmp_path / name)
    np.testing.assert_allclose(corners(tmp_path / name), expected(COLOUR), atol=8)


@pytest.mark.parametrize(("mode", "suffix"), [("P", "png"), ("CMYK", "jpg"), ("CMYK", "tif"), ("RGBA", "png")])
def test_colour_modes(tmp_path, mode, suffix):
    Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE).save(file := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(corners(file), expected(COLOUR), atol=8)


@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [
        (GREY, "jpg"),
        (GREY.astype("u2") * 257, "png"),
        (GREY.astype("u2") * 257, "tif"),
        (GREY.astype("u2") * 257, "pgm"),
        ((GREY.astype("u2") * 257).astype(">u2"), "tif"),
        (GREY.astype("f4") / 255, "tif"),
        (GREY.astype("f4"), "tif"),
        (GREY.astype("i4"), "tif"),
    ],
)
def test_grey_of_any_depth_keeps_its_levels(tmp_path, pixels, suffix):
    Image.fromarray(pixels).save(file := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(corners(file), expected(GREY), atol=2)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(tmp_path, mode):
    Image.new(mode, (20, 20)).save(tmp_path / "a.png", **({"transparency": 0} if mode == "P" else {}))
    assert (corners(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[ImageOps.ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(COLOUR, turns)).save(file := tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_allclose(corners(file), expected(COLOUR), atol=8)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_broken_exif_does_not_hide_the_picture(tmp_path, suffix):
    Image.fromarray(COLOUR).save(file := tmp_path / f"a.{suffix}", exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_allclose(corners(file), expected(COLOUR), atol=8)


def png_header(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_every_bad_file_is_listed(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 90, 3), dtype="u1"))
    halves = [f"half.{suffix}" for suffix in ("jpg", "png", "webp", "bmp", "tif", "gif", "avif")]
    for name in halves:
        noise.save(file := tmp_path / name)
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    noise.save(tmp_path / "good.jpg")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "link.jpg").symlink_to("gone.jpg")
    (tmp_path / "huge.png").write_bytes(png_header(50_000))
    bad = [*halves, "empty.jpg", "page.jpg", "link.jpg", "huge.png"]
    with pytest.raises(UnreadableImages) as caught:
        cached_pixels(from_files(tmp_path, ["good.jpg", *bad]), SIDE)
    assert set(caught.value.reasons) == set(bad)
    assert "178 megapixels" in caught.value.reasons["huge.png"]


def test_the_cache_follows_content_and_size(tmp_path):
    for level, side in [(10, 8), (200, 8), (200, 12)]:
        Image.new("L", (20, 20), level).save(tmp_path / "a.png")
        pixels = cached_pixels(from_files(tmp_path, ["a.png"]), side)[:]
        assert pixels.shape == (1, 3, side, side) and (pixels == level).all()
