"""Nested levels of detail, the table of segments, and the files that `segment` makes of them."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from planted import painted
from skimage.measure import label, regionprops_table

import dpyseg
from dpyseg.analysis.segment_table import segment_table
from dpyseg.analysis.spreadsheets import as_csv
from dpyseg.api.cli import commands
from dpyseg.api.cli.main import main
from dpyseg.inference.nested_levels import nested_levels
from dpyseg.models import DPY, KnownLabels
from dpyseg.preprocessing import Data, Graph, Scene, Watershed

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")


def levels_of(result, details):
    return nested_levels(result.fit, result.assignments, result.labels, result.rgb, details)


def nests(fine, coarse):
    return len(np.unique((fine + 1) * 2**16 + coarse)) == len(np.unique(fine))


@pytest.fixture(scope="module")
def stripes():
    """Four stripes of one colour, whose borders are faint, strong and of middling strength."""
    truth = np.arange(16).reshape(1, 16).repeat(6, 0) // 4
    (scene,) = painted(0 * truth)
    first, second = truth.ravel()[scene.graph.edges.T]
    contours = np.where(first == second, 0.02, np.array([0.2, 0.95, 0.45, 0])[first])
    return truth, Data([replace(scene, graph=replace(scene.graph, contours=contours))])


def test_each_level_has_the_borders_that_the_model_finds_at_its_detail(stripes):
    truth, data = stripes
    result, details = dpyseg.Segmentation(dpyseg.fit(DPY(), data)), [30, 0.01, 0.7]
    levels = levels_of(result, details)
    for level, expected in zip(levels, [truth, truth // 2, truth.clip(1)], strict=True):
        assert nests(level, expected) and nests(expected, level)
    assert (levels[2] == result.labels).all()


def test_marked_ids_stay_whole_and_apart(stripes):
    truth, data = stripes
    fit = dpyseg.fit(DPY(label_terms=[KnownLabels({0: 0, 9: 1, 15: 0})]), data, steps=3)
    labels = np.array([40, 40, 7, 40])[truth]
    coarse, own, fine = nested_levels(fit, labels.ravel(), labels, None, [0.01, 0.7, 30])
    assert (own == labels).all() and (coarse == (labels == 7)).all()
    assert nests(fine, truth) and nests(truth, fine)


@pytest.fixture(scope="module")
def enlarged(photo):
    """A result whose input is larger than the working size, under a mask with a thin gap."""
    rgb, mask = np.array(Image.fromarray(photo).resize((750, 500))), np.ones((500, 750), bool)
    mask[:20], mask[200:260, 300:420], mask[:, 601], mask[5, 5] = False, False, False, True
    return dpyseg.segment(rgb, mask=mask, superpixels=Watershed(200)), mask


def test_levels_nest_in_every_pixel_of_a_large_masked_image(enlarged):
    result, mask = enlarged
    levels = levels_of(result, np.float32([0.05, 0.2, 0.7, 3, 10]))
    assert (levels[2] == result.labels).all() and ((levels >= 0) == mask).all()
    assert all(map(nests, levels[1:], levels[:-1], strict=True))
    counts = levels.max((1, 2)) + 1
    assert counts[0] < counts[2] < counts[3] < counts[4]
    assert [len(np.unique(level[mask])) for level in levels] == counts.tolist()
    pieces = label(levels[4, 20:, :601], background=-1, connectivity=1)
    assert np.bincount(pieces.ravel()).min() > 30  # enlarging has left no crumbs


def test_levels_that_cannot_be_made_are_refused(enlarged):
    result = enlarged[0]
    for details in ([], [0], [np.nan], ["3"]):
        with pytest.raises(ValueError, match="level"):
            levels_of(result, details)
    raw = replace(result, fit=replace(result.fit, declared=DPY(detail=None)))
    with pytest.raises(ValueError, match="a model that has a detail"):
        levels_of(raw, [1])


def test_the_table_measures_as_scikit_image_does(enlarged):
    result, mask = enlarged
    own = result.assignments
    table = segment_table(result.fit.data[0], own, result.labels, result.rgb, own[None])
    measures = "label", "area", "bbox", "centroid", "intensity_mean"
    expected = pd.DataFrame(regionprops_table(result.labels + 1, result.rgb, measures))
    table = table.eval("label = id + 1\nbottom = top + height\nright = left + width")
    columns = "label area top left bottom right centre_y centre_x red green blue"
    np.testing.assert_allclose(table[columns.split()], expected)
    np.testing.assert_allclose(table["share"], table["area"] / mask.sum())


def test_certainty_is_the_mean_overlap_with_the_best_match_in_a_draw():
    scene = Scene(Graph.from_superpixels(np.array([[0, 1, 1, 1, 2]])), {"colour": np.ones((3, 1))})
    own, draws = np.array([300, 300, 5]), np.array([[0, 0, 1], [0, 1, 1]])
    table = segment_table(scene, own, scene.paint(own), None, draws, {300: "sky"})
    assert table["id"].tolist() == [5, 300] and table["name"].fillna("").tolist() == ["", "sky"]
    assert table["certainty"].tolist() == pytest.approx([(1 + 1 / 4) / 2, (1 + 3 / 5) / 2])
    assert table["red"].isna().all()


def test_no_text_in_a_csv_is_a_formula():
    table = pd.DataFrame({"=a": ["=1+1", "sky"], "b": pd.Categorical(["@x", None]), "c": [-1, 2]})
    assert as_csv(table, for_sealing=True) == b"'=a,b,c,checksum\r\n'=1+1,'@x,-1,\r\nsky,,2,\r\n"
    assert table.iloc[0, 0] == "=1+1"


def test_the_command_keeps_tables_and_levels_as_it_keeps_labels(
    photo, tmp_path, monkeypatch, capsys
):
    def run(*options):
        return main(["segment", "a.png", "--out", "out", *options])

    def files():
        return {path.as_posix()[4:] for path in Path("out").glob("*/**/*.*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    Image.fromarray(photo).save("a.png")
    result, calls = dpyseg.segment(photo, superpixels=Watershed(100)), []
    monkeypatch.setattr(commands, "segment", lambda *_, **__: calls.append(1) or result)
    assert run("--levels", "-1") == 1 and not calls
    for _ in range(2):
        assert run("--table", "--levels", "3", "0.2") == 0 and len(calls) == 1
    for detail, level in zip(("0.2", "3"), levels_of(result, [0.2, 3]), strict=True):
        assert (np.asarray(Image.open(f"out/levels/{detail}/a.png")) == level).all()
    content = Path("out/tables/a.csv").read_bytes()
    table = pd.read_csv(io.BytesIO(content))
    assert table["area"].tolist() == np.bincount(result.labels.ravel()).tolist()
    assert table["certainty"].between(0.01, 0.999).all()
    dpyseg.export("out", "all.json", levels="all")
    exported = json.loads(Path("all.json").read_text())["annotations"]
    assert {own["detail"] for own in exported} == {0.2, 0.7, 3}

    Path("out/levels/3/a.png").unlink()
    assert run("--table", "--levels", "3", "0.2") == 0 and "levels/3/a.png" in files()
    Path("out/tables/a.csv").write_bytes(content + b"my own row")
    assert run("--levels", "2") == 1 and "a.csv has been changed" in capsys.readouterr().err
    assert Path("out/tables/a.csv").read_bytes() == content + b"my own row"
    Path("out/tables/a.csv").unlink()
    Path("out/summary.json").unlink()
    assert run("--levels", "2") == 0
    assert files() == {"labels/a.png", "overlays/a.jpg", "levels/2/a.png"}
    Path("out/tables/a.csv").write_text("mine")
    assert run("--table") == 1 and Path("out/tables/a.csv").read_text() == "mine"
