"""`dpyseg evaluate` reads every label as it is, and scores only the pixels that have one."""

import json

import h5py
import imagecodecs
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from test_formats import ADAM7, chunk, png

from dpyseg.analysis.evaluation import read_segmentations
from dpyseg.analysis.label_files import read_labellings
from dpyseg.api.cli.main import main

IDS = np.repeat([[0, 0, 0, 0, 0, 1, 1, 1, 2, 2]], 6, axis=0).astype(np.uint8)
FIRST, LAST = (np.arange(10) == column for column in (0, 9))
PERFECT = {"images": 1, "covering": 1, "pri": 1, "vi": 0}
#: A person who sees one segment is covered by half, so these three average to 5/6.
PEOPLE = [IDS, IDS + 1, IDS * 0]


def save(path, ids):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(ids)))
    return path


@pytest.fixture
def evaluate(tmp_path, capsys):
    """The printed scores, or else the message."""

    def run(truth, *options, guess=IDS):
        guess = save(tmp_path / "guess.png", guess) if isinstance(guess, np.ndarray) else guess
        truth = save(tmp_path / "truth.png", truth) if isinstance(truth, np.ndarray) else truth
        status = main(["evaluate", str(guess), str(truth), *options])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


def test_void_pixels_are_left_out(evaluate):
    options = "--void 255 --void 7"
    truth = np.where(FIRST, 255, np.where(LAST, 7, IDS))
    assert evaluate(truth)["covering"] < 0.8
    assert evaluate(truth, *options.split()) == PERFECT | {"scored": 0.8}
    assert evaluate(np.dstack([truth] * 3), *options.split()) == PERFECT | {"scored": 0.8}


@pytest.mark.parametrize("place", [0, 1, 2])
def test_void_can_stand_anywhere_among_the_paths(place, tmp_path, capsys):
    truth = np.where(FIRST, 255, IDS)
    paths = [str(save(tmp_path / "guess.png", IDS)), str(save(tmp_path / "truth.png", truth))]
    assert main(["evaluate", *paths[:place], "--void", "255", *paths[place:]]) == 0
    assert json.loads(capsys.readouterr().out) == PERFECT | {"scored": 0.9}


def test_void_names_the_truth_and_not_the_prediction(evaluate):
    assert evaluate(IDS + 3, "--void", "0") == PERFECT


def test_void_can_be_a_colour(evaluate):
    colours = np.uint8([[9, 0, 0], [9, 8, 0], [0, 8, 7], [9, 8, 7]])[np.where(FIRST, 3, IDS)]
    assert evaluate(colours, "--void", "9,8,7") == PERFECT | {"scored": 0.9}
    with pytest.raises(SystemExit):
        evaluate(colours, "--void", "9,8")


def test_a_palette_gives_its_indices_even_where_colours_repeat(evaluate, tmp_path):
    image = Image.fromarray(np.where(FIRST, 255, IDS))
    image.putpalette([50] * 768)
    image.save(tmp_path / "palette.png", transparency=0)
    assert evaluate(tmp_path / "palette.png", "--void", "255") == PERFECT | {"scored": 0.9}


def test_void_can_be_a_colour_of_a_palette(evaluate, tmp_path):
    image = Image.fromarray(np.where(FIRST, 255, np.where(LAST, 7, IDS)))
    image.putpalette([50] * 765 + [224, 224, 192])
    image.save(path := tmp_path / "palette.png")
    assert evaluate(path, "--void", "224,224,192", "--void", "7") == PERFECT | {"scored": 0.8}
    assert "scored" not in evaluate(path, "--void", "50")  # one number is still an index


def test_a_1_bit_png_has_the_ids_0_and_1(evaluate, tmp_path):
    Image.fromarray(IDS > 0).save(path := tmp_path / "bits.png")
    assert np.array_equal(read_segmentations(path)[0], IDS > 0)
    for void in ("1", "255,255,255"):
        assert evaluate(path, "--void", void) == PERFECT | {"scored": 0.5}


@pytest.mark.parametrize("interlaced", [0, 1])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_shallow_grey_keeps_its_ids_and_its_transparent_value(bits, interlaced, tmp_path):
    ids = IDS % 2**bits
    rows = [row for a, b, c, d in ADAM7 for row in ids[a::b, c::d]] if interlaced else ids
    rows = [np.packbits(np.unpackbits(row[:, None], axis=1)[:, -bits:]) for row in rows]
    png(10, 6, bits, interlaced, rows, 0, chunk(b"tRNS", b"\0\1"))(tmp_path / "shallow.png")
    (labelling,) = read_labellings(tmp_path / "shallow.png")
    assert np.array_equal(labelling.ids, ids)
    assert np.array_equal(labelling.labelled, ids != 1)


