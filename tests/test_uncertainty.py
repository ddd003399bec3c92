import itertools

import numpy as np
import pytest
import skimage.data
from PIL import Image
from planted import layered_picture

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand, agreement
from dpyseg.api.cli.main import main
from dpyseg.api.segmentation import DRAWS
from dpyseg.inference.calibrated_draws import disputed_share
from dpyseg.preprocessing import Graph


@pytest.fixture(scope="module")
def result():
    return dpyseg.segment(skimage.data.coffee()[40:360, 60:540])  # the working size


def test_the_summaries_are_those_of_the_draws(result):
    draws = result.sample(DRAWS)
    first, second = np.random.default_rng(0).integers((320, 480), size=(2, 500, 2))
    together = (draws[:, *first.T] == draws[:, *second.T]).mean(0)
    assert result.same_segment(first, second) == pytest.approx(together)
    assert ((together > 0) & (together < 1)).mean() > 0.2
    assert result.same_segment((5, 5), (5, 5)) == 1
    counts = draws.max((1, 2)) + 1
    assert result.count_distribution == {count: (counts == count).mean() for count in counts}
    assert result.uncertainty.mean() == pytest.approx(
        1 - np.mean([agreement(d, result.labels).pri for d in draws[::2]]), abs=0.02
    )
    with pytest.raises(ValueError, match="within"):
        result.same_segment((400, 0), (0, 0))


def test_a_clear_picture_is_surer_than_a_photograph(result):
    pixels, truth = layered_picture()
    clear = dpyseg.segment(pixels)
    assert clear.uncertainty.mean() < result.uncertainty.mean() / 2
    assert max(clear.count_distribution, key=clear.count_distribution.get) == 4
    assert clear.boundary_probability[33:39, 50:100].max(0).min() > 0.8
    assert clear.boundary_probability[:25].max() < 0.1
    assert all(adjusted_rand(each.labels, truth) > 0.9 for each in clear.alternatives)


def test_alternatives_are_distinct_and_begin_with_the_result():
    result = dpyseg.segment(skimage.data.astronaut())
    assert result.alternatives[0] is result
    assert len(result.alternatives) > 1
    assert all(
        agreement(a.labels, b.labels).vi > 0.09
        for a, b in itertools.combinations(result.alternatives, 2)
    )


def test_a_single_pixel_is_certain():
    result = dpyseg.segment(np.zeros((1, 1), np.uint8))
    assert (
        result.count_distribution,
        result.uncertainty.item(),
        result.boundary_probability.item(),
    ) == ({1: 1}, 0, 0)


def test_disputed_shares_match_their_definition():
    first, second, areas = np.random.default_rng(0).integers(1, 5, size=(3, 30))
    expected = ((first[:, None] == first) != (second[:, None] == second)) @ areas / areas.sum()
    assert disputed_share(first, second, areas) == pytest.approx(expected)


def test_a_coarsened_graph_is_the_graph_of_the_merged_superpixels():
    rng = np.random.default_rng(0)
    contours, labels = rng.random((8, 10)), rng.integers(4, size=20)
    fine = Graph.from_superpixels(Graph.grid(4, 5, cell=2).index, contours)
    for name, value in vars(Graph.from_superpixels(labels[fine.index], contours)).items():
        np.testing.assert_allclose(getattr(fine.coarsened(labels), name), value)


def test_the_command_writes_the_maps(tmp_path):
    Image.fromarray(layered_picture()[0]).save(tmp_path / "a.png")
    assert (
        main(["segment", str(tmp_path / "a.png"), "--out", str(tmp_path / "out"), "--uncertainty"])
        == 0
    )
    result = dpyseg.segment(tmp_path / "a.png")
    for folder, values in (
        ("boundaries", result.boundary_probability),
        ("uncertainty", result.uncertainty),
    ):
        np.testing.assert_allclose(
            np.asarray(Image.open(tmp_path / "out" / folder / "a.png")) / 255, values, atol=0.002
        )
