"""`teach`: named classes for a whole collection, from marks on a few of its images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dpyseg.api.discover import tasks
from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.discover.methods import WORDS, Methods, chosen_methods, collection_preset
from dpyseg.api.discover.run import Images
from dpyseg.api.discover.session import session
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.files.image_results import ImageResult
from dpyseg.api.files.names import Names
from dpyseg.api.files.sources import choice_of
from dpyseg.api.presets import Preset
from dpyseg.api.teach.classes import Classes
from dpyseg.api.teach.pairing import Markers, marked_images
from dpyseg.api.teach.regions import RegionCache
from dpyseg.api.teach.result import Teaching
from dpyseg.inference.classes import (
    ImageRegions,
    LookSpace,
    fit_classes,
    region_looks,
    telling_words,
    worth_marking,
)
from dpyseg.inference.minibatch.global_step import SAMPLE_IMAGES
from dpyseg.models import TaughtClasses
from dpyseg.models.isolation import single_threaded
from dpyseg.preprocessing import (
    Colour,
    Embedding,
    Feature,
    ImageError,
    Mean,
    Pattern,
    Superpixels,
    Watershed,
)
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL
from dpyseg.preprocessing.pretrained import pretrained_features

#: A transformer's features tell classes apart far better, and know of the context themselves.
PRETRAINED_MODEL = TaughtClasses(
    regions=replace(TaughtClasses.regions, detail=15.0),
    spread=0.03,
    shrinkage=0.1,
    unmarked_weight=1.0,
    look_weights={"colour": 0.25},
    context=0.0,
    stretch=10.0,
    temperature=1.3,
)
FEATURES = (Colour(WORDS), Pattern(WORDS), Embedding(WORDS))
SUGGESTIONS = 5


def teach(
    images: Images,
    markers: Markers,
    *,
    names: Names | None = None,
    model: TaughtClasses | None = None,
    preset: Preset | str | None = None,
    working_size: int | Literal["full"] | None = None,
    superpixels: Superpixels | None = None,
    features: Sequence[Feature] | None = None,
    pretrained: bool | str = False,
    out: str | os.PathLike | None = None,
    client: Any = None,
    jobs: int = 1,
    progress: bool = False,
    seed: int = 0,
) -> Teaching:
    """Learn classes from marks on a few images, and label every image with the markers' ids.

    Parameters
    ----------
    images
        Files, folders, arrays or PIL images, or a mapping from names to images.
    markers
        A folder of marker files that are named as their images are, or a mapping from an image's
        name or number to a file or to (H, W) ids, which are 0 where there is no mark.
    names
        Of the classes: a text file, a list that starts at id 1, or a mapping from ids.
    model
        The default is ``TaughtClasses()`` or, with `pretrained`, settings that suit that.
    superpixels, features, pretrained
        As for `preprocess`. The default features are colour, pattern and embedding or, with
        `pretrained`, colour and the transformer's mean features. A `Palette` joins them if small
        things plainly stand out.
    preset, working_size, out, client, jobs, progress, seed
        As for `discover`. After further marks, only the images that got them are fitted again.

    Raises
    ------
    ValueError
        Before any fitting, if markers have the wrong size or no image, or only one class.

    Warns
    -----
    FitWarning
        For each unmarked image that cannot be read.

    Examples
    --------
    >>> import dpyseg, numpy as np, skimage.data
    >>> marks = np.zeros((400, 600), int)
    >>> marks[140:160, 280:300], marks[20:40, 540:560] = 1, 2
    >>> photos = [skimage.data.coffee(), skimage.data.chelsea()]
    >>> result = dpyseg.teach(photos, {0: marks}, names=["coffee", "table"])
    >>> result.labels(1).shape, result.worth_marking, result.cover["name"].tolist()[:2]
    ((300, 451), ['1'], ['coffee', 'table'])
    """
    usual = model is None
    model = (PRETRAINED_MODEL if pretrained else TaughtClasses()) if model is None else model
    if not isinstance(model, TaughtClasses):
        raise ValueError(f"model must be TaughtClasses(...), not {model!r}")
    check_seed(seed)
    check_count("jobs", jobs, 10**6)
    path = None if out is None else Path(out).absolute()
    items, legend = marked_images(images, markers, names, path)
    means = [*map(Mean, pretrained_features(pretrained))]
    chosen = collection_preset(items, preset, working_size, superpixels)
    methods = chosen_methods(chosen, features, means, [Colour(WORDS)], FEATURES)
    methods = _guided(methods, pretrained)
    if usual and chosen.shared_features is not None:
        # Other contours have other densities, and only in photographs does context help.
        regions = replace(model.regions, borders=chosen.model.borders)
        model = replace(model, regions=regions, context=0.0)
    with session(items, path, client, jobs, progress, seed) as run:
        stages, items = run.stages, run.items
        contents = {item.name: (item.digest, item.markers_digest) for item in items}
        settings = model, methods, seed, legend.names()
        run.begin(request := cache_key(settings, contents, fitted=True))
        scenes = stages.scenes(items, methods)
        key = cache_key(scenes.folder.name, model.regions, seed, fitted=True)
        cache = RegionCache(
            stages.cache / f"regions-{key}", scenes.vocabulary, model.regions, legend, seed
        )
        ids, sample = np.array(legend.ids), _sample(stages.usable(items))
        found = list(stages.each("Regions", partial(_looks, cache, ids), sample))
        for item in items:  # the classes would otherwise depend on which images could be used
            if item.markers is not None and item.name in stages.errors:
                raise ImageError(stages.errors[item.name])
        looks = [own for _, own in found]
        with single_threaded():
            space = LookSpace.of(model, looks)
            factors, history = fit_classes(model, region_looks(model, space, looks, len(ids)))
            telling = telling_words(model, space, factors, looks)
            suggested = [found[n][0].name for n in worth_marking(model, space, looks, SUGGESTIONS)]
        called = tuple(legend.names().get(id_, f"class {id_}") for id_ in legend.ids)
        classes = Classes(model, scenes.vocabulary, ids, called, space, factors, telling, seed)
        labelled = stages.label(
            items, partial(_label, cache, classes), classes, run.folder, request
        )
        suggested = [name for name in suggested if name not in stages.errors]
        result = Teaching(
            classes, stages.usable(items), labelled, stages.errors, tuple(history), cache, suggested
        )
        run.finish(result, worth_marking=suggested)
    return result


def _guided(methods: Methods, pretrained: bool | str) -> Methods:
    """The patch features describe the regions and, if they are DINOv2's, guide the contours."""
    for own in pretrained_features(pretrained):
        if type(methods.superpixels) is Watershed and own.model == DEFAULT_MODEL:
            guided = replace(methods.superpixels, pretrained=True, patches=own.patches)
            return methods._replace(superpixels=guided)
    return methods


def _sample(items: list[NamedImage]) -> list[NamedImage]:
    """The images that shape the classes: the marked ones, and a bounded number of the others."""
    ordered = sorted(items, key=lambda item: (item.markers is None, item.digest, item.name))
    return ordered[: sum(item.markers is not None for item in items) + SAMPLE_IMAGES]


def _looks(cache: RegionCache, ids: np.ndarray, item: NamedImage) -> ImageRegions:
    return cache(item).numbered(ids)


def _label(
    cache: RegionCache, classes: Classes, record: dict[str, Any] | None, item: NamedImage
) -> tuple[tasks.LabelledImage, ImageResult | None]:
    """As `tasks.label`. It fits nothing that is not cached, so the record need not carry more."""
    found, typicality = classes.classified(cache(item))
    result = None
    if record:
        labels = cache.with_marks(tasks.enlarged(found.scene, found.grid, item), item)
        own = {"digest": item.digest, "marked": item.markers is not None}
        own |= choice_of(item.source)
        result = ImageResult.of(
            item.name, {"labels": labels}, own | found.entry() | record, item.source
        )
    return tasks.labelled(found, typicality), result
