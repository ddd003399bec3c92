"""`segment(markers=)`: marks are observed, spread, and hold in every draw."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from planted import layered_picture, outlined

import dpyseg
from dpyseg.api.cli.main import main
from dpyseg.inference.search.partitions import Partitions
from dpyseg.models import DPY, HPY, KnownLabels, Observers
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Watershed

pytestmark = pytest.mark.filterwarnings("error::dpyseg.FitWarning")
IMAGE, TRUTH = layered_picture()
QUICK = {"model": DPY(truncation=6), "superpixels": Watershed(150)}
SKY, GROUND, WALL, DISC = (
    np.s_[5:8, 150:200],
    np.s_[150:153, 20:60],
    np.s_[60:90, 60],
    np.s_[80, 150],
)


def marked(*strokes, shape=TRUTH.shape):
    marks = np.zeros(shape, np.int64)
    for id_, place in strokes:
        marks[place] = id_
    return marks


def commonest(labels):
    """The id that each planted thing has on at least 93% of its pixels."""
    ids = [np.bincount(labels[thing == TRUTH]).argmax() for thing in range(4)]
    assert all((labels[thing == TRUTH] == id_).mean() > 0.93 for thing, id_ in enumerate(ids))
    return ids


@pytest.mark.parametrize("model", [DPY(truncation=6), HPY(truncation=6)], ids=["DPY", "HPY"])
def test_marks_spread_and_unmarked_things_keep_segments_of_their_own(model):
    marks = marked((7, WALL), (7, DISC), (300, SKY))
    given = marks.copy()
    result = dpyseg.segment(IMAGE, markers=marks, **QUICK | {"model": model})
    assert commonest(result.labels) == [300, 301, 7, 7] and result.count == len(
        np.unique(result.labels)
    )
    assert np.array_equal(marks, given)
    assert isinstance(result.fit.declared.label_terms[0], KnownLabels)
    assert result.table()["id"].tolist()[:3] == [7, 300, 301]
    assert (result.sample(8)[:, marks > 0] == marks[marks > 0]).all()
    assert result.same_segment((70, 60), [(80, 150), (6, 160)]).tolist() == [1, 0]


def test_exhaustive_marks_give_a_distant_thing_the_label_that_it_looks_like():
    image = np.full((90, 200, 3), 200, np.uint8)
    image[25:65, 20:60] = image[25:65, 140:180] = 200, 40, 40
    marks = marked((1, np.s_[5, 80:120]), (2, np.s_[45, 40]), shape=(90, 200))
    result = dpyseg.segment(image, markers=marks, exhaustive=True, detail=60, **QUICK)
    assert set(np.unique(result.labels)) == set(np.unique(result.sample(6))) == {1, 2}
    assert (result.labels == 1 + (image[..., 1] == 40)).mean() > 0.98
    assert result.same_segment((45, 40), (45, 160)) > 0.7
    assert result.count_distribution == {2: 1.0}
    free = dpyseg.segment(image, markers=marks, **QUICK)
    assert free.labels[45, [40, 100, 160]].tolist() == [2, 1, 3]


def test_marks_part_one_thing_and_even_one_superpixel():
    marks = marked(
        (1, np.s_[45:125, 45]), (2, np.s_[45:125, 95]), (3, np.s_[10, 10]), (4, np.s_[10, 11])
    )
    result = dpyseg.segment(IMAGE, markers=marks, **QUICK)
    scene = result.fit.data[0]
    assert (scene.paint(result.assignments)[marks > 0] == marks[marks > 0]).all()
    assert np.isin(result.labels[TRUTH == 2], [1, 2]).mean() > 0.95
    assert min((result.labels == 1).sum(), (result.labels == 2).sum()) > 500


def test_thin_marks_on_a_large_masked_image_are_kept():
    large = IMAGE.repeat(4, 0).repeat(4, 1)
    marks = marked(
        (2, np.s_[301, 541:601]), (1, np.s_[:400, 201]), (9, np.s_[302, 570]), shape=(640, 960)
    )
    mask = np.indices(marks.shape)[0] >= 200
    labels = dpyseg.segment(large, mask=mask, markers=marks, **QUICK).labels
    assert (labels[~mask] == -1).all() and (labels == marks)[mask & (marks > 0)].all()
    assert labels[450, 300] == 1


@pytest.mark.parametrize("most", [3, 4, 8])
def test_no_partition_joins_marks_that_differ_or_parts_those_that_agree(most):
    rng = np.random.default_rng(most)
    data = outlined(rng.integers(3, size=(3, 3)).repeat(3, 0).repeat(3, 1), contrast=0.45)
    places, ids = rng.choice(81, 9, replace=False), np.arange(9) % 3
    known = KnownLabels(dict(zip(places.tolist(), ids.tolist(), strict=True)))
    image = structure_of(DPY(truncation=most, label_terms=[known]), data).images[0]
    search = Partitions(image, data[0].graph)
    draws = search.drawn(Observers(contours=5.0), 40, rng, most)[:, search.cell_of]
    assert draws.max() < most
    for labels in (*draws, *search.best(3, rng)):
        assert np.array_equal(labels[places] == labels[places, None], ids == ids[:, None])


def test_ids_still_fit_a_label_file_after_the_largest_marker():
    labels = dpyseg.segment(IMAGE, markers=marked((65534, DISC), (1, SKY)), **QUICK).labels
    assert commonest(labels) == [1, 2, 3, 65534]


def test_no_marks_change_nothing():
    empty = dpyseg.segment(IMAGE, markers=marked(), **QUICK)
    assert np.array_equal(empty.labels, dpyseg.segment(IMAGE, **QUICK).labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"markers": marked((1, DISC)).T}, r"shape \(160, 240\), not \(240, 160\)"),
        ({"markers": marked((-1, DISC))}, "negative"),
        ({"markers": marked((4, DISC)), "mask": TRUTH != 3}, "marker 4 lies only on masked"),
        ({"exhaustive": True}, "needs markers"),
    ],
)
def test_bad_marks_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dpyseg.segment(IMAGE, **options)


def test_the_command_reads_colours_and_notices_new_marks(tmp_path, monkeypatch, capsys):
    def paint(name, *strokes, shape=(80, 120)):
        palette = np.uint8([[0, 0, 0, 0], [255, 0, 0, 255], [0, 0, 255, 255]])
        Image.fromarray(palette[marked(*strokes, shape=shape)]).save(f"marks/{name}.png")

    def run(*options):
        status = main(
            ["segment", "in", "--markers", "marks", "--out", "out", "--jobs", "1", *options]
        )
        return status, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    for folder in ("in", "marks"):
        Path(folder).mkdir()
    for name in "ab":
        Image.fromarray(IMAGE[::2, ::2]).save(f"in/{name}.png")
    paint("a", (1, np.s_[30:40, 30]), (2, np.s_[40, 70:80]))
    paint("c", (1, np.s_[30:40, 30]))
    assert "no image has the name of marks/c.png" in run()[1]
    Path("marks/c.png").unlink()
    paint("b", (2, np.s_[30:40, 30]), shape=(80, 100))
    assert "100×80" in run()[1] and not Path("out/labels/a.png").exists()
    Path("marks/b.png").unlink()
    assert "no markers named b" in run("--exhaustive")[1]
    assert run()[0] == 0
    assert np.array(Image.open("out/labels/a.png"))[[60, 30], [20, 72]].tolist() == [1, 2]
    paint("b", (2, np.s_[30:40, 30]))
    assert "(1 were already there)" in run()[1]
    assert np.array(Image.open("out/labels/b.png"))[60, 20] == 2
    assert (
        json.loads(Path("out/summary.json").read_text())["images"]["b"]["markers"] == "marks/b.png"
    )
