"""`teach`, the cover of classes, and names for discovered categories."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from PIL import Image
from planted import landscape
from pyro.infer import SVI, Trace_ELBO

import dpyseg
from dpyseg.analysis.clicking import dabs
from dpyseg.analysis.cover import UNSEEN, Cover
from dpyseg.api.cli.main import main
from dpyseg.api.teach.regions import Regions
from dpyseg.guides.classes import ClassGuide
from dpyseg.inference.classes import (
    ClassELBO,
    ImageRegions,
    LookSpace,
    fit_classes,
    worth_marking,
)
from dpyseg.models import HPY, TaughtClasses
from dpyseg.models.classes import RegionLooks
from dpyseg.preprocessing import Colour, Graph, Watershed
from dpyseg.preprocessing.superpixels.smoothing import smoothed

IDS = np.array([3, 7, 8, 40])  # of the four materials
TRUTHS = {str(seed): IDS[landscape(seed)[1]] for seed in range(6)}
IMAGES = {name: landscape(int(name))[0] for name in TRUTHS}
MARKS = {name: dabs(TRUTHS[name]) for name in "12"}
QUICK = {"superpixels": Watershed(60), "features": [Colour(8)]}
NAMES = {3: "sky", 7: "=1+1", 8: "<b>brick", 40: "sand, dry"}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    out = tmp_path_factory.mktemp("taught")
    return dpyseg.teach(IMAGES, MARKS, names=NAMES, out=out, **QUICK), out


@pytest.fixture
def looks():
    """Two classes at -1 and 1, whose few marked regions all lie off to one side."""
    noise = 0.3 * torch.randn(400, 2)
    unmarked = noise + torch.tensor([[-1.0, 0.0]] * 300 + [[1.0, 0.0]] * 100)
    marked = torch.tensor([[-1.0, 0.5], [-0.8, 0.5], [1.0, 0.5], [1.2, 0.5]])
    return RegionLooks(2, marked, torch.tensor([0, 0, 1, 1]), unmarked, torch.ones(400))


def test_unmarked_regions_correct_the_means_and_the_frequencies(looks):
    alone = fit_classes(TaughtClasses(unmarked_weight=0, shrinkage=0.5), looks)[0]
    np.testing.assert_allclose(alone.means, [[-0.72, 0.4], [0.88, 0.4]], atol=1e-5)
    np.testing.assert_allclose(alone.concentration, [2.5, 2.5], atol=1e-5)
    both, history = fit_classes(TaughtClasses(unmarked_weight=100), looks)
    np.testing.assert_allclose(both.means, [[-1, 0], [1, 0]], atol=0.07)
    np.testing.assert_allclose(both.concentration, [302.5, 102.5], atol=2)
    assert np.diff(history).min() > -1e-3 and history[-1] > history[0] + 100


def test_the_bound_is_pyros_and_adam_finds_the_same_optimum(looks):
    model, guide = TaughtClasses(unmarked_weight=5), ClassGuide()
    optimum, history = fit_classes(model, looks)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.99}), Trace_ELBO())
    for _ in range(300):
        svi.step(looks)
    np.testing.assert_allclose(guide.params(looks)[1].detach(), optimum.means, atol=0.03)
    fast = -ClassELBO().loss(model, guide, looks)
    assert fast == pytest.approx(history[-1], abs=0.3)
    assert fast == pytest.approx(-Trace_ELBO(100).loss(model, guide, looks), abs=0.25)

    def changed(regions):
        model(regions)
        pyro.factor("extra", torch.tensor(-1.0))

    with pytest.raises(ValueError, match="extra"):
        ClassELBO().loss(changed, guide, looks)


def regions_at(*places, classes=None, unit=1.0):
    shares, marks = torch.ones(len(places)) / len(places), classes or [-1] * len(places)
    return ImageRegions(
        {}, {"x": unit * torch.tensor(places)[:, None]}, shares, torch.tensor(marks)
    )


def test_looks_have_no_units_and_the_commonest_unseen_thing_is_suggested_first():
    model, found = TaughtClasses(context=0.0), []
    places = [(0.1, 1.0), (0.0, -3.0), (1.0, 4.0), (4.1, 3.9), (4.0, 4.2)]
    for unit in (1.0, 1000.0):
        images = [regions_at(0.0, 1.0, classes=[0, 1], unit=unit)]
        images += [regions_at(*own, unit=unit) for own in places]
        space = LookSpace.of(model, images)
        found.append(torch.cat([space.looks(model, image) for image in images]))
        first, second, *others = worth_marking(model, space, images, 9)
        assert first in (3, 4, 5) and second == 2 and len(others) == 3
    np.testing.assert_allclose(*found, atol=1e-4)
    assert found[0].var(correction=0) == pytest.approx(1, abs=1e-4)


def test_every_image_gets_the_markers_ids_and_its_cover(taught):
    result, out = taught
    table = pd.read_csv(out / "cover.csv", dtype={"image": str})
    assert len(table) == 6 * 4 and result.cover["share"].equals(table["share"])
    for name, truth in TRUTHS.items():
        labels = np.array(Image.open(out / f"labels/{name}.png"))
        assert (labels == truth).mean() > 0.95 and np.array_equal(labels, result.labels(name))
        rows, true = table[table["image"] == name], (truth[..., None] == IDS).mean((0, 1))
        np.testing.assert_allclose(
            rows["share"], (labels[..., None] == IDS).mean((0, 1)), atol=1e-4
        )
        assert ((rows["low"] <= true) & (true <= rows["high"])).all()
    assert (table["high"] - table["low"]).median() < 0.15
    assert sorted(result.worth_marking) == list("0345")
    summary = json.loads((out / "summary.json").read_text())
    assert summary["classes"] == {str(id_): name for id_, name in NAMES.items()}


def test_names_stay_text(taught):
    with (taught[1] / "cover.csv").open(newline="") as file:
        names = {row["name"] for row in csv.DictReader(file)}
    assert names == {"sky", "'=1+1", "<b>brick", "sand, dry"}
    page = (taught[1] / "report.html").read_text()
    assert "&lt;b&gt;brick" in page and "<b>" not in page and "Worth marking next" in page


def test_the_saved_classes_label_and_measure_new_images(taught, album, tmp_path):
    result, out = taught
    classes = dpyseg.load(out / "model.npz")
    assert classes.classes == NAMES
    assert np.array_equal(classes.label(IMAGES["4"]), result.labels("4"))
    for number in (8, 9):  # the table keeps the images of earlier runs
        assert not main(
            ["label", *map(str, [out / "model.npz", album / f"{number}.png", "--out", tmp_path])]
        )
    table = pd.read_csv(tmp_path / "cover.csv")
    assert table["image"].tolist() == [8] * 4 + [9] * 4
    assert table["high"].tolist()[4:] == classes.cover(album / "9.png")["high"].tolist()
    assert (np.array(Image.open(tmp_path / "labels/9.png")) == IDS[landscape(9)[1]]).mean() > 0.95
    dpyseg.export(tmp_path, tmp_path / "coco.json")
    exported = json.loads((tmp_path / "coco.json").read_text())["categories"]
    assert {own["name"] for own in exported} <= set(NAMES.values())

    Image.fromarray(np.uint16(IDS[landscape(8)[1]])).save(tmp_path / "labels/8.png")
    main(["label", str(out / "model.npz"), str(album / "8.png"), "--out", str(tmp_path)])
    assert pd.read_csv(tmp_path / "cover.csv")["share"].isna().tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize("array", ["ids", "axes", "means", "concentration"])
def test_damaged_classes_are_refused(taught, tmp_path, array):
    classes = taught[0].collection
    if array == "ids":
        damaged = replace(classes, ids=classes.ids[::-1])
    else:
        part = "space" if array == "axes" else "factors"
        own = getattr(classes, part)
        damaged = replace(classes, **{part: replace(own, **{array: getattr(own, array)[1:]})})
    damaged.save(tmp_path / "model.npz")
    with pytest.raises(dpyseg.FormatError, match=array):
        dpyseg.load(tmp_path / "model.npz")


def test_new_marks_refit_only_their_image_and_workers_change_nothing(taught, tmp_path, monkeypatch):
    out, fitted, found = shutil.copytree(taught[1], tmp_path / "out"), [], Regions.found
    more = MARKS | {"0": dabs(TRUTHS["0"])}
    fresh = dpyseg.teach(IMAGES, more, jobs=2, **QUICK)
    monkeypatch.setattr(Regions, "found", lambda *given: fitted.append(1) or found(*given))
    (out / "labels/3.png").unlink()
    dpyseg.teach(IMAGES, MARKS, names=NAMES, out=out, **QUICK)
    assert not fitted
    for file in ("labels/3.png", "cover.csv"):
        assert (out / file).read_bytes() == (taught[1] / file).read_bytes()
    again = dpyseg.teach(IMAGES, more, out=out, **QUICK)
    assert len(fitted) == 1 and again.cover.equals(fresh.cover) and "0" not in again.worth_marking


def test_small_scattered_things_are_counted_or_else_allowed_for():
    rng, images, plants = np.random.default_rng(0), {}, {}
    row, column = np.indices((240, 320))
    for name, radius, step in (("large", 30, 120), ("small", 8, 60), ("specks", 1.5, 13)):
        plants[name] = np.hypot(row % step - step // 2, column % step - step // 2) < radius
        colours = np.where(plants[name][..., None], [60, 170, 50], [130, 100, 70])
        images[name] = (colours + rng.normal(0, 5, colours.shape)).astype(np.uint8)
    marks = {"large": dabs(1 + plants["large"])}
    table = dpyseg.teach(images, marks, superpixels=Watershed(2000)).cover.set_index("image")
    soil, rows = table.query("id == 1"), table.query("id == 2")
    assert rows["share"]["small"] == pytest.approx(plants["small"].mean(), abs=0.02)
    for name, own in plants.items():
        assert rows["low"][name] <= own.mean() <= rows["high"][name] < own.mean() + 0.15
        assert soil["low"][name] <= 1 - own.mean() <= soil["high"][name]


def test_slivers_along_an_edge_stay_with_their_ground():
    row, column = np.indices((90, 140))
    discs = np.hypot(row - 45, column % 70 - 35) < 18
    palette = np.array([[130, 180, 240], [30, 90, 30], [150, 30, 30], [250, 220, 80]])
    noise = np.random.default_rng(0).normal(0, 4, (90, 140, 3))
    image = (palette[2 * discs + column // 70] + noise).astype(np.uint8)
    marks = dabs(7 * discs, radius=8)
    marks[6:15, 20:120] = 8
    found = dpyseg.teach([image], {0: marks}).labels(0) == 7
    assert (found & discs).sum() / (found | discs).sum() > 0.9


def test_a_marked_region_has_its_class_whatever_it_looks_like():
    wrong = MARKS | {"4": np.where(dabs(TRUTHS["4"]) == 40, 7, 0), "5": 0 * TRUTHS["5"]}
    assert wrong["4"].any()
    result = dpyseg.teach({name: IMAGES[name] for name in "1245"}, wrong, **QUICK)
    assert (result.labels("4")[TRUTHS["4"] == 40] == 7).mean() > 0.9
    assert result.worth_marking == ["5"]


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        (MARKS | {"photo": MARKS["1"]}, "no image is called 'photo'"),
        (MARKS | {1: MARKS["1"]}, "both by its name and by its number"),
        (MARKS | {"0": MARKS["1"]}, "markers of image 0: .* is not the size"),
        ({"1": np.minimum(MARKS["1"], 1)}, "one class"),
        ({}, "no marks"),
    ],
)
def test_bad_markers_are_refused_before_any_work(markers, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dpyseg.teach(IMAGES, markers, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_teaches_from_painted_colours(album, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in/marks").mkdir(parents=True)
    for name in "123":
        shutil.copy(album / f"{name}.png", "in")
    Path("in/broken.jpg").write_text("no image")
    palette = np.zeros((41, 4), np.uint8)
    palette[IDS] = [0, 0, 255, 255], [0, 255, 0, 255], [255, 0, 0, 255], [255, 255, 0, 255]
    for name, own in (MARKS | {"9": MARKS["1"]}).items():
        Image.fromarray(palette[own]).save(f"in/marks/{name}.png")
    Path("names.txt").write_text("#0000ff sky\n#00ff00 grass\n#ff0000 brick\n#ffff00 sand\n")
    command = ["teach", "in", "--markers", "in/marks", "--names", "names.txt", "--out", "out"]
    assert main(command) == 1 and "no image has the name of" in capsys.readouterr().err
    Path("in/marks/9.png").unlink()
    assert main(command) == 1
    printed = capsys.readouterr()
    assert "3 of 4 images with 4 classes" in printed.out and printed.out.endswith("in/3.png\n")
    assert "broken.jpg: not an image" in printed.err
    shares = pd.read_csv("out/cover.csv").query("image == 3").set_index("name")["share"]
    true = np.bincount(landscape(3)[1].ravel(), minlength=4) / TRUTHS["3"].size
    np.testing.assert_allclose(shares[["sky", "grass", "brick", "sand"]], true, atol=0.03)


def test_discovered_categories_are_named_and_merged(album, tmp_path):
    out, model = tmp_path / "out", HPY(truncation=4, category_truncation=8, borders=None)
    found = dpyseg.discover(IMAGES, model=model, batches=1, out=out, **QUICK)
    first, second, *others = sorted(found.shares)
    table, before = pd.read_csv(out / "cover.csv"), found.labels("1")
    assert set(table["id"]) == set(found.shares) and others
    assert table.groupby("image")["share"].sum().between(0.999, 1.001).all()
    assert table["share"].between(table["low"], table["high"]).all()

    names = {second: "land", first: "land"}
    merged = dpyseg.discover(IMAGES, model=model, batches=1, out=out, names=names, **QUICK)
    assert merged.shares[first] == pytest.approx(
        found.shares[first] + found.shares[second], abs=0.01
    )
    assert set(pd.read_csv(out / "cover.csv")["name"]) == {
        "land",
        *(f"category {k}" for k in others),
    }
    assert (merged.labels("1") == np.where(before == second, first, before)).mean() > 0.98
    renamed = dpyseg.load(out / "model.npz").named({first: "ground"})
    assert renamed.classes == {first: "ground"} and renamed.ids[second] == first

    with pytest.raises(ValueError, match="no category 7"):
        found.collection.named({7: "unused"})

    (tmp_path / "names.txt").write_text(f"{others[0]} land\n")
    options = ["--names", tmp_path / "names.txt", "--out", tmp_path / "new"]
    assert not main(list(map(str, ["label", out / "model.npz", album / "1.png", *options])))
    assert not {second, others[0]} & set(pd.read_csv(tmp_path / "new/cover.csv")["id"])


def test_intervals_are_narrow_for_sure_regions_and_span_a_doubtful_one():
    grid, areas = (
        np.arange(3).repeat([500, 300, 200])[None].repeat(10, 0),
        np.array([5000, 3000, 2000]),
    )
    sure = Cover.of(grid, areas, 50 * np.eye(3, 4))
    np.testing.assert_allclose(sure.share, [0.5, 0.3, 0.2, 0])
    np.testing.assert_allclose(sure.low, (sure.share - UNSEEN).clip(min=0))
    np.testing.assert_allclose(sure.high, sure.share + UNSEEN)
    torn = Cover.of(grid, areas, 50.0 * np.array([[1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0]]))
    np.testing.assert_allclose(
        [torn.low[[1, 3]], torn.high[[1, 3]]], [[0, 0], [0.3, 0.3]], atol=0.025
    )


def test_borders_are_rounded_unless_they_follow_a_contour():
    graph, ids = Graph.grid(8, 8, cell=10), 5 + 3 * np.tri(8, dtype=int).ravel()
    row, column = np.indices((80, 80))
    straight = 5 + 3 * (row + 5 >= column)
    assert (smoothed(graph, ids) != straight).sum() < 0.5 * (graph.spread(ids) != straight).sum()
    firm = replace(graph, contours=np.full(len(graph.edges), 0.5))
    assert np.array_equal(smoothed(firm, ids), graph.spread(ids))
