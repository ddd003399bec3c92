"""The collapsed ELBO, the moves of the search, and the draws that refit it."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
from brute_force import log_borders, log_marginal
from planted import halves, landscape, outlined
from scipy.special import gammaln

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.api.segmentation import Segmentation
from dpyseg.inference import observer_draws
from dpyseg.inference.observer_draws import ObserverDraws
from dpyseg.inference.search import race
from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.inference.search.partitions import Partitions
from dpyseg.inference.search.starts import Labelling, find_starts, reordered
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Borders,
    KnownLabels,
    MultiImageDPY,
    Observers,
    PitmanYor,
    PottsMixture,
)
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Watershed
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.graph import Graph

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")

SETTINGS = {"detail": None, "appearance": Appearance(1.0), "borders": Borders(-1.5, 1.5, 1.5)}
MIXTURE = PottsMixture(label_terms=(), sticks=PitmanYor(0.0, 2.0), **SETTINGS)
QUARTERS = halves(8, 8) + 2 * halves(8, 8).T


def collapsed(model, data):
    return Collapsed.of(structure_of(model, data).images[0], data[0].graph)


def connected_partitions(regions, count):
    """(count, N) random ones, from fine to coarse."""
    rng = np.random.default_rng(0)
    labels = rng.integers(np.arange(count)[:, None] % 4 + 1, size=(count, len(regions)))
    return regions.partitioned(labels).labels


def exact_terms(model, data, labels):
    """ln p(counts, borders | labels)."""
    x = data[0].counts["colour"].double().numpy()
    counts = sum(log_marginal(model.appearance, x, labels == k) for k in set(labels))
    return counts + log_borders(model.borders, data[0].graph, labels)


def test_without_layers_scores_differ_as_the_exact_log_joints_do():
    data = outlined(halves(3, 4), purity=0.3)
    regions, expected = collapsed(MIXTURE, data), []
    for labels in (rows := connected_partitions(regions, 12)):
        sizes = np.bincount(labels)
        ewens = len(sizes) * np.log(MIXTURE.sticks.concentration) + gammaln(sizes).sum()
        expected.append(exact_terms(MIXTURE, data, labels) + ewens)
    assert np.ptp(expected) > 10
    assert np.diff(regions.partitioned(rows).scores()) == pytest.approx(np.diff(expected), abs=2e-3)


def test_with_layers_scores_add_a_prior_that_reads_no_data():
    model, data = DPY(**SETTINGS), outlined(halves(3, 4), purity=0.3)
    regions, graph = collapsed(model, data), data[0].graph
    ties = collapsed(replace(model, borders=None), data)
    other = collapsed(replace(model, borders=None), outlined(halves(4, 3).T, seed=1))
    assert ties.prior == other.prior == regions.prior
    assert ties.bonds == pytest.approx(other.bonds) and (ties.bonds > 0).all()
    (cost, shape, draws), expected = regions.prior, []
    for labels in (rows := connected_partitions(regions, 12)):
        prior = (gammaln(shape + draws * (np.bincount(labels) - 1)) - gammaln(shape) - cost).sum()
        prior -= ties.bonds @ np.not_equal(*labels[ties.ends])
        expected.append(exact_terms(model, data, labels) + prior)
    assert len(ties.bonds) == len(graph.edges)
    assert np.diff(regions.partitioned(rows).scores()) == pytest.approx(np.diff(expected), abs=2e-3)


@pytest.mark.parametrize("most", [None, 3])
def test_a_batch_equals_its_copies_one_by_one(most, photo_data):
    regions, graph = collapsed(DPY(), photo_data), photo_data[0].graph
    features = len(regions.evidence.blocks.sizes)
    rng = np.random.default_rng(0)
    views = Observers(1.0, 0.5, 0.5).sample(6, graph.centres, len(graph.edges), features, rng)
    batch = regions.seen_by(views).merged(most)
    assert len({row.tobytes() for row in batch.labels}) > 1
    for n, (labels, score) in enumerate(zip(batch.labels, batch.scores(), strict=True)):
        alone = regions.seen_by(type(views)(*(part[n : n + 1] for part in views))).merged(most)
        assert alone.labels[0].tolist() == labels.tolist()
        assert alone.scores()[0] == pytest.approx(score, abs=1e-2)
        assert labels.max() < (most or len(graph))


@pytest.mark.parametrize("model", [DPY(**SETTINGS), MIXTURE], ids=["layers", "mixture"])
def test_merging_recovers_planted_regions(model):
    regions = collapsed(model, outlined(QUARTERS))
    merged = regions.merged()
    assert adjusted_rand(merged.labels[0], QUARTERS.ravel()) == 1
    assert merged.scores() > regions.scores()


def test_splitting_mends_what_merging_got_wrong(monkeypatch):
    """Each proposal joins the wrong pair of quarters, and only crossing two gives all four."""
    data, truth = outlined(QUARTERS), QUARTERS.ravel()
    search = Partitions(structure_of(DPY(**SETTINGS), data).images[0], data[0].graph, truth)
    quarter = truth[np.unique(search.cell_of, return_index=True)[1]]
    wrong = np.stack([quarter // 2, quarter % 2])
    monkeypatch.setattr(search, "drawn", lambda observers, count, rng: wrong[:count])
    assert search.cells.partitioned(wrong).merged().labels.max() == 1
    best, *others = search.best(3, np.random.default_rng(0))
    assert adjusted_rand(best, truth) == 1
    assert [labels.max() for labels in others] == [1, 1]


def test_reordering_keeps_the_regions_and_their_categories():
    labels = np.zeros((9, 9), int)
    labels[1:8, 1:8] = 2  # region 1 is empty, and the frame is nearly all border
    found = reordered(outlined(labels), Labelling([labels.ravel()], [np.array([5, 6, 7])]))
    assert found.labels[0].tolist() == (labels == 0).ravel().tolist()
    assert found.categories[0].tolist() == [7, 5, 6]


def test_the_reorder_move_puts_a_planted_front_layer_first(monkeypatch):
    """Two squares lie in front of a thin frame, which has more area than either."""
    truth = np.zeros((12, 22), int)
    truth[1:11, 2:10], truth[2:10, 12:20] = 1, 2
    model, data = DPY(truncation=3, **SETTINGS), outlined(truth)
    fit = dpyseg.fit(model, data)
    monkeypatch.setattr(race, "reordered", lambda data, found: found)
    plain = dpyseg.fit(model, data)
    assert adjusted_rand(fit.labels[0], truth) == adjusted_rand(plain.labels[0], truth) == 1
    assert (plain.labels[0][0, 0], fit.labels[0][0, 0]) == (0, 2)
    assert fit.elbo > plain.elbo + 3 * np.hypot(fit.elbo_error, plain.elbo_error)


@pytest.fixture(scope="module")
def coffee():
    return dpyseg.preprocess(skimage.data.coffee())


def drawn_regions(model, data, count=16):
    fit = dpyseg.fit(model, data)
    return ObserverDraws(fit, fit.assignments[0]).draws(count, seed=0)


def test_draws_follow_detail(coffee):
    coarse, fine = (
        Segmentation(dpyseg.fit(DPY(detail=detail), coffee)).sample(32).max((1, 2)) + 1
        for detail in (0.2, 3.0)
    )
    assert fine.mean() >= 2 * coarse.mean()


@pytest.mark.parametrize(
    "model",
    [DPY(truncation=2), HPY(truncation=3), DPY(truncation=2, borders=None)],
    ids=["dpy", "hpy", "no borders"],
)
def test_no_draw_has_more_regions_than_the_truncation(model, photo_data):
    counts = [len(set(labels)) for labels in drawn_regions(model, photo_data)]
    assert max(counts) == model.truncation


def test_draws_follow_the_variant(photo_data):
    def counts(**settings):
        return [len(set(labels)) for labels in drawn_regions(DPY(**settings), photo_data)]

    assert len(set(counts(observers=Observers(0, 0, 0, noise=0)))) == 1 < len(set(counts()))
    assert len(set(counts(observers=Observers(0, 0, 0, noise=2)))) > 1
    eager, shy = (Borders(neutral - 5, neutral + 5, 1.5) for neutral in (-4.0, 4.0))
    assert np.mean(counts(borders=eager)) > 2 * np.mean(counts(borders=shy))


def test_draws_keep_known_labels_apart():
    data = outlined(np.zeros((6, 8), int))
    model = DPY(label_terms=[KnownLabels({0: 0, 47: 1})], **SETTINGS)
    draws = drawn_regions(model, data)
    assert (draws[:, 0] != draws[:, 47]).all()


def test_observers_who_see_nothing_in_a_photograph_are_replaced(photo_data, monkeypatch):
    def blanks():
        model = DPY(observers=Observers(detail=3.0, contours=3.0))
        return sum(not np.ptp(labels) for labels in drawn_regions(model, photo_data, 32))

    replaced = blanks()
    monkeypatch.setattr(observer_draws, "ATTEMPTS", 1)
    assert replaced < blanks() / 2


def test_the_same_seed_gives_the_same_draws(photo_data):
    result = Segmentation(dpyseg.fit(DPY(), photo_data))
    assert (result.sample(4, seed=1) == result.sample(4, seed=1)).all()
    assert (result.sample(4, seed=1) != result.sample(4, seed=2)).any()


def test_the_default_hpy_finds_several_regions_on_a_photograph(coffee):
    shares = np.bincount(dpyseg.fit(HPY(), coffee).labels[0].ravel())
    assert (shares > 0.02 * shares.sum()).sum() >= 3


@pytest.mark.parametrize("kind", [MultiImageDPY, HPY])
def test_a_collection_with_borders_labels_a_new_image(kind, album, tmp_path):
    found = dpyseg.discover(
        album,
        model=kind(truncation=8, detail=3.0),
        superpixels=Watershed(100),
        jobs=1,
        batch_size=5,
        batches=4,
    )
    found.save(tmp_path / "model.npz")
    collection = dpyseg.load(tmp_path / "model.npz")
    assert collection.model.borders == kind().borders
    pictures, truths = zip(*map(landscape, (20, 21, 23)), strict=True)
    assert "borders" in collection.fit(pictures[0]).terms
    labels = np.concatenate([collection.label(picture).ravel() for picture in pictures])
    assert adjusted_rand(labels, np.concatenate([truth.ravel() for truth in truths])) > 0.9


def test_thousands_of_islands_are_not_all_compared_with_one_another():
    ids = np.arange(80 * 120).reshape(80, 120)
    islands = (np.indices(ids.shape)[0] % 2 == 0) & (np.indices(ids.shape)[1] % 3 < 2)
    graph = Graph.from_superpixels(np.where(islands, ids, -1), np.full(ids.shape, 0.9))
    data = Data([Scene(graph, {"words": np.ones((len(graph), 2))})])
    tracemalloc.start()
    try:
        find_starts(structure_of(DPY(), data), data, "auto", np.random.default_rng(0))
        assert tracemalloc.get_traced_memory()[1] < 8 * len(graph) ** 2 / 4
    finally:
        tracemalloc.stop()
