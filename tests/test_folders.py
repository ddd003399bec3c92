"""dpyseg replaces only what it wrote and nobody has changed, and a folder agrees with itself."""

import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from planted import landscape

import dpyseg
from dpyseg.api.cli.main import main
from dpyseg.api.discover import tasks
from dpyseg.api.files.folder import open_folder
from dpyseg.api.files.seals import is_sealed, sealed
from dpyseg.preprocessing import Colour, Watershed

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
QUICK = {"superpixels": Watershed(30), "features": [Colour((4, 8))], "batches": 1}
RELEASED = Path(__file__).parent / "released/format-1"


@pytest.fixture(autouse=True)
def _in_a_folder_of_photographs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        photo(f"in/{name}.png", number)


def photo(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(landscape(seed)[0][::2, ::2]).save(path)


def command(line):
    return main([*line.split(), *["--jobs", "1"] * (not line.startswith("features"))])


def discover(images="in", **changes):
    return dpyseg.discover(images, out="out", **QUICK | changes)


def summary():
    return json.loads(Path("out/summary.json").read_text())


def contents(folder="out"):
    files = [path for path in Path(folder).rglob("*") if "cache" not in path.parts]
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in files if path.is_file()
    }


def labels(name):
    return np.asarray(Image.open(f"out/labels/{name}.png"))


def correct(path):
    """Edit an image as a careful editor does, which keeps its text."""
    with Image.open(path) as image:
        info = PngInfo()
        for key, text in getattr(image, "text", {}).items():
            info.add_text(key, text)
        image.paste(9, (0, 0, 5, 5))
        image.save(path, pnginfo=info)
    return Path(path).read_bytes()


@pytest.mark.parametrize("file", ["labels/a.png", "overlays/a.jpg", "uncertainty/a.png"])
def test_a_correction_survives_every_later_run(file, capsys):
    assert command("segment in --out out --uncertainty") == 0
    corrected = correct(f"out/{file}")
    assert command("segment in --out out --uncertainty") == 0
    assert summary()["images"]["a"]["edited"] == [file]
    assert ("segments" in summary()["images"]["a"]) == (file != "labels/a.png")
    capsys.readouterr()
    assert command("segment in --out out --detail 2") == 1
    assert sum(file in line for line in capsys.readouterr().err.splitlines()) == 1
    assert Path("out", file).read_bytes() == corrected and summary()["images"]["b"]["detail"] == 2
    Path("out", file).unlink()
    assert command("segment in --out out --detail 2") == 0
    assert summary()["images"]["a"]["detail"] == 2 and not Path("out/uncertainty/a.png").exists()


def test_a_correction_made_during_a_run_survives(monkeypatch):
    command("segment in --out out")
    segment, made = dpyseg.segment, []
    monkeypatch.setattr(
        "dpyseg.api.cli.commands.segment",
        lambda *given, **options: (
            made.append(correct("out/labels/a.png")) or segment(*given, **options)
        ),
    )
    assert command("segment in/a.png --out out --detail 2") == 1
    assert [Path("out/labels/a.png").read_bytes()] == made


def test_a_corrected_category_is_kept_and_holds_its_model_in_place():
    discover()
    corrected = correct("out/labels/a.png")
    discover()
    before = contents()
    with pytest.raises(ValueError, match="a.png has been changed"):
        discover(seed=1)
    assert contents() == before and before["labels/a.png"] == corrected


@pytest.mark.parametrize("file", ["report.html", "model.npz", "summary.json", "labels/b.png"])
@pytest.mark.parametrize("earlier_run", [False, True])
def test_discover_does_not_replace_a_users_file(file, earlier_run):
    if earlier_run:
        discover()
    Path("out/labels").mkdir(parents=True, exist_ok=True)
    Path("out", file).write_text('{"holds": "categories", "images": {}, "mine": true}')
    before = contents()
    with pytest.raises(ValueError, match=f"{file} .*changed"):
        discover(seed=1)
    assert contents() == before


def test_a_users_file_among_the_results_is_neither_deleted_nor_replaced(capsys):
    command("segment in --out out")
    photo("out/uncertainty/a.png", 7)
    shutil.copy("out/labels/a.png", "out/labels/backup.png")
    own = {name: contents()[name] for name in ("uncertainty/a.png", "labels/backup.png")}
    assert command("segment in --out out --detail 2") == 0
    assert command("segment in --out out --uncertainty") == 1
    assert "uncertainty/a.png was not written by dpyseg" in capsys.readouterr().err
    assert own.items() <= contents().items() and "backup" not in summary()["images"]


