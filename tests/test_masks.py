"""`dpyseg segment --mask`, and the pairing of images with the files that go with them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from dpyseg.api.cli import commands
from dpyseg.api.cli.main import main
from dpyseg.api.files.companions import Companions, pair_companions
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.masks import read_mask

MASK = np.zeros((24, 32), bool)
MASK[3:20, 5:18] = True


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def coloured(outside, inside):
    return np.uint8([outside, inside])[MASK.astype(int)]


def indexed(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


@pytest.fixture(autouse=True)
def _among_photographs(photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("in/a.jpg", photo[:24, :32])
    exif = Image.Exif()
    exif[274] = 6  # it is stored on its side
    save("in/trip/b.jpg", photo[:32, :24], exif=exif)


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("one-bit.png", MASK, {}),
        ("ones.png", coloured(0, 1), {}),
        ("deep.png", MASK * np.uint16(300), {}),
        ("blue.bmp", coloured([0, 0, 0], [0, 0, 64]), {}),
        ("white-first.png", indexed(~MASK, [255, 255, 255, 0, 0, 0]), {}),
        ("clear-index.gif", indexed(MASK, [255, 255, 255, 0, 0, 0]), {"transparency": 0}),
        ("black-on-clear.png", coloured([255, 255, 255, 0], [0, 0, 0, 128]), {}),
        ("opaque.png", coloured([0, 0, 0, 255], [255, 255, 255, 255]), {}),
        ("lossy.jpg", coloured(0, 255), {}),
    ],
)
def test_masks_are_read_as_they_look(name, pixels, options):
    save(name, pixels, **options)
    np.testing.assert_equal(read_mask(Path(name)), MASK)


def test_a_tiff_whose_zero_is_white_is_read_as_it_looks():
    tifffile.imwrite("mask.tif", ~MASK, photometric="miniswhite")
    np.testing.assert_equal(read_mask(Path("mask.tif")), MASK)


def test_only_the_image_whose_mask_has_changed_is_done_again(capsys):
    def run(mask):
        assert main(["segment", "in", "--out", "out", "--mask", mask, "--jobs", "1"]) == 0
        return capsys.readouterr().out

    def inside(name):
        return np.asarray(Image.open(f"out/labels/{name}.png")) != 65535

    for name in ("a.png", "b.jpg.png", "unused.png"):
        save(f"in/masks/{name}", MASK)
    assert "2 of 2" in run("in/masks") and (inside("trip/b") == MASK).all()
    entry = json.loads(Path("out/summary.json").read_text())["images"]["a"]
    assert Path(entry["mask"]) == Path("in/masks/a.png")
    save("in/masks/a.png", ~MASK)
    assert "1 were already there" in run("in/masks") and (inside("a") == ~MASK).all()
    Path("in/masks").rename("masks")
    assert "1 were already there" in run("masks/unused.png") and (inside("a") == MASK).all()


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (None, "masks has no mask named b for in/trip/b.jpg"),
        (MASK.T, "b.png is 24×32, and its image in/trip/b.jpg is 32×24 once it is turned upright"),
        (MASK[1:], "b.png is 32×23, and its image in/trip/b.jpg is 32×24:"),
        (coloured([255, 255, 255], [255, 0, 0]), "b.png: it would mask nothing"),
    ],
)
def test_a_bad_mask_is_named_before_any_fitting(pixels, message, monkeypatch, capsys):
    monkeypatch.setattr(commands, "segment", lambda *_, **__: pytest.fail("it began to fit"))
    save("masks/a.png", MASK)
    if pixels is not None:
        save("masks/trip/b.png", pixels)
    assert main(["segment", "in", "--out", "out", "--mask", "masks", "--jobs", "1"]) == 1
    assert message in capsys.readouterr().err.replace("\\", "/")


def test_an_optional_file_may_be_missing_but_must_have_an_image():
    found, marks = find_images([Path("in")]), Companions("marks", Path("marks"), read_mask, True)
    save("marks/a.png", MASK)
    paired = pair_companions(found, [marks])[1]
    assert paired[Path("in/a.jpg")][marks].path == Path("marks/a.png")
    assert paired[Path("in/trip/b.jpg")] == {}
    save("marks/c.png", MASK)
    with pytest.raises(ValueError, match=r"no image has the name of marks.c\.png"):
        pair_companions(found, [marks])
    with pytest.raises(ValueError, match="holds the images themselves"):
        pair_companions(found, [Companions("mask", Path("in"), read_mask)])
