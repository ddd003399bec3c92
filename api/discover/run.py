"""`discover`: the categories that a collection of images shares."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from dpyseg.api.discover import tasks
from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.discover.methods import WORDS, chosen_methods, collection_preset
from dpyseg.api.discover.result import Discovery
from dpyseg.api.discover.session import session
from dpyseg.api.files.finding import named_images
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.files.names import Names, category_names
from dpyseg.api.presets import Preset
from dpyseg.api.segmentation_fit import Collection
from dpyseg.inference.minibatch.global_step import Schedule
from dpyseg.inference.record import FitWarning
from dpyseg.models import HPY, Appearance, Borders, GraphKernel, MultiImageDPY
from dpyseg.models.base import MAX_TRUNCATION
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.kernels.contours import ContourKernel
from dpyseg.preprocessing import (
    Colour,
    Content,
    Embedding,
    Feature,
    Superpixels,
)
from dpyseg.preprocessing.checks import check_count, check_positive, check_seed
from dpyseg.preprocessing.features import MEAN_SPECTRUM
from dpyseg.preprocessing.images.reading import ImageSource
from dpyseg.preprocessing.palette import PALETTE
from dpyseg.preprocessing.pretrained import pretrained_features
from dpyseg.preprocessing.vocabulary import Vocabulary

APPEARANCE = Appearance(concentration=0.3, adaptation=0.9, data_share=0.2)
_SETTINGS: dict[str, Any] = {
    "appearance": APPEARANCE,
    "truncation": 16,
    "detail": 1.5,
    "feature_weights": (),
    "borders": None,
}
MODELS = {"dpy": MultiImageDPY(kernel=ContourKernel(), **_SETTINGS), "hpy": HPY(**_SETTINGS)}
#: Words that lie plainly apart are not mixed within a kind of thing, so their prior need not grow
#: with the data. A prior that did would swamp a rare category.
PALETTE_APPEARANCE = Appearance(concentration=0.1, adaptation=0.0)
#: It must outweigh the other histograms together. Those reach beyond a small thing, and so find it
#: like the ground around it, and like small things of any other kind.
PALETTE_WEIGHT = 4.0
DISTINCT_BANDS = 12
FEATURES = (Content(), Colour(WORDS), Embedding(WORDS))
#: Beside `Content`, which says what things are, these only help, and count for less.
MINOR_WEIGHTS = {"colour": 0.6, "embedding": 0.3}

Images = ImageSource | Iterable[ImageSource] | Mapping[str, ImageSource]


def discover(
    images: Images,
    *,
    model: str | HierarchicalModel = "dpy",
    breadth: float | None = None,
    names: Names | None = None,
    preset: Preset | str | None = None,
    working_size: int | Literal["full"] | None = None,
    superpixels: Superpixels | None = None,
    features: Sequence[Feature] | None = None,
    pretrained: bool | str = False,
    out: str | os.PathLike | None = None,
    batch_size: int = 32,
    batches: int = 16,
    client: Any = None,
    jobs: int = 1,
    progress: bool = False,
    seed: int = 0,
) -> Discovery[Collection]:
    """Find the categories that recur in a collection of images. Their number is inferred.

    Parameters
    ----------
    images
        Files, folders, arrays or PIL images, or a mapping from names to images.
    model
        ``"dpy"``, ``"hpy"``, or a declaration of `MultiImageDPY` or `HPY`.
    breadth
        From about 0.02, for many narrow categories, to 0.5, for a few broad ones. It is the
        `data_share` of each of the model's likelihoods, which is 0.2 for the two named models.
    names
        For the categories that the same call found before, as in `Collection.named`.
    preset, working_size
        As for `segment`. The preset gives the superpixels and its `shared_features`. No image is
        cut into tiles, so the working size is at most 1,024² pixels.
    superpixels, features, pretrained
        As for `preprocess`. The features of photographs are content, colour and embedding, or with
        `pretrained` its words alone. A `Palette` joins them if small things plainly stand out.
    out
        A folder for label images, the table of cover, the report, the saved model, and the cache
        from which a run that was killed resumes. Without it, a temporary folder holds the cache.
    batch_size, batches
        The images in a minibatch, and the number of global steps. Every image is labelled,
        whether or not a minibatch held it.
    client
        A Dask `Client`, or its scheduler's address. Its workers must see the same files.
    jobs
        Without a client, the number of local processes. A script that asks for more than one
        needs, except on Linux, the usual ``if __name__ == "__main__":``.
    progress
        Whether to show progress bars.
    seed
        The same seed gives the same result, wherever the work runs.

    Warns
    -----
    FitWarning
        For each image that cannot be read, and if every category is in use.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> result = dpyseg.discover([skimage.data.coffee(), skimage.data.chelsea()], batches=2)
    >>> result.labels(0).shape, result.collection.label(skimage.data.rocket()).shape
    ((400, 600), (427, 640))
    """
    if isinstance(model, str) and model not in MODELS:
        raise ValueError(f"model must be one of {list(MODELS)} or a declaration, not {model!r}")
    declared = MODELS[model] if isinstance(model, str) else model
    if not isinstance(declared, HierarchicalModel):
        raise ValueError(f"model must be HPY(...) or MultiImageDPY(...), not {model!r}")
    if breadth is not None:
        check_positive("breadth", breadth)
        declared = _with_breadth(declared, breadth)
    check_seed(seed)
    for name, value in {"batch_size": batch_size, "batches": batches, "jobs": jobs}.items():
        check_count(name, value, 10**6)
    path = None if out is None else Path(out).absolute()
    items = [NamedImage(*named) for named in named_images(images, path).items()]
    chosen = collection_preset(items, preset, working_size, superpixels)
    added = pretrained_features(pretrained)  # beside which any others only blur the categories
    methods = chosen_methods(chosen, features, added, (), FEATURES)
    if isinstance(model, str) and chosen.shared_features is not None:
        declared = _with_borders(declared, chosen.model.borders)
    given = {} if names is None else category_names(names, MAX_TRUNCATION)
    named = tuple(sorted(given.items()))
    with session(items, path, client, jobs, progress, seed) as run:
        stages, items = run.stages, run.items
        schedule = Schedule(len(items), batch_size, batches, seed)
        contents = {item.name: item.digest for item in items}
        request = cache_key(declared, methods, schedule, contents, named, fitted=True)
        run.begin(request)
        scenes = stages.scenes(items, methods)
        list(stages.each("Preprocessing", partial(tasks.prepare, scenes), stages.usable(items)))
        for adapted in (_with_palette, _with_band_weight, _with_minor_weights):
            declared = adapted(declared, scenes.vocabulary)
        state = stages.train(items, scenes, declared, schedule)
        collection = Collection(declared, scenes.vocabulary, state.shared, seed)
        collection = collection.named(names) if names is not None else collection
        task = partial(tasks.label, scenes, collection, state.prior)
        labelled = stages.label(items, task, collection, run.folder, request)
        result = Discovery(
            collection, stages.usable(items), labelled, stages.errors, state.history, scenes
        )
        run.finish(result)
    if len(result.shares) == declared.category_truncation > 1:
        warnings.warn("ran out of categories: raise category_truncation", FitWarning, stacklevel=2)
    return result


def _with_borders(model: HierarchicalModel, borders: Borders | None) -> HierarchicalModel:
    """Only the network's contours are sure enough to shape a kernel. Others are observed."""
    if isinstance(model, MultiImageDPY):
        model = replace(model, kernel=GraphKernel())
    return replace(model, borders=borders)


