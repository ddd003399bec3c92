"""The same picture gives the same segments, however it comes; bad ones get a message."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import skimage.data
import tifffile
import torch
from PIL import ExifTags, Image

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.preprocessing import read_image

pillow_heif.register_heif_opener()
RGB = skimage.data.coffee()[::3, ::3].copy()
GREY = np.asarray(Image.fromarray(RGB).convert("L"))
PALETTE = Image.fromarray(RGB).quantize(256, dither=Image.Dither.NONE)
OPAQUE = np.full(GREY.shape, 255, np.uint8)
#: What a camera does to the upright picture when it records each orientation.
TURNS = dict(
    enumerate(
        [np.asarray, np.fliplr, lambda x: x[::-1, ::-1], np.flipud, lambda x: x.swapaxes(0, 1)]
        + [np.rot90, lambda x: x[::-1, ::-1].swapaxes(0, 1), lambda x: np.rot90(x, -1)],
        start=1,
    )
)


def pillow(pixels, kind, mode=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return lambda path: (image.convert(mode) if mode else image).save(path, kind, **options)


def tiff(pixels, **options):
    options.setdefault("photometric", "rgb" if pixels.ndim == 3 else "minisblack")
    return lambda path: tifffile.imwrite(path, pixels, **options)


def turned(kind, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return pillow(TURNS[orientation](RGB).copy(), kind, exif=exif.tobytes(), **options)


def png(width, height, depth, interlace, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, interlace))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b""))


def with_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB)
        file.write(RGB[::8, ::8], subfiletype=1)


ADAM7 = [
    (0, 8, 0, 8),
    (0, 8, 4, 8),
    (4, 8, 0, 4),
    (0, 4, 2, 4),
    (2, 4, 0, 2),
    (0, 2, 1, 2),
    (1, 2, 0, 1),
]
DEEP, TWELVE = RGB * np.uint16(257), np.rint(RGB * (4095 / 255)).astype(np.uint16)
LOSSLESS = {
    "png": (RGB, pillow(RGB, "PNG")),
    "png interlaced": (
        RGB,
        png(200, 134, 8, 1, [r for a, b, c, d in ADAM7 for r in RGB[a::b, c::d]]),
    ),
    "png 16-bit": (RGB, png(200, 134, 16, 0, DEEP.astype(">u2"))),
    "png alpha": (RGB, pillow(RGB, "PNG", "RGBA")),
    "png palette": (np.asarray(PALETTE.convert("RGB")), pillow(PALETTE, "PNG")),
    "png grey": (GREY, pillow(GREY, "PNG")),
    "png grey alpha": (GREY, pillow(GREY, "PNG", "LA")),
    "png grey 16-bit": (GREY, pillow(GREY * np.uint16(257), "PNG")),
    "tiff": (RGB, tiff(RGB)),
    "tiff 16-bit lzw": (RGB, tiff(DEEP, compression="lzw")),
    "tiff 12-bit": (RGB, tiff(TWELVE, byteorder=">")),
    "tiff float": (RGB, tiff((RGB / 255).astype(np.float32))),
    "tiff planar": (RGB, tiff(np.moveaxis(DEEP, -1, 0), planarconfig="separate")),
    "tiff alpha": (RGB, tiff(np.dstack([TWELVE, OPAQUE * np.uint16(257)]), bigtiff=True)),
    "tiff turned": (RGB, tiff(np.rot90(DEEP), extratags=[(274, "H", 1, 6)])),
    "tiff thumbnail": (RGB, with_thumbnail),
    "tiff cmyk": (RGB, pillow(RGB, "TIFF", "CMYK")),
    "tiff palette": (np.asarray(PALETTE.convert("RGB")), pillow(PALETTE, "TIFF")),
    "tiff grey inverted": (GREY, tiff(255 - GREY, photometric="miniswhite")),
    "tiff bilevel": ((GREY > 99) * np.uint8(255), tiff(GREY <= 99, photometric="miniswhite")),
    "webp lossless": (RGB, pillow(RGB, "WEBP", lossless=True)),
    "bmp": (RGB, pillow(RGB, "BMP")),
    "gif": (np.asarray(PALETTE.convert("RGB")), pillow(PALETTE, "GIF")),
} | {f"png orientation {n}": (RGB, turned("PNG", n)) for n in TURNS}
LOSSY = {
    "jpeg": pillow(RGB, "JPEG", quality=92),
    "jpeg progressive": pillow(RGB, "JPEG", quality=92, progressive=True),
    "jpeg cmyk": pillow(RGB, "JPEG", "CMYK", quality=92),
    "jpeg with a preview": pillow(
        RGB, "MPO", quality=92, save_all=True, append_images=[PALETTE.convert("L")]
    ),
    "webp": pillow(RGB, "WEBP", quality=92),
    "heic": turned("HEIF", 6, quality=80),
    "avif": turned("AVIF", 6, quality=90),
} | {f"jpeg orientation {n}": turned("JPEG", n, quality=92) for n in TURNS}
IN_MEMORY = {
    "uint16": DEEP,
    "int64": RGB.astype(int),
    "float 0-1": RGB / 255,
    "float 0-255": RGB.astype(np.float32),
    "rgba": np.dstack([RGB, OPAQUE]),
    "float rgba": np.dstack([RGB * 1.0, OPAQUE / 255]),
    "read-only": np.frombuffer(RGB.tobytes(), np.uint8).reshape(RGB.shape),
    "not contiguous": np.asfortranarray(RGB[..., ::-1])[..., ::-1],
    "pil": Image.fromarray(RGB),
    "tensor": torch.tensor(RGB).permute(2, 0, 1),
    "float tensor": (torch.tensor(RGB).permute(2, 0, 1) / 255).requires_grad_(),
}


@pytest.fixture(scope="module")
def labels():
    return dpyseg.segment(RGB).labels


@pytest.mark.parametrize("case", LOSSLESS)
def test_a_lossless_file_gives_the_same_pixels_whatever_its_name(case, tmp_path):
    expected, write = LOSSLESS[case]
    write(tmp_path / "Été 写真 1.JPG")
    assert (read_image(tmp_path / "Été 写真 1.JPG") == np.atleast_3d(expected)).all()


def test_lossy_files_give_much_the_same_segments(labels, tmp_path):
    scores = []
    for case, write in LOSSY.items():
        write(tmp_path / case)
        assert np.abs(read_image(tmp_path / case) - RGB.astype(int)).mean() < 5, case
        scores.append(agreement(dpyseg.segment(tmp_path / case).labels, labels).pri)
    assert np.mean(scores) >= 0.9


@pytest.mark.parametrize("case", IN_MEMORY)
def test_an_image_in_memory_gives_the_same_labels_and_is_not_modified(case, labels):
    image = IN_MEMORY[case]
    before = np.array(image.tolist() if torch.is_tensor(image) else image)
    assert (dpyseg.segment(image).labels == labels).all()
    assert (np.array(image.tolist() if torch.is_tensor(image) else image) == before).all()


def test_grey_is_the_same_in_any_shape():
    for image in (GREY[..., None], np.dstack([GREY, OPAQUE]), torch.tensor(GREY)[None], GREY / 255):
        assert (read_image(image) == GREY[..., None]).all()


@pytest.mark.parametrize(
    "values", [GREY * 1e-5, 3000 + GREY / 100, GREY - 128.0, GREY * 1e6, (GREY - 120.0) / 58]
)
def test_measurements_keep_their_contrast(values):
    assert np.corrcoef(read_image(values)[..., 0].ravel(), GREY.ravel())[0, 1] > 0.999


def cut(write):
    def write_half(path):
        write(path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return write_half


FRAMES = {"save_all": True, "append_images": [Image.fromarray(RGB[::-1].copy())]}
BAD_FILES = {
    "empty": (lambda path: path.touch(), "empty"),
    "text": (lambda path: path.write_text("words"), "not an image"),
    "postscript": (pillow(RGB, "EPS"), "not an image"),
    "huge": (png(15000, 11500, 8, 0, []), "170 megapixels"),
    "vast": (png(50000, 50000, 8, 0, []), "170 megapixels"),
    "huge tiff": (
        lambda path: tifffile.imwrite(path, shape=(15000, 11500), dtype="u1"),
        "170 mega",
    ),
    "nan": (tiff(np.where(GREY > 200, np.nan, GREY)), "NaN"),
    "bands": (
        tiff(np.dstack([GREY] * 6), photometric="minisblack", planarconfig="contig"),
        "6 channels",
    ),
}
BAD_FILES |= {
    f"pages {k}": (pillow(RGB, k, **FRAMES), "2 pages") for k in ("TIFF", "GIF", "PNG", "WEBP")
}
BAD_FILES |= {
    f"half {kind}": (cut(pillow(RGB, kind)), "truncated")
    for kind in ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "HEIF", "AVIF")
} | {"half lzw": (cut(pillow(RGB, "TIFF", compression="tiff_lzw")), "truncated")}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(case, tmp_path):
    write, cause = BAD_FILES[case]
    write(tmp_path / "bad.png")
    with pytest.raises(dpyseg.ImageError, match=f"bad.png: .*{cause}"):
        dpyseg.segment(tmp_path / "bad.png")


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.full((9, 9), np.inf), "infinite"),
        (np.zeros((3, 20, 20)), "ambiguous"),
        (torch.zeros(2, 3, 20, 20), "expected shape"),
        (np.zeros((0, 5)), "expected shape"),
        (np.zeros((9, 9), complex), "must be numbers"),
        (np.zeros((9, 9, 4)), "every pixel is transparent"),
        (np.broadcast_to(np.uint8(0), (20000, 20000)), "170 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_refused_with_its_cause(image, cause):
    with pytest.raises(dpyseg.ImageError, match=cause):
        dpyseg.segment(image)


def test_an_opened_photo_is_turned_upright_and_left_as_it_was():
    turned("PNG", 6)(content := io.BytesIO())
    image = Image.open(content)
    assert (read_image(image) == RGB).all()
    assert image.size == RGB.shape[:2] and image.getexif()[ExifTags.Base.Orientation] == 6
