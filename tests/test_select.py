"""`Segmentation.select`: the layer's maths, its borders, and what people may say."""

import itertools
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from planted import layered_picture
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from scipy.stats import norm

import dpyseg
from dpyseg.analysis.clicking import box_around, dabs, next_correction
from dpyseg.guides.selection import ObjectGuide
from dpyseg.inference.selection import ObjectELBO, ObjectTerms, posterior_log_odds
from dpyseg.models import DPY
from dpyseg.models.object_layers import PLAIN_LAYER
from dpyseg.models.selection import JITTER, Clicks
from dpyseg.preprocessing import Graph, Picture, Scene, Watershed
from dpyseg.preprocessing.canvas import LEVELS, Canvas
from dpyseg.preprocessing.superpixels.blending import blending

IMAGE, TRUTH = layered_picture()
QUICK = {"model": DPY(truncation=6), "superpixels": Watershed(100)}
SOFT = replace(PLAIN_LAYER, noise=1.0, bond=0.4, concentration=2.0, weights={"colour_words": 0.5})


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.fixture(scope="module")
def result():
    return dpyseg.segment(IMAGE, **QUICK)


@pytest.fixture(scope="module")
def tiny():
    """Six superpixels, with a click on each side."""
    rng = np.random.default_rng(0)
    graph = replace(Graph.grid(2, 3), contours=rng.random(7))
    values = {"colour": rng.random((6, 3)) / 4, "embedding": rng.random((6, 2))}
    scene = Scene(graph, {"colour_words": rng.integers(4, size=(6, 3))}, values=values)
    levels = torch.arange(6) // torch.tensor([1, 1, 1, 3, 3, 3, 6, 6])[:, None]
    canvas = Canvas(scene, levels, None)
    return Clicks(canvas, torch.tensor([0, 5]), torch.tensor([1.0, -1.0]), torch.tensor([2, 3]))


def test_the_prior_is_the_layer_conditioned_on_the_clicks(tiny):
    kernel = SOFT.covariances(tiny.canvas, torch.arange(6)).sum(0).double().numpy()
    assert len(SOFT.groups) == len(LEVELS) and np.linalg.eigvalsh(kernel).min() > 0
    np.testing.assert_allclose(kernel.diagonal(), SOFT.variance, rtol=1e-5)
    mean, seen, free = SOFT._mean(tiny).numpy(), [0, 5], slice(1, 5)
    gain = kernel[:, seen] @ np.linalg.inv(kernel[np.ix_(seen, seen)] + JITTER * np.eye(2))
    left = (kernel - gain @ kernel[seen]).diagonal() / SOFT.variance
    margins = (mean + gain @ ([1, -1] - mean[seen])) / np.sqrt(SOFT.noise + SOFT.doubt * left)
    found = ObjectTerms.of(SOFT, tiny).prior.sigmoid().numpy()
    np.testing.assert_allclose(found[free], norm.cdf(margins)[free], atol=1e-4)
    np.testing.assert_allclose(found[seen], [1, 0], atol=1e-6)


def test_the_bound_is_pyros_and_lies_just_below_the_evidence(tiny):
    terms, guide = ObjectTerms.of(SOFT, tiny), ObjectGuide()
    log_odds = posterior_log_odds(SOFT, tiny)
    guide.log_odds(log_odds.clone())
    guide.words("colour_words", terms.best_words(log_odds)["colour_words"])
    fast = -ObjectELBO().loss(SOFT, guide, tiny)
    stock = Trace_ELBO(4000, vectorize_particles=True, max_plate_nesting=2)
    assert fast == pytest.approx(-stock.loss(SOFT, guide, tiny), abs=0.05)

    # With the sides fixed, the bound at the best Dirichlets is exact.
    sides = [40.0 * torch.tensor([1, *x, -1]) for x in itertools.product([1, -1], repeat=4)]
    joint = torch.stack([terms.elbo(x, terms.best_words(x)) for x in sides])
    assert 0 < joint.logsumexp(0) - fast < 0.2
    exact = joint.softmax(0).float() @ (torch.stack(sides) > 0).float()
    np.testing.assert_allclose(log_odds.sigmoid(), exact, atol=0.08)


