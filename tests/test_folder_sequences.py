"""Random sequences of runs, kills and a user's changes, with the rule checked after each step."""

import hashlib
import io
import itertools
import json
import os
import random
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from planted import landscape

import dpyseg
from dpyseg.api.cli.main import main
from dpyseg.preprocessing import Colour, Watershed

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
OUT, STEPS = Path("out"), 30


@cache
def segments(content, detail):
    with warnings.catch_warnings(action="ignore"):
        return dpyseg.segment(Image.open(io.BytesIO(content)), detail=detail).labels


@cache
def categories(model, content):
    Path("model-copy").write_bytes(model)
    return dpyseg.load("model-copy").label(Image.open(io.BytesIO(content)))


class User:
    """Knows every photograph that there has been, and every file that is the user's own."""

    def __init__(self, seed, holds):
        self.rng, self.holds, self.serial = random.Random(seed), holds, itertools.count(100 * seed)
        self.photographs, self.own, self.retouched, self.held = {}, {}, set(), {}
        self.setting, self.finished, self.places = 0, 0, {}
        for folder in ("one", "two"):
            for name in "ab":
                self.photograph(Path(folder, f"{name}.png"))

    def photograph(self, path):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(landscape(next(self.serial))[0][::4, ::4]).save(path)
        self.photographs[digest(path)] = path.read_bytes()
        self.note_place(path)

    def note_place(self, path):
        """New content at the same place in the same folder counts as the same photograph."""
        place = path.parent.stat().st_ino, path.name
        self.retouched.add(self.places.get(place))
        self.places[place] = digest(path)

    def run(self):
        folder = self.rng.choice(self.folders())
        self.given = list(folder.glob("*.png"))
        if self.holds == "segments":
            options = [["--detail", "0.7"], ["--detail", "3"], ["--uncertainty"]][self.setting]
            status = main(["segment", str(folder), "--out", "out", "--jobs", "1", *options])
        elif (OUT / "model.npz").exists() and self.rng.random() < 0.4:
            status = main(["label", "out/model.npz", str(folder), "--out", "out", "--jobs", "1"])
        else:
            quick = {"superpixels": Watershed(12), "features": [Colour(6)], "batches": 1}
            try:
                status = len(dpyseg.discover(folder, out=OUT, seed=self.setting, **quick).errors)
            except ValueError:
                status = 1
        if status == 0:
            self.finished += 1
            assert "pending" not in summary() and not list(OUT.rglob(".*"))
            listed = {entry.get("digest") for entry in summary()["images"].values()}
            assert self.own or {digest(path) for path in self.given} <= listed
        else:
            assert self.own or not self.given, "only the user's files may stop a run"

    def kill(self):
        """End a run at once, just before one of its changes to the folder."""
        left = self.rng.randrange(14)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return
        try:
            countdown = itertools.count(left, -1)

            def deadly(change):
                def call(path, *rest, **options):
                    if path.exists() and "cache" not in path.parts and next(countdown) == 0:
                        os._exit(0)
                    return change(path, *rest, **options)

                return call

            Path.replace, Path.unlink = deadly(Path.replace), deadly(Path.unlink)
            self.run()
            os._exit(0)
        finally:
            os._exit(1)

    def change_settings(self):
        self.setting = (self.setting + self.rng.choice([1, 2])) % 3

    def edit(self):
        for path in self.pick(self.outputs()):
            path.write_bytes(path.read_bytes() + b"\n")
            self.own[path] = path.read_bytes()

    def add_own_file(self):
        path = OUT / self.rng.choice(["uncertainty/a.png", "labels/c.png", "labels/z.png", "x.txt"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.own.setdefault(path, b"mine"))

    def delete(self):
        for path in self.pick(self.outputs()):
            path.unlink()
            self.own.pop(path, None)

    def put_own_files_away(self):
        for path in self.own:
            path.unlink()
        self.own = {}

    def rename(self):
        for path in self.pick(self.inputs()):
            if not (target := path.with_stem(self.rng.choice("abc"))).exists():
                path.rename(target)
                self.note_place(target)

    def move_folder(self):
        folder = self.rng.choice(self.folders())
        folder.rename(f"moved{next(self.serial)}")
        self.photograph(folder / "a.png")

    def retouch(self):
        for path in self.pick(self.inputs()):
            self.photograph(path)

    def remove_photograph(self):
        for path in self.pick(self.inputs()):
            path.unlink()

    def folders(self):
        return sorted(path for path in Path().iterdir() if path.is_dir() and path != OUT)

    def inputs(self):
        return [path for folder in self.folders() for path in folder.glob("*.png")]

    def outputs(self):
        return [p for p in OUT.rglob("[!.]*") if p.is_file() and "cache" not in p.parts]

    def pick(self, paths):
        return self.rng.sample(sorted(paths), min(len(paths), 1))

    def check(self, action):
        assert {path: path.read_bytes() for path in self.own} == self.own
        files = {p.stem: p for p in OUT.glob("labels/*.png") if p not in self.own}
        if not (OUT / "summary.json").exists() or OUT / "summary.json" in self.own:
            self.held = {name: self.held[name] for name in self.held.keys() & files.keys()}
            return
        entries, pending = summary()["images"], summary().get("pending", {})
        assert files.keys() <= entries.keys() | pending.keys()
        model, held = OUT / "model.npz", {}
        for name, path in files.items():
            with Image.open(path) as image:
                labels, record = np.asarray(image), json.loads(image.info["dpyseg result"])
            entry = record if name in pending else entries[name]
            content, held[name] = self.photographs[entry["digest"]], entry["digest"]
            if self.holds == "segments":
                assert (labels == segments(content, entry["detail"])).all()
                assert entry["segments"] == labels.max() + 1
            elif model.exists() and model not in self.own:
                assert (labels == categories(model.read_bytes(), content)).all()
        if self.holds == "segments":  # one photograph never takes the place of another
            for name in self.held.keys() & held.keys():
                assert held[name] == self.held[name] or self.held[name] in self.retouched
            if action in ("run", "kill"):
                assert self.held.keys() <= held.keys() | pending.keys()
        self.held = held


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def summary():
    return json.loads((OUT / "summary.json").read_text())


ACTIONS = {"run": 7, "kill": 5, "change_settings": 3, "edit": 2, "add_own_file": 1, "delete": 2}
ACTIONS |= {"put_own_files_away": 2, "rename": 1, "move_folder": 1, "retouch": 1}
ACTIONS |= {"remove_photograph": 0.5}


@pytest.mark.filterwarnings("ignore::dpyseg.FitWarning", "ignore:.*fork")
@pytest.mark.parametrize("holds", ["segments", "categories"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("DPYSEG_SEQUENCES", 3))))
def test_the_rule_holds_after_every_step(seed, holds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user = User(seed, holds)
    actions = user.rng.choices(list(ACTIONS), list(ACTIONS.values()), k=STEPS)
    for action in ["run", *actions, "put_own_files_away", "run"]:
        print(action)
        getattr(user, action)()
        user.check(action)
    assert user.finished
