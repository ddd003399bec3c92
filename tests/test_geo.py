"""rasterio finds labels and polygons where their image is, and many ids survive every file."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from planted import landscape
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer
from rasterio.warp import transform

import dpyseg
from dpyseg.analysis.evaluation import files_by_name, score_files
from dpyseg.api.cli.main import main
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.folder import open_folder
from dpyseg.api.files.image_results import ImageResult
from dpyseg.models import HPY
from dpyseg.preprocessing import Colour, Watershed, read_image

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
UTM = {"crs": "EPSG:32622", "transform": Affine(30, 0, 619395, 0, -30, -410205)}
GCPS = [GroundControlPoint(y, x, 5e5 + 9 * x + y, 4e6 - 9 * y) for y in (0, 24) for x in (0, 40)]
TERMS = np.eye(20)
RPCS = RPC(
    **{"height_off": 0, "lat_off": 40, "long_off": 10, "line_off": 12, "samp_off": 20},
    **{"height_scale": 9, "lat_scale": 0.1, "long_scale": 0.1, "line_scale": 12, "samp_scale": 20},
    **{"line_num_coeff": list(-TERMS[2]), "samp_num_coeff": list(TERMS[1] + TERMS[4] / 50)},
    **{"line_den_coeff": list(TERMS[0]), "samp_den_coeff": list(TERMS[0])},
)
PLACES = {
    "north up": UTM,
    "point": UTM | {"tags": {"AREA_OR_POINT": "Point"}},
    "rotated": UTM | {"transform": UTM["transform"] @ Affine.rotation(25)},
    "south up": {"crs": "EPSG:4326", "transform": Affine(0.5, 0, 10, 0, 0.5, 20)},
    "millimetres": UTM | {"transform": Affine(0.002, 0, 6e5, 0, -0.002, 4e6)},
    "bent": {"crs": "EPSG:3413", "transform": Affine(25e3, 0, 1e5, 0, -25e3, -1e5)},
    "antimeridian": {"crs": "EPSG:3031", "transform": Affine(1e3, 0, -26e3, 0, -1e3, -1e6)},
    "control points": {"crs": "EPSG:32633", "gcps": GCPS, "tags": {"AREA_OR_POINT": "Point"}},
    "rpcs": {"rpcs": RPCS},
}


def awkward():
    """A hole with an island, holes that touch at corners, thin lines and no segment."""
    labels = np.zeros((24, 40), int)
    labels[2:12, 2:12], labels[4:10, 4:10], labels[6:8, 6:8] = 7, 300, 7
    labels[14, :], labels[-1, -1], labels[16:20, :3] = 3, 65534, -1
    labels[3:9, 24:30] = 7 * (np.indices((6, 6)).sum(0) % 2)
    return labels


LABELS = awkward()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, values=LABELS % 251, tags=(), driver="GTiff", **place):
    Path(path).parent.mkdir(exist_ok=True)
    bands = np.atleast_3d(values).transpose(2, 0, 1).astype(np.uint8)
    with rasterio.open(path, "w", driver, *bands.shape[::-1], dtype="uint8", **place) as file:
        file.update_tags(**dict(tags))
        file.write(bands)
    return Path(path)


def store(*sources, labels=LABELS, holds="segments", classes=(), **parts):
    """Keep `out` as a command would, without fitting. Returns what was written, and said."""
    images, said = {Path(str(source)).stem: source for source in sources}, []
    with open_folder(Path("out"), holds, said.append) as folder:
        folder.check_free(images, ["labels", *parts])
        folder.name_classes(dict(classes))
        for name in (wanted := folder.plan(images, "key", lambda name: "digest")):
            record = {"key": "key", "digest": "digest"}
            result = ImageResult.of(name, {"labels": labels, **parts}, record, images[name])
            folder.store(name, result)
    return wanted, said


def read(path):
    with rasterio.open(path) as file:
        return file.read(1, masked=True).astype(int).filled(-1)


def place_in(path):
    with rasterio.open(path) as file:
        points = [(point.row, point.col, point.x, point.y) for point in file.gcps[0]]
        meaning = None if points else file.tags().get("AREA_OR_POINT", "Area")
        return file.shape, file.crs, file.transform, points, file.gcps[1], file.rpcs, meaning


def exported(**options):
    dpyseg.export("out", "a.geojson", **options)
    return json.loads(Path("a.geojson").read_bytes())["features"]


def drawn(features, like):
    """The ids on an image's own grid, from lines that are straight in degrees."""
    with rasterio.open(like) as file:
        shape, grid, (gcps, gcp_crs), rpcs = file.shape, file.transform, file.gcps, file.rpcs
        crs = file.crs or gcp_crs or "EPSG:4326"

    def in_pixels(ring):
        fine = np.linspace(ring[:-1], ring[1:], 4, axis=1).reshape(-1, 2)
        x, y = np.array(transform("EPSG:4326", crs, *fine.T))
        if not (gcps or rpcs):
            return np.transpose(~grid @ (x, y)).tolist()
        with GCPTransformer(gcps) if gcps else RPCTransformer(rpcs) as model:
            return np.transpose(model.rowcol(x, y, op=float)[::-1]).tolist()

    shapes = [
        ({"type": "Polygon", "coordinates": [*map(in_pixels, rings)]}, own["properties"]["id"])
        for own in features
        for rings in own["geometry"]["coordinates"]
    ]
    return rasterize(shapes, shape, fill=-1, dtype="int32")