def test_the_pair_also_trains_with_a_stock_elbo_and_adam(tiny):
    terms, guide, best = ObjectTerms.of(SOFT, tiny), ObjectGuide(), posterior_log_odds(SOFT, tiny)
    guide.log_odds(torch.tensor([12.0, 0, 0, 0, 0, -12]))
    optim = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.96})
    svi = SVI(SOFT, guide, optim, Trace_ELBO(200, vectorize_particles=True, max_plate_nesting=2))
    first = svi.step(tiny)
    for _ in range(60):
        svi.step(tiny)
    optimum = terms.elbo(best, terms.best_words(best)).item()
    assert -first < optimum - 0.5
    assert -ObjectELBO().loss(SOFT, guide, tiny) == pytest.approx(optimum, abs=0.15)


def test_the_fast_bound_refuses_a_site_that_it_would_ignore(tiny):
    def model(clicks):
        SOFT(clicks)
        pyro.factor("extra", torch.tensor(-1.0))

    with pytest.raises(ValueError, match="extra"):
        ObjectTerms.of(model, tiny)
    assert "cuts" in poutine.trace(SOFT).get_trace(tiny)


@pytest.mark.parametrize("thing", [0, 2, 3], ids=["sky", "wall", "disc"])
def test_one_click_selects_a_planted_thing(result, thing):
    wanted = thing == TRUTH
    chosen = result.select(inside=[next_correction(~np.ones_like(wanted), wanted)])
    assert iou(chosen.mask, wanted) > 0.93
    assert chosen.probability.dtype == np.float32
    assert np.array_equal(chosen.probability > 0.5, chosen.mask)


def test_further_clicks_add_and_remove_things(result):
    both = result.select([(80, 150), (80, 60)])
    assert iou(both.mask, TRUTH >= 2) > 0.93
    boxed = result.select(box=box_around(TRUTH >= 2, 0.05))
    assert iou(boxed.mask, TRUTH >= 2) > 0.93
    less = result.select(outside=[(80, 60)], box=box_around(TRUTH >= 2, 0.05))
    assert iou(less.mask, TRUTH == 3) > 0.9


def test_a_click_selects_one_of_several_like_things():
    image = np.full((90, 200, 3), 60, np.uint8)
    image[30:60, 50:80] = image[30:60, 95:125] = 220, 200, 40
    result, square = dpyseg.segment(image, **QUICK), image[..., 0] > 60
    assert iou(result.select([(45, 65)]).mask, square & (np.arange(200) < 90)) > 0.85
    assert iou(result.select([(45, 65), (45, 110)]).mask, square) > 0.85


@pytest.mark.parametrize("box", [(5, 150, 30, 200), (10, 10, 11, 11)])
def test_a_box_over_a_plain_ground_still_holds_something(result, box):
    chosen = result.select(box=box)
    assert (
        chosen.mask.any()
        and chosen.mask.sum() == chosen.mask[box[0] : box[2], box[1] : box[3]].sum()
    )
    assert result.select([chosen.next_click], box=box).mask[chosen.next_click]


def test_nothing_outside_the_box_is_selected(result):
    chosen = result.select([(80, 150)], box=(60, 130, 100, 900))
    assert chosen.mask[60:100, 130:180].mean() > 0.9
    assert chosen.mask.sum() == chosen.mask[60:100, 130:].sum()
    assert not chosen.probability[:60].any()


@pytest.mark.parametrize("count", [2, 30, 3000])
def test_every_click_ends_on_its_own_side(result, count):
    rng = np.random.default_rng(count)
    points = np.transpose(np.divmod(rng.choice(TRUTH.size, count, replace=False), 240))
    points = np.array([[50, 50], [50, 51]]) if count == 2 else points
    chosen = result.select(points[::2], points[1::2])
    assert chosen.mask[*points[::2].T].all() and not chosen.mask[*points[1::2].T].any()


