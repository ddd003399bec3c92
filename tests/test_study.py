"""Running a study: its rows, its failures, its folder, and where it runs."""

import os
import shutil
import signal
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from PIL import Image
from planted import blank, halves, landscape, painted
from pyro.distributions import Gamma

import dpyseg
from dpyseg.analysis.footing import Labellings
from dpyseg.analysis.metrics import agreement
from dpyseg.api.cli.main import STUDIED, main
from dpyseg.api.study import run, tasks
from dpyseg.api.study.variants import BUILT_IN
from dpyseg.api.workers import eager_workers
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY, HPY, DirichletProcess, Independent, Matern, PitmanYor, Potts
from dpyseg.preprocessing import Colour, Watershed

SMALL = {"detail": None, "truncation": 4}
DATA = painted(halves(4, 6), halves(4, 8))
PAIR = {"dpy": DPY(**SMALL), "hpy": HPY(**SMALL)}
ROUGH = {"superpixels": Watershed(30), "features": [Colour()], "jobs": 1}


def results(study):
    return study.fits.drop(columns="seconds")


@pytest.fixture(scope="module")
def here():
    return dpyseg.study(PAIR, DATA, seeds=2, jobs=1)


@pytest.fixture
def photos(tmp_path):
    for kind in ("photos", "truth"):
        (tmp_path / kind).mkdir()
    for seed in range(2):
        rgb, materials = landscape(seed)
        Image.fromarray(rgb).save(tmp_path / f"photos/{seed}.png")
        np.save(tmp_path / f"truth/{seed}.npy", materials)
    return tmp_path / "photos"


@pytest.fixture
def calls(monkeypatch):
    """The seed of each fit, and an entry for each image that is preprocessed."""
    seen, solve, preprocess = (
        {"fits": [], "images": []},
        dpyseg.SegmentationFit.solve,
        tasks.preprocess,
    )

    def counted_solve(model, data, options):
        seen["fits"].append(options.seed)
        return solve(model, data, options)

    def counted_preprocess(pixels, **options):
        seen["images"].append(pixels)
        return preprocess(pixels, **options)

    monkeypatch.setattr(dpyseg.SegmentationFit, "solve", staticmethod(counted_solve))
    monkeypatch.setattr(tasks, "preprocess", counted_preprocess)
    return seen


def test_a_row_is_the_fit_that_one_would_make_by_hand(photos, calls, monkeypatch):
    monkeypatch.setattr(run, "IMAGES_AT_ONCE", 1)
    model = DPY(truncation=5)
    variants = {"own": model, "thesis": dpyseg.Variant(model, ThesisGuide, steps=3)}
    settings = {"truths": photos.with_name("truth"), "held_out": "colour", "seed": np.int8(4)}
    result = dpyseg.study(variants, photos, seeds=2, **settings, **ROUGH)
    assert len(calls["images"]) == 2 and len(result.fits) == 8
    assert result.measures == ["elbo", "held_out", "covering", "pri", "vi"]
    assert "4 of the fits of thesis did not converge" in repr(result)
    rows = result.fits.set_index(["variant", "image", "seed"])
    data = dpyseg.preprocess(
        photos / "1.png", superpixels=Watershed(30), features=[Colour()], seed=4
    )
    fit, row = dpyseg.fit(model, data, seed=5), rows.loc["own", "1", 5]
    scores = agreement(dpyseg.Segmentation(fit).labels, landscape(1)[1])
    expected = [fit.elbo, fit.held_out_score("colour", 5), *scores]
    assert row[result.measures].tolist() == pytest.approx(expected, rel=1e-4)
    with pytest.warns(dpyseg.FitWarning):
        fit = dpyseg.fit(model, data, guide=ThesisGuide, steps=3, seed=5)
    assert rows.loc[("thesis", "1", 5), "elbo"] == pytest.approx(fit.elbo, rel=1e-4)


def test_the_true_variant_is_first_or_tied_even_where_the_elbo_is_biased():
    settings = {"detail": None, "borders": None, "truncation": 12}
    variants = {
        "py": DPY(kernel=Matern(rank=16), **settings),
        "dp": DPY(kernel=Matern(rank=16), sticks=DirichletProcess(), **settings),
        "flat": DPY(kernel=Independent(), **settings),
    }
    drawn = [variants["py"].simulate(blank((10, 12), words=12), seed).data for seed in range(10)]
    ranking = dpyseg.study(variants, drawn, seeds=1, jobs=1).ranking(baseline="py")
    assert ranking.loc["dp", "low"] > 0  # so the plain test would crown the wrong sticks
    assert ranking["verdict"].to_dict() == {
        "dp": "within the bias",
        "py": "baseline",
        "flat": "py wins",
    }


def test_the_slack_counts_labellings_and_the_sticks_are_read_from_the_trace():
    def of(model):
        return Labellings.of(dpyseg.fit(model, painted(halves(4, 6))))

    wrapped = of(lambda data: DPY(sticks=PitmanYor(0.25, 2.0), **SMALL)(data))
    assert wrapped == ("discount 0.25, concentration 2", pytest.approx(np.log(4 * 3)))
    assert of(DPY(sticks=PitmanYor(0.25, Gamma(2.0, 1.0)), **SMALL)).sticks == "other"


