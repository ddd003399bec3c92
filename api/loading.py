"""`load`, which reads whatever dpyseg has saved."""

import os
from collections.abc import Sequence
from typing import Any

import pyro

from dpyseg.api.features.extractor import Extractor
from dpyseg.api.features.topic_fit import TopicFit
from dpyseg.api.files.archive import read_archive
from dpyseg.api.files.damage import (
    Arrays,
    FormatError,
    require,
    require_taken,
)
from dpyseg.api.files.declarations import given_or_saved, to_json, vocabulary_from
from dpyseg.api.files.saved_fits import saved_beliefs, saved_data, saved_params, saved_record
from dpyseg.api.files.saved_models import saved_model
from dpyseg.api.files.upgrading import as_it_was, upgrade_declarations, upgrade_params
from dpyseg.api.fitting import record_for
from dpyseg.api.segmentation_fit import Collection
from dpyseg.api.teach.classes import Classes
from dpyseg.guides import Guide, RLDAGuide
from dpyseg.guides.base import BaseGuide
from dpyseg.inference.measuring import belief_shapes
from dpyseg.inference.pairing import at_params, pair, reading
from dpyseg.inference.record import Fit
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing import Feature, Superpixels
from dpyseg.preprocessing.exclusion import public


@public
def load(
    path: str | os.PathLike,
    *,
    model: Program | None = None,
    guide: type[BaseGuide] | Program | None = None,
    features: Sequence[Feature] | None = None,
    superpixels: Superpixels | None = None,
) -> Any:
    """Read what `save_model` wrote, or the `save` of a fit, of classes or of an `Extractor`.

    A file holds no code. If you saved a model, guide, features or superpixel method with parts
    of your own, pass it again here.

    Raises
    ------
    FormatError
        If the file is damaged or comes from a newer format, or a part of your own is missing.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> dpyseg.segment(skimage.data.coffee()).fit.save("coffee.npz")
    >>> dpyseg.load("coffee.npz").labels[0].shape
    (400, 600)
    """
    with read_archive(path) as (header, arrays):
        kinds = ("model", "extractor", "collection", "classes", "fit")
        require(header["kind"] in kinds, "it is of no known kind")
        if header["kind"] == "model":
            return saved_model(header, arrays)
        if header["kind"] == "extractor":
            return Extractor.from_archive(header, arrays)
        if header["version"] == 1:
            upgrade_declarations(header, arrays)
            model = model and as_it_was(model)
        declared = given_or_saved("model", model, header["model"])
        if header["model"] not in (None, to_json(declared)):
            raise FormatError(f"{path} was saved with another model: leave out model=")
        if header["kind"] != "fit":
            labeller = Collection if header["kind"] == "collection" else Classes
            vocabulary = vocabulary_from(header, arrays, superpixels, features)
            return labeller.from_archive(header, arrays, declared, vocabulary)
        data = saved_data(header, arrays, superpixels, features)
        try:
            return _fit(declared, data, saved_record(header, guide), header, arrays)
        except Exception as error:
            if isinstance(error, FormatError) or (model is None and guide is None):
                raise
            raise FormatError(f"{path} does not suit the model or guide given: {error}") from error


def _fit(
    declared: Program, data: Any, saved: dict[str, Any], header: dict[str, Any], arrays: Arrays
) -> Fit:
    """The fit that has the remaining arrays. Running its programs once shows which they expect."""
    family, example = saved["options"].guide, data
    record = record_for(declared, family, data)
    if record is TopicFit:  # its parameters are the same for one document as for all
        family, example = family or RLDAGuide, data.batch(slice(1))
    with isolated() as store:
        model, guide = pair(declared, family, example)
        guide(example)
        structure = reading(model, guide, example)
        shapes = belief_shapes(structure, guide, example)
        values = dict(pyro.get_param_store().items())
    prefix, constraints = guide.prefix if isinstance(guide, BaseGuide) else "", store["constraints"]
    expected = {name.removeprefix(prefix): (x, constraints[name]) for name, x in values.items()}
    places = ["params", *(f"starts/{number}" for number in range(len(header["starts"])))]
    if header["version"] == 1 and isinstance(guide, Guide):
        for place in places:
            upgrade_params(arrays, place, structure, {name: x for name, (x, _) in expected.items()})
    params, *others = (saved_params(arrays, place, expected) for place in places)
    starts = list(zip(others, header["starts"], strict=True))
    stored = {name: params[name.removeprefix(prefix)] for name in values}
    saved = saved | saved_beliefs(arrays, shapes) | at_params(model, guide, stored, constraints)
    require_taken(arrays)
    return record(declared=declared, data=data, other_starts=starts, **saved)
