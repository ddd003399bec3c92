"""Files that a released version saved still open, and give what they gave then."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from planted import halves
from pyro.infer import TraceEnum_ELBO
from released.added_sites import PROGRAMS
from released.make import results

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.models import DPY, Observers

FOLDERS = sorted((Path(__file__).parent / "released").glob("format-*"))
ADDED_SETTINGS = (  # since format 1
    ", likelihoods=(), label_terms=()",
    f", feature_weights=(), borders=None, observers={Observers()!r}",
    ", on=None",
)
FILES = [
    (folder, path.relative_to(folder).as_posix())
    for folder in FOLDERS
    for path in sorted(folder.rglob("*.npz"))
    if path.name != "expected.npz"
]


@pytest.mark.parametrize(("folder", "file"), FILES, ids=lambda part: Path(part).name)
def test_a_released_file_gives_its_old_results(folder, file, monkeypatch, tmp_path):
    monkeypatch.chdir(folder)
    with np.load("expected.npz") as arrays:
        expected = {n.partition(": ")[2]: arrays[n] for n in arrays if n.startswith(f"{file}: ")}
    loaded = dpyseg.load(file)
    loaded.save(tmp_path / "again.npz")
    for found in (results(loaded), results(dpyseg.load(tmp_path / "again.npz"))):
        assert found.keys() == expected.keys()
        for added in ADDED_SETTINGS if "declared" in found and folder == FOLDERS[0] else ():
            found["declared"] = found["declared"].replace(added, "")
            # `ContourKernel` now inherits its decay, and so lists that first.
            found["declared"] = re.sub(
                r"(decay=\S+), (sharpness=[\d.]+)", r"\2, \1", found["declared"]
            )
        for name, value in expected.items():
            if value.dtype.kind == "f":
                np.testing.assert_allclose(found[name], value, rtol=1e-3, atol=1e-3, err_msg=name)
            else:  # another processor may round a borderline superpixel the other way
                assert np.mean(found[name] == value) > 0.97, name


def test_every_kind_of_file_is_pinned():
    kinds = (dpyseg.Fit, dpyseg.TopicFit, dpyseg.Collection, dpyseg.Extractor)
    for folder in FOLDERS:
        loaded = [dpyseg.load(folder / file) for own, file in FILES if own == folder]
        assert all(any(isinstance(each, kind) for each in loaded) for kind in kinds)


def test_a_released_model_that_is_passed_again_keeps_its_old_defaults():
    path = FOLDERS[0] / "dpy-masked.npz"
    saved = dpyseg.load(path).declared
    written = replace(
        DPY(), **{n: getattr(saved, n) for n in ("sticks", "appearance", "detail", "truncation")}
    )
    assert dpyseg.load(path, model=written).declared == saved


def added_sites_file(name):
    return Path(__file__).parent / f"released/added-sites-1/{name}.npz"


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_released_fit_with_added_sites_opens_with_its_posterior(name, tmp_path):
    old = dpyseg.load(added_sites_file(name), model=PROGRAMS[name])
    old.save(tmp_path / "again.npz")
    fit = dpyseg.load(tmp_path / "again.npz", model=old.declared)  # with the defaults of its day
    assert adjusted_rand(fit.labels[0], halves(4, 6)) == 1
    if name == "kernel":  # the release fitted one draw of its site, so the ELBOs differ
        assert fit.intervals()["reach"] == pytest.approx((0.22, 0.6), rel=0.2)
        return
    elbo = TraceEnum_ELBO(40, max_plate_nesting=2, strict_enumeration_warning=False)
    assert -elbo.loss(fit.model, fit.guide, fit.data) == pytest.approx(fit.elbo, abs=2.5)


def test_released_hyperparameters_keep_their_normals():
    with np.load(added_sites_file("hyperpriors")) as old:
        loc, scale = old["params/concentration.loc"], old["params/concentration.scale"]
    fit = dpyseg.load(added_sites_file("hyperpriors"), model=PROGRAMS["hyperpriors"])
    place = fit.guide.structure(fit.data).hyperparameters.index("concentration")
    means, root = (fit.params[f"hyperparameters.{role}"] for role in ("loc", "scale_tril"))
    assert [means[place].item(), root[place].norm().item()] == pytest.approx(
        [loc.item(), scale.item()]
    )
