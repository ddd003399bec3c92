"""Exports are read back, by pycocotools and by decoders written here, to the same pixels."""

import io
import json
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from skimage.measure import label

import dpyseg
from dpyseg.analysis.outlines import outlines
from dpyseg.analysis.runs import Runs
from dpyseg.api.cli.main import main
from dpyseg.api.export import results

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
RELEASED = Path(__file__).parent / "released/format-1"
FORMATS = {"coco": "a.json", "cvat": "a.zip", "label-studio": "a.json"}


def awkward():
    """Holes, an island in a hole, single pixels, thin lines, a chequerboard and no segment."""
    labels = np.zeros((130, 170), int)
    labels[5:40, 5:40], labels[10:35, 10:35], labels[20:25, 20:25] = 7, 300, 7
    labels[50, :], labels[:, 100], labels[-1, -1], labels[60:70, :8] = 3, 3, 65534, -1
    labels[80:88, 20:28] = 7 * (np.indices((8, 8)).sum(0) % 2)
    return labels


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, labels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(labels.astype(np.uint16)).save(path)


def make_folder(images, holds="segments", entry=(), **summary):
    for name, labels in images.items():
        save(f"out/labels/{name}.png", labels)
    entries = {name: {"input": f"in/{name}.jpg", **dict(entry)} for name in images}
    Path("out/summary.json").write_text(json.dumps({"holds": holds, "images": entries} | summary))


def read_coco(path="a.json", **only):
    """The labels of each file name, put together from the masks."""
    dataset, found = COCO(path), {}
    for number, image in dataset.imgs.items():
        labels = found[image["file_name"]] = np.full((image["height"], image["width"]), -1)
        for own in (own for own in dataset.imgToAnns[number] if only.items() <= own.items()):
            mask, encoded = dataset.annToMask(own) == 1, dataset.annToRLE(own)
            assert (labels[mask] == -1).all() and own["iscrowd"] == 0
            assert (own["area"], own["bbox"]) == (mask.sum(), coco.toBbox(encoded).tolist())
            labels[mask] = own["label"]
    return found


def read_cvat(path="a.zip"):
    """The names in the label map, and each image's class indices, found by their colours."""
    with zipfile.ZipFile(path) as archive:
        lines = [x.split(":") for x in archive.read("labelmap.txt").decode().splitlines()[1:]]
        indices = {
            tuple(map(int, colour.split(","))): n for n, (_, colour, _, _) in enumerate(lines)
        }
        assert len(indices) == len(lines) and indices[0, 0, 0] == 0
        found = {}
        for stem in archive.read("ImageSets/Segmentation/default.txt").decode().splitlines():
            image = Image.open(io.BytesIO(archive.read(f"SegmentationClass/{stem}.png")))
            rgb = np.asarray(image.convert("RGB")).reshape(-1, 3).tolist()
            found[stem] = np.reshape([indices[tuple(x)] for x in rgb], image.size[::-1])
            assert (image.mode == "P") == (len(lines) <= 256)
            assert image.mode == "RGB" or (np.asarray(image) == found[stem]).all()
    return [line[0] for line in lines], found


def read_brush(region):
    stream = io.StringIO("".join(f"{byte:08b}" for byte in region["value"]["rle"]))

    def take(bits):
        return int(stream.read(bits), 2)

    size, depth, widths, values = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)], []
    while len(values) < size:
        assert take(1) == 1
        length = take(widths[take(2)]) + 1
        values += [take(depth)] * length
    return np.reshape(values, (region["original_height"], region["original_width"], 4))[..., 3]


@pytest.mark.parametrize("polygons", [False, True])
def test_pycocotools_reads_back_every_pixel(polygons, monkeypatch):
    monkeypatch.setattr(results, "THREADED_PIXELS", 0)
    rng = np.random.default_rng(0)
    images = {"awkward": awkward(), "trip/empty": np.full((3, 4), -1), "one": np.zeros((1, 1), int)}
    images["large"] = np.pad(awkward(), ((900, 0), (900, 0)))
    for number in range(40):
        shares = rng.dirichlet([0.5, 2, 1])
        images[f"noise{number}"] = rng.choice([-1, 0, 9], rng.integers(1, 25, 2), p=shares)
    make_folder(images)
    assert main(["export", "out", "--out", "a.json", *["--polygons"] * polygons]) == 0
    np.testing.assert_equal(read_coco(), {f"{name}.jpg": x for name, x in images.items()})
    content = json.loads(Path("a.json").read_text())
    assert [(own["id"], own["name"]) for own in content["categories"]] == [(1, "segment")]
    for own in content["annotations"]:
        mask = images[content["images"][own["image_id"] - 1]["file_name"][:-4]] == own["label"]
        if polygons:
            assert len(own["segmentation"]) == label(mask, connectivity=1).max()
        else:
            expected = coco.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
            assert own["segmentation"]["counts"] == expected


