"""`load`, which reads whatever dpyseg has saved."""

import os
from collections.abc import Sequence
from typing import Any

import pyro
import torch

from dpyseg.api.features.extractor import Extractor
from dpyseg.api.features.topic_fit import TopicFit
from dpyseg.api.files.archive import FormatError, read_archive
from dpyseg.api.files.declarations import given_or_saved, to_json, vocabulary_from
from dpyseg.api.files.saved_fits import saved_data, saved_fields
from dpyseg.api.fitting import record_for
from dpyseg.api.segmentation_fit import Collection
from dpyseg.guides import RLDAGuide
from dpyseg.guides.base import BaseGuide
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.pairing import at_params, pair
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
    """Read what the `save` of a `Fit`, `Collection` or `Extractor` wrote.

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
            shared = SharedFactors(words, sticks, tuple(header["sizes"]))
            return Collection(declared, vocabulary, shared, header["seed"])
        saved = saved_fields(header, arrays, guide)
        data = saved_data(header, arrays, superpixels, features)
    family, example = saved["options"].guide, data
    record = record_for(declared, family, data)
    if record is TopicFit:  # its parameters are the same for one document as for all
        family, example = family or RLDAGuide, data.batch(slice(1))
    saved |= _programs(declared, family, example, saved["params"])
    return record(declared=declared, data=data, **saved)


def _programs(declared: Program, family: Any, data: Any, params: dict[str, Any]) -> dict[str, Any]:
    """The model and guide at the saved parameters. Running them once shows which they expect."""
    with isolated() as store:
        model, guide = pair(declared, family, data)
        guide(data)
        prefix = guide.prefix if isinstance(guide, BaseGuide) else ""
        expected = dict(pyro.get_param_store().items())
    shapes = {name.removeprefix(prefix): value.shape for name, value in expected.items()}
    if shapes != {name: value.shape for name, value in params.items()}:
        raise FormatError("the saved parameters are not those of this model and guide")
    stored = {name: params[name.removeprefix(prefix)] for name in expected}
    return at_params(model, guide, stored, store["constraints"])
