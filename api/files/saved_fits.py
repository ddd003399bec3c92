"""The fields of a `Fit`, and its data, as the header and arrays of an archive."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from dpyseg import guides
from dpyseg.api.files.archive import (
    Arrays,
    nested,
    scene_arrays,
    scene_from,
    tensors,
    under,
    write_archive,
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
from dpyseg.preprocessing import Corpus, Data, Feature, Superpixels

_RECORD = ("elbo", "elbo_error", "terms", "history", "start_elbos", "converged", "notes", "seconds")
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


def saved_fields(header: dict[str, Any], arrays: Arrays, guide: Any) -> dict[str, Any]:
    """All that `save_fit` wrote but the declaration and the data."""
    guide = guide or _GUIDES[given_or_saved("guide", None, header["guide"])]
    saved = {name: header["record"][name] for name in _RECORD}
    saved |= {name: list(under(name, arrays).values()) for name in _PER_IMAGE}
    starts = enumerate(header["starts"])
    saved["other_starts"] = [(tensors(under(f"starts/{n}", arrays)), own) for n, own in starts]
    saved["params"] = tensors(under("params", arrays))
    return saved | {"options": Options(guide, **header["options"])}


def saved_data(
    header: dict[str, Any],
    arrays: Arrays,
    superpixels: Superpixels | None,
    features: Sequence[Feature] | None,
) -> Any:
    if "corpus" in arrays:
        counts = torch.from_numpy(arrays["corpus"])
        return Corpus(counts, from_json(header["sift"]), header["total"])
    by_image: list[Arrays] = [{} for _ in range(header["images"])]
    for name, value in under("scenes", arrays).items():
        number, _, own_name = name.partition("/")
        by_image[int(number)][own_name] = value
    # A fit is whole without its vocabulary, so a user's own features need not be given.
    known = (features or header.get("features")) and (superpixels or header.get("superpixels"))
    vocabulary = vocabulary_from(header, arrays, superpixels, features) if known else None
    return Data([scene_from(own) for own in by_image], vocabulary)
