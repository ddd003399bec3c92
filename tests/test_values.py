"""Real values from features, through `preprocess`, `discover` and a saved collection."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import landscape
from test_damage import packed, parts

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.api.cli.main import main
from dpyseg.api.discover import tasks
from dpyseg.models import HPY, Gaussian, MultiImageDPY, Poisson, Potts
from dpyseg.preprocessing import Colour, Feature, Graph, Mean, Scene, Watershed

PIXELS, TRUTHS = zip(*map(landscape, range(6)), strict=True)
SETTINGS = {"superpixels": Watershed(80), "batch_size": 3, "batches": 2}
SMALL = {"truncation": 6, "category_truncation": 10, "detail": 1.5}
VALUES = [Mean(Colour())]


class Bands(Feature):
    averaged = True

    def describe(self, picture):
        return picture.rgb


class Offset(Bands):
    """So far from zero that float32 sums of squares would lose the variances."""

    def describe(self, picture):
        return picture.rgb + 1e6


def flat(images):
    return np.concatenate([image.ravel() for image in images])


def score(result):
    return adjusted_rand(flat(map(result.labels, range(6))), flat(TRUTHS))


def test_an_averaged_feature_gives_each_superpixels_mean():
    mask = np.indices(TRUTHS[0].shape)[1] > 10
    few = {"superpixels": Watershed(30), "mask": mask}
    data = dpyseg.preprocess(PIXELS[0], features=[Bands(), Colour(4), *VALUES], **few)
    scene = data[0]
    assert (list(scene.counts), list(scene.values)) == (["colour"], ["bands", "mean_colour"])
    means = [scene.rgb[scene.graph.index == n].mean(0) for n in range(len(scene))]
    np.testing.assert_allclose(scene.values["bands"], means, rtol=1e-6)
    alone = dpyseg.preprocess(PIXELS[0], features=[Colour(4)], **few)[0]
    assert alone.counts["colour"].equal(scene.counts["colour"])
    again = dpyseg.preprocess(PIXELS[0], mask=mask, vocabulary=data.vocabulary)[0]
    assert again.values["mean_colour"].equal(scene.values["mean_colour"])


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_a_gaussian_with_a_variance_ignores_the_scale_of_the_data(covariance):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(50, 3)))
    x = (x - x.mean(0)) / x.std(0, correction=0)

    def natural(likelihood, values):
        totals = likelihood.statistics(values, torch.ones(50)).sum(0)
        return likelihood.natural_of(likelihood.prior(totals))

    known = natural(Gaussian(covariance, spread=0.25, variance=1.0), x * torch.tensor([0.1, 1, 30]))
    torch.testing.assert_close(known, natural(Gaussian(covariance, spread=0.25), 2 * x))


def test_bad_parts_are_refused_by_name():
    with pytest.raises(ValueError, match="variance"):
        Gaussian(variance=0)
    with pytest.raises(TypeError, match="Mean takes a feature"):
        Mean(Colour)
    with pytest.raises(ValueError, match="visible needs an entry for each of 4"):
        Scene(Graph.grid(2, 2), values={"x": np.zeros(4)}, visible=[True])
    model = HPY(likelihoods={"mean_colour": Poisson()})
    with pytest.raises(ValueError, match="describes counts"):
        dpyseg.discover(PIXELS[:1], model=model, features=VALUES, **SETTINGS)


@pytest.mark.parametrize("family", [HPY, MultiImageDPY])
@pytest.mark.parametrize(
    ("features", "settings"),
    [
        (VALUES, {}),
        (VALUES, {"likelihoods": {"mean_colour": Gaussian("full")}}),
        ([Colour((4, 8))], {"likelihoods": {"colour": Poisson(0.3)}}),
        ([*VALUES, Colour((4, 8))], {"label_terms": [Potts()]}),
    ],
    ids=["diagonal", "full", "poisson", "both and potts"],
)
def test_discover_finds_planted_categories_and_saves_them(family, features, settings, tmp_path):
    model = family(**SMALL, **settings)
    result = dpyseg.discover(PIXELS, model=model, features=features, breadth=0.1, **SETTINGS)
    # Superpixels that straddle a border have mixed colours, which may form small categories.
    assert sum(share > 0.02 for share in result.shares.values()) == 4
    assert score(result) > 0.85
    assert all(min(x.typicality.values()) > 0 for x in result.labelled)
    large = [[t for k, t in x.typicality.items() if x.cover[k][0] > 0.2] for x in result.labelled]
    assert np.median(list(map(min, large))) > 0.5
    result.save(tmp_path / "model.npz")
    collection = dpyseg.load(tmp_path / "model.npz")
    assert collection.shared.appearance.equal(result.collection.shared.appearance)
    assert [own.data_share for own in collection.shared.blocks.likelihoods] == [0.1] * len(features)
    assert (collection.label(PIXELS[1]) == result.labels(1)).all()


@pytest.mark.parametrize("family", [HPY, MultiImageDPY])
def test_a_potts_term_smooths_an_image_of_a_collection(family):
    model = family(**SMALL, borders=None)  # observed borders would smooth it too
    faint = {"superpixels": replace(SETTINGS["superpixels"], steps=False)}  # and so would steps
    result = dpyseg.discover(PIXELS[:2], model=model, features=VALUES, **SETTINGS | faint)
    clean = result.scenes(result.items[0])
    values, ends = clean[0].values["mean_colour"].numpy(), clean[0].graph.edges.T
    noise = np.random.default_rng(0).normal(0, 0.7, values.shape) * values.std(0)
    noisy = clean.with_measurements([{"mean_colour": values + noise}])

    def cuts(*terms):
        collection = replace(result.collection, model=replace(model, label_terms=terms))
        first, second = collection.fit_data(noisy).class_probs()[0].argmax(1)[ends]
        return (first != second).sum()

    assert cuts(Potts(3.0)) < 0.8 * cuts()


def test_values_far_from_zero_survive_the_cache_and_a_checkpoint(tmp_path, monkeypatch):
    settings = SETTINGS | {"model": HPY(**SMALL), "features": [Offset()], "breadth": 0.1}
    first = dpyseg.discover(PIXELS, out=tmp_path, **settings)
    assert score(first) > 0.85
    monkeypatch.delattr(tasks, "survey")  # the checkpoint has it all
    again = dpyseg.discover(PIXELS, out=tmp_path, **settings)
    assert again.collection.shared.appearance.equal(first.collection.shared.appearance)


def test_the_label_command_takes_values_and_refuses_impossible_categories(album, tmp_path):
    path = tmp_path / "model.npz"
    dpyseg.discover(PIXELS[:2], features=VALUES, **SETTINGS).save(path)
    assert main(["label", str(path), str(album / "0.png"), "--out", str(tmp_path / "out")]) == 0
    header, arrays = parts(path)
    del header["checksum"]
    arrays["appearance"][0, 3] = -1  # a sum of squares
    path.write_bytes(packed(header, arrays))
    with pytest.raises(dpyseg.FormatError, match="rate_tril is out of its range"):
        dpyseg.load(path)


@pytest.mark.parametrize("kind", ["counts", "values"])
def test_masked_and_complex_tables_are_refused(kind):
    table = np.array([[1], [9999]])
    with pytest.raises(ValueError, match=rf"{kind}\['x'\] has masked entries"):
        Scene(Graph.grid(1, 2), **{kind: {"x": np.ma.masked_equal(table, 9999)}})
    with pytest.raises(ValueError, match="must be real"):
        Scene(Graph.grid(1, 2), **{kind: {"x": table + 1j}})
    Scene(Graph.grid(1, 2), **{kind: {"x": np.ma.masked_equal(table, 0)}})


@pytest.mark.filterwarnings("error")
def test_values_that_float32_would_flatten_give_a_warning():
    with pytest.warns(UserWarning, match=r"values\['x'\].*subtract the mean"):
        Scene(Graph.grid(1, 2), values={"x": [1e8, 1e8 + 4]})
    for harmless in ([1e4, 1e4 + 4], [0.3, 0.1 + 0.2], [0, 0]):
        Scene(Graph.grid(1, 2), values={"x": harmless})
