import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser

import numpy as np
import pyro
import pytest
import torch
from distributed import Client, LocalCluster
from PIL import Image
from planted import landscape

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.api.cli.main import main
from dpyseg.api.discover import cache, tasks
from dpyseg.preprocessing import Colour, Watershed

SETTINGS = {
    "superpixels": Watershed(120),
    "features": [Colour((4, 8, 16))],
    "batch_size": 4,
    "batches": 9,
}


@pytest.fixture(scope="module")
def local(album):
    return dpyseg.discover(album, **SETTINGS)


def flat(images):
    return np.concatenate([image.ravel() for image in images])


def assert_same(result, expected):
    torch.testing.assert_close(
        result.collection.shared.appearance,
        expected.collection.shared.appearance,
        rtol=1e-5,
        atol=1e-5,
    )
    assert result.history == pytest.approx(expected.history, rel=1e-6)
    assert all((result.labels(n) == expected.labels(n)).all() for n in range(10))


@pytest.mark.parametrize("model", ["dpy", "hpy"])
def test_planted_materials_are_found_with_their_number(album, model):
    state = torch.get_rng_state()
    result = dpyseg.discover(album, model=model, **SETTINGS)
    assert len(result.shares) == 4
    assert sum(result.shares.values()) == pytest.approx(1)
    assert (
        adjusted_rand(flat(map(result.labels, range(10))), flat(landscape(n)[1] for n in range(10)))
        > 0.9
    )
    assert not list(pyro.get_param_store())
    assert torch.get_rng_state().equal(state)


def test_a_loaded_collection_labels_old_and_new_images_with_the_same_ids(local, album, tmp_path):
    local.save(tmp_path / "model.npz")
    collection = dpyseg.load(tmp_path / "model.npz")
    assert (collection.label(album / "3.png") == local.labels("3")).all()
    pixels, materials = landscape(21)
    found = flat([*map(local.labels, range(10)), collection.label(pixels)])
    assert adjusted_rand(found[-materials.size :], materials.ravel()) > 0.85
    truth = flat([*(landscape(n)[1] for n in range(10)), materials])
    ids = [
        np.bincount(found[: -materials.size][truth[: -materials.size] == m]).argmax()
        for m in range(4)
    ]
    assert (found[-materials.size :] == np.array(ids)[materials.ravel()]).mean() > 0.93
    fit = collection.fit(pixels)
    draws = pyro.infer.Predictive(fit.model, guide=fit.guide, num_samples=2)(fit.data)
    assert draws["categories"].shape == (2, 16, 1)


def test_arrays_work_and_the_temporary_cache_goes_with_the_result():
    result = dpyseg.discover([landscape(0)[0]], **SETTINGS | {"batches": 1})
    folder = result.scenes.folder
    assert result.labels(0).shape == landscape(0)[1].shape
    assert folder.exists()
    del result
    assert not folder.parent.exists()


def test_local_processes_give_the_local_result(local, album):
    assert_same(dpyseg.discover(album, jobs=2, **SETTINGS), local)


@pytest.fixture
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_two_dask_workers_with_two_threads_each_give_the_local_result(local, album, client):
    assert_same(dpyseg.discover(album, client=client.scheduler.address, **SETTINGS), local)
    done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(done) == 2
    assert min(done.values()) > 5


def test_losing_a_worker_mid_run_loses_nothing(local, album, client, tmp_path):
    victim, killed = min(client.run(os.getpid).values()), []

    def kill_after_the_first_checkpoint():
        for _ in range(6000):
            if list(tmp_path.glob("cache/checkpoint-*")):
                os.kill(victim, signal.SIGKILL)
                return killed.append(not list(tmp_path.glob("labels/*")))
            time.sleep(0.02)

    thread = threading.Thread(target=kill_after_the_first_checkpoint, daemon=True)
    thread.start()
    assert_same(dpyseg.discover(album, client=client, out=tmp_path, **SETTINGS), local)
    assert killed == [True]
    assert victim not in client.run(os.getpid).values()


