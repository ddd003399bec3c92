"""The fields of a `Fit`, and its data, as the header and arrays of an archive."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint, simplex
from torch.nn import functional as F

from dpyseg import guides
from dpyseg.api.files.archive import nested, scene_arrays, scene_from, write_archive
from dpyseg.api.files.damage import (
    FLOATS,
    Arrays,
    FormatError,
    require,
    require_types,
    take,
    take_all,
)
from dpyseg.api.files.declarations import (
    from_json,
    given_or_saved,
    to_json,
    vocabulary_from,
    vocabulary_parts,
)
from dpyseg.inference.options import Options
from dpyseg.inference.record import Fit
from dpyseg.preprocessing import Corpus, Data, DenseSIFT, Feature, Scene, Superpixels
from dpyseg.preprocessing.sift import CELLS, ORIENTATIONS

_RECORD = {
    "elbo": float,
    "elbo_error": float,
    "terms": dict[str, float],
    "history": list[float],
    "start_elbos": list[float],
    "converged": bool,
    "notes": list[str],
    "seconds": float,
}
_OPTIONS = {"steps": int | None, "tolerance": float, "seed": int, "init": str | None}
ROUNDING = 1e-3  # how far probabilities may be from summing to 1
_PER_IMAGE = ("responsibilities", "category_probs")
_GUIDES: dict[str, Any] = {"default": None} | {n: getattr(guides, n) for n in guides.__all__}


def save_fit(fit: Fit, path: str | os.PathLike) -> None:
    header, arrays = _data_parts(fit.data)
    family = type(fit.guide) if fit.options.guide is not None else None
    steps, tolerance, init = fit.options.steps, float(fit.options.tolerance), fit.options.init
    options = {"steps": steps and int(steps), "tolerance": tolerance, "seed": int(fit.options.seed)}
    header |= {
        "kind": "fit",
        "model": to_json(fit.declared),
        "guide": next((name for name, known in _GUIDES.items() if known is family), None),
        "options": options | ({"init": init} if isinstance(init, str) else {}),
        "starts": [history for _, history in fit.other_starts],
        "record": {name: getattr(fit, name) for name in _RECORD},
    }
    arrays |= nested("params", fit.params)
    for number, (params, _) in enumerate(fit.other_starts):
        arrays |= nested(f"starts/{number}", params)
    for name in _PER_IMAGE:
        arrays |= {f"{name}/{number}": probs for number, probs in enumerate(getattr(fit, name))}
    write_archive(path, header, arrays)


def _data_parts(data: Data | Corpus) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(data, Corpus):
        counts = data.counts.byte() if data.counts.max() < 256 else data.counts
        return {"sift": to_json(data.sift), "total": data.total}, {"corpus": counts}
    header, arrays = vocabulary_parts(data.vocabulary) if data.vocabulary else ({}, {})
    for number, scene in enumerate(data):
        arrays |= nested(f"scenes/{number}", scene_arrays(scene))
    return header | {"images": len(data)}, arrays


def saved_record(header: dict[str, Any], guide: Any) -> dict[str, Any]:
    """The fields of a fit that `save_fit` put in the header, apart from the declaration."""
    guide = guide or _GUIDES[given_or_saved("guide", None, header["guide"])]
    record, options = header["record"], {"init": None} | header["options"]
    require_types(record, _RECORD)
    require_types(options, _OPTIONS)
    require_types({"starts": header["starts"]}, {"starts": list[list[float]]})
    require(len(record["start_elbos"]) == 1 + len(header["starts"]), "a start is missing")
    return record | {"options": Options(guide, **options)}


def saved_data(
    header: dict[str, Any],
    arrays: Arrays,
    superpixels: Superpixels | None,
    features: Sequence[Feature] | None,
) -> Any:
    """The data of a fit. Its arrays are removed from `arrays`, as they are by the next two."""
    if "corpus" in arrays:
        return _saved_corpus(header, arrays)
    by_image: dict[int, Arrays] = defaultdict(dict)
    for name, value in take_all(arrays, "scenes").items():
        number, _, own_name = name.partition("/")
        by_image[int(number)][own_name] = value
    require(len(by_image) == header["images"], f"it has {len(by_image)} of its images")
    scenes = [scene_from(by_image[number]) for number in range(len(by_image))]
    if "features" not in header and "superpixels" not in header:
        return Data(scenes)
    if header["superpixels"]:
        require(all(map(_spans_its_input, scenes)), "an image's size or mask is wrong")
    if all([features or header["features"], superpixels or header["superpixels"]]):
        return Data(scenes, vocabulary_from(header, arrays, superpixels, features))
    take_all(arrays, "vocabulary")  # a fit is whole without it, so own features need not be given
    return Data(scenes)


def _saved_corpus(header: dict[str, Any], arrays: Arrays) -> Corpus:
    counts = take(arrays, "corpus", ["uint8", *FLOATS], None)
    sift, total = from_json(header["sift"]), header["total"]
    require_types({"sift": sift, "total": total}, {"sift": DenseSIFT | None, "total": int | None})
    require(total is None or total >= len(counts), "it has more documents than its total")
    expected = sift and sift.span**2 * CELLS**2 * ORIENTATIONS
    require(expected in (None, counts[0].size), "its documents do not suit its DenseSIFT")
    return Corpus(torch.from_numpy(counts), sift, total)


def _spans_its_input(scene: Scene) -> bool:
    """Whether the graph has the shape of the input or its mask, as dpyseg's own graphs do."""
    if scene.mask is None and scene.graph.index.min() < 0:
        return False
    (height, width), (rows, columns) = scene.spanned_size, scene.graph.index.shape
    return abs(rows * width - columns * height) <= height + width


def saved_params(
    arrays: Arrays, prefix: str, expected: Mapping[str, tuple[Tensor, Constraint]]
) -> dict[str, Tensor]:
    """One start's parameters, given an example of each and its constraint."""
    stored, params = take_all(arrays, prefix), {}
    if {n: x.shape for n, x in stored.items()} != {n: x.shape for n, (x, _) in expected.items()}:
        raise FormatError("the saved parameters are not those of this model and guide")
    for name in list(stored):
        example, constraint = expected[name]
        value = torch.from_numpy(take(stored, name, FLOATS, None)).to(example.dtype)
        # Rounding alone can fail torch's own test of a simplex.
        tested = F.normalize(value.double(), 1, -1) if constraint is simplex else value
        require(constraint.check(tested).all(), f"{name!r} is out of its range")
        params[name] = value
    return params


def saved_beliefs(arrays: Arrays, shapes: Sequence[Sequence[tuple[int, int]]]) -> dict[str, Any]:
    """Each image's responsibilities and category probabilities, given their shapes."""
    beliefs = {}
    for name, own in zip(_PER_IMAGE, shapes, strict=True):
        tables = [take(arrays, f"{name}/{n}", FLOATS, x, -ROUNDING) for n, x in enumerate(own)]
        require(all(np.allclose(x.sum(1), 1, atol=ROUNDING) for x in tables), f"{name} are wrong")
        beliefs[name] = tables
    return beliefs
