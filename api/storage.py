"""Saving a fit, and loading a fit or a collection."""

import os
from collections.abc import Sequence
from typing import Any

import pyro
import torch

from dpyseg import guides
from dpyseg.archive import (
    Arrays,
    FormatError,
    nested,
    read_archive,
    scene_arrays,
    scene_from,
    tensors,
    under,
    write_archive,
)
from dpyseg.collection import Collection
from dpyseg.declarations import (
    from_json,
    given_or_saved,
    to_json,
    vocabulary_from,
    vocabulary_parts,
)
from dpyseg.extractor import Extractor
from dpyseg.fitting import Fit
from dpyseg.guides import RLDAGuide
from dpyseg.guides.family import Family
from dpyseg.inference.categories import Shared
from dpyseg.inference.options import Options
from dpyseg.inference.pairing import at_params, pair
from dpyseg.models.randomness import seeded
from dpyseg.models.structure import Program
from dpyseg.preprocessing import Corpus, Data, Feature, Superpixels

_RECORD = ("elbo", "elbo_error", "terms", "history", "start_elbos", "converged", "notes", "seconds")
_PER_IMAGE = ("responsibilities", "category_probs")
_GUIDES: dict[str, Any] = {name: getattr(guides, name) for name in guides.__all__} | {
    "default": None
}


def save_fit(fit: Fit, path: str | os.PathLike) -> None:
    header, arrays = _data_parts(fit.data)
    family = type(fit.guide) if fit.options.guide is not None else None
    options = {
        "steps": fit.options.steps and int(fit.options.steps),
        "tolerance": float(fit.options.tolerance),
        "seed": int(fit.options.seed),
    }
    if isinstance(fit.options.init, str):
        options["init"] = fit.options.init  # type: ignore[assignment]
    header |= {
        "kind": "fit",
        "model": to_json(fit.declared),
        "guide": next((name for name, known in _GUIDES.items() if known is family), None),
        "options": options,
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


def load(
    path: str | os.PathLike,
    *,
    model: Program | None = None,
    guide: type[Family] | Program | None = None,
    features: Sequence[Feature] | None = None,
    superpixels: Superpixels | None = None,
) -> Fit | Collection | Extractor:
    """Read what the `save` of a `Fit`, `Collection` or `Extractor` wrote.

    A file holds no code. If you saved a model, guide, features or superpixel method with parts
    of your own, pass it again here.

    Raises
    ------
    FormatError
        If the file is damaged or comes from a newer format, or a part of your own is missing.
    """
    with read_archive(path) as (header, arrays):
        if header["kind"] == "extractor":
            return Extractor.from_archive(header, arrays)
        declared = given_or_saved("model", model, header["model"])
        if header["model"] not in (None, to_json(declared)):
            raise FormatError(f"{path} was saved with another model: leave out model=")
        if header["kind"] == "collection":
            words, sticks = torch.from_numpy(arrays["words"]), torch.from_numpy(arrays["sticks"])
            if len(words) != declared.category_truncation:
                raise FormatError(f"{path} has {len(words)} categories, unlike this model")
            vocabulary = vocabulary_from(header, arrays, superpixels, features)
            return Collection(
                declared, vocabulary, Shared(words, sticks, tuple(header["sizes"])), header["seed"]
            )
        if guide is None:
            guide = _GUIDES[given_or_saved("guide", None, header["guide"])]
        data = _data_from(header, arrays, superpixels, features)
        params, options = (
            tensors(under("params", arrays)),
            Options(guide=guide, **header["options"]),
        )
        record = {name: header["record"][name] for name in _RECORD}
        record["other_starts"] = [
            (tensors(under(f"starts/{n}", arrays)), history)
            for n, history in enumerate(header["starts"])
        ]
        record |= {name: list(under(name, arrays).values()) for name in _PER_IMAGE}
    return Fit.of(
        **record,
        **_programs(declared, guide, data, params),
        data=data,
        declared=declared,
        options=options,
    )


def _data_from(
    header: dict[str, Any],
    arrays: Arrays,
    superpixels: Superpixels | None,
    features: Sequence[Feature] | None,
) -> Data | Corpus:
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


def _programs(
    declared: Program, family: Any, data: Data | Corpus, params: dict[str, torch.Tensor]
) -> dict[str, Any]:
    """The model and guide at the saved parameters. Running them once shows which they expect."""
    with seeded(0), pyro.get_param_store().scope() as store:
        model, guide = pair(declared, family, data)
        guide(data.batch(slice(1)) if isinstance(guide, RLDAGuide) else data)  # type: ignore[union-attr]
        prefix = guide.prefix if isinstance(guide, Family) else ""
        shapes = {name.removeprefix(prefix): x.shape for name, x in pyro.get_param_store().items()}
    if shapes != {name: value.shape for name, value in params.items()}:
        raise FormatError("the saved parameters are not those of this model and guide")
    stored = {
        (prefix + name if prefix + name in store["params"] else name): x
        for name, x in params.items()
    }
    return at_params(model, guide, stored, store["constraints"])
