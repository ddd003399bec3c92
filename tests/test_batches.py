"""One problem costs one image, and no cache outlives a change to what it depends on."""

import json
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from planted import landscape

import dpyseg
from dpyseg.api.cli import commands
from dpyseg.api.cli.main import main
from dpyseg.api.discover import tasks
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.preprocessing import Colour, Feature, Watershed

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
QUICK = {"superpixels": Watershed(30), "features": [Colour((4, 8))], "batches": 1}
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="patches a forked worker")


@pytest.fixture(autouse=True)
def _in_a_folder_of_photographs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for number, name in enumerate("abcd"):
        Image.fromarray(landscape(number)[0][::2, ::2]).save(f"in/{name}.png")


def labelled():
    return "".join(sorted(path.stem for path in Path("out/labels").glob("*.png")))


def lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "dpyseg: " in line]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("command", ["segment", "discover --model hpy"])
def test_an_unreadable_folder_and_bad_links_get_a_line_each(command, monkeypatch, capsys):
    def guarded(real):  # permissions do not stop root, as which the tests may run
        def call(path):
            if Path(path).name == "private":
                raise PermissionError(13, "Permission denied", str(path))
            return real(path)

        return call

    Path("in/private").mkdir()
    for name, target in {"loop.jpg": "loop.jpg", "self": "self", "here": "."}.items():
        Path("in", name).symlink_to(target)
    os.mkfifo("in/pipe.png")
    monkeypatch.setattr(Path, "iterdir", guarded(Path.iterdir))
    monkeypatch.setattr(os, "listdir", guarded(os.listdir))
    assert main([*command.split(), "in", "--out", "out", "--jobs", "1"]) == 1
    loop, private, link = sorted(lines(capsys))
    assert "loop.jpg: Too many levels" in loop and "self: Too many levels" in link
    assert "private: Permission denied" in private and labelled() == "abcd"


def exhaust_numpy():
    np.empty(2**55, np.uint8)


def exhaust_torch():
    torch.empty(2**55)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


FAULTS = [
    (exhaust_numpy, 1, "not enough memory"),
    (exhaust_torch, 1, "not enough memory"),
    pytest.param(die, 2, "was killed", marks=needs_fork),
]


@pytest.mark.parametrize(("fault", "jobs", "cause"), FAULTS)
def test_segment_loses_only_the_image_at_fault(fault, jobs, cause, monkeypatch, capsys):
    def faulty(pixels, **options):
        return fault() if pixels.name.endswith("b.png") else dpyseg.segment(pixels, **options)

    monkeypatch.setattr(commands, "segment", faulty)
    assert main(["segment", "in", "--out", "out", "--jobs", str(jobs)]) == 1
    (line,) = lines(capsys)
    assert "b.png" in line and cause in line and labelled() == "acd"


@needs_fork
def test_a_worker_that_is_killed_once_costs_nothing(monkeypatch):
    def unlucky(pixels, **options):
        if pixels.name.endswith("b.png") and not Path("died").exists():
            Path("died").touch()
            die()
        return dpyseg.segment(pixels, **options)

    monkeypatch.setattr(commands, "segment", unlucky)
    assert main(["segment", "in", "--out", "out", "--jobs", "2"]) == 0
    assert labelled() == "abcd" and Path("died").exists()


def _faulty(stage, fault, *arguments):
    return fault() if arguments[-1].name == "b" else REAL_TASKS[stage](*arguments)


REAL_TASKS = {
    name: getattr(tasks, name) for name in ("sample", "prepare", "survey", "visit", "label")
}


@pytest.mark.parametrize("stage", REAL_TASKS)
@pytest.mark.parametrize(("fault", "jobs", "cause"), FAULTS[1:])
def test_discover_loses_only_the_image_at_fault(stage, fault, jobs, cause, monkeypatch):
    monkeypatch.setattr(tasks, stage, partial(_faulty, stage, fault))
    result = dpyseg.discover("in", out="out", jobs=jobs, **QUICK)
    assert list(result.errors) == ["b"] and cause in result.errors["b"]
    assert labelled() == "acd" and result.names == list("acd")
    assert (dpyseg.load("out/model.npz").label("in/c.png") == result.labels("c")).all()
    assert "error" in json.loads(Path("out/summary.json").read_text())["images"]["b"]