def test_an_outline_has_only_its_corners_and_reaches_a_hole_at_the_narrowest_place():
    labels = np.zeros((12, 7), int)
    labels[1:3, 2:5] = 1
    (ring,), (hole,) = outlines(Runs.of(labels))
    assert hole.tolist() == [[5, 1], [5, 3], [2, 3], [2, 1]]
    sides = np.roll(ring, -1, 0) - ring
    assert np.abs(sides).sum() == 2 * (12 + 7) + 2 * (2 + 3) + 2 * 1
    assert (ring[:, 0] * sides[:, 1]).sum() == 12 * 7 - 2 * 3  # the hole is wound the other way


def test_categories_keep_their_names_and_ids():
    names = {"7": "tree", "3": "sky", "300": "sky", "9": "absent"}
    make_folder({"a": awkward()}, "categories", classes=names)
    dpyseg.export("out", "a.json")
    dataset = COCO("a.json")
    assert {number: own["name"] for number, own in dataset.cats.items()} == {
        1: "category 0",
        4: "sky",
        8: "tree",
        10: "absent",
        65535: "category 65534",
    }
    pairs = {own["label"]: own["category_id"] for own in dataset.anns.values()}
    assert pairs == {0: 1, 3: 4, 7: 8, 300: 4, 65534: 65535}


def test_cvat_gets_palette_pngs_and_a_label_map_that_it_can_parse():
    labels, names = awkward(), {"0": "background", "3": "#a:b", "7": "_a_b"}
    make_folder({"trip/Été 1": labels, "b": np.full((2, 2), 300)}, classes=names)
    with pytest.warns(UserWarning, match="cannot hold the name '#a:b'"):
        dpyseg.export("out", "a.zip", format="cvat")
    names, found = read_cvat()
    assert names == ["no segment", "background", "_a_b 2", "_a_b", "segment 300", "segment 65534"]
    expected = np.unique(labels, return_inverse=True)[1]
    np.testing.assert_equal(found, {"trip/Été 1": expected, "b": np.full((2, 2), 4)})
    with zipfile.ZipFile("a.zip") as archive:
        objects = Image.open(archive.open("SegmentationObject/trip/Été 1.png"))
        assert (np.asarray(objects) == expected).all()
        assert objects.getpalette()[3:15] == [128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]


@pytest.mark.parametrize("count", [255, 256, 2000])
def test_cvat_tells_any_number_of_segments_apart(count):
    make_folder({"a": np.arange(count)[None]})
    dpyseg.export("out", "a.zip", format="cvat")
    names, found = read_cvat()
    assert names[0] == "background" and found["a"].tolist() == [list(range(1, count + 1))]


def test_label_studio_gets_brush_masks_and_their_interface():
    labels = awkward()
    make_folder({"a b": labels, "c": labels[:1]}, classes={"7": 'a "tree" & <more>'})
    assert dpyseg.export("out", "a.json", "label-studio") == [Path("a.json"), Path("a.xml")]
    first, _ = json.loads(Path("a.json").read_text())
    assert first["data"] == {"image": "/data/local-files/?d=a%20b.jpg"}
    regions = first["predictions"][0]["result"]
    for region, id_ in zip(regions, [0, 3, 7, 300, 65534], strict=True):
        assert (read_brush(region) == 255 * (labels == id_)).all()
    declared = [own.get("value") for own in ElementTree.parse("a.xml").iter("Label")]
    assert declared == ["segment", 'a "tree" & <more>']
    assert [own["value"]["brushlabels"] for own in regions[1:3]] == [[x] for x in declared]
    dpyseg.export("out", "a.json", "label-studio", image_root="s3://bucket")
    assert json.loads(Path("a.json").read_text())[0]["data"]["image"] == "s3://bucket/a b.jpg"


@pytest.mark.parametrize("folder", ["segmented", "discovered", "labelled"])
def test_released_folders_export(folder):
    shutil.copytree(RELEASED / folder, "out")
    before = sorted(Path("out").rglob("*"))
    dpyseg.export("out", "a.json")
    expected = {path.name: np.asarray(Image.open(path)) for path in Path("out/labels").iterdir()}
    np.testing.assert_equal(read_coco(), expected)
    assert sorted(Path("out").rglob("*")) == before


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "LA", "RGBA"])
def test_labels_export_as_an_editor_has_saved_them(mode):
    make_folder({"a": np.zeros((1, 3), int)})
    image, expected = Image.fromarray(np.uint8([[0, 5, 200]])).convert(mode), [0, 5, 200]
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(np.uint8([[255, 255, 0]])))
        expected[2] = -1
    image.save("out/labels/a.png")
    dpyseg.export("out", "a.json")
    assert read_coco()["a.jpg"].tolist() == [expected]