def test_features_replace_only_their_own_output(capsys):
    before = contents("in")
    assert command("features fit --topics 4 --steps 2 --out in/a.png in/b.png in/c.png") == 1
    assert "not written by dpyseg" in capsys.readouterr().err
    for _ in range(2):
        assert command("features fit in --topics 4 --steps 2 --out topics.npz") == 0
        assert command("features extract topics.npz in --out rows.npz") == 0
    shutil.copy("topics.npz", "other.npz")
    np.savez("mine.npz", **np.load("rows.npz"))
    for out in ("in/a.png", "other.npz", "mine.npz"):
        assert command(f"features extract topics.npz in/b.png --out {out}") == 1
    assert command("features fit in --topics 4 --steps 2 --out rows.npz") == 1
    assert contents("in") == before


def test_features_are_extracted_at_the_saved_step():
    extractor = dpyseg.learn_features("in/a.png", topics=(4, 3), steps=2, documents=20)
    Image.fromarray(landscape(0)[0]).save("large.png")
    replace(extractor, step=3).save("topics.npz")
    for option, step in (("", 3), ("--step 1", 1)):
        assert command(f"features extract topics.npz large.png --out rows.npz {option}") == 0
        assert (
            np.load("rows.npz")["features"][0] == replace(extractor, step=step)("large.png")
        ).all()
    assert (extractor("large.png") != replace(extractor, step=3)("large.png")).any()


@pytest.mark.parametrize("case", ["moved", "moved and replaced", "no summary"])
def test_another_photograph_of_the_same_name_gets_results_of_its_own(case):
    command("segment in --out out")
    first = contents()["labels/a.png"]
    second = "in" if case == "moved and replaced" else "second"
    os.rename("in", "archive")
    if case == "no summary":
        os.remove("out/summary.json")
    photo(f"{second}/a.png", 9)
    assert command(f"segment {second} --out out") == 0
    assert contents()["labels/a.png"] == first
    assert (labels("a.png") == dpyseg.segment(f"{second}/a.png").labels).all()
    before = {name: content for name, content in contents().items() if name != "summary.json"}
    assert command("segment archive --out out") == 0  # the first is known again where it is now
    assert before.items() < contents().items() and len(contents()) == len(before) + 1
    assert summary()["images"]["a"]["input"] == str(Path("archive/a.png"))


def test_label_adds_to_the_folder_of_discover_only_with_its_model(capsys):
    discover()
    first, shares = contents()["labels/a.png"], summary()["shares"]
    photo("new/a.png", 9)
    assert command("label out/model.npz new --out out") == 0
    assert contents()["labels/a.png"] == first and summary()["shares"] == shares
    assert (labels("a.png") == dpyseg.load("out/model.npz").label("new/a.png")).all()
    dpyseg.discover("in", **QUICK, seed=1).save("other.npz")
    before = contents()
    assert command("label other.npz new --out out") == 1
    assert "another model" in capsys.readouterr().err and contents() == before


def test_the_labels_of_two_models_never_share_a_folder(capsys):
    for seed in (0, 1):
        dpyseg.discover("in", **QUICK, seed=seed).save(f"{seed}.npz")
    assert command("label 0.npz in --out out") == 0
    assert command("label 1.npz in/a.png --out out") == 1
    assert "2 other images" in capsys.readouterr().err
    assert command("label 1.npz in --out out") == 0
    assert (labels("b") == dpyseg.load("1.npz").label("in/b.png")).all()


def test_two_runs_at_once_keep_the_results_of_both():
    photo("second/a.png", 9)
    program = "import sys; from dpyseg.api.cli.main import main; sys.exit(main())"
    with open_folder(Path("out"), "segments", print):
        other = subprocess.Popen(
            [sys.executable, "-c", program, "segment", "second", "--out", "out"],
            stderr=subprocess.PIPE,
        )
        thread = threading.Thread(target=command, args=["segment in/a.png --out out"])
        thread.start()
        assert b"waiting for another run" in other.stderr.readline()
    thread.join()
    assert other.communicate() and other.returncode == 0
    entries = summary()["images"]
    assert len(entries) == 2 and len(contents()) == 5
    for name, entry in entries.items():
        assert (labels(name) == dpyseg.segment(entry["input"]).labels).all()


def test_results_without_their_summary_are_not_read_as_photographs():
    command("segment in --out in/earlier --uncertainty")
    os.remove("in/earlier/summary.json")
    photo("in/labels/wine.png", 5)
    command("segment in --out out")
    assert sorted(summary()["images"]) == ["a", "b", "c", "labels/wine"]


def test_old_maps_go_even_if_no_record_lists_them():
    command("segment in --out out --uncertainty")
    mine = correct("out/uncertainty/a.png")
    for path in ("summary.json", "labels/a.png"):
        os.remove(f"out/{path}")
    assert command("segment in --out out --detail 2") == 0
    assert os.listdir("out/boundaries") == []
    assert contents("out/uncertainty") == {"a.png": mine}