@pytest.mark.parametrize("place", PLACES.values(), ids=list(PLACES))
def test_labels_and_polygons_lie_where_the_image_does(place):
    store(image := write("a.tif", **place))
    assert place_in("out/labels/a.tif") == place_in(image)
    assert (read("out/labels/a.tif") == LABELS).all()
    assert (drawn(features := exported(), image) == LABELS).all()
    sizes = [(own["properties"]["id"], own["properties"]["pixels"]) for own in features]
    assert sizes == [(id_, (id_ == LABELS).sum()) for id_ in (0, 3, 7, 300, 65534)]
    if "transform" in place:
        area = (36 - 4) * abs(place["transform"].determinant)
        assert features[3]["properties"]["area"] == pytest.approx(area, rel=1e-5)
    for rings in (rings for own in features for rings in own["geometry"]["coordinates"]):
        for number, ring in enumerate(rings):
            assert ring[0] == ring[-1] and len({*map(tuple, ring)}) == len(ring) - 1
            assert np.abs(ring).max() <= 180 and np.ptp(ring, 0)[0] < 180
            x, y = np.subtract(ring, ring[0]).T
            assert (x[:-1] @ y[1:] > x[1:] @ y[:-1]) == (number == 0)


def test_neighbours_have_the_same_vertices_along_their_border():
    labels = np.zeros((24, 40), int)
    labels[10:, :13], labels[10:, 13:] = 1, 2
    store(write("a.tif", **UTM), labels=labels)
    top, left, right = ({*map(tuple, x["geometry"]["coordinates"][0][0])} for x in exported())
    assert len(top & left & right) == 1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_an_orientation_tag_moves_nothing(orientation):
    tags = [(274, "H", 1, orientation), (33550, "d", 3, (1, 1, 0))]
    tags += [(33922, "d", 6, (0, 0, 0, 10, 50, 0))]
    tags += [(34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 2, 2048, 0, 1, 4326))]
    tifffile.imwrite(image := Path("a.tif"), stored := np.uint8(LABELS % 251), extratags=tags)
    store(image, labels=read_image(image)[..., 0])
    assert (read("out/labels/a.tif") == stored).all()
    assert (drawn(exported(), image) == stored).all()
    stored[0, :5] = 99
    with rasterio.open("out/labels/a.tif", "r+") as file:
        file.write(stored, 1)
    assert (drawn(exported(), image) == stored).all()


def test_a_stack_takes_its_finest_grid_and_refuses_files_from_elsewhere():
    coarse = UTM | {"transform": UTM["transform"] @ Affine.scale(2)}
    write("s/B1.tif", LABELS[::2, ::2], **coarse)
    write("s/B2.jp2", driver="JP2OpenJPEG", **UTM)
    store(dpyseg.Bands("s"))
    assert place_in("out/labels/s.tif")[:3] == place_in("s/B2.jp2")[:3]
    shifted = UTM | {"transform": UTM["transform"] @ Affine.translation(1, 0)}
    for place, cause in ((shifted, "places"), (UTM | {"crs": "EPSG:32623"}, "coordinate systems")):
        write("s/B3.tif", **place)
        wanted, (message,) = store(dpyseg.Bands("s"))
        assert not wanted and "B2.jp2 and B3.tif" in message and f"different {cause}" in message
    assert store(dpyseg.Bands("s", use="B1,B2")) == ([], [])


def test_without_rasterio_there_are_pngs_and_a_later_run_adds_geotiffs(monkeypatch):
    images = write("a.tif", **UTM), write("b.tif", **UTM), write("plain.tif")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", None)
        wanted, (message,) = store(*images)
        assert len(wanted) == 3 and "[geo]" in message and not [*Path("out").rglob("*.tif")]
        with pytest.raises(ValueError, match=r"needs rasterio.*\[geo\]"):
            exported()
    assert store(*images) == (["a", "b"], [])
    with pytest.raises(ValueError, match="plain.tif: its labels have no georeferencing"):
        exported()
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert store(*images) == ([], []) and Path("out/labels/a.tif").exists()