def _with_palette(model: HierarchicalModel, vocabulary: Vocabulary) -> HierarchicalModel:
    """With settings for the palette if it observes one, and none otherwise. Its own come first."""
    likelihoods = {PALETTE: PALETTE_APPEARANCE} | dict(model.likelihoods)
    weights = {PALETTE: PALETTE_WEIGHT} | dict(model.feature_weights)
    if PALETTE not in vocabulary.centres or PALETTE not in (model.histograms or [PALETTE]):
        del likelihoods[PALETTE], weights[PALETTE]
    return replace(model, likelihoods=likelihoods, feature_weights=weights)


def _with_band_weight(model: HierarchicalModel, vocabulary: Vocabulary) -> HierarchicalModel:
    """Neighbouring bands say the same, so many count as few. The model's own weight comes first."""
    if (bands := vocabulary.columns("values").get(MEAN_SPECTRUM, 0)) <= DISTINCT_BANDS:
        return model
    weights = {MEAN_SPECTRUM: DISTINCT_BANDS / bands} | dict(model.feature_weights)
    return replace(model, feature_weights=weights)


def _with_minor_weights(model: HierarchicalModel, vocabulary: Vocabulary) -> HierarchicalModel:
    """The model's own weights come first."""
    if Content().name not in (model.histograms or vocabulary.centres):
        return model
    return replace(model, feature_weights=MINOR_WEIGHTS | dict(model.feature_weights))


def _with_breadth(model: HierarchicalModel, breadth: float) -> HierarchicalModel:
    """A likelihood of the user's own that has no `data_share` stays as it is."""

    def widened(part: Any) -> Any:
        return replace(part, data_share=breadth) if hasattr(part, "data_share") else part

    likelihoods = {name: widened(own) for name, own in dict(model.likelihoods).items()}
    return replace(model, appearance=widened(model.appearance), likelihoods=likelihoods)
