"""Markers and names, as people save them, give the same classes as clean ones."""

import pickle

import numpy as np
import pytest
import skimage.data
import tifffile
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter

from dpyseg.api.files.markers import Legend
from dpyseg.api.files.names import category_names
from dpyseg.preprocessing.images.raster import ImageError

RED, GREEN, BLUE = (255, 0, 0), (40, 180, 70), (0, 0, 255)
BLACK, WHITE, CLEAR = (0, 0, 0, 255), (255, 255, 255, 255), (0, 0, 0, 0)
IDS = np.zeros((30, 40), np.uint8)
IDS[4:9, 3:30], IDS[9, 5:20], IDS[20, 20], IDS[3, 4] = 3, 1, 2, 2
LINES = {RED: (10, 20, 110, 70), GREEN: (10, 75, 110, 15), BLUE: (55, 5, 85, 85)}


def coloured(ground=CLEAR):
    return np.array([ground, (*RED, 255), (*GREEN, 255), (*BLUE, 255)], np.uint8)[IDS]


def paletted(order):
    """`order` has the id at each index."""
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[IDS])
    image.putpalette(np.array([(0, 0, 0), RED, GREEN, BLUE], np.uint8)[order].tobytes())
    image.info["transparency"] = order.index(0)
    return image


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.png", **options):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_bytes(content.encode(**options))
        elif name.endswith(".tif"):
            tifffile.imwrite(path, content)
        else:
            image = content if isinstance(content, Image.Image) else Image.fromarray(content)
            image.save(path, **options)
        return path

    return save


def read(marks, names=None):
    return Legend.of([marks], names).read(marks)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (IDS, "a.png"),
        (IDS.astype(np.uint16), "a.png"),
        (IDS.astype(np.int32), "a.tif"),
        (IDS.astype(np.int64), "a.tif"),
        (Image.fromarray(IDS).convert("RGB"), "a.png"),
        (Image.fromarray(IDS).convert("RGBA"), "a.png"),
        (np.where(IDS, IDS, 255), "a.png"),
        (coloured(), "a.png"),
        (coloured(BLACK)[..., :3], "a.png"),
        (coloured(WHITE), "a.png"),
        (coloured().astype(np.uint16) * 257, "a.tif"),
        (paletted([0, 1, 2, 3]), "a.png"),
        (paletted([3, 1, 0, 2]), "a.png"),
    ],
)
def test_each_way_of_saving_gives_the_same_ids(save, content, name):
    result = read(save(content, name))
    assert result.dtype == np.uint16 and np.array_equal(result, IDS)


def test_black_and_white(save):
    assert np.array_equal(read(save(IDS > 0)), IDS > 0)
    assert np.array_equal(read(save(IDS == 0)), IDS > 0)
    assert np.array_equal(read(save(IDS * 80)), IDS * 80)
    assert Legend.of([save(np.uint8(255) * (IDS == 0))]).names() == {1: "#000000"}
    both = np.array([CLEAR, WHITE, BLACK, BLACK], np.uint8)[IDS]
    assert np.array_equal(read(save(both)), IDS.clip(0, 2))


def test_a_file_is_turned_upright(save):
    exif = Image.Exif()
    exif[274] = 6
    for content in (IDS, coloured(), paletted([0, 1, 2, 3])):
        assert np.array_equal(read(save(content, exif=exif)), np.rot90(IDS, -1))


def test_indices_are_ids_only_while_the_palettes_agree(save):
    first, second = save(paletted([0, 3, 2, 1])), save(paletted([0, 2, 1, 3]), "b.png")
    assert Legend.of([first]).colours() == {1: BLUE, 2: GREEN, 3: RED}
    legend = Legend.of([first, second])
    assert np.array_equal(legend.read(first), IDS) and np.array_equal(legend.read(second), IDS)
    assert pickle.loads(pickle.dumps(legend)) in {Legend.of([second, first])}


@pytest.mark.parametrize(
    ("greys", "transparent", "ids"),
    [
        ([0, 9, 4, 7], None, [0, 9, 4, 7]),
        ([0] * 4, None, [0, 1, 2, 3]),
        ([0, 0, 9, 40], 0, [0, 1, 2, 3]),
    ],
)
def test_a_palette_of_dark_greys(save, greys, transparent, ids):
    image = Image.fromarray(IDS)
    image.putpalette(np.repeat(greys, 3).tolist())
    options = {} if transparent is None else {"transparency": transparent}
    assert np.array_equal(read(save(image, **options)), np.take(ids, IDS))