def test_elbos_that_mean_nothing_together_are_not_compared():
    def bribed(data):
        PAIR["dpy"](data)
        pyro.factor("bribe", torch.tensor(500.0))

    potts = DPY(label_terms=[Potts()], **SMALL)
    variants = PAIR | {"bribed": bribed, "tempered": replace(PAIR["dpy"], detail=0.2)}
    variants |= {"potts": potts, "potts again": dpyseg.Variant(potts, ThesisGuide)}
    result = dpyseg.study(variants, painted(halves(4, 6)), seeds=1, jobs=1)
    pairs = result.differences[["first", "second"]].to_numpy().tolist()
    assert pairs == [["dpy", "hpy"], ["potts", "potts again"]]
    text = " ".join(repr(result).split())
    assert "bribed has factors that are not normalised" in text and "potts~" in text
    assert "tempered are not compared: the likelihood weights of 'colour' differ" in text
    assert "Nothing ranks these" in repr(result.select("dpy", "tempered"))


def fragile(data):
    if len(data[0]) == 24:
        raise KeyError("no such thing")
    return PAIR["hpy"](data)


def deadly(data):
    if len(data[0]) == 24:
        os.kill(os.getpid(), signal.SIGKILL)
    return PAIR["hpy"](data)


@pytest.mark.parametrize(
    ("model", "jobs", "cause"), [(fragile, 1, "KeyError: 'no such thing'"), (deadly, 2, "killed")]
)
def test_a_failed_fit_is_a_row_and_loses_no_other(here, model, jobs, cause):
    variants = {"dpy": PAIR["dpy"], "hpy": lambda data: model(data)}  # which pickle cannot send
    with pytest.warns(dpyseg.FitWarning, match="1 of 4 fits failed"):
        result = dpyseg.study(variants, DATA, seeds=1, jobs=jobs)
    assert result.fits["error"].notna().tolist() == [False, True, False, False]
    assert cause in result.fits["error"][1] and cause in repr(result)
    expected = here.fits.query("seed == 0")["elbo"].to_numpy()[[0, 2, 3]]
    assert result.fits["elbo"].dropna().tolist() == pytest.approx(expected)


def test_a_bad_image_or_truth_costs_only_its_own_rows(photos):
    (photos / "junk.png").write_text("no image")
    images = [photos / name for name in ("0.png", "1.png", "junk.png", "gone.png")]
    truths = [landscape(0)[1]] * 4
    with pytest.warns(dpyseg.FitWarning, match="3 of 4"):
        result = dpyseg.study(
            {"hpy": PAIR["hpy"]}, images, truths=truths, seeds=1, out=photos / "out", **ROUGH
        )
    good, *errors = result.fits["error"]
    assert pd.isna(good) and "Covering" in repr(result)
    for error, cause in zip(errors, ["1.png: it has shape", "junk.png", "gone.png"], strict=True):
        assert cause in error


def test_processes_and_a_cluster_give_the_same_rows(here):
    from distributed import Client

    pd.testing.assert_frame_equal(results(dpyseg.study(PAIR, DATA, seeds=2, jobs=2)), results(here))
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        there = dpyseg.study(PAIR, DATA, seeds=2, client=client)
    pd.testing.assert_frame_equal(results(there), results(here))


def wait_for(path):
    deadline = time.monotonic() + 30
    while path and not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_finished_work_does_not_wait_behind_a_slow_item(tmp_path):
    order = []
    with eager_workers(jobs=2) as mapper:
        for number, _ in mapper(wait_for, [tmp_path / "go"] + [None] * 40):
            order.append(number)
            if len(order) == 40:
                (tmp_path / "go").touch()
    assert sorted(order[:40]) == list(range(1, 41)) and order[40] == 0