def test_the_labels_of_a_removed_photograph_go_with_the_old_model():
    discover()
    os.remove("in/b.png")
    discover()
    assert sorted(os.listdir("out/labels")) == ["a.png", "c.png"]
    assert sorted(summary()["images"]) == ["a", "c"]


@pytest.mark.parametrize("stage", ["visit", "label"])
def test_an_interrupted_second_discovery_leaves_labels_of_the_saved_model(stage, monkeypatch):
    discover()
    task, calls = getattr(tasks, stage), []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return task(*arguments)

    monkeypatch.setattr(tasks, stage, interrupted)
    with pytest.raises(KeyboardInterrupt):
        discover(seed=1, superpixels=Watershed(20))
    collection, names = dpyseg.load("out/model.npz"), list(summary()["images"])
    assert (collection.seed, len(names)) == ((0, 3) if stage == "visit" else (1, 2))
    assert sorted(os.listdir("out/labels")) == [f"{name}.png" for name in names]
    assert all((labels(name) == collection.label(f"in/{name}.png")).all() for name in names)
    assert Path("out/report.html").exists() == (stage == "visit")


@pytest.mark.parametrize(
    "name", ["/photos/a", "\\photos\\a", "C:a", "..\\a", "a/../../b", "//host/share/a", "", "a/"]
)
def test_a_name_that_is_unsafe_on_any_system_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        discover({name: "in/a.png"})
    assert not Path("out").exists()


def test_a_console_that_lacks_the_letters_of_a_path_stops_nothing():
    os.rename("in", "写真")
    Path("写真/壊れた.png").write_text("not an image")
    program = "import sys; from dpyseg.api.cli.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", program, "segment", "写真", "--out", "結果"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert b"Segmented 3 of 4" in done.stdout and b"codec" not in done.stderr


def test_a_sealed_file_is_still_its_format_and_any_change_breaks_the_seal():
    command("segment in/a.png --out segments")
    discover()
    files = {role: Path("segments", role) for role in contents("segments")}
    files |= {role: Path("out", role) for role in ("model.npz", "report.html")}
    assert len(files) == 5
    for role, path in files.items():
        content = path.read_bytes()
        assert is_sealed(path, role) and not is_sealed(path, f"copy of {role}")
        if path.suffix in (".png", ".jpg"):
            Image.open(path).verify()
        for changed in (content + b" ", content[:-1], content[:40] + b"x" + content[41:]):
            Path("changed").write_bytes(changed)
            assert not is_sealed(Path("changed"), role)
    assert json.loads(sealed(b'{\n  "a": 1\n}', "x.json"))["a"] == 1


@pytest.fixture
def released():
    """Copies a folder of version 0.1 to `out`, as if that version had run here."""

    def copy(name):
        shutil.copytree(RELEASED / "photos", "photos")
        shutil.copytree(RELEASED / name, "out")
        text = Path("out/summary.json").read_text()
        Path("out/summary.json").write_text(text.replace("/pictures", Path.cwd().as_posix()))

    return copy


def test_a_folder_of_segments_from_version_0_1_is_taken_over_with_its_corrections(released):
    released("segmented")
    corrected = correct("out/labels/chelsea.png")
    before = contents()
    assert command("segment photos/rocket.png --out out") == 0
    assert {n for n in before if before[n] != contents()[n]} == {"summary.json"}
    assert command("segment photos --out out") == 1
    assert Path("out/labels/chelsea.png").read_bytes() == corrected
    assert sorted(summary()["images"]) == ["chelsea", "coffee", "rocket"]
    assert (labels("coffee") == dpyseg.segment("photos/coffee.png").labels).all()
    assert not Path("out/uncertainty/coffee.png").exists()


@pytest.mark.parametrize("edited", [None, "labels/coffee.png", "report.html"])
def test_a_folder_of_categories_from_version_0_1_is_taken_over(released, edited):
    released("discovered")
    if edited == "report.html":
        Path("out", edited).write_text(Path("out", edited).read_text("utf-8") + "My notes", "utf-8")
    elif edited:
        correct(f"out/{edited}")
    assert command("label out/model.npz photos/rocket.png --out out") == 0
    assert sorted(summary()["images"]) == ["chelsea", "coffee", "rocket"]
    if edited:
        with pytest.raises(ValueError, match=f"{edited} .*changed"):
            discover("photos/chelsea.png")
    else:
        discover("photos/chelsea.png")
        assert sorted(contents()) == [
            "cover.csv",
            "labels/chelsea.png",
            "model.npz",
            "report.html",
            "summary.json",
        ]
