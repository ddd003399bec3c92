"""Large scenes: their tiles, how those are joined, and how a killed run resumes."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from skimage.measure import label

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.api import presets
from dpyseg.api.cli.main import main
from dpyseg.api.tiling.grid import Grid, needs_tiles
from dpyseg.api.tiling.joining import joined
from dpyseg.api.tiling.tile import Tile, TileFitter
from dpyseg.preprocessing import StepWatershed
from dpyseg.preprocessing.images.windows import open_scene

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
BANDS = dpyseg.PRESETS["bands"]
FEW_LAYERS = replace(BANDS.model, truncation=4)
SMALL = BANDS.changed(model=FEW_LAYERS, tiled_above=2000, tile=64, superpixels=StepWatershed(60))
ROWS, COLUMNS = np.mgrid[:50, :150]
TRUTH = np.where(np.hypot(ROWS - 34, COLUMNS - 52) < 10, 2, ROWS < 10 + COLUMNS / 6)
SCENE = (40 * np.eye(3, 5)[TRUTH] + np.random.default_rng(0).normal(size=(50, 150, 5))).astype("f4")


def tiles_of(grid, labels_of):
    """Tiles with given labels, whose contours are random lines, as superpixels' are."""
    rng, tiles = np.random.default_rng(0), []
    for number, window in enumerate(grid.windows):
        labels = label(labels_of(number, window) + 1, connectivity=1) - 1
        contours = rng.integers(1, 200, labels.shape, np.uint8) * (rng.random(labels.shape) < 0.3)
        tiles.append(Tile(labels, contours, np.zeros(labels.max() + 1, int)))
    return tiles


def fields(shape, count, seed):
    centres = np.random.default_rng(seed).uniform(0, shape, (count, 2))
    return np.linalg.norm(
        np.moveaxis(np.indices(shape), 0, -1)[:, :, None] - centres, axis=3
    ).argmin(2)


@pytest.mark.parametrize("side", [1025, 1500, 1761, 5000])
def test_tiles_are_alike_and_cover_about_as_much_at_any_size(side):
    grid = Grid.of((side, side), BANDS)
    lengths = [rows.stop - rows.start for rows in grid.rows]
    assert max(lengths) - min(lengths) <= 1 and max(lengths) <= BANDS.tile
    assert 1.35 < (sum(lengths) / side) ** 2 < 1.5
    say = np.zeros((side, 1))
    for rows in grid.rows:
        say[rows] += grid.weights((rows, slice(0, side)))[:, :1]
    assert np.allclose(say, 1)


def test_the_working_size_decides():
    photo = dpyseg.PRESETS["photo"]
    assert not needs_tiles((1024, 1024), BANDS) and needs_tiles((1024, 1025), BANDS)
    assert not needs_tiles((9000, 9000), photo)
    assert Grid.of((8000, 8000), photo.changed(working_size=2000**2)).zoom == 4


def test_tiles_that_agree_give_back_their_scene(monkeypatch):
    monkeypatch.setattr("dpyseg.preprocessing.images.stores.VALUES_AT_ONCE", 5000)  # many strips
    truth = fields((150, 170), 25, 0)
    truth[20:24, 10:160], truth[70:73, 56:59], truth[90:, 100:] = 30, 31, -1
    truth = label(truth + 1, connectivity=1) - 1
    grid = Grid.of(truth.shape, SMALL)
    tiles = tiles_of(grid, lambda _, window: truth[window])
    labels = joined(grid, tiles, 0)[0]
    assert agreement(labels, truth).vi == 0 and ((labels < 0) == (truth < 0)).all()
    areas = np.bincount(labels[labels >= 0])
    assert (np.diff(areas) <= 0).all() and areas.min() <= 9
    coarser = joined(grid, tiles, 600)[0]
    assert 600 <= np.bincount(coarser[coarser >= 0]).min() < 1000


def test_a_tile_that_sees_no_borders_does_not_merge_its_neighbours_segments():
    truth = np.indices((120, 310))[0] // 40
    grid = Grid.of(truth.shape, SMALL.changed(tile=128))
    labels = joined(grid, tiles_of(grid, lambda n, window: truth[window] * (n != 1)), 0)[0]
    assert len(grid.windows) == 3 and np.diff(labels[::40, [0, -1]], axis=0).all()
    assert labels.max() < 5  # and it is no segment of its own


def test_tiles_that_never_agree_leave_no_straight_cut():
    grid = Grid.of((336, 336), SMALL.changed(tile=128))
    tiles = tiles_of(grid, lambda number, _: fields((128, 128), 14, number))
    labels = joined(grid, tiles, 0)[0]
    assert label(labels + 1, connectivity=1).max() == labels.max() + 1 > 40
    for lines in (labels, labels.T):
        rates = (lines[1:] != lines[:-1]).mean(1)
        assert rates.max() < 0.25  # a straight cut has over 0.5


@pytest.fixture(scope="module")
def result():
    return dpyseg.segment(SCENE, preset=SMALL)


