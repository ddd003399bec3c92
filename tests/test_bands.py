"""Any number of bands is read exactly, whole or by window, however it is stored."""

import json
import pickle
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image

from dpyseg import Bands, ImageError
from dpyseg.api.cli.main import main
from dpyseg.api.files.finding import named_images
from dpyseg.api.files.hashes import digest_of
from dpyseg.preprocessing import Picture, read_image
from dpyseg.preprocessing.images import windows
from dpyseg.preprocessing.images.reading import read_pixels
from dpyseg.preprocessing.images.windows import open_scene

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
CUBE = np.random.default_rng(0).integers(1000, 1020, (48, 60, 6), np.uint16)
CUBE[:, 30:] += np.uint16([900, 0, 300, 2000, 50, 700])
PLANES = np.moveaxis(CUBE, 2, 0)
BYTES = (CUBE % 251 + 1).astype(np.uint8)
HOLE = np.zeros((48, 60), bool)
HOLE[:20, :18] = True
GREYS = {"photometric": "minisblack", "planarconfig": "contig"}
PLANAR = GREYS | {"planarconfig": "separate"}
CHANNELS = {"metadata": {"axes": "CYX"}}
TILED = {"tile": (16, 16), "compression": "zlib"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tiff(values, name="image.tif", nodata=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]
    tifffile.imwrite(name, values, **{"extratags": tags} | options)
    return name


def stack(planes=PLANES, folder="scene", **options):
    for number, plane in zip((1, 2, 8, "8A", 9, 10), planes, strict=False):
        tiff(plane, f"{folder}/T31_B{number}.tif", **options)
    return folder


def pyramid():
    with tifffile.TiffWriter("image.tif", ome=True) as file:
        file.write(PLANES, subifds=1, **CHANNELS, **TILED)
        file.write(PLANES[:, ::2, ::2], subfiletype=1, **TILED)
    return "image.tif"


def jpeg2000(values, name="image.jp2", **options):
    Path(name).write_bytes(imagecodecs.jpeg2k_encode(values, level=0, **options))
    return name


def mapped():
    np.save("planes.npy", PLANES[::-1])
    return np.moveaxis(np.load("planes.npy", mmap_mode="r"), 0, 2)[..., ::-1]


SOURCES = {
    "array": lambda: CUBE,
    "tensor": lambda: torch.tensor(PLANES.astype(np.int32)),
    "memmap": mapped,
    "interleaved": lambda: tiff(CUBE, byteorder=">", **GREYS),
    "interleaved tiles": lambda: tiff(CUBE, **GREYS, **TILED),
    "planar": lambda: tiff(PLANES, **PLANAR),
    "planar strips": lambda: tiff(PLANES, rowsperstrip=7, compression="lzw", **PLANAR),
    "turned": lambda: tiff(np.rot90(CUBE), extratags=[(274, "H", 1, 6)], **GREYS, **TILED),
    "imagej": lambda: tiff(PLANES, imagej=True, **CHANNELS),
    "imagej on one page": lambda: tiff(PLANES, imagej=True, truncate=True, **CHANNELS),
    "ome pyramid": pyramid,
    "shaped, bands first": lambda: tiff(PLANES),
    "shaped, bands last": lambda: tiff(CUBE, compression="zlib"),
    "jpeg 2000": lambda: jpeg2000(PLANES, planar=True),
    "folder": lambda: Bands(stack(**TILED)),
}


@pytest.mark.parametrize("case", SOURCES)
def test_every_layout_gives_the_same_values_whole_and_by_window(case):
    source = SOURCES[case]()
    whole = read_pixels(source)
    assert whole.spectral and whole.mask is None and len(whole.band_names) == 6
    assert (whole.samples == CUBE).all() and (whole.rgb == read_image(CUBE)).all()
    packed = pickle.dumps(open_scene(source))
    assert len(packed) < 5000 or case in ("array", "tensor")
    opened = pickle.loads(packed)
    assert (opened.shape, opened.spectral, opened.band_count) == ((48, 60), True, 6)
    for window in (np.s_[13:40, 5:21], np.s_[47:99, :]):
        part = opened.read(*window)
        assert (part.samples == CUBE[window]).all() and (part.rgb == whole.rgb[window]).all()
    some = read_pixels(Bands(getattr(source, "source", source), use="5,1-2"))
    assert (some.samples == CUBE[..., [4, 0, 1]]).all() and some.spectral


def test_only_what_is_neither_grey_nor_colour_is_spectral():
    Image.fromarray(BYTES[..., :4]).save("rgba.png")
    Image.fromarray(BYTES[..., 0]).save("grey.png")
    infrared = tiff(BYTES[..., :4], photometric="rgb", extrasamples=[0])
    for source, spectral, bands in [
        ("grey.png", False, [0]),
        ("rgba.png", False, [0, 1, 2]),
        (BYTES[..., :2], False, [0]),
        (Bands(infrared, use="1-3"), False, [0, 1, 2]),
        (Bands(BYTES, use=5), False, [4]),
        (infrared, True, [0, 1, 2, 3]),
        (Bands("rgba.png", use="all"), True, [0, 1, 2, 3]),
        (Bands("rgba.png", show=(4, 1, 2)), True, [0, 1, 2, 3]),
        (Bands("rgba.png", use=[3, 2, 1]), True, [2, 1, 0]),
        (Bands(BYTES[..., :2], use="all"), True, [0, 1]),
        (tiff(BYTES[..., :2], "two.tif", extrasamples=[0], **GREYS), True, [0, 1]),
        (tiff(BYTES[..., :3], "alpha.tif", extrasamples=[2, 0], **GREYS), True, [0, 2]),
    ]:
        pixels, picture = read_pixels(source), Picture.read(source)
        assert pixels.spectral == picture.spectral == spectral == (pixels.samples is not None)
        assert pixels.band_names == tuple(str(band + 1) for band in bands)
        assert picture.bands.shape == (48, 60, len(bands)) and picture.bands.dtype == np.float32
        assert not spectral or (picture.bands == BYTES[..., bands]).all()
    assert (read_image(infrared) == BYTES[..., :3]).all()
    assert (read_pixels(CUBE[..., :3]).samples == CUBE[..., :3]).all()
    for values in (CUBE[..., :1], CUBE[..., :3]):  # decoders spread 12 bits over 16
        assert (read_pixels(jpeg2000(values.squeeze(), bitspersample=12)).samples == values).all()


def test_an_alpha_masks_until_it_is_declared_a_measurement():
    image = np.dstack([BYTES[..., :3], ~HOLE * np.uint8(255)])
    assert (read_pixels(Bands(image, use=[1, 3])).mask == ~HOLE).all()
    assert read_pixels(Bands(image, use=[1, 4])).mask is None


def test_bands_have_the_names_that_their_files_give():
    item = '<Item name="DESCRIPTION" sample="{}" role="description">{}</Item>'.format
    gdal = (42112, "s", 0, f"<GDALMetadata>{item(0, 'a')}{item(1, 'near-IR')}</GDALMetadata>")
    names = ["a", "near-IR"]
    for source in (
        tiff(CUBE[..., :2], "gdal.tif", extratags=[gdal], extrasamples=[0], **GREYS),
        tiff(PLANES[:2], "a.ome.tif", metadata={"axes": "CYX", "Channel": {"Name": names}}),
        tiff(PLANES[:2], "ij.tif", imagej=True, metadata={"axes": "CYX", "Labels": names}),
    ):
        assert read_pixels(Bands(source, use="near-IR,1")).band_names == ("near-IR", "a")
    assert read_pixels(Bands(stack(), use="b8a,B1")).band_names == ("T31_B8A", "T31_B1")


def test_coarser_files_are_enlarged_and_each_has_its_own_nodata():
    coarse = np.where(HOLE, 7, PLANES[1])[::2, ::2]
    files = [tiff(PLANES[0] / 8, "a.tif", nodata=7), tiff(coarse, "b.tif", nodata=7)]
    files += [tiff(0 * BYTES[..., 0], "empty.tif", nodata=0), tiff(BYTES[1:, :, 0], "pan.tif")]
    pixels = read_pixels(Bands(files, use="1-3"))
    assert (pixels.mask == ~HOLE).all() and (pixels.samples[..., 0] == PLANES[0] / 8).all()
    assert (pixels.samples[..., 1] == coarse.repeat(2, 0).repeat(2, 1)).all()
    with pytest.raises(ImageError, match="60×48: a.tif, empty.tif; 30×24: b.tif; 60×47: pan.tif"):
        read_pixels(Bands(files))


@pytest.mark.parametrize("missing", [np.nan, -9999.0, "masked"])
def test_missing_values_mask_their_pixels_unless_the_whole_band_is_missing(missing):
    absent = np.zeros(CUBE.shape, bool)
    absent[..., 2], absent[..., 4] = HOLE, True
    if missing == "masked":
        source = np.ma.array(CUBE, mask=absent)
    else:
        source = np.where(absent, missing, CUBE)
        source = source if np.isnan(missing) else tiff(source, nodata=missing, **GREYS, **TILED)
    expected = CUBE * ~absent
    pixels, picture, opened = read_pixels(source), Picture.read(source), open_scene(source)
    assert (pixels.mask == ~HOLE).all() and (pixels.samples == expected)[~HOLE].all()
    assert (picture.bands == expected)[~HOLE].all() and picture.bands[..., 2].min() >= 1000
    assert opened.read(*np.s_[:16, :16]) is None
    assert (opened.read(*np.s_[10:30, :40]).mask == ~HOLE[10:30, :40]).all()


def test_a_zero_in_one_band_is_not_nodata():
    values = CUBE * ~HOLE[..., None]
    values[30:, :, 1] = 0
    assert (read_pixels(tiff(values, nodata=0, **GREYS)).mask == ~HOLE).all()


def test_false_colours_show_an_edge_in_any_band():
    cube = np.random.default_rng(0).normal(size=(60, 120, 30)) * np.logspace(-3, 3, 30)
    cube[..., 1], cube[..., 2], cube[0, 0, 3] = 5, cube[..., 7], 1e9
    for number, band in enumerate((0, 3, 11, 20, 29)):  # more squares than there are channels
        cube[20:40, 20 * number : 20 * number + 20, band] += 12 * 10 ** (band * 6 / 29 - 3)
    rgb = read_image(cube).astype(float)
    for left in range(0, 100, 20):
        square, ground = rgb[20:40, left : left + 20], rgb[40:]
        contrast = np.abs(square.mean((0, 1)) - ground.mean((0, 1))) / ground.std((0, 1))
        assert contrast.max() > 3


def test_the_bands_that_are_shown_need_not_be_used():
    pixels = read_pixels(Bands(CUBE, use="5-6", show="4,2,1"))
    assert pixels.band_names == ("5", "6") and (pixels.samples == CUBE[..., 4:]).all()
    for channel, band in enumerate((3, 1, 0)):
        shown = pixels.rgb[..., channel]
        assert np.ptp(shown) == 255 and np.corrcoef(shown.flat, PLANES[band].flat)[0, 1] > 0.999


def test_a_picture_averages_its_bands_without_masked_pixels_and_keeps_faint_variation():
    inside = np.ones((48, 60), bool)
    inside[1::2, 1::2] = False
    picture = Picture.read(read_pixels(CUBE, inside), pixels=24 * 30)
    sums = (CUBE * inside[..., None]).reshape(24, 2, 30, 2, 6).sum((1, 3))
    np.testing.assert_allclose(picture.bands, sums / 3, rtol=1e-6)
    uneven = Picture.read(CUBE, pixels=500).bands
    np.testing.assert_allclose(uneven.mean((0, 1), float), CUBE.mean((0, 1)), rtol=1e-6)
    faint = Picture.read(1e9 + CUBE / 1000, pixels=None)
    np.testing.assert_allclose(faint.bands + (faint.offsets - 1e9), CUBE / 1000, atol=1e-5)


def test_a_window_decodes_only_its_own_tiles():
    opened = open_scene(tiff(CUBE, **GREYS, **TILED))
    opened.read(*np.s_[:1, :1])
    with tifffile.TiffFile("image.tif") as file:
        last = file.pages[0].dataoffsets[-1]
    with open("image.tif", "r+b") as file:
        file.seek(last)
        file.write(b"damage")
    assert open_scene("image.tif").shape == (48, 60)
    assert (opened.read(*np.s_[:48, :48]).samples == CUBE[:, :48]).all()
    with pytest.raises(ImageError, match="image.tif: it is truncated or damaged"):
        opened.read(*np.s_[40:, 40:])


@pytest.mark.parametrize("bands", [1, 6])
def test_a_scene_larger_than_its_sample_has_one_stretch_and_an_overview(bands, monkeypatch):
    monkeypatch.setattr(windows, "BLOCK_VALUES", 1200 * bands)
    values = (CUBE * ~HOLE[..., None])[..., :bands].squeeze()
    opened = open_scene(tiff(values, nodata=0, **GREYS, **TILED))
    whole = opened.read(*np.s_[:, :])
    assert (opened.read(*np.s_[20:, :9]).rgb == whole.rgb[20:, :9]).all()
    small = opened.overview(24 * 30)
    assert (small.mask == ~HOLE[::2, ::2]).all() and small.spectral == (bands > 1)
    for shrunk, full in ((small.samples, whole.samples), (small.rgb, whole.rgb)):
        assert np.abs(shrunk - full.reshape(24, 2, 30, 2, -1).mean((1, 3))).max() <= 0.5


def test_data_that_the_sample_misses_are_found(monkeypatch):
    monkeypatch.setattr(windows, "BLOCK_VALUES", 600)
    values = np.full(CUBE.shape, np.nan)
    values[0, :2] = CUBE[0, :2]
    assert open_scene(values).read(*np.s_[:9, :9]).mask.sum() == 2


def sparse(shape):
    tiles = iter([np.zeros((1024, 1024, shape[2]), "u1"), *[None] * 399])
    return tiff(tiles, shape=shape, dtype="u1", tile=(1024, 1024), compression="zlib", **GREYS)


REFUSED = {
    "np.moveaxis.*Bands": lambda: np.zeros((7, 300, 300)),
    "permute": lambda: torch.tensor(BYTES),
    "limit of 1,024": lambda: np.zeros((4, 4, 1025)),
    "1,000 million values": lambda: sparse((10240, 10240, 10)),
    "time series of 6": lambda: tiff(
        PLANES.reshape(3, 2, 48, 60), imagej=True, metadata={"axes": "TCYX"}
    ),
    "volume": lambda: tiff(PLANES, metadata={"axes": "ZYX"}),
    "6 pages": lambda: tiff(PLANES, metadata=None),
    "every pixel": lambda: CUBE * np.nan,
    "no band '5-7': its bands are 1 to 6": lambda: Bands(CUBE, use="5-7"),
    "'T31' names both": lambda: Bands(stack(), use="T31"),
    "one band or three": lambda: Bands(CUBE, show=(1, 2)),
    "gone.tif: No such file": lambda: Bands([tiff(PLANES[0]), "gone.tif"]),
    "no images": lambda: Bands("."),
    "scene: it is a folder": stack,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(ImageError, match=cause):
        read_pixels(REFUSED[cause]())


def test_shapes_that_are_plain_or_declared_are_accepted():
    for source in (np.zeros((145, 145, 200), "u1"), Bands(np.zeros((7, 30, 200)))):
        assert open_scene(source).band_count == 200
    assert open_scene(sparse((20480, 20480, 5))).shape == (20480, 20480)
    with pytest.raises(ValueError, match="count from 1"):
        Bands(CUBE, use=range(3))


def test_digests_and_names_tell_scenes_and_choices_apart():
    files = sorted(Path(stack()).iterdir())
    sources = [CUBE, CUBE + 1, Bands(CUBE, use="1-5"), Bands("scene"), Bands("scene", show=1)]
    assert len({*map(digest_of, sources), digest_of(Bands(files))}) == 6
    named = named_images([Bands(stack(folder="plot.2024")), Bands(files), files[0]], None)
    assert list(named) == ["plot.2024", "T31", "T31_B1"]
    assert named["T31"].files[0].is_absolute()


def test_a_stack_is_segmented_resumed_moved_and_exported(capsys):
    def run(*arguments):
        status = main(["segment", "--stack", *arguments, "--out", "out", "--jobs", "1"])
        images = json.loads(Path("out/summary.json").read_text())["images"]
        return status, "already there" in capsys.readouterr().out, images

    for name, plane in zip(("=1+1", "area", "red", "unused"), PLANES, strict=False):
        tiff(plane / 7000, f"old/scene/{name}.tif")
    choice = ("--table", "--bands", "1-3", "--bands", "show=red")
    status, kept, images = run(*choice, "old/scene")
    assert (status, kept, list(images)) == (0, False, ["scene"])
    assert images["scene"]["bands"] == {"use": ["1-3"], "show": ["red"]}
    assert images["scene"]["band_names"] == ["=1+1", "area", "red"]
    labels, table = (
        np.asarray(Image.open("out/labels/scene.png")),
        pd.read_csv("out/tables/scene.csv"),
    )
    means = [(CUBE[labels == id_, :3] / 7000).mean(0) for id_ in table["id"]]
    np.testing.assert_allclose(table[["'=1+1", "area (2)", "red"]], means, rtol=1e-12)

    shutil.move("old", "new")
    status, kept, images = run(*choice, "new/scene")
    assert (status, kept, list(images)) == (0, True, ["scene"])
    status, kept, images = run("--bands", "9", "new/scene")
    assert status == 1 and "no band" in images["scene"]["error"] and "labels" in images["scene"]
    status, kept, images = run("--table", "new/scene")
    assert (status, kept) == (0, False) and "bands" not in images["scene"]
    assert main(["export", "out", "--out", "coco.json"]) == 0
    assert json.loads(Path("coco.json").read_text())["images"][0]["file_name"] == "scene"
