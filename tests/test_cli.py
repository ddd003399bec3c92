import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from planted import layered_picture
from scipy.io import savemat

import dpyseg
from dpyseg.api.cli.main import main
from dpyseg.api.files.finding import find_images, name_images
from dpyseg.api.files.writing import atomically

PIXELS, TRUTH = (array[::2, ::2] for array in layered_picture())


def save(path, pixels=PIXELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_segment_writes_labels_pictures_and_a_summary(tmp_path, capsys):
    photo = save(tmp_path / "in/summer/Été 1.PNG")
    (tmp_path / "in/notes.txt").write_text("not an image")
    (tmp_path / "in/._junk.jpg").write_text("not an image")
    assert run("segment", tmp_path / "in", "--out", tmp_path / "out", "--seed", 3) == 0
    labels = np.asarray(Image.open(tmp_path / "out/labels/summer/Été 1.png"))
    assert labels.dtype == np.uint16
    assert (labels == dpyseg.segment(photo, seed=3).labels).all()
    (record,) = json.loads((tmp_path / "out/summary.json").read_text())["images"].values()
    assert record["segments"] == labels.max() + 1
    assert Image.open(tmp_path / "out" / record["overlay"]).size == (120, 80)
    assert "1/1" in capsys.readouterr().err


def test_an_unreadable_image_gets_one_line_and_the_others_finish(tmp_path, capsys):
    whole = save(tmp_path / "in/good.jpg").read_bytes()
    causes = {
        "a.jpg": (whole[:900], "truncated"),
        "b.png": (b"", "empty"),
        "c.jpg": (b"text", "not an image"),
    }
    for name, (content, _) in causes.items():
        (tmp_path / "in" / name).write_bytes(content)
    assert run("segment", tmp_path / "in", tmp_path / "gone.jpg", "--out", tmp_path / "out") == 1
    errors = capsys.readouterr().err.splitlines()
    for name, (_, cause) in (causes | {"gone.jpg": (None, "No such file")}).items():
        (line,) = [line for line in errors if name in line]
        assert cause in line
    assert [path.name for path in (tmp_path / "out/labels").iterdir()] == ["good.png"]


def test_results_never_clash_and_are_never_read_as_input(tmp_path, capsys):
    for name in ("x/a.jpg", "x/a.png", "y/A.jpg", "y/b.jpg"):
        save(tmp_path / name)
    found = find_images([tmp_path / "x", tmp_path / "y", tmp_path / "y/b.jpg"])
    assert list(name_images(found)) == ["a.jpg", "a.png", "A.jpg-2", "b"]
    for _ in range(2):
        assert run("segment", tmp_path / "x", "--out", tmp_path / "x") == 0
    assert sorted(path.name for path in (tmp_path / "x/labels").iterdir()) == [
        "a.jpg.png",
        "a.png.png",
    ]
    assert run("segment", tmp_path / "x/labels/a.jpg.png", "--out", tmp_path / "x") == 1
    assert "choose another --out" in capsys.readouterr().err


def test_bad_requests_get_a_message(tmp_path, capsys):
    photo = save(tmp_path / "a.png")
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ((photo, "--out", tmp_path / "out", "--detail", "-1"), "detail must be a positive number"),
        ((tmp_path / "empty", "--out", tmp_path / "out"), "no images"),
        ((photo, "--out", photo / "out"), "Not a directory"),
    ]:
        assert run("segment", *arguments) == 1
        assert message in capsys.readouterr().err


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def write():
        with atomically(tmp_path / "file") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_evaluate_reads_mat_files_and_label_images(tmp_path, capsys):
    save(tmp_path / "out/labels/a.png", TRUTH.astype(np.uint16) * 300)
    save(tmp_path / "png/a.png", np.eye(4, 3, dtype=np.uint8)[TRUTH] * 255)
    people = np.array(
        [[{"Segmentation": TRUTH + 1}, {"Segmentation": np.ones_like(TRUTH)}]], object
    )
    (tmp_path / "mat").mkdir()
    savemat(tmp_path / "mat/a.mat", {"groundTruth": people})

    assert run("evaluate", tmp_path / "out", tmp_path / "png") == 0
    assert json.loads(capsys.readouterr().out) == {"images": 1, "covering": 1, "pri": 1, "vi": 0}
    assert run("evaluate", tmp_path / "out/labels", tmp_path / "mat") == 0
    largest = np.bincount(TRUTH.ravel()).max() / TRUTH.size
    assert json.loads(capsys.readouterr().out)["covering"] == pytest.approx(
        (1 + largest) / 2, abs=1e-4
    )

    (tmp_path / "mat/a.mat").write_text("not a mat file")
    save(tmp_path / "png/b.png")
    for truth, message in [("mat", "a.mat: "), ("png", "no labels for 1 of the 2")]:
        assert run("evaluate", tmp_path / "out", tmp_path / truth) == 1
        assert message in capsys.readouterr().err


def test_compare_prints_a_ranking(tmp_path, capsys):
    assert (
        run("compare", save(tmp_path / "a.png"), "--models", "hpy", "dpy", "--seeds", 2, "--json")
        == 0
    )
    rows = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in rows] == ["dpy", "hpy"]
    assert rows[0]["spread"] > 0


def test_help_does_not_import_torch():
    program = "import sys; from dpyseg.api.cli.main import _parser; _parser(); "
    program += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
