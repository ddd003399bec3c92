"""A damaged file raises `FormatError`, or else gives just what it gave before."""

import copy
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import halves, painted

import dpyseg
from dpyseg.api.files import npz
from dpyseg.api.files.archive import read_archive, write_archive
from dpyseg.models import DPY, HPY

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
RELEASED = Path(__file__).parent / "released/format-1"
NAMES = ["dpy-masked", "hpy", "rlda", "extractor", "discovered/model"]


def parts(file):
    with np.load(file) as stored:
        arrays = dict(stored)
    return json.loads(arrays.pop("header").tobytes()), arrays


def packed(header, arrays):
    file = io.BytesIO()
    np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return file.getvalue()


@pytest.fixture
def opened(tmp_path):
    """All that a file's content loads as, seen by saving it again. None if it is refused."""

    def opened(content):
        (tmp_path / "in.npz").write_bytes(content)
        try:
            loaded = dpyseg.load(tmp_path / "in.npz")
        except dpyseg.FormatError:
            return None
        loaded.save(tmp_path / "out.npz")
        return (tmp_path / "out.npz").read_bytes()

    return opened


def with_first(array, value):
    array = array.astype(np.result_type(array, np.min_scalar_type(value)))
    array.flat[0] = value
    return array


def damaged_bytes(content, rng):
    content = bytearray(content)
    # Half of the damage goes to the zip's directory, which no checksum of the zip's covers.
    start = int(rng.integers(rng.choice([0, content.index(b"PK\1\2")]), len(content)))
    length = int(rng.integers(1, 200))
    match rng.integers(5):
        case 0:
            del content[start:]
        case 1:
            del content[start : start + length]
        case 2:
            content[start : start + length] = bytes(len(content[start : start + length]))
        case _:
            content[start] ^= 1 << int(rng.integers(8))
    return bytes(content)


def damaged_arrays(arrays, rng, plausible):
    name = str(rng.choice(list(arrays)))
    x, others = arrays[name], {key: value for key, value in arrays.items() if key != name}
    changed = [x[1:], x[..., 1:], x[None], x[:0], x.astype(str), x.astype(complex)]
    changed += [with_first(x, value) for value in (np.nan, np.inf, -np.inf)]
    if plausible or not name.endswith(("loc", "logits")) and "vocabulary" not in name:
        changed.append(with_first(x, -1))
    if plausible:
        changed += [x[::-1], x * 2, np.zeros_like(x)]
    elif name.startswith(("layers", "corpus")) or name.endswith("index"):
        del changed[0]  # with one row fewer, these may still be whole
    choices = [others, arrays | {f"{name}2": x}, others | {f"{name}2": x}]
    choices += [arrays | {name: value} for value in changed]
    return choices[rng.integers(len(choices))]


def damaged_header(header, rng, plausible):
    def places(value):
        keys = value if isinstance(value, dict) else range(min(len(value), 2))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    header = copy.deepcopy(header)
    found = list(places(header))
    parent, key = found[rng.integers(len(found))]
    values = [np.nan, np.inf, {"class": "Graph"}, [[["x"]]]]
    values += [None, -1, 0, 7, 10**12, "x", []] * plausible
    # Without a checksum, nothing shows that a term or a note was ever there.
    removable = plausible or (isinstance(parent, dict) and "likelihood" not in parent)
    if removable and rng.random() < 0.3:
        del parent[key]
    else:
        parent[key] = values[rng.integers(len(values))]
    return header


@pytest.mark.parametrize("checksum", [False, True], ids=["released", "saved now"])
@pytest.mark.parametrize("name", NAMES)
def test_random_damage_is_refused_or_harmless(name, checksum, opened):
    """Only a checksum can show a change to values that are plausible."""
    released = (RELEASED / f"{name}.npz").read_bytes()
    expected, rng = opened(released), np.random.default_rng(0)
    content = expected if checksum else released
    header, arrays = parts(io.BytesIO(content))
    assert opened(packed(header, arrays)) == expected
    for trial in range(40):
        for kind, damaged in {
            "bytes": damaged_bytes(content, rng),
            "arrays": packed(header, damaged_arrays(arrays, rng, checksum)),
            "header": packed(damaged_header(header, rng, checksum), arrays),
        }.items():
            harmless = opened(damaged) in (None, expected)
            assert harmless, (trial, kind)


@pytest.mark.parametrize("name", NAMES)
def test_no_array_can_be_lost(name, opened):
    header, arrays = parts(RELEASED / f"{name}.npz")
    for lost in arrays:
        assert opened(packed(header, {n: x for n, x in arrays.items() if n != lost})) is None, lost


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("hpy", {"images": 10**12}),
        ("hpy", {"images": 1}),
        ("hpy", {"starts": []}),
        ("hpy", {"kind": "cache"}),
        ("hpy", {"format": "other"}),
        ("hpy", {"version": 0}),
        ("rlda", {"total": 3}),
        ("discovered/model", {"sizes": [28, 84, 56]}),
        ("discovered/model", {"seed": -1}),
        ("extractor", {"settings": {"alpha": -1.0, "joint": True, "step": 1}}),
    ],
)
def test_a_header_must_agree_with_the_arrays(name, change, opened):
    header, arrays = parts(RELEASED / f"{name}.npz")
    assert opened(packed(header | change, arrays)) is None


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_was_saved_under_an_old_numpy_loads(name, opened):
    header, arrays = parts(RELEASED / f"{name}.npz")
    file = io.BytesIO(packed(header, arrays))
    with zipfile.ZipFile(file, "a") as archive, archive.open("allow_pickle.npy", "w") as entry:
        np.save(entry, False)
    assert opened(file.getvalue()) == opened(packed(header, arrays)) is not None


@pytest.mark.parametrize(("declared", "held"), [(10**12, 8), (2**29, 2**29)], ids=["shape", "bomb"])
def test_a_huge_array_is_refused_before_it_is_read(declared, held, tmp_path):
    path = tmp_path / "huge.npz"
    path.write_bytes((RELEASED / "extractor.npz").read_bytes())
    archive = zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED)
    with archive, archive.open("layers/2.npy", "w") as entry:
        layout = {"descr": "|u1", "fortran_order": False, "shape": (declared,)}
        np.lib.format.write_array_header_1_0(entry, layout)
        entry.write(bytes(held))
    load = dpyseg.load
    tracemalloc.start()
    try:
        with pytest.raises(dpyseg.FormatError, match="declares|limit"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_whatever_is_written_is_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "ALLOWANCE", 0)
    write_archive(tmp_path / "a.npz", {"kind": "cache"}, {"file": torch.zeros(10**6)})
    with read_archive(tmp_path / "a.npz") as (_, arrays):
        assert arrays["file"].shape == (10**6,)


@pytest.mark.parametrize(
    "model", [DPY(truncation=1), DPY(truncation=2), HPY(truncation=1, category_truncation=1)]
)
def test_the_smallest_fits_are_not_taken_for_damaged(model, tmp_path):
    for data in (painted(halves(1, 1)), painted(halves(2, 3), halves(1, 2))):
        for fit in dpyseg.fit(model, data, steps=1).restarts[:2]:
            fit.save(tmp_path / "fit.npz")
            assert dpyseg.load(tmp_path / "fit.npz").elbo == fit.elbo