def test_white_strokes_are_a_colour_among_files_of_colours(save):
    white = save(np.array([BLACK, WHITE], np.uint8)[IDS.clip(0, 1)])
    legend = Legend.of([white, save(coloured(BLACK), "b.png"), np.zeros((3, 3))])
    assert legend.names() == {1: "#ffffff", 2: "#ff0000", 3: "#28b446", 4: "#0000ff"}
    assert np.array_equal(legend.read(white), IDS > 0)


def test_arrays_are_taken_as_they_are():
    for marks in (IDS.astype(float), torch.tensor(IDS), IDS.astype(np.uint16), coloured() / 255):
        result = read(marks, {1: "a", 3: "a"})
        assert np.array_equal(result, np.where(IDS == 3, 1, IDS))
        assert np.array_equal(read(marks), IDS)
    assert Legend.of([np.full((2, 2), 255), np.zeros((2, 2))]).ids == (255,)


def supersampled(ground, width, opacity, resampling):
    picture = Image.new("RGBA", (480, 360), ground)
    for colour, line in LINES.items():
        layer = Image.new("RGBA", picture.size)
        ImageDraw.Draw(layer).line([4 * x for x in line], (*colour, opacity), 4 * width)
        picture.alpha_composite(layer)
    if resampling == "blur":
        return picture.convert("RGBa").reduce(4).filter(ImageFilter.GaussianBlur(1)).convert("RGBA")
    return picture.resize((120, 90), resampling)


def agg(ground, width, opacity, _):
    figure = Figure((120 / 72, 90 / 72), 72, facecolor=np.divide(ground, 255))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 120), ylim=(90, 0))
    axes.axis("off")
    for colour, line in LINES.items():
        axes.plot(line[::2], line[1::2], color=np.divide((*colour, opacity), 255), lw=width)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.array(canvas.buffer_rgba()))


@pytest.mark.parametrize("ground", [CLEAR, BLACK, WHITE], ids=["clear", "black", "white"])
@pytest.mark.parametrize(
    ("brush", "width", "opacity", "resampling"),
    [
        (agg, 1, 255, None),
        (agg, 7, 255, None),
        (agg, 7, 128, None),
        (supersampled, 2, 255, Image.Resampling.BOX),
        (supersampled, 9, 255, Image.Resampling.LANCZOS),
        (supersampled, 9, 128, Image.Resampling.NEAREST),
        (supersampled, 9, 255, "blur"),
    ],
)
def test_fringes_and_crossings_are_not_classes(ground, brush, width, opacity, resampling):
    picture = brush(ground, width, opacity, resampling)
    picture.putpixel((3, 3), (255, 255, 0, 255))
    legend = Legend.of([picture])
    result = legend.read(picture)
    assert len(legend.ids) == 4, legend.names()
    assert np.count_nonzero(result == result[3, 3]) == 1
    found = set()
    for line in LINES.values():
        large = Image.new("L", (480, 360))
        ImageDraw.Draw(large).line([4 * x for x in line], 255, 4 * width)
        clean = np.asarray(large.reduce(4)) > 127
        id = np.bincount(result[clean])[1:].argmax() + 1
        assert 0.6 < np.count_nonzero(result == id) / np.count_nonzero(clean) < 1.4
        found.add(id)
    assert len(found) == 3


def test_a_thin_soft_stroke_joins_its_colour_in_another_file():
    thin, thick = agg(WHITE, 1, 255, None), agg(WHITE, 7, 255, None)
    assert Legend.of([thin, thick]).colours() == {1: RED, 2: GREEN, 3: BLUE}


def test_a_jpeg_saved_again_as_a_png_is_refused(save):
    with Image.open(save(agg(WHITE, 7, 255, None).convert("RGB"), "a.jpg")) as jpeg:
        path = save(jpeg)
    with pytest.raises(ImageError, match="once a JPEG"):
        Legend.of([path])


def test_a_click_on_a_soft_stroke_survives():
    picture = agg(CLEAR, 7, 255, None)
    picture.putpixel((20, 25), (255, 255, 0, 255))
    assert np.argwhere(read(picture) == 1).tolist() == [[25, 20]]


