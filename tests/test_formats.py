"""The same picture gives the same segments, however it comes; bad ones get a message."""

import io
import struct
import warnings
import zlib
from contextlib import suppress

import imagecodecs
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
from dpyseg.preprocessing.images.decoding import open_image
from dpyseg.preprocessing.images.reading import read_pixels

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


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth, interlace, rows, colour=2, before=b"", after=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return raw(b"\x89PNG\r\n\x1a\n" + header + before + body + after + chunk(b"IEND", b""))


def raw(content):
    return lambda path: path.write_bytes(content)


def edited(write, old, new):
    def write_and_edit(path):
        write(path)
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new, 1))

    return write_and_edit


def pages(*each):
    """A TIFF from pairs of pixels and options."""

    def write(path):
        with tifffile.TiffWriter(path) as file:
            for pixels, options in each:
                file.write(pixels, metadata=None, **options)

    return write


def retagged(write, **tags):
    def write_and_retag(path):
        write(path)
        with tifffile.TiffFile(path, mode="r+b") as file:
            for name, value in tags.items():
                file.pages[0].tags[name].overwrite(value)

    return write_and_retag


def at_depth(pixels, white):
    return np.rint(pixels * (white / 255)).astype(np.uint16 if white > 255 else np.uint8)


def jpeg2000(pixels, bits):
    return raw(imagecodecs.jpeg2k_encode(pixels, level=0, bitspersample=bits))


def pnm(pixels, white):
    magic = b"P6" if pixels.ndim == 3 else b"P5"
    return raw(b"%b\n# a remark\n200 134\n%d\n" % (magic, white) + pixels.astype(">u2").tobytes())


def deep_heic(pixels, **options):
    image = pillow_heif.from_bytes("RGB;16", pixels.shape[1::-1], pixels.tobytes())
    return lambda path: image.save(path, quality=95, chroma=444, **options)