KILLED = """
import os, signal, sys
import dpyseg
from dpyseg.api.discover import tasks
from dpyseg.preprocessing import Colour, Watershed

visit, visits = tasks.visit, []

def fatal(*arguments):
    visits.append(1)
    if len(visits) == 16:  # within the fifth minibatch
        os.kill(os.getpid(), signal.SIGKILL)
    return visit(*arguments)

tasks.visit = fatal
dpyseg.discover(sys.argv[1], out=sys.argv[2], **{settings})
"""


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(local, album, tmp_path, monkeypatch):
    program = KILLED.format(settings=SETTINGS)
    assert (
        subprocess.run([sys.executable, "-c", program, album, tmp_path]).returncode
        == -signal.SIGKILL
    )
    visits, visit = [], tasks.visit
    monkeypatch.setattr(tasks, "visit", lambda *arguments: visits.append(1) or visit(*arguments))
    monkeypatch.delattr(cache, "preprocess")  # all of it is cached
    assert_same(dpyseg.discover(album, out=tmp_path, **SETTINGS), local)
    assert len(visits) == 30 - 14  # three epochs, less the four minibatches that were finished


def test_the_cache_follows_content_and_settings_and_survives_damage(album, tmp_path):
    folder = shutil.copytree(album, tmp_path / "in")

    def run(out, **changes):
        return dpyseg.discover(folder, out=tmp_path / out, **SETTINGS | {"batches": 1} | changes)

    run("used")
    Image.fromarray(landscape(33)[0]).save(folder / "0.png")
    assert_same(run("used"), run("fresh"))
    changed = run("used", superpixels=Watershed(60))
    assert len(changed.labelled[0].categories) < 80
    for path in (tmp_path / "used/cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:200])
    assert_same(run("used", superpixels=Watershed(60)), changed)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_command_writes_labels_a_report_and_a_model(album, tmp_path, capsys):
    folder, out = shutil.copytree(album, tmp_path / "in"), tmp_path / "out"
    for path in sorted(folder.iterdir())[4:]:
        path.unlink()
    odd = '<script>"Ünï" & co'
    (folder / "0.png").rename(folder / f"{odd}.png")
    (folder / "<b>broken.jpg").write_text("not an image")
    assert main(["discover", str(folder), "--out", str(out), "--model", "hpy"]) == 1
    assert (
        sum("broken.jpg: not an image" in line for line in capsys.readouterr().err.splitlines())
        == 1
    )

    labels = np.asarray(Image.open(out / f"labels/{odd}.png"))
    assert (labels.dtype, labels.shape) == (np.uint16, landscape(0)[1].shape)
    summary = json.loads((out / "summary.json").read_text())
    assert sorted(map(int, summary["images"][odd]["shares"])) == np.unique(labels).tolist()
    page = Page((out / "report.html").read_text("utf-8"))
    assert odd in page.text
    assert "<b>broken.jpg" in page.text
    assert all(f"category {id_}" in page.text for id_ in summary["shares"])
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    assert all(
        attributes["src"].startswith("data:") for tag, attributes in page.tags if tag == "img"
    )

    assert (
        main(
            ["label", str(out / "model.npz"), str(album / "0.png"), "--out", str(tmp_path / "new")]
        )
        == 0
    )
    assert (np.asarray(Image.open(tmp_path / "new/labels/0.png")) == labels).all()


def test_bad_requests_are_refused(album, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="model must be"):
        dpyseg.discover(album, model=dpyseg.models.DPY())
    with pytest.raises(ValueError, match="lead out"):
        dpyseg.discover({"../a": album / "0.png"}, out=tmp_path)
    with pytest.raises(dpyseg.ImageError, match="no image could be read.*gone.png"):
        dpyseg.discover(tmp_path / "gone.png")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ValueError, match=r"\[cluster\]"):
        dpyseg.discover(album, client="127.0.0.1:8786")
