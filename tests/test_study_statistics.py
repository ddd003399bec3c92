"""A study's verdicts, on tables whose truth is known."""

import csv

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dpyseg import Study, plots
from dpyseg.analysis.paired import Estimate, holm


def table(scores, measure="elbo", **columns):
    """From an (images, seeds) array for each variant. Each of `columns` is by variant too."""
    rows = [
        {"variant": name, "image": f"i{image}", "seed": seed, measure: value}
        | {column: own[name] for column, own in columns.items()}
        for name, grid in scores.items()
        for (image, seed), value in np.ndenumerate(grid)
    ]
    return pd.DataFrame(rows)


def noise(images, seeds, seed=0):
    return np.random.default_rng(seed).normal(size=(images, seeds))


@pytest.mark.parametrize("shape", [(7, 1), (1, 7)])
def test_with_one_seed_or_one_image_it_is_students_paired_test(shape):
    gaps = 0.8 + noise(*shape)
    found, expected = Estimate.of(gaps), stats.ttest_1samp(gaps.ravel(), 0)
    assert found.p() == pytest.approx(expected.pvalue)
    assert found.mean + found.margin == pytest.approx(expected.confidence_interval().high)


def test_unmatched_seeds_get_welchs_test():
    first, second = noise(1, 4)[0], 1 + 3 * noise(1, 6, seed=1)[0]
    expected = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert Estimate.between(first, second).p() == pytest.approx(expected)


def test_seeds_are_not_counted_as_images():
    gaps = 0.3 + noise(6, 1)
    assert Estimate.of(gaps.repeat(50, 1)) == pytest.approx(Estimate.of(gaps))


@pytest.mark.parametrize(("images", "seeds"), [(1, 3), (2, 3), (5, 1), (5, 3), (40, 4)])
@pytest.mark.parametrize(("by_image", "by_seed"), [(0, 0), (3, 0), (1, 1)])
def test_noise_of_any_source_is_rarely_called_a_difference(images, seeds, by_image, by_seed):
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        gaps = rng.normal(size=(images, seeds))
        gaps += by_image * (images > 1) * rng.normal(size=(images, 1))
        gaps += by_seed * (seeds > 1) * rng.normal(size=seeds)
        found.append(Estimate.of(gaps).p() <= 0.05)
    assert np.mean(found) <= 0.085


def test_holms_adjustment():
    adjusted = holm([0.03, np.nan, 0.01, 0.04, 0.9])
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.9])


def test_many_equal_variants_have_no_winner_and_a_real_lead_is_found():
    scores = {f"v{n}": noise(12, 2, n) + 50 * noise(12, 1, 99) for n in range(12)}
    equal = Study(table(scores)).differences
    assert ((equal["low"] > 0) | (equal["high"] < 0)).any()  # which pair by pair would be called
    assert set(equal["verdict"]) == {"within the noise"}
    scores["v5"] += 4
    result = Study(table(scores))
    assert result.ranking().index[0] == "v5"
    assert set(result.ranking()["verdict"][1:]) == {"v5 wins"}
    assert "v5 beats" in repr(result)


def test_one_lucky_seed_decides_nothing():
    lucky = noise(6, 3) - 0.5
    lucky[2, 1] = 400
    result = Study(table({"lucky": lucky, "steady": noise(6, 3, seed=1)}))
    assert result.differences["verdict"].tolist() == ["within the noise"]
    assert "the difference is within the noise" in repr(result)


def test_one_fit_each_tells_nothing_and_one_image_is_said_to_be_one():
    once = Study(table({"a": np.array([[100.0]]), "b": np.array([[0.0]])}))
    assert once.differences["verdict"].tolist() == ["too few fits to tell"]
    thrice = Study(table({"a": 100 + noise(1, 3), "b": noise(1, 3, seed=1)}))
    assert "a beats b" in repr(thrice) and "this image alone" in " ".join(repr(thrice).split())


def test_a_difference_within_the_monte_carlo_error_is_noise_however_steady():
    scores = {"a": np.full((1, 3), 1.0), "b": np.zeros((1, 3))}
    for error, verdict in ((0.0, "a wins"), (2.0, "within the noise")):
        fits = table(scores, elbo_error={"a": error, "b": error})
        assert Study(fits).differences["verdict"].tolist() == [verdict]


