"""A command that is run again does only the rest, and never keeps a stale result."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from dpyseg.api.cli.main import main


@pytest.fixture
def folder(album, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(3):
        shutil.copy(album / f"{number}.png", tmp_path / "in")
    return tmp_path


def run(folder, *options):
    return main(["segment", str(folder / "in"), "--out", str(folder / "out"), *options])


def stamps(folder):
    return {path.stem: path.stat().st_mtime_ns for path in (folder / "out/labels").glob("*.png")}


def redone(folder, *options):
    before = stamps(folder)
    assert run(folder, *options) == 0
    return sorted(name for name, stamp in stamps(folder).items() if before.get(name) != stamp)


def summary(folder):
    return json.loads((folder / "out/summary.json").read_text())["images"]


def test_only_what_has_changed_is_done_again(folder, album):
    assert redone(folder, "--uncertainty") == ["0", "1", "2"]
    assert redone(folder, "--uncertainty") == [] and len(summary(folder)) == 3
    (folder / "out/boundaries/2.png").unlink()
    assert redone(folder, "--uncertainty") == ["2"]
    assert redone(folder, "--detail", "1") == ["0", "1", "2"]
    assert not list((folder / "out/uncertainty").iterdir())
    times = (folder / "in/1.png").stat()
    shutil.copy(album / "7.png", folder / "in/1.png")
    os.utime(folder / "in/1.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    damaged = folder / "out/labels/0.png"
    damaged.write_bytes(damaged.read_bytes()[:-40])
    assert redone(folder, "--detail", "1") == ["0", "1"]
    (folder / "in/1.png").write_text("no longer an image")
    assert run(folder, "--detail", "1") == 1
    assert sorted(stamps(folder)) == ["0", "2"] and "error" in summary(folder)["1"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_an_ended_run_leaves_whole_results_and_no_workers(folder, album, ending):
    shutil.copytree(album, folder / "in/more")
    shutil.copytree(album, folder / "in/yet more")
    program = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
    program += "from dpyseg.api.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "segment", "in", "--out", "out", "--jobs", "2"]
    with psutil.Popen(command, cwd=folder, stderr=subprocess.PIPE) as process:
        while not stamps(folder) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(getattr(signal, ending))
        assert b"Traceback" not in process.communicate(timeout=60)[1]  # workers share the pipe
    finished = stamps(folder)
    assert 0 < len(list((folder / "out/labels").rglob("*.png"))) < 23
    assert not set(redone(folder)) & set(finished)
    assert len(summary(folder)) == 23 and not list((folder / "out").rglob(".*"))
    assert all(np.asarray(Image.open(p)).size for p in (folder / "out").rglob("*.*g"))


def test_a_full_disk_keeps_what_was_finished(folder, monkeypatch, capsys):
    replace = Path.replace

    def filling(partial, target):
        if stamps(folder) and target.suffix == ".png":
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", filling)
        assert run(folder, "--jobs", "1") == 1
    assert "1.png: No space left" in capsys.readouterr().err
    assert [name for name, entry in summary(folder).items() if "labels" in entry] == ["0"]
    assert not list((folder / "out").rglob(".*"))
    assert redone(folder) == ["1", "2"]


def test_processes_give_the_same_files(folder):
    assert run(folder, "--jobs", "2") == 0
    first = [path.read_bytes() for path in sorted((folder / "out/labels").iterdir())]
    shutil.rmtree(folder / "out")
    assert run(folder, "--jobs", "1") == 0
    assert first == [path.read_bytes() for path in sorted((folder / "out/labels").iterdir())]


def test_clutter_is_passed_over_and_misnamed_images_are_not(folder):
    for name in (".DS_Store", "Thumbs.db", "._0.png", "notes.txt", "README"):
        (folder / "in" / name).write_text("BM, then P1: not an image")
    (folder / "in/1.png").rename(folder / "in/download")
    (folder / "in/2.png").rename(folder / "in/scan.dat")
    assert redone(folder) == ["0", "download", "scan"]


@pytest.mark.parametrize("command", ["segment", "discover"])
def test_labels_of_the_users_own_are_not_overwritten(folder, command, capsys):
    shutil.copytree(folder / "in", folder / "out/labels")
    assert main([command, str(folder / "in"), "--out", str(folder / "out")]) == 1
    assert "not written by dpyseg" in capsys.readouterr().err
    assert (folder / "out/labels/0.png").read_bytes() == (folder / "in/0.png").read_bytes()


def test_discover_keeps_its_labels_until_something_changes(folder):
    def discover(*options):
        before = stamps(folder)
        main(["discover", str(folder / "in"), "--out", str(folder / "out"), *options])
        return sorted(name for name, stamp in stamps(folder).items() if before.get(name) != stamp)

    assert discover() == ["0", "1", "2"]
    shares = summary(folder)
    (folder / "out/labels/1.png").unlink()
    assert discover() == ["1"] and summary(folder) == shares
    (folder / "in/1.png").write_text("no longer an image")
    assert discover("--breadth", "0.1") == sorted(stamps(folder)) == ["0", "2"]


def test_runs_do_not_take_or_read_each_others_results(folder, album, capsys):
    first = ["segment", str(folder / "in"), "--out", str(folder / "in/first")]
    assert main(first) == 0 and redone(folder) == ["0", "1", "2"]
    for _ in range(2):
        assert main(["segment", str(album / "0.png"), "--out", str(folder / "out")]) == 0
    shutil.copy(album / "5.png", folder / "in/1.jpg")
    assert redone(folder) == ["1.jpg"]
    assert sorted(summary(folder)) == sorted(stamps(folder)) == ["0", "0.png", "1", "1.jpg", "2"]
    assert main(["discover", *first[1:]]) == 1
    assert "holds segments" in capsys.readouterr().err