def test_a_painted_colour_is_a_new_segment_but_no_category():
    for holds in ("categories", "segments"):
        make_folder({"a": np.zeros((1, 3), int)}, holds)
        Image.fromarray(np.uint8([[[2, 2, 2], [255, 0, 0], [2, 2, 2]]])).save("out/labels/a.png")
        assert main(["export", "out", "--out", "a.json"]) == (holds == "categories")
    assert read_coco()["a.jpg"].tolist() == [[2, 3, 2]]


def test_levels_export_alone_or_together():
    fine = np.arange(8).reshape(1, 8)
    levels = {0.2: fine // 4, 0.7: fine // 2, 3: fine}
    make_folder({"a": levels[0.7]}, entry={"detail": 0.7, "levels/0.2": "", "levels/3": ""})
    for detail in (0.2, 3):
        save(f"out/levels/{detail}/a.png", levels[detail])
    assert main(["export", "out", "--out", "a.json", "--levels", "3"]) == 0
    assert (read_coco()["a.jpg"] == fine).all()
    assert main(["export", "out", "--out", "a.json", "--levels", "all"]) == 0
    assert len(dpyseg.export("out", "a.zip", "cvat", levels="all")) == 3
    for detail, labels in levels.items():
        assert (read_coco(detail=detail)["a.jpg"] == labels).all()
        assert (read_cvat(f"a-{detail}.zip")[1]["a"] == labels + 1).all()
    assert COCO("a.json").cats[1]["name"] == "segment at detail 0.2"


def test_images_of_one_name_stay_apart_and_those_without_labels_are_named():
    make_folder({name: np.zeros((1, 1), int) for name in ("a", "a.jpg", "mine")})
    entries = {
        "a": {"input": "x/a.jpg", "source": "/in/x/a.jpg"},
        "a.jpg": {"input": "y/a.jpg", "source": "/in/y/a.jpg"},
        "bad": {"input": "bad.jpg", "error": "truncated"},
    }
    Path("out/summary.json").write_text(json.dumps({"holds": "segments", "images": entries}))
    with pytest.warns(UserWarning, match="is left out") as caught:
        dpyseg.export("out", "a.json")
    assert [str(each.message).split()[0] for each in caught] == ["bad", "mine"]
    assert list(read_coco()) == ["x/a.jpg", "y/a.jpg"]


@pytest.mark.parametrize(("format", "out"), FORMATS.items())
def test_only_an_unchanged_export_is_replaced_and_only_by_a_whole_one(format, out, capsys):
    command = ["export", "out", "--format", format, "--out", out]
    make_folder({"a": awkward(), "b": awkward()})
    assert main(command) == 0
    first = Path(out).read_bytes()
    Path("out/labels/b.png").write_bytes(b"damaged")
    assert main(command) == 1 and "b.png: not an image" in capsys.readouterr().err
    assert Path(out).read_bytes() == first and not list(Path().glob(".*"))
    save("out/labels/b.png", awkward().T)
    assert main(command) == 0 and Path(out).read_bytes() != first
    Path(out).write_bytes(edited := first.replace(b"segment", b"segmend", 1))
    assert main(command) == 1 and "has been changed" in capsys.readouterr().err
    assert Path(out).read_bytes() == edited


@pytest.mark.parametrize(
    ("arguments", "summary", "message"),
    [
        ("nowhere --out a.json", {}, "no such folder"),
        ("out/labels --out a.json", {}, "has no summary.json"),
        ("out --out out/summary.json", {}, "not written by dpyseg, or"),
        ("out --out a.json --format cvat", {}, "written to a .zip file"),
        ("out --out a.zip --format cvat --polygons", {}, "only coco and geojson have polygons"),
        ("out --out a.json --levels 2", {}, "a has no level 2"),
        ("out --out a.json --levels all", {"holds": "categories"}, "no levels"),
        ("out --out a.json", {"holds": "study"}, "holds a study"),
        ("out --out a.json", {"classes": {"sky": 3}}, "must be such as"),
    ],
)
def test_a_bad_request_gets_its_cause_and_writes_nothing(arguments, summary, message, capsys):
    make_folder({"a": np.zeros((1, 1), int)}, **summary)
    assert main(["export", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["out"]