def test_a_soft_grey_brush_is_one_id():
    picture = Image.new("L", (240, 180))
    ImageDraw.Draw(picture).line((20, 20, 200, 150), 200, 30)
    assert Legend.of([picture.resize((60, 45), Image.Resampling.LANCZOS)]).ids == (200,)


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (IDS, "a.jpg", "JPEG.*save them as a PNG"),
        (skimage.data.astronaut()[::4, ::4], "a.png", "photograph"),
        (skimage.data.camera()[::4, ::4], "a.png", "photograph"),
        (coloured((90, 90, 200, 255)), "a.png", "#5a5ac8 fills most"),
        (np.uint8(255) * (np.arange(100).reshape(10, 10) > 40), "a.png", "black or white"),
        (-IDS.astype(np.int32), "a.tif", "negative value -3"),
        (IDS / 2, "a.tif", "fraction"),
        (IDS * np.nan, "a.tif", "NaN"),
        (IDS.astype(np.int32) * 30000, "a.tif", "up to 65534"),
        (np.arange(300).reshape(15, 20), "a.tif", "299 classes"),
        ("text", "a.png", "not an image"),
    ],
)
def test_refusals_name_the_file_and_the_cause(save, content, name, cause):
    with pytest.raises(ImageError, match=f"{name}: .*{cause}"):
        Legend.of([save(content, name)])


def test_ids_and_colours_mix_only_if_the_names_tie_them(save):
    files = [save(IDS), save(coloured(), "b.png")]
    with pytest.raises(ImageError, match="b.png: it has colours, and .*a.png has ids"):
        Legend.of(files)
    legend = Legend.of(files, save("3 #f00 a\n2 #28b446 b\n1 #0000ff c", "n.txt"))
    assert np.array_equal(legend.read(files[1]), np.where(IDS, 4 - IDS, 0))
    with pytest.raises(ValueError, match="#ff0000, #28b446, #0000ff.*no order"):
        Legend.of(files[1:], ["a", "b", "c"])


@pytest.mark.parametrize(
    "text",
    [
        "blue sky\n4 wheeler\n=草\n",
        "\ufeffunlabelled\r\nblue sky\r\n4 wheeler\r\n=草\r\n\r\n",
        "3 =草\n1 blue sky\n2 4 wheeler",
        "0: background\n1: blue sky\n2: 4 wheeler\n3: =草",
        "1\tblue sky\n2\t4 wheeler\n3\t=草",
        'id;name;notes\n1;"blue sky";x\n2;4 wheeler;\n3;=草;\n;;',
        '"Class name","ID"\n"blue sky","1"\n"4 wheeler","2"\n"=草","3"',
        "#FF0000 blue sky\n#28b446,4 wheeler\n#0000ff: =草",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\n"
        "blue sky:255,0,0::\n4 wheeler:40,180,70::\n=草:0,0,255::",
    ],
)
def test_each_way_of_writing_names(save, text):
    marks = coloured(BLACK) if "#" in text else IDS
    names = Legend.of([marks], save(text, "n.txt")).names()
    assert names == {1: "blue sky", 2: "4 wheeler", 3: "=草"}


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("background\na\nb\nc", "utf-8", "number the lines"),
        ("1 a\n1 b", "utf-8", "both 'a' and 'b'"),
        ("1 a\nb\n3 c", "utf-8", "'b' is unlike the others"),
        ("id,name\n1,a\nx,b", "utf-8", "whole number"),
        ("id,name\n", "utf-8", "no names"),
        ("sky", "utf-16", "save it as UTF-8"),
    ],
)
def test_names_that_are_refused(save, text, encoding, cause):
    with pytest.raises(ValueError, match=f"n.txt: .*{cause}"):
        Legend.of([IDS], save(text, "n.txt", encoding=encoding))


def test_background_is_a_class_if_the_marks_need_every_line():
    assert Legend.of([IDS], ["background", "a", "b"]).names() == {1: "background", 2: "a", 3: "b"}


def test_categories_count_from_0(save):
    assert category_names(save("sky\nroad\nsky", "n.txt"), 4) == {0: "sky", 1: "road", 2: "sky"}
    with pytest.raises(ValueError, match="no category 4 .*from 0 to 3"):
        category_names({4: "sky"}, 4)


def test_a_mistyped_colour_in_the_names_is_refused(tmp_path):
    (tmp_path / "names.txt").write_text("#00c000 grass\n#ff0000 soil\n")
    painted = np.uint8([[0, 0, 0, 0], [0, 255, 0, 255], [255, 0, 0, 255]])[
        np.arange(64).reshape(8, 8) // 24
    ]
    with pytest.raises(ValueError, match="nothing is painted in #00c000, and #00ff00 has no name"):
        Legend.of([painted], tmp_path / "names.txt")
