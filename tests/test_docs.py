"""The manual's examples run."""

import re
from pathlib import Path

import pytest
from PIL import Image

import dpyseg

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(p.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, photo, photo_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("photo.jpg", "a.jpg", "b.jpg"):
        Image.fromarray(photo).save(name)
    given = {"dpyseg": dpyseg, "data": photo_data, "__name__": __name__}
    names = dict(given)
    for example in EXAMPLE.findall(page.read_text("utf-8")):
        exec(example, names)
    assert names.keys() - given.keys() - {"__builtins__"}


def test_each_recipe_of_the_cookbook_is_under_15_lines():
    recipes = EXAMPLE.findall((ROOT / "docs/cookbook.md").read_text("utf-8"))
    assert len(recipes) > 10
    assert max(len(recipe.splitlines()) for recipe in recipes) < 15