def test_a_stopped_study_keeps_every_finished_fit(here, tmp_path, calls, monkeypatch):
    solve = dpyseg.SegmentationFit.solve

    def stopped(*arguments):
        if len(calls["fits"]) == 3:  # what a kill would leave, before any tidying up
            shutil.copytree(tmp_path / "first", tmp_path / "out")
            raise KeyboardInterrupt
        return solve(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(dpyseg.SegmentationFit, "solve", stopped)
        dpyseg.study(PAIR, DATA, seeds=2, jobs=1, out=tmp_path / "first")
    resumed = dpyseg.study(PAIR, DATA, seeds=2, jobs=1, out=tmp_path / "out")
    assert len(calls["fits"]) == 8
    for study in (resumed, dpyseg.Study.read_csv(tmp_path / "out/fits.csv")):
        pd.testing.assert_frame_equal(results(study), results(here))
    assert pd.read_csv(tmp_path / "out/differences.csv")["first"].tolist() == ["dpy"]


def test_only_what_has_changed_is_fitted_again(photos, tmp_path, calls):
    def fits_made(variants, **changes):
        calls["fits"].clear()
        settings = {"seeds": 1, "truths": tmp_path / "truth", "out": tmp_path / "out"} | ROUGH
        result = dpyseg.study(variants, photos, **settings | changes)
        saved = dpyseg.Study.read_csv(tmp_path / "out/fits.csv")
        pd.testing.assert_series_equal(saved.fits["elbo"], result.fits["elbo"])
        return len(calls["fits"])

    def closure(detail):
        return lambda data: replace(PAIR["hpy"], detail=detail)(data)

    one = {"a": PAIR["hpy"]}
    assert fits_made(one) == 2
    assert fits_made({"renamed": PAIR["hpy"]}) == 0 and len(calls["images"]) == 2
    assert fits_made(one, seeds=2) == 2
    assert [fits_made({"a": closure(detail)}) for detail in (1.0, 1.0, 2.0)] == [2, 0, 2]
    assert fits_made(one, superpixels=Watershed(20)) == 2
    Image.fromarray(landscape(0)[0][::-1]).save(photos / "0.png")
    assert fits_made(one) == 1
    np.save(tmp_path / "truth/1.npy", landscape(1)[1][::-1])
    assert fits_made(one) == 1
    for path in (tmp_path / "out/cache/fits").iterdir():
        path.write_text(path.read_text().replace('"elbo": -', '"elbo": '))
    assert fits_made(one) == 2


def test_the_folder_is_kept_by_the_rule_of_the_others(photos, tmp_path, calls, capsys):
    one, out = {"hpy": PAIR["hpy"]}, tmp_path / "out"
    dpyseg.study(one, DATA, seeds=1, jobs=1, out=out)
    assert main(["segment", str(photos), "--out", str(out)]) == 1
    assert "holds study, not segments" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no histogram 'depth'"):
        dpyseg.study(one, DATA, held_out="depth", jobs=1, out=out)
    with pytest.raises(ValueError, match=r"no histogram 'color', only \['colour'\]"):
        dpyseg.study(one, photos, held_out="color", out=out, **ROUGH)
    (out / "fits.csv").write_bytes(edited := (out / "fits.csv").read_bytes().replace(b"hpy", b"my"))
    with pytest.raises(ValueError, match="fits.csv was not written by dpyseg, or has been changed"):
        dpyseg.study(one, DATA, jobs=1, out=out)
    assert (out / "fits.csv").read_bytes() == edited and len(calls["fits"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": [DPY()]}, "variants by name"),
        ({"variants": {}}, "at least one variant"),
        ({"variants": {"a": DPY}}, "not its class"),
        ({"variants": {"a": (DPY(), ThesisGuide)}}, r"Variant\(model, guide\)"),
        ({"images": []}, "at least one image"),
        ({"images": [DATA]}, "Data of one image"),
        ({"seeds": 0}, "seeds must be"),
        ({"held_out": True}, "held_out names"),
        ({"truths": [halves(4, 6)]}, "2 images and 1 truths"),
        ({"truths": {"0": halves(4, 6)}}, "such as 1"),
        ({"truths": "folder"}, "goes with image files"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        dpyseg.study(**{"variants": PAIR, "images": DATA} | arguments, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_takes_built_in_and_saved_variants(photos, tmp_path, capsys):
    def command(*models):
        folders = ["--truth", tmp_path / "truth", "--out", tmp_path / "out", "--baseline", "hpy"]
        options = [photos / "0.png", *folders, "--seeds", 1, "--jobs", 1, "--no-borders"]
        return main(["study", *map(str, [*options, "--models", *models])])

    assert tuple(BUILT_IN) == STUDIED
    dpyseg.save_model(HPY(truncation=6), saved := tmp_path / "few.npz")
    assert command("hpy", saved, f"again={saved}") == 0
    assert "less hpy" in capsys.readouterr().out
    fits = pd.read_csv(tmp_path / "out/fits.csv")
    assert fits["variant"].tolist() == ["hpy", "few", "again"]
    assert fits["covering"].notna().all() and not fits["observes_borders"].any()
    assert "data:image/png" in (tmp_path / "out/report.html").read_text()
    for models, message in {
        ("hpy", "nonsense"): "neither a saved model nor one of dpy",
        ("hpy", "hpy"): "two variants are called hpy",
        ("dpy",): "baseline must be one of dpy",
    }.items():
        assert command(*models) == 1 and message in capsys.readouterr().err


def test_a_copy_of_an_image_is_no_further_evidence(photos):
    shutil.copy(photos / "0.png", photos / "again.png")
    result = dpyseg.study(PAIR, photos, seeds=1, **ROUGH)
    assert result.fits["image"].nunique() == 2
    assert "again is a copy of 0" in repr(result)


def test_a_table_read_again_says_which_elbo_it_cannot_rank(tmp_path):
    variants = PAIR | {"tempered": DPY(detail=0.3, truncation=4)}
    dpyseg.study(variants, DATA, seeds=1, jobs=1).to_csv(tmp_path / "fits.csv")
    assert "compares with that of tempered" in repr(dpyseg.Study.read_csv(tmp_path / "fits.csv"))