def test_a_geotiff_is_kept_as_the_other_files_of_a_folder_are():
    image, labels = write("a.tif", **UTM), Path("out/labels/a.tif")
    labels.parent.mkdir(parents=True)
    labels.write_text("mine")
    with pytest.raises(ValueError, match="a.tif was not written by dpyseg"):
        store(image)
    labels.unlink()
    maps = {"levels/3": LABELS, "uncertainty": np.uint8(LABELS > 5)}
    assert store(image, **maps) == (["a"], []) and store(image, **maps) == ([], [])
    assert (read("out/uncertainty/a.tif") == np.where(LABELS < 0, -1, LABELS > 5)).all()
    assert (drawn(exported(levels=3), image) == LABELS).all()
    labels.unlink()
    assert store(image) == (["a"], []) and [*Path("out").rglob("*.tif")] == [labels]
    assert files_by_name(labels.parent, (".png", ".tif")) == {"a": labels.with_suffix(".png")}
    shutil.copytree(labels.parent, "copy/labels")
    assert list(find_images(["."])) == [image]
    with rasterio.open(labels, "r+") as file:
        file.write(np.ones(LABELS.shape, np.uint16), 1)
    assert store(image) == ([], [f"{labels} has been changed, and is kept"])


def test_a_world_file_places_an_image_and_moves_it():
    image = write("a.tif")
    for left in (100, 200):
        Path("a.tfw").write_text(f"2\n0\n0\n-2\n{left + 1}\n9\n")
        store(image)
        assert place_in("out/labels/a.tif")[2] == Affine(2, 0, left, 0, -2, 10)
    with pytest.raises(ValueError, match="a.tif: it names no coordinate system"):
        exported()


def test_classes_are_exported_as_corrected_from_images_in_different_systems():
    images, name = [write("a.tif", **UTM), write("b.tif", **PLACES["south up"])], '"Ré\n\\ =1'
    store(*images, holds="categories", classes={3: name, 7: name})
    Image.fromarray(np.uint16(LABELS[::-1])).save("out/labels/b.png")
    assert main(["export", "out", "--out", "a.geojson"]) == 0
    features = exported()
    for image, labels in zip(images, (LABELS, LABELS[::-1]), strict=True):
        own = [x for x in features if x["properties"]["image"] == image.name]
        assert [x["properties"]["name"] for x in own[:3]] == ["category 0", name, "category 300"]
        assert (drawn(own, image) == np.where(labels == 7, 3, labels)).all()
    with rasterio.open("out/labels/b.tif", "r+") as file:
        file.write(np.ones(LABELS.shape, np.uint16), 1)
    with pytest.raises(ValueError, match="have both been changed"):
        exported()


@pytest.mark.parametrize("most", [65535, 65536 + 7, 2**24 - 1])
def test_ids_beyond_16_bits_survive(most):
    labels = np.where(LABELS == 300, most, LABELS).astype(np.int32)
    store(image := write("a.tif", **UTM), labels=labels)
    assert (read("out/labels/a.tif") == labels).all()
    assert (drawn(exported(), image) == labels).all()
    dpyseg.export("out", "a.json")
    annotations = json.loads(Path("a.json").read_bytes())["annotations"]
    assert [own["label"] for own in annotations] == [0, 3, 7, 65534, most]
    scores, scored = score_files(Path("out/labels/a.png"), Path("out/labels/a.tif"))
    assert scores["a"][0].covering == 1 and scored == (labels >= 0).mean()


def test_save_geotiff():
    image = write("a.tif", **PLACES["rotated"])
    dpyseg.save_geotiff("b.tif", LABELS, like="a.tif")
    assert place_in("b.tif") == place_in(image) and (read("b.tif") == LABELS).all()
    with rasterio.open("b.tif") as file:
        assert file.profile["tiled"] and file.compression and file.nodata == 65535
    for path, labels, like, cause in [
        ("b.tif", LABELS.T, image, "a.tif: the labels have the shape"),
        ("b.tif", LABELS, write("plain.tif"), "plain.tif: it has no georeferencing"),
        ("b.tif", LABELS, "lost.tif", "lost.tif: No such file"),
        ("a.tif", LABELS, image, "the image itself"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dpyseg.save_geotiff(path, labels, like)


@pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
def test_the_commands_write_geotiffs():
    photo, truth = landscape(1)
    image, methods = write("a.tif", photo, **UTM), {"superpixels": Watershed(20)}
    methods["features"] = [Colour(4)]
    model = HPY(truncation=3, category_truncation=3)
    dpyseg.discover([image], model=model, out="found", batches=1, **methods)
    dpyseg.teach([image], {0: truth + 1}, out="taught", **methods)
    assert main(["label", "taught/model.npz", "a.tif", "--out", "labelled"]) == 0
    for folder in ("found", "taught", "labelled"):
        assert place_in(f"{folder}/labels/a.tif") == place_in(image)
        assert (read(f"{folder}/labels/a.tif") == Image.open(f"{folder}/labels/a.png")).all()