def test_borders_follow_colours_within_a_superpixel():
    graph, right = Graph.grid(3, 4, cell=8), np.indices((24, 32))[1] >= 18
    blend = blending(graph, np.float32(80 * right[..., None] * [1, 0, 0]))
    np.testing.assert_allclose(blend.sum(1), 1, atol=1e-5)
    found = blend @ np.tile([-1.0, -1, 1, 1], 3) > 0
    assert np.array_equal(found.reshape(24, 32), right)


def test_a_large_masked_image_is_selected_at_its_own_size():
    large, truth = (x.repeat(4, 0).repeat(4, 1) for x in (IMAGE, TRUTH))
    mask = np.ones(truth.shape, bool)
    mask[:60], mask[300:340, 600:] = False, False
    result = dpyseg.segment(large, mask=mask, **QUICK)
    chosen = result.select([(250.4, 580.6)], [(0, 0)])
    assert iou(chosen.mask, (truth == 3) & mask) > 0.94
    assert not chosen.mask[~mask].any() and not chosen.probability[~mask].any()
    assert np.array_equal(chosen.probability > 0.5, chosen.mask) and mask[chosen.next_click]
    with pytest.raises(ValueError, match="masked pixel"):
        result.select([(10, 10)])


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (7, 5)])
def test_tiny_images_can_be_clicked(shape):
    chosen = dpyseg.segment(IMAGE[: shape[0], : shape[1]], **QUICK).select([(0, 0)])
    assert chosen.mask.shape == shape and chosen.mask[0, 0]
    assert np.less(chosen.next_click, shape).all()


def test_the_suggested_click_is_where_the_doubt_is(photo):
    chosen = dpyseg.segment(photo, **QUICK).select([(50, 97)])
    doubt = np.minimum(chosen.probability, 1 - chosen.probability)
    assert doubt[chosen.next_click] > np.quantile(doubt, 0.8)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({}, "needs a click inside"),
        ({"outside": [(1, 1)]}, "needs a click inside"),
        ({"inside": [(200, 100)]}, "not in the image.*give the row first"),
        ({"inside": [(-1, 5)]}, "not in the image"),
        ({"inside": [(np.nan, 5)]}, "not in the image"),
        ({"inside": [(1, 2, 3)]}, "list of"),
        ({"inside": "cup"}, "list of"),
        ({"inside": [(5, 6)], "outside": [(5, 6)]}, r"\(5, 6\) is both"),
        ({"box": (50, 50, 20, 90)}, "top, left, bottom, right"),
        ({"box": (200, 0, 300, 50)}, "holds no pixel"),
        ({"inside": [(5, 6)], "box": (50, 50, 90, 90)}, "outside the box"),
    ],
)
def test_bad_clicks_are_refused_before_any_work(result, said, message):
    with pytest.raises(ValueError, match=message):
        dpyseg.Segmentation(result.fit).select(**said)


def test_a_saved_fit_selects_once_it_has_its_pixels_again(result, tmp_path):
    result.fit.save(tmp_path / "fit.npz")
    fit = dpyseg.load(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match="needs the pixels"):
        dpyseg.Segmentation(fit).select([(80, 150)])
    again = dpyseg.Segmentation(fit, Picture.read(IMAGE).rgb).select([(80, 150)])
    assert np.array_equal(again.mask, result.select([(80, 150)]).mask)


def test_the_simulated_person_marks_the_middle_of_each_large_piece():
    truth = np.zeros((40, 60), int)
    truth[:21, :21], truth[:21, 39:], truth[30:32, :2] = 2, 2, 5
    marks = dabs(truth, radius=0)
    assert np.argwhere(marks).tolist() == [[10, 10], [10, 49]] and marks.max() == 2
