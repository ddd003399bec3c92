"""How `discover` and `teach` cut up and describe the images of a collection."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.presets import Preset, chosen_preset
from dpyseg.preprocessing import (
    Colour,
    Embedding,
    Feature,
    ImageError,
    Palette,
    Pattern,
    Superpixels,
    Watershed,
)
from dpyseg.preprocessing.images.windows import open_scene
from dpyseg.preprocessing.vocabulary import MOST_WORKING, check_methods

SUPERPIXEL_COUNT = 500  # in a photograph
WORDS = (8, 16, 32)
FEATURES = (Colour(WORDS), Pattern(WORDS), Embedding(WORDS))
VOTERS = 5  # the images whose kind decides the default preset


class Methods(NamedTuple):
    """All that a vocabulary depends on, apart from the images."""

    superpixels: Superpixels
    features: tuple[Feature, ...]
    working_size: int


def chosen_methods(
    items: Sequence[NamedImage],
    preset: Preset | str | None,
    working_size: Any,
    superpixels: Superpixels | None,
    features: Sequence[Feature] | None,
    added: Sequence[Feature],
    beside_added: Sequence[Feature],
) -> Methods:
    """What is given, or else the preset's, with the `added` features of a transformer.

    Beside those, photographs need only the features `beside_added`.
    """
    spectral = preset is None and _mostly_spectral(items)
    chosen = chosen_preset(preset, spectral, superpixels=superpixels, working_size=working_size)
    method = chosen.superpixels
    if superpixels is None and method == Watershed():
        method = replace(method, count=SUPERPIXEL_COUNT)
    check_methods(method, features)
    if (features := chosen.shared_features if features is None else features) is not None:
        features = (*features, *added)
    else:
        usual = FEATURES if isinstance(method, Watershed) else FEATURES[:2]  # no weights
        features = (*(beside_added if added else usual), *added, Palette())
    return Methods(method, features, min(chosen.working_size or MOST_WORKING, MOST_WORKING))


def _mostly_spectral(items: Sequence[NamedImage]) -> bool:
    votes = []
    for item in items[:: -(-len(items) // VOTERS)]:
        with suppress(ImageError):  # it gets its message later
            votes.append(open_scene(item.source).spectral)
    return 2 * sum(votes) > len(votes)
