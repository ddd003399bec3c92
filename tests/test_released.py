"""Files that a released version saved still open, and give what they gave then."""

from pathlib import Path

import numpy as np
import pytest
from released.make import results

import dpyseg

FOLDERS = sorted((Path(__file__).parent / "released").glob("format-*"))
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