@pytest.mark.parametrize("stage", ["sample", "visit"])
@pytest.mark.parametrize("change", [os.remove, partial(shutil.copy, "in/a.png")])
def test_a_photograph_that_goes_during_discover_costs_only_itself(stage, change, monkeypatch):
    Image.fromarray(landscape(1)[0]).resize((600, 400)).save("in/b.png")  # so it is read again
    done = []

    def meddling(*arguments):
        done.append(done or change("in/b.png"))
        return REAL_TASKS[stage](*arguments)

    monkeypatch.setattr(tasks, stage, meddling)
    result = dpyseg.discover("in", out="out", **QUICK)
    assert list(result.errors) == ["b"] and labelled() == "acd"
    assert Path("out/model.npz").exists() and "b.png" in Path("out/report.html").read_text("utf-8")


CHANNEL = 0


class Plain(Feature):
    def __init__(self, channel):
        super().__init__(4)
        self.channel = channel

    def describe(self, picture):
        return picture.rgb[..., self.channel]


def on_its_class(number):
    @dataclass(frozen=True)
    class Own(Feature):
        channel = number

        def describe(self, picture):
            return picture.rgb[..., self.channel]

    return Own(4)


def in_a_closure(number):
    class Own(Feature):
        def describe(self, picture):
            return picture.rgb[..., number]

    return Own(4)


def in_its_code(number):
    names = {"Feature": Feature, "__name__": "__main__"}
    exec(
        f"class Own(Feature):\n def describe(self, picture): return picture.rgb[..., {number}]",
        names,
    )
    return names["Own"](4)


def in_a_global(number):
    globals()["CHANNEL"] = number

    class Own(Feature):
        def describe(self, picture):
            return picture.rgb[..., CHANNEL]

    return Own(4)


def in_a_long_array(number):
    @dataclass(frozen=True, eq=False)
    class Own(Feature):
        table: np.ndarray = None

        def describe(self, picture):
            return picture.rgb[..., self.table[1000]]

    return Own(4, np.where(np.arange(2000) == 1000, number, 0))


@pytest.mark.parametrize(
    "make", [Plain, on_its_class, in_a_closure, in_its_code, in_a_global, in_a_long_array]
)
def test_the_cache_notices_a_setting_of_a_users_feature_wherever_it_is_kept(make):
    def words(number, out):
        result = dpyseg.discover("in/a.png", out=out, **QUICK | {"features": [make(number)]})
        return result.collection.shared.appearance

    assert fingerprint(make(0)) == fingerprint(make(0))  # so a killed run still resumes
    first, second = words(0, "out"), words(2, "out")
    assert second.equal(words(2, "fresh")) and not second.equal(first)


@pytest.mark.parametrize("command", ["segment", "discover --model hpy"])
def test_new_weights_in_a_models_folder_are_noticed(command):
    import transformers

    def run(seed, out):
        size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        if seed is not None:
            torch.manual_seed(seed)
            config = transformers.ViTConfig(patch_size=4, image_size=32, **size)
            transformers.AutoModel.from_config(config).save_pretrained("weights")
        options = ["--pretrained-model", "weights", "--out", out]
        assert main([*command.split(), "in/a.png", *options]) == 0
        summary = json.loads(Path(out, "summary.json").read_text())
        return summary.get("history") or summary["images"]["a"]["elbo"]

    first, second = run(0, "out"), run(1, "out")
    assert first != second == run(None, "fresh")


def test_an_unsupported_kind_in_a_folder_is_named(capsys):
    kinds = {"jxl": b"\xff\x0a", "pam": b"P7\n", "pfm": b"PF\n"}
    for suffix, start in kinds.items():
        Path(f"in/e.{suffix}").write_bytes(start + bytes(32))
    assert main(["segment", "in", "--out", "out", "--jobs", "1"]) == 1
    assert ["is not supported" in line for line in lines(capsys)] == [True] * len(kinds)
    assert labelled() == "abcd"
