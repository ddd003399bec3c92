import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest
import skimage.data
from PIL import Image
from planted import layered_picture

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand, agreement, disputed_share
from dpyseg.api.cli.main import main
from dpyseg.api.segmentation import DRAWS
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
        if name != "values":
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


@pytest.fixture(scope="module")
def large():
    """A megapixel, of which a strip is masked."""
    pixels = np.asarray(Image.fromarray(layered_picture()[0]).resize((1200, 800)))
    mask = np.broadcast_to(np.arange(1200) >= 10, (800, 1200))
    result = dpyseg.segment(pixels, mask=mask, superpixels=dpyseg.preprocessing.Watershed(100))
    result.sample(1), result.same_segment((0, 0), (0, 0))
    return result


def with_spare_bytes(call):
    """What a call returns, and the most memory that it took beyond that."""
    tracemalloc.start()
    try:
        return (found := call()), tracemalloc.get_traced_memory()[1] - found.nbytes
    finally:
        tracemalloc.stop()


def test_samples_are_narrow_and_are_not_held_twice(large):
    draws, spare = with_spare_bytes(lambda: large.sample(20))
    assert draws.dtype == np.int8 and spare < 14 * draws[0].size
    assert ((draws == dpyseg.NO_SEGMENT) == (large.labels < 0)).all()
    for name in ("uncertainty", "boundary_probability"):
        values, spare = with_spare_bytes(partial(getattr, large, name))
        assert values.dtype == np.float32 and spare < 14 * values.size


def test_samples_widen_for_many_segments():
    mask = (np.indices((36, 36)) % 3).all(0)  # 144 islands
    draws = dpyseg.segment(np.zeros(mask.shape, np.uint8), mask=mask).sample(1)
    assert draws.dtype == np.int16 and np.unique(draws).tolist() == list(range(-1, 144))


def test_many_pairs_take_no_more_memory_than_a_few(large):
    every = np.moveaxis(np.indices(large.labels.shape), 0, -1)
    chances, spare = with_spare_bytes(lambda: large.same_segment((5, 600), every))
    assert chances.dtype == np.float32 and spare < 10e6
    assert chances[5, 600] == 1 and not chances[:, :10].any()
    some = every[::40, ::30].reshape(-1, 2)
    table, spare = with_spare_bytes(lambda: large.same_segment(some[:, None], some))
    assert table.shape == (800, 800) and spare < 10e6
    assert table[70].tolist() == [large.same_segment(some[70], other) for other in some]
    assert large.same_segment(some[:0], (0, 0)).shape == (0,)
    assert isinstance(large.same_segment((0, 0), (0, 0)), float)