def test_only_other_sticks_need_a_lead_beyond_the_slack():
    scores = {"py": noise(20, 1), "dp": 5 + noise(20, 1, 1), "py2": 5 + noise(20, 1, 2)}
    scores["far"] = 50 + noise(20, 1, 3)
    sticks = {"py": "a", "py2": "a", "dp": "b", "far": "b"}
    result = Study(table(scores, sticks=sticks, slack=dict.fromkeys(scores, 15.0)))
    verdicts = result.ranking(baseline="py")["verdict"].to_dict()
    assert verdicts == {
        "far": "far wins",
        "py2": "py2 wins",
        "dp": "within the bias",
        "py": "baseline",
    }


def test_a_lower_vi_wins_and_a_draw_counts_half():
    low = np.array([[1.0], [1.0], [1.0], [3.0]])
    ranking = Study(table({"high": np.array([[2.0], [3.0], [1.0], [2.5]]), "low": low}, "vi"))
    row = ranking.ranking("vi").loc["high"]
    assert (row["against"], row["difference"], row["wins"]) == ("low", 0.625, 0.375)
    turned = ranking.ranking("vi", baseline="high").loc["low"]
    assert (turned["low"], turned["high"], turned["wins"]) == (-row["high"], -row["low"], 0.625)


def test_failing_on_the_hard_images_wins_nothing():
    hardness = -1000.0 * np.arange(8)[:, None]
    fragile = hardness - 10 + noise(8, 2)
    fragile[5:], fragile[0, 1] = np.nan, np.nan
    result = Study(table({"fragile": fragile, "sound": hardness + noise(8, 2, seed=1)}))
    ranking = result.ranking()
    assert ranking.index.tolist() == ["sound", "fragile"]
    assert ranking.loc["fragile", "difference"] == pytest.approx(-10, abs=1.5)
    assert "0% of 5" in repr(result)


def test_names_stay_text_in_a_spreadsheet_a_page_and_a_plot(tmp_path):
    names = ["=1+1", "'quoted", "<b>$x^^$", "NA", "007", "-1"]
    result = Study(table({name: noise(3, 1, n) - 5 for n, name in enumerate(names)}))
    result.to_csv(path := tmp_path / "fits.csv")
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows[::3]] == ["'=1+1", "''quoted", *names[2:5], "'-1"]
    assert float(rows[0]["elbo"]) < 0
    pd.testing.assert_frame_equal(Study.read_csv(path).fits, result.fits)
    assert "<b>$" not in result._repr_html_() and "&lt;b&gt;$" in result._repr_html_()
    figure = plots.study(result)
    figure.canvas.draw()
    assert {label.get_text() for label in figure.axes[0].get_yticklabels()} == set(names)
    plt.close(figure)


def test_the_plot_shows_each_interval_on_the_given_axes():
    result = Study(table({"a": noise(5, 1), "b": 3 + noise(5, 1, seed=1)}))
    figure, ax = plt.subplots()
    assert plots.study(result, "elbo", baseline="a", axes=ax) is figure
    interval = result.ranking(baseline="a").loc["b", ["low", "high"]].tolist()
    assert interval in [list(line.get_xdata()) for line in ax.lines]
    plt.close(figure)


def test_bad_requests_are_refused():
    fits = table({"a": noise(2, 1), "b": noise(2, 1)})
    for message, call in {
        "one row for each": lambda: Study(pd.concat([fits, fits])),
        "column 'seed'": lambda: Study(fits.drop(columns="seed")),
        "not 'vi'": lambda: Study(fits).ranking("vi"),
        "not 'c'": lambda: Study(fits).summary(baseline="c"),
        "no two variants": lambda: plots.study(Study(fits).select("a")),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_name_with_a_comma_reads_as_one():
    scores = {"plain": 9 + noise(8, 1), "smooth, no borders": noise(8, 1, seed=1)}
    assert 'plain beats "smooth, no borders".' in repr(Study(table(scores)))
