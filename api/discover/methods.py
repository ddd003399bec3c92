"""How `discover` and `teach` cut up and describe the images of a collection."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.presets import Preset, chosen_preset
from dpyseg.preprocessing import (
    Colour,
    Feature,
    ImageError,
    Palette,
    Pattern,
    Superpixels,
    Watershed,
)
from dpyseg.preprocessing.images.windows import open_scene
from dpyseg.preprocessing.vocabulary import check_methods

SUPERPIXEL_COUNT = 500  # in a photograph
WORDS = (8, 16, 32)
WITHOUT_WEIGHTS = (Colour(WORDS), Pattern(WORDS))  # beside superpixels that need no network
VOTERS = 5  # the images whose kind decides the default preset


class Methods(NamedTuple):
    """All that a vocabulary depends on, apart from the images."""

    superpixels: Superpixels
    features: tuple[Feature, ...]
    working_size: int


def collection_preset(
    items: Sequence[NamedImage],
    preset: Preset | str | None,
    working_size: Any,
    superpixels: Superpixels | None,
) -> Preset:
    """The preset that is named, or else that of most of the images, with the given settings."""
    spectral = preset is None and _mostly_spectral(items)
    chosen = chosen_preset(preset, spectral, superpixels=superpixels, working_size=working_size)
    if superpixels is None and chosen.superpixels == Watershed():
        return chosen.changed(superpixels=Watershed(SUPERPIXEL_COUNT))
    return chosen


def chosen_methods(
    preset: Preset,
    features: Sequence[Feature] | None,
    added: Sequence[Feature],
    beside_added: Sequence[Feature],
    usual: Sequence[Feature],
) -> Methods:
    """The features that are given, or else the preset's, with those `added` by a transformer.

    Photographs have the `usual` features, or beside a transformer's only those `beside_added`.
    """
    method = preset.superpixels
    check_methods(method, features)
    if (features := preset.shared_features if features is None else features) is not None:
        features = (*features, *added)
    else:
        usual = usual if isinstance(method, Watershed) else WITHOUT_WEIGHTS
        features = (*(beside_added if added else usual), *added, Palette())
    return Methods(method, features, preset.whole_size)


def _mostly_spectral(items: Sequence[NamedImage]) -> bool:
    votes = []
    for item in items[:: -(-len(items) // VOTERS)]:
        with suppress(ImageError):  # it gets its message later
            votes.append(open_scene(item.source).spectral)
    return 2 * sum(votes) > len(votes)