def test_no_segment_is_left_out_on_either_side(evaluate):
    hidden = np.where(FIRST | LAST, 65535, IDS.astype(np.uint16))
    assert evaluate(hidden) == evaluate(IDS, guess=hidden) == PERFECT | {"scored": 0.8}
    assert "no segment at any pixel" in evaluate(IDS, guess=hidden | 65535)


def test_nan_is_void(evaluate, tmp_path):
    truth = {"Segmentation": np.where(FIRST | LAST, np.nan, IDS)}
    savemat(tmp_path / "truth.mat", {"groundTruth": truth})
    assert evaluate(tmp_path / "truth.mat") == PERFECT | {"scored": 0.8}


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("bands", [1, 3])
def test_transparent_pixels_are_left_out_on_either_side(evaluate, bands, dtype):
    alpha = np.where(FIRST | LAST, 0, np.full(IDS.shape, 200))
    hidden = np.dstack([IDS] * bands + [alpha]).astype(dtype)
    assert evaluate(hidden) == evaluate(IDS, guess=hidden) == PERFECT | {"scored": 0.8}


@pytest.mark.parametrize(("mode", "value"), [("L", 9), ("I;16", 9), ("RGB", (9, 9, 9))])
def test_a_transparent_colour_is_void(evaluate, mode, value, tmp_path):
    image = Image.fromarray(np.where(FIRST | LAST, 9, IDS)).convert(mode)
    image.save(tmp_path / "clear.png", transparency=value)
    assert evaluate(tmp_path / "clear.png") == PERFECT | {"scored": 0.8}


def test_a_wholly_void_image_is_not_scored(evaluate, tmp_path):
    for name, truth in [("a.png", IDS), ("b.png", IDS | 255)]:
        save(tmp_path / "guesses" / name, IDS), save(tmp_path / "truths" / name, truth)
    scores = evaluate(tmp_path / "truths", "--void", "255", guess=tmp_path / "guesses")
    assert scores == PERFECT | {"scored": 0.5}
    assert "every pixel is void" in evaluate(IDS | 255, "--void", "255")


@pytest.mark.parametrize(
    "colours",
    [
        [[0, 0, 0], [1, 1, 1], [2, 2, 2]],
        [[256, 0, 0], [0, 1, 0], [65535, 65535, 65535]],
        [[0, 0, 0, 65535], [1, 0, 0, 65535], [0, 0, 1, 65535]],
        [[0, 65535], [1, 65535], [2, 65535]],
    ],
)
def test_every_16_bit_colour_is_its_own_segment(evaluate, colours):
    assert evaluate(np.uint16(colours)[IDS]) == PERFECT


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (1, 1, 3)])
@pytest.mark.parametrize("kind", ["cells", "structs"])
def test_every_person_in_a_mat_file_is_read(evaluate, shape, kind, tmp_path):
    people = np.empty(3, object if kind == "cells" else [("Segmentation", object)])
    for index, ids in enumerate(PEOPLE):
        people[index] = {"Boundaries": ids > 0, "Segmentation": ids} if kind == "cells" else (ids,)
    savemat(tmp_path / "truth.mat", {"groundTruth": people.reshape(shape)})
    assert evaluate(tmp_path / "truth.mat")["covering"] == pytest.approx(5 / 6, abs=1e-4)


def save_matlab_73(path, variable):
    with h5py.File(path, "w", userblock_size=512) as file:
        cells = file.create_dataset(variable, (3, 1), h5py.ref_dtype)
        for index, ids in enumerate(PEOPLE):
            file[f"#refs#/{index}/Segmentation"] = ids.T
            cells[index, 0] = file[f"#refs#/{index}"].ref
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def test_matlab_73_is_read(evaluate, tmp_path):
    path = save_matlab_73(tmp_path / "truth.mat", "groundTruth")
    assert evaluate(path)["covering"] == pytest.approx(5 / 6, abs=1e-4)


def test_a_mat_file_without_segmentations_is_refused_in_one_line(evaluate, tmp_path):
    paths = [save_matlab_73(tmp_path / "new.mat", "other")]
    for content in ({"other": IDS}, {"groundTruth": []}, {"groundTruth": {"Boundaries": IDS}}):
        paths.append(tmp_path / f"{len(paths)}.mat")
        savemat(paths[-1], content)
    for path in paths:
        assert evaluate(path).startswith(f"dpyseg: {path}: not a BSDS file")


def test_several_people_are_refused_as_a_prediction(evaluate, tmp_path):
    path = save_matlab_73(tmp_path / "truth.mat", "groundTruth")
    assert "give the predictions first" in evaluate(IDS, guess=path)


@pytest.mark.parametrize("name", ["overlay.jpg", "misnamed.png"])
def test_a_jpeg_is_refused_on_either_side(evaluate, name, tmp_path):
    Image.fromarray(IDS * 100).save(path := tmp_path / name, "JPEG")
    assert "it is a JPEG" in evaluate(path)
    assert "it is a JPEG" in evaluate(IDS, guess=path)