def test_a_tiled_scene_has_labels_a_table_maps_and_a_selection(result):
    assert repr(result) == "TiledSegmentation(3 segments, 3 tiles)"
    assert agreement(result.labels, TRUTH).covering > 0.97
    table = result.table()
    assert table["1"].tolist() == pytest.approx(
        [SCENE[result.labels == n, 0].mean() for n in range(3)], abs=1e-3
    )
    assert table["certainty"].between(0.8, 1).all() and result.uncertainty.max() < 0.3
    assert result.boundary_probability[np.diff(TRUTH, axis=0, prepend=1) != 0].mean() > 0.8
    chosen = result.select([(45, 140)], box=(38, 110, 50, 150))
    assert chosen.window[1].start > 0 and chosen.mask.sum() == chosen.mask[38:, 110:].sum() > 200
    for name in ("sample", "levels", "fit"):
        with pytest.raises(AttributeError, match=f"{name} needs a single fit.*working_size"):
            getattr(result, name)


def test_masks_markers_and_shrinking():
    mask, markers = (COLUMNS < 90).repeat(2, 0).repeat(2, 1), np.zeros((100, 300), int)
    markers[4, 4], markers[68, 104], markers[4, 170] = 7, 3, 7
    settings = {"mask": mask, "markers": markers, "preset": SMALL, "working_size": 7500}
    scene = SCENE.repeat(2, 0).repeat(2, 1)
    found = dpyseg.segment(scene, **settings)
    assert len(found.tiles) == 3 and ((found.labels >= 0) == mask).all() and found.count == 3
    assert (found.labels[::2, ::2] == np.array([8, 7, 3])[TRUTH])[:, :90].mean() > 0.97
    with pytest.raises(ValueError, match="exhaustive needs a single fit"):
        dpyseg.segment(scene, exhaustive=True, **settings)


def test_a_task_holds_no_more_than_its_window(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    Image.fromarray(values).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", values)
    for source, mask in (
        (values, None),
        *((x, m) for x in tmp_path.iterdir() for m in (None, values[..., 0] >= 0)),
    ):
        sent = pickle.dumps(open_scene(source, mask).kept().reader(slice(50, 100), slice(0, 50)))
        assert len(sent) < 20_000 and b"decode_file" not in sent
        assert (pickle.loads(sent)().rgb == values[50:100, :50]).all()


def test_too_many_pixels_are_refused_at_once():
    with pytest.raises(dpyseg.ImageError, match="over the limit of 170 megapixels"):
        dpyseg.segment(np.broadcast_to(np.uint8(0), (14_000, 14_000, 5)))


@pytest.fixture
def fits(monkeypatch):
    """The tiles that are fitted. The third fails."""
    fitted, fit = [], TileFitter.__call__

    def faulty(self, task):
        fitted.append(task)
        if len(fitted) == 3:
            raise MemoryError
        return fit(self, task)

    monkeypatch.setattr(TileFitter, "__call__", faulty)
    return fitted


def test_a_cache_resumes_only_the_same_work(result, fits, tmp_path):
    with pytest.raises(dpyseg.ImageError, match="tile at row 0 and column 92: there is not enough"):
        dpyseg.segment(SCENE, preset=SMALL, cache=tmp_path)
    next(tmp_path.rglob("0.npz")).write_bytes(b"")
    resumed = dpyseg.segment(SCENE, preset=SMALL, cache=tmp_path, jobs=2)
    assert (resumed.labels == result.labels).all() and resumed.elbo == result.elbo
    assert dpyseg.segment(SCENE, preset=SMALL, cache=tmp_path, smallest=400).count == 2
    for change in ({"seed": 1}, {"mask": ROWS > 0}, {"detail": 2}, {"image": SCENE[::-1]}):
        fits[:] = [None, None]
        with pytest.raises(dpyseg.ImageError, match="tile at row 0 and column 0"):
            dpyseg.segment(**{"image": SCENE, "preset": SMALL, "cache": tmp_path} | change)


def test_the_command_resumes_and_tidies_up(result, fits, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(presets, "PRESETS", {**presets.PRESETS, "bands": SMALL})
    (images := tmp_path / "in").mkdir()
    for name, values in (("large", SCENE), ("small", SCENE[:30, :30])):
        tifffile.imwrite(images / f"{name}.tif", values, metadata={"axes": "YXC"})
    out = tmp_path / "out"
    command = ["segment", str(images), "--out", str(out), "--jobs", "1"]
    assert main([*command, "--levels", "2"]) == 1 and not fits
    assert "large.tif: --levels needs a single fit" in capsys.readouterr().err
    command += ["--table", "--uncertainty"]
    assert main(command) == 1 and (out / "tables/small.csv").exists()
    assert "large.tif: the tile at row 0 and column 92: there is" in capsys.readouterr().err
    assert main(command) == 0 and len(fits) == 4 and not (out / "cache").exists()
    assert (np.array(Image.open(out / "labels/large.png")) == result.labels).all()
    entry = json.loads((out / "summary.json").read_text())["images"]["large"]
    assert (entry["tiles"], entry["segments"], entry["elbo"]) == (3, 3, round(result.elbo, 1))
    assert len(pd.read_csv(out / entry["table"])) == 3 and (out / entry["uncertainty"]).exists()
