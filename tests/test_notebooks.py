from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def has_figures(notebook):
    return any(
        "image/png" in out.get("data", {}) or "image/jpeg" in out.get("data", {})
        for cell in notebook.cells
        for out in cell.get("outputs", [])
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_can_be_read_as_it_is_and_runs(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, 4)
    assert path.stat().st_size < 1_000_000
    assert has_figures(notebook)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    assert has_figures(NotebookClient(notebook, timeout=300).execute(cwd=str(tmp_path)))
