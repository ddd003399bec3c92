import json
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from planted import halves, painted

import dpyseg
from dpyseg.analysis import held_out
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY, HPY, ContourKernel, DirichletProcess, SquaredExponential

DATA = painted(halves(8, 10))
SMOOTH = DPY(kernel=SquaredExponential(), detail=None, truncation=6)


@pytest.fixture(scope="module")
def fits():
    return {
        "hpy": dpyseg.fit(HPY(detail=None), DATA),
        "thesis": dpyseg.fit(SMOOTH, DATA, guide=ThesisGuide),
        "smooth": dpyseg.fit(SMOOTH, DATA),
        "contours": dpyseg.fit(DPY(detail=None, kernel=ContourKernel()), DATA),
    }


def test_the_table_is_ranked_and_complete(fits):
    table = dpyseg.compare(fits, seeds=1)
    assert [row.name for row in table] == sorted(fits, key=lambda name: -fits[name].elbo)
    row = table["thesis"]
    assert (row.model, row.guide, row.segments, row.spread) == ("DPY", "ThesisGuide", 2, None)
    assert row.elbo == pytest.approx(sum(row.terms.values()))
    assert {row.verdict for row in table.rows[1:]} == {"too few fits to tell"}
    assert row.error == 0 < table["smooth"].error
    assert [row.name for row in table if row.conditional] == ["contours"]
    assert "contours*" in repr(table)
    assert "conditional on the image's contours" in repr(table)
    assert json.loads(json.dumps(table.records()))[0]["name"] == table[0].name


def test_the_spread_comes_from_refitting_with_other_seeds(fits):
    by_hand = [fits["smooth"], *(dpyseg.fit(SMOOTH, DATA, seed=seed) for seed in (1, 2))]
    expected = np.std([fit.elbo for fit in by_hand], ddof=1)
    assert expected > 0
    assert dpyseg.compare({"smooth": fits["smooth"]})[0].spread == pytest.approx(expected)
    assert dpyseg.compare({"smooth": by_hand})[0].spread == pytest.approx(expected)


def shifted(fit, *shifts):
    return [replace(fit, elbo=fit.elbo + shift) for shift in shifts]


def test_a_lucky_seed_decides_nothing_and_a_steady_lead_does(fits):
    fit = fits["smooth"]
    seeds = {"lucky": (400, -6, -5), "steady": (0, 1, -1), "behind": (-40, -41, -42)}
    table = dpyseg.compare({name: shifted(fit, *own) for name, own in seeds.items()})
    verdicts = [("steady", "first"), ("lucky", "within the noise"), ("behind", "worse")]
    assert [(row.name, row.verdict) for row in table] == verdicts
    assert table["lucky"].elbo == fit.elbo - 5


def test_a_small_lead_of_other_sticks_is_put_down_to_the_guide(fits):
    fit = replace(fits["smooth"], elbo_error=0.01)
    other = dpyseg.fit(replace(SMOOTH, sticks=DirichletProcess()), DATA)
    other = replace(other, elbo=fit.elbo, elbo_error=0.01)
    for lead, verdict in ((2, "within the bias"), (20, "worse")):
        leading = shifted(other, lead, lead + 0.1, lead - 0.1)
        table = dpyseg.compare({"py": shifted(fit, 0, 0.1, -0.1), "dp": leading})
        assert table["py"].verdict == verdict


def test_a_factor_that_is_not_normalised_buys_no_rank(fits):
    def bribed(data):
        SMOOTH(data)
        pyro.factor("bribe", torch.tensor(500.0))

    table = dpyseg.compare({"bribed": dpyseg.fit(bribed, DATA), "plain": fits["smooth"]}, seeds=1)
    assert [row.name + row.marks for row in table] == ["plain", "bribed~"]
    assert table[1].verdict == "not ranked" and table[1].elbo > table[0].elbo + 400


def test_elbos_of_different_things_are_not_ranked(fits):
    counts = DATA[0].counts["colour"]
    cases = {
        "counts of 'colour' in image 0 differ": dpyseg.fit(SMOOTH, painted(halves(8, 10), seed=1)),
        "weights of 'colour' in image 0 differ": dpyseg.fit(DPY(detail=5.0), DATA),
        "only one of them observes 'more'": dpyseg.fit(
            SMOOTH, DATA.with_counts([{"colour": counts, "more": counts + 1}])
        ),
    }
    for message, other in cases.items():
        with pytest.raises(ValueError, match=message):
            dpyseg.compare({"smooth": fits["smooth"], "other": other})


def test_held_out_scores_rank_fits_whose_elbos_do_not_compare(fits):
    table = dpyseg.compare(
        {"hpy": dpyseg.fit(HPY(detail=5.0), DATA), "smooth": fits["smooth"]},
        held_out="colour",
        seeds=2,
    )
    assert [row.name for row in table] == ["smooth", "hpy"]
    # Knowing a superpixel's half gives the entropy of one class; not knowing it, that of both.
    one, other = 0.7 * np.eye(8)[:2] + 0.3 / 8
    both = (one + other) / 2
    assert table["smooth"].held_out == pytest.approx(one @ np.log(one), abs=0.2)
    assert table["hpy"].held_out == pytest.approx(both @ np.log(both), abs=0.15)
    with pytest.raises(ValueError, match="no histogram 'depth'"):
        dpyseg.compare(fits, held_out="depth")


def test_the_refit_never_sees_the_held_out_counts(fits, monkeypatch):
    seen, refit = [], dpyseg.Fit.refit
    monkeypatch.setattr(
        dpyseg.Fit, "refit", lambda fit, seed, data: seen.append(data) or refit(fit, seed, data)
    )
    fits["smooth"].held_out_score("colour", seed=3)
    hidden = held_out.hidden_superpixels(DATA, seed=3)[0]
    assert hidden.sum() == 16
    assert ((seen[0][0].counts["colour"].sum(1) == 0).numpy() == hidden).all()