def nodata(pixels, text, *tags, **options):
    return tiff(pixels, extratags=[(42113, "s", 0, text), *tags], **options)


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
INDICES, COLOURS = np.asarray(PALETTE), np.reshape(PALETTE.getpalette(), (256, 3)).astype("u2")
WHITE_IS_0, TURNED = {"photometric": "miniswhite"}, (274, "H", 1, 6)
SMALL = {"subfiletype": 1}
SIDEWAYS = b"MM\0*\0\0\0\x08" + struct.pack(">HHHIHHI", 1, 274, 3, 1, 6, 0, 0)  # as EXIF
HUGE = b"name\0\0" + zlib.compress(bytes(3_000_000))  # as a PNG's profile or text
LOSSLESS |= {
    "png 10-bit": (RGB, png(200, 134, 16, 0, at_depth(RGB, 1023).astype(">u2"))),
    "png 12-bit interlaced": (
        RGB,
        png(200, 134, 16, 1, [r for a, b, c, d in ADAM7 for r in TWELVE[a::b, c::d].astype(">u2")]),
    ),
    "png 12-bit turned": (
        RGB,
        png(134, 200, 16, 0, np.rot90(TWELVE).astype(">u2"), after=chunk(b"eXIf", SIDEWAYS)),
    ),
    "png 12-bit alpha": (
        RGB,
        raw(imagecodecs.png_encode(np.dstack([TWELVE, at_depth(OPAQUE, 65535)]))),
    ),
    "png 12-bit grey alpha": (
        GREY,
        raw(imagecodecs.png_encode(at_depth(np.dstack([GREY, OPAQUE]), 4095))),
    ),
    "jpeg 2000": (RGB, pillow(RGB, "JPEG2000")),
    "jpeg 2000 12 of 16 bits": (RGB, jpeg2000(TWELVE, 16)),
    "jpeg 2000 11-bit": (RGB, jpeg2000(at_depth(RGB, 2047), 11)),
    "jpeg 2000 4-bit": (GREY // 16 * 17, jpeg2000(GREY // 16, 4)),
    "jpeg 2000 grey alpha": (GREY, jpeg2000(at_depth(np.dstack([GREY, OPAQUE]), 1023), 16)),
    "ppm": (RGB, pillow(RGB, "PPM")),
    "ppm 12 of 16 bits": (RGB, pnm(TWELVE, 65535)),
    "ppm to 3000": (RGB, pnm(at_depth(RGB, 3000), 3000)),
    "pgm to 3000": (GREY, pnm(at_depth(GREY, 3000), 3000)),
    "ppm as text": (RGB, raw(f"P3 200 134 65535\n{' '.join(map(str, TWELVE.flat))}".encode())),
    "tiff 2-bit": (GREY // 64 * 85, tiff(GREY // 64, bitspersample=2)),
    "tiff 4-bit": (GREY // 16 * 17, tiff(GREY // 16, bitspersample=4)),
    "tiff 4-bit inverted": (GREY // 16 * 17, tiff(15 - GREY // 16, bitspersample=4, **WHITE_IS_0)),
    "tiff 12-bit inverted": (GREY, tiff(4095 - at_depth(GREY, 4095), **WHITE_IS_0)),
    "tiff 12 of 16 bits inverted": (GREY, tiff(65535 - at_depth(GREY, 4095), **WHITE_IS_0)),
    "tiff signed inverted": (GREY, tiff(255 - GREY.astype("i2"), **WHITE_IS_0)),
    "tiff float inverted": (GREY // 2 + 60, tiff(1 - (GREY // 2 + 60) / 255, **WHITE_IS_0)),
    "tiff inverted alpha": (
        GREY,
        tiff(np.dstack([255 - GREY, OPAQUE]), extrasamples=[2], **WHITE_IS_0),
    ),
    "tiff palette of bytes": (
        COLOURS[INDICES],
        tiff(INDICES, photometric="palette", colormap=COLOURS.T),
    ),
    "tiff 16-bit palette": (
        COLOURS[INDICES],
        tiff(
            at_depth(INDICES, 65535),
            photometric="palette",
            colormap=COLOURS.T.repeat(257, 1)[:, :65536] * 257,
        ),
    ),
    "tiff 16-bit cmyk": (RGB, tiff(np.dstack([~DEEP, 0 * GREY]), photometric="separated")),
    "tiff colour declared grey": (RGB, tiff(DEEP, photometric="minisblack", planarconfig="contig")),
    "tiff cmyk after a thumbnail": (
        RGB,
        pages((RGB[::4, ::4], SMALL), (np.dstack([~RGB, 0 * GREY]), {"photometric": "separated"})),
    ),
    "tiff pyramid": (RGB, pages((RGB[::4, ::4], SMALL), (RGB, {}), (RGB[::2, ::2], SMALL))),
    "tiff with a stale subifd": (
        RGB,
        retagged(pages((RGB, {"subifds": 1}), (RGB[::4, ::4], SMALL)), SubIFDs=9000),
    ),
    "tiff cut from a stack": (
        GREY,
        tiff(GREY, description="ImageJ=1.11a\nimages=3\nslices=3\n", metadata=None),
    ),
    "tiff all reduced": (RGB, pages((RGB[::4, ::4], SMALL), (RGB, SMALL))),
    "tiff below a thumbnail": (RGB, pages((RGB[::4, ::4], SMALL | {"subifds": 1}), (RGB, {}))),
    "tiff above a thumbnail": (RGB, pages((RGB, {"subifds": 1}), (RGB[::4, ::4], {}))),
    "png huge profile": (
        RGB,
        png(134, 200, 8, 0, np.rot90(RGB), before=chunk(b"iCCP", HUGE) + chunk(b"eXIf", SIDEWAYS)),
    ),
    "png huge text at the end": (RGB, png(200, 134, 8, 0, RGB, after=chunk(b"zTXt", HUGE))),
    "png bad checksum of text": (
        RGB,
        png(200, 134, 8, 0, RGB, before=chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)),
    ),
    "png bad exif": (RGB, png(200, 134, 8, 0, RGB, before=chunk(b"eXIf", b"nonsense"))),
    "webp bad exif": (RGB, pillow(RGB, "WEBP", lossless=True, exif=b"nonsense")),
}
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
    # Whether the table is one segment or two is a near tie, which the seed alone can tip.
    originals = [labels, *(dpyseg.segment(RGB, seed=seed).labels for seed in range(1, 8))]
    scores = []
    for case, write in LOSSY.items():
        write(tmp_path / case)
        assert np.abs(read_image(tmp_path / case) - RGB.astype(int)).mean() < 5, case
        found = dpyseg.segment(tmp_path / case).labels
        scores += [agreement(found, original).pri for original in originals]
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
}
STACK = np.moveaxis(RGB, 2, 0)
BAD_FILES |= {
    "slices": (
        tiff(STACK, photometric="minisblack", ome=True, metadata={"axes": "ZYX"}),
        "volume of 3 pages",
    ),
    "imagej on one page": (
        tiff(STACK, photometric="minisblack", imagej=True, truncate=True, metadata={"axes": "TYX"}),
        "time series of 3 pages",
    ),
    "mosaic": (retagged(tiff(GREY), PhotometricInterpretation=32803), "CFA is not supported"),
    "compression": (retagged(tiff(GREY), Compression=32809), "THUNDERSCAN is not supported"),
    "complex": (tiff(GREY.astype("c8")), "complex samples is not supported"),
    "deep ycbcr": (tiff(DEEP, photometric="ycbcr", subsampling=(1, 1)), "YCbCr.* not supported"),
    "12-bit jpeg": (raw(imagecodecs.jpeg8_encode(TWELVE, bitspersample=12)), "12-bit JPEG is not"),
    "pam": (raw(b"P7\nWIDTH 1\n"), "PAM"),
    "all nodata": (nodata(0 * GREY, "0"), "every pixel"),
    "huge and deep": (png(15000, 11500, 16, 0, [], before=chunk(b"iCCP", HUGE)), "170 megapixels"),
    "half deep png": (cut(LOSSLESS["png 10-bit"][1]), "truncated"),
    "half deep ppm": (cut(pnm(TWELVE, 4095)), "truncated"),
    "half deep jpeg 2000": (cut(jpeg2000(TWELVE, 12)), "truncated"),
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


YCBCR, LAB = (
    np.frombuffer(Image.fromarray(RGB).convert(mode).tobytes(), np.uint8).reshape(RGB.shape)
    for mode in ("YCbCr", "LAB")
)
AS_YCBCR = {"photometric": "ycbcr", "subsampling": (1, 1)}
SIDEWAYS_JPEG = turned("JPEG", 6, quality=92)
NEARLY_EXACT = {
    "jpeg tiff after a thumbnail": pages(
        (RGB[::4, ::4], SMALL), (RGB, {"compression": "jpeg", "compressionargs": {"level": 95}})
    ),
    "ycbcr": tiff(YCBCR, **AS_YCBCR),
    "ycbcr turned after a thumbnail": pages(
        (RGB[::4, ::4], SMALL), (np.rot90(YCBCR), AS_YCBCR | {"extratags": [TURNED]})
    ),
    "ycbcr in jpeg planes": tiff(
        np.moveaxis(YCBCR, 2, 0), compression="jpeg", planarconfig="separate", **AS_YCBCR
    ),
    "lab": tiff(LAB, photometric="cielab"),
    "lab 16-bit": tiff(LAB * np.uint16(256), photometric="cielab"),
    "icc lab": tiff(LAB ^ np.uint8([0, 128, 128]), photometric="icclab"),
    "avif 10 of 12 bits": raw(
        imagecodecs.avif_encode(at_depth(RGB, 1023), 100, bitspersample=12, speed=10)
    ),
    "heic 10-bit turned": deep_heic(np.rot90(DEEP).copy(), exif=b"Exif\0\0" + SIDEWAYS),
    "heic dim": deep_heic(at_depth(RGB, 15900)),
    "heic stereo": pillow(
        RGB[::-1].copy(),
        "HEIF",
        quality=90,
        save_all=True,
        append_images=[Image.fromarray(RGB)],
        primary_index=1,
    ),
    "jpeg bad exif": pillow(RGB, "JPEG", quality=92, exif=b"Exif\0\0nonsense", dpi=(72, 72)),
    "jpeg short profile": edited(
        SIDEWAYS_JPEG, b"\xff\xdb", b"\xff\xe2\0\x0eICC_PROFILE\0\xff\xdb"
    ),
    "heic bad exif": edited(turned("HEIF", 6, quality=90), b"MM\0*", b"oops"),
    "avif bad exif": edited(
        pillow(RGB, "AVIF", quality=90, exif=SIDEWAYS.replace(b"\1\x12", b"\1\x28")),
        b"MM\0*",
        b"oops",
    ),
}


@pytest.mark.parametrize("case", NEARLY_EXACT)
def test_a_converted_file_gives_nearly_the_same_pixels(case, tmp_path):
    NEARLY_EXACT[case](tmp_path / "image")
    assert np.abs(read_image(tmp_path / "image") - RGB.astype(int)).mean() < 5


def test_a_jpeg_gives_exactly_what_pillow_decodes(tmp_path):
    for case in ("jpeg", "jpeg progressive", "jpeg cmyk"):
        LOSSY[case](tmp_path / case)
        assert (read_image(tmp_path / case) == Image.open(tmp_path / case).convert("RGB")).all()


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("colours", [RGB, GREY[..., None]], ids=["rgb", "grey"])
def test_premultiplied_colours_are_composited_once(colours, dtype, white, tmp_path):
    opacity = np.broadcast_to(np.linspace(0, 1, 200)[:, None], (134, 200, 1))
    stored = np.dstack([colours / 255 * opacity, opacity]) * white
    stored = (stored if white == 1 else np.rint(stored)).astype(dtype)
    space = "rgb" if colours is RGB else "minisblack"
    tiff(stored, photometric=space, extrasamples=[1])(tmp_path / "image")
    expected = colours * opacity + 255 * (1 - opacity)
    assert np.abs(read_image(tmp_path / "image") - expected).max() < 2


def test_a_nearly_opaque_alpha_is_not_stretched():
    alpha = np.where(GREY > 99, 65535, 65500).astype(np.uint16)
    assert (read_image(np.dstack([DEEP, alpha])) == RGB).all()


HOLE = np.zeros(GREY.shape, bool)
HOLE[:40, :30] = True
MASK = {"subfiletype": 4, "photometric": "mask"}
RED = np.where(RGB[..., :1] > 200, np.uint8([255, 0, 0]), RGB | 1)  # 0 in some bands only
NIBBLES = np.where(HOLE, 1, GREY // 32 * 2).astype(np.uint8)


def holed(pixels, value, dtype):
    pixels = pixels.astype(dtype)
    pixels[HOLE] = value
    return pixels


def bmp(alpha, compression=0, alpha_mask=0xFF000000, size=124):
    """With a version 5 header, or a shorter one. A compression of 3 uses the colour masks."""
    header = struct.pack("<IiiHHI20x", size, 200, 134, 1, 32, compression)
    header += struct.pack("<4I68x", 0xFF0000, 0xFF00, 0xFF, alpha_mask)
    body = np.dstack([RGB[..., ::-1], alpha])[::-1].tobytes()
    return raw(
        b"BM" + struct.pack("<I4xI", 14 + size + len(body), 14 + size) + header[:size] + body
    )


HOLED = {
    "bmp alpha": (RGB, bmp(holed(OPAQUE, 0, "u1"))),
    "bmp alpha from pillow": (RGB, pillow(np.dstack([RGB, holed(OPAQUE, 0, "u1")]), "BMP")),
    "bmp alpha and colour masks": (RGB, bmp(holed(OPAQUE, 0, "u1"), 3)),
    "nodata": (GREY, nodata(holed(GREY, -9999, "f4"), "-9999")),
    "nodata nan": (GREY, nodata(holed(GREY, np.nan, "f4"), "nan")),
    "nodata rounded": (GREY, nodata(holed(GREY, np.finfo("f4").min, "f4"), "-3.40282e+38")),
    "nodata integer": (GREY, nodata(holed(GREY, -32768, "i2"), "-32768.0")),
    "nodata turned": (RGB, nodata(np.rot90(holed(TWELVE, 65535, "u2")), "65535", TURNED)),
    "nodata in every band": (RED, nodata(holed(RED, 0, "u1"), "0")),
    "nodata in one band": (RGB, nodata(holed(RGB, (5, -9999, 5), "f4"), "-9999")),
    "nodata palette": (
        COLOURS[INDICES | 1],
        nodata(holed(INDICES | 1, 0, "u1"), "0", photometric="palette", colormap=COLOURS.T * 257),
    ),
    "geotiff nan": (
        GREY,
        tiff(holed(GREY, np.nan, "f8"), extratags=[(34735, "H", 4, (1, 1, 0, 0))]),
    ),
    "mask page": (RGB, pages((RGB, {}), (~HOLE, MASK))),
    "mask in a subifd": (RGB, pages((RGB, {"subifds": 1}), (~HOLE, MASK))),
    "masked pyramid": (
        RGB,
        pages(
            (RGB, {}),
            (RGB[::4, ::4], SMALL),
            (~HOLE[::4, ::4], MASK | {"subfiletype": 5}),
            (~HOLE, MASK),
        ),
    ),
    "png 16-bit grey": (
        GREY,
        pillow(holed(at_depth(GREY, 4095), 9999, "u2"), "PNG", transparency=9999),
    ),
    "png 16-bit colour": (
        RGB,
        png(200, 134, 16, 0, holed(DEEP, 1, ">u2"), before=chunk(b"tRNS", b"\0\1" * 3)),
    ),
    "png 8-bit colour": (RGB | 1, pillow(holed(RGB | 1, 2, "u1"), "PNG", transparency=(2, 2, 2))),
    "png 4-bit": (
        NIBBLES * 17,
        png(200, 134, 4, 0, NIBBLES[:, ::2] * 16 + NIBBLES[:, 1::2], 0, chunk(b"tRNS", b"\0\1")),
    ),
}


@pytest.mark.parametrize("case", HOLED)
def test_pixels_without_data_are_masked_and_leave_the_rest_as_it_is(case, tmp_path):
    expected, write = HOLED[case]
    write(tmp_path / "image")
    pixels = read_pixels(tmp_path / "image")
    assert (pixels.mask == ~HOLE).all()
    assert (pixels.rgb == np.atleast_3d(expected))[~HOLE].all()


@pytest.mark.parametrize("write", [bmp(GREY, size=40), bmp(GREY, alpha_mask=0), bmp(0 * GREY)])
def test_the_spare_byte_of_a_bmp_is_not_alpha(write, tmp_path):
    write(tmp_path / "image")
    assert outcome(tmp_path / "image") == outcome(RGB)


WRITERS = (
    {case: write for case, (_, write) in (LOSSLESS | HOLED).items()}
    | NEARLY_EXACT
    | {"imagej on one page": BAD_FILES["imagej on one page"][0]}
    | {"infrared": tiff(np.dstack([RGB, GREY]), extrasamples=[0])}
    | {
        kind: tiff(STACK, photometric="minisblack", metadata={"axes": "CYX"}, **{kind: True})
        for kind in ("ome", "imagej")
    }
    | {"unmarked thumbnail": pages((RGB[::4, ::4], {}), (RGB, {}))}
)


def outcome(source):
    try:
        pixels = read_pixels(source)
    except dpyseg.ImageError as error:
        return str(error).partition(": ")[2]
    return pixels.rgb.shape, zlib.crc32(pixels.rgb.tobytes()), np.array(pixels.mask).tolist()


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("case", WRITERS)
def test_an_opened_file_is_read_as_its_path_is(case, tmp_path):
    WRITERS[case](path := tmp_path / "image")
    with suppress(OSError, ValueError), Image.open(path) as image:  # not all open or load
        assert outcome(image) == outcome(image) == outcome(path)
        image.load()
        assert outcome(image) == outcome(path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.putpixel((5, 5), 0),
        lambda image: image.thumbnail((50, 50)),
        lambda image: image.putalpha(128),
        lambda image: image.putpalette(PALETTE.getpalette()[::-1]),
        lambda image: image.info.update(transparency=3),
    ],
)
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_changes_to_an_opened_image_are_kept(kind, edit, tmp_path):
    PALETTE.save(path := tmp_path / "image", kind)
    with Image.open(path) as image:
        edit(image)
        assert outcome(image) == outcome(image.copy()) != outcome(path)


@pytest.mark.parametrize("loaded", [False, True])
def test_an_opened_image_outlives_its_file(loaded, tmp_path):
    pillow(RGB, "PNG")(path := tmp_path / "image")
    pillow(~RGB, "PNG")(tmp_path / "other")
    with Image.open(path) as image:
        if loaded:
            image.load()
        (tmp_path / "other").replace(path)
        assert (read_image(image) == RGB).all()
        path.unlink()
        assert (read_image(image) == RGB).all()


@pytest.mark.parametrize(
    "write", [pillow(RGB, "PNG", **FRAMES), pages((TWELVE, {}), (TWELVE[::-1], {}))]
)
def test_an_opened_series_gives_the_frame_that_it_stands_at(write, tmp_path):
    write(tmp_path / "series")
    with Image.open(tmp_path / "series") as image:
        for frame, expected in [(0, RGB), (1, RGB[::-1]), (0, RGB)]:
            image.seek(frame)
            assert (read_image(image) == expected).all()
            image.load()
            assert (read_image(image) == expected).all()


def test_a_page_of_a_series_has_only_its_own_mask(tmp_path):
    pages((RGB, {}), (RGB, {}), (~HOLE, MASK))(tmp_path / "series")
    with Image.open(tmp_path / "series") as image:
        assert read_pixels(image).mask is None
        image.seek(1)
        assert (read_pixels(image).mask == ~HOLE).all()


DEFECTS = {
    "pixel": np.s_[5, 5],
    "cluster": np.s_[60:68, 90:98],
    "column": np.s_[:, 77],
    "scattered": np.s_[3::17, 2::19],
}


@pytest.mark.parametrize("place", DEFECTS)
@pytest.mark.parametrize(
    ("sound", "bad"),
    [
        (at_depth(GREY, 1023), 65535),
        (at_depth(GREY, 1023), 4095),
        (at_depth(RGB, 16383), 65535),
        (TWELVE, (0, 65535, 0)),
        (GREY.astype("u2") + 30000, 0),
        (GREY.astype("i2"), -32768),
        (RGB / 255, 40.0),
        (np.float32(GREY / 255), 3e38),
        (GREY / 100 + 290, 0),
        (RGB * 1.0, (1e6, -9999, 0)),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_hot_and_dead_pixels_do_not_set_the_range(sound, bad, place):
    image, good = sound.copy(), np.ones(GREY.shape, bool)
    image[DEFECTS[place]], good[DEFECTS[place]] = bad, False
    assert (read_image(image) == read_pixels(sound, good).rgb)[good].all()


def test_a_saturated_patch_does_not_set_the_range():
    image, expected = at_depth(GREY, 4095), GREY.copy()
    image[:15, :15], expected[:15, :15] = 65535, 255
    assert (read_image(image)[..., 0] == expected).all()


def test_hot_pixels_of_any_strength_are_ignored_in_a_large_image():
    sound = np.tile(GREY, (4, 4))
    image = at_depth(sound, 4095)
    image[::20, ::20] = np.random.default_rng(0).integers(4500, 65536, image[::20, ::20].shape)
    assert np.abs(read_image(image)[1::2, :, 0] - sound[1::2].astype(int)).max() == 0


@pytest.mark.parametrize("hot", [False, True])
@pytest.mark.parametrize(("side", "ground"), [(3, "black"), (3, "noise"), (12, "slope")])
def test_a_few_bright_objects_keep_their_levels(side, ground, hot):
    noise = np.random.default_rng(0).integers(30, size=(300, 300))
    image = {"black": 0 * noise, "noise": noise, "slope": np.indices((300, 300))[0] // 10}[ground]
    image[20 : 20 + side, 20 : 20 + side], image[99 : 99 + side, 50 : 50 + side] = 4095, 2500
    expected = np.rint(image * (255 / 4095))
    if hot:
        image[200, 200], expected[200, 200] = 65535, 255
    assert (read_image(image.astype(np.uint16))[..., 0] == expected).all()


@pytest.mark.parametrize("name", ["rocket", "hubble_deep_field", "moon"])
def test_the_highlights_of_a_dark_photograph_are_not_defects(name):
    linear = np.rint((getattr(skimage.data, name)() / 255) ** 3 * 65535).astype(np.uint16)
    assert (read_image(linear) == np.atleast_3d(np.rint(linear / 257))).all()


def test_a_header_is_read_without_touching_the_warning_filters(tmp_path, monkeypatch):
    png(12000, 12000, 8, 0, [], before=chunk(b"iCCP", HUGE))(tmp_path / "large")
    open_image(tmp_path / "large").close()  # imports Pillow's plugins
    with warnings.catch_warnings(action="error"), monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")  # it is not safe in threads
        with open_image(tmp_path / "large") as image:
            assert (image.format, image.size) == ("PNG", (12000, 12000))


def test_running_out_of_memory_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def exhaust(content):
        raise MemoryError

    LOSSLESS["png 10-bit"][1](tmp_path / "image")
    monkeypatch.setattr(imagecodecs, "png_decode", exhaust)
    with pytest.raises(MemoryError):
        read_image(tmp_path / "image")
