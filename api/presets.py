"""Presets: all that is chosen for a kind of image, as one declaration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Any, Self

from dpyseg.inference.options import Options
from dpyseg.models import DPY, Borders, Gaussian, Model
from dpyseg.preprocessing import (
    Colour,
    Feature,
    Mean,
    Patches,
    Spectrum,
    StepWatershed,
    Superpixels,
    TextureWatershed,
    Watershed,
)
from dpyseg.preprocessing.checks import check_count, check_positive, make_plain
from dpyseg.preprocessing.images.picture import WORKING_PIXELS
from dpyseg.preprocessing.vocabulary import MOST_WORKING, check_methods

MOST_PIXELS = 2**40  # that a setting may name
LONGEST_SIDE = 2048  # a working size up to this is taken for a side that was given by mistake


@dataclass(frozen=True, kw_only=True)
class Preset:
    """How a kind of image is segmented. `PRESETS` holds ``photo``, ``bands`` and ``texture``.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> coarser = dpyseg.PRESETS["bands"].changed(detail=0.5, smallest=200)
    >>> dpyseg.segment(skimage.data.coins(), preset=coarser).labels.shape
    (303, 384)
    """

    model: Model = DPY()
    superpixels: Superpixels = Watershed()
    #: What `segment` measures in each superpixel. None takes the superpixel method's own features.
    features: Sequence[Feature] | None = None
    #: What `discover` and `teach` measure, which must mean the same in every image. None takes
    #: their features for photographs.
    shared_features: Sequence[Feature] | None = None
    #: The area in pixels to which a larger image is shrunk. None keeps its own resolution.
    working_size: int | None = WORKING_PIXELS
    #: The fewest pixels of the input that a segment may have. Above that, the evidence decides.
    smallest: int = 0
    #: Whether several starts race. Without that only the best is fitted, which is quicker.
    race: bool = True
    #: As in `fit`. Under observed borders the labels settle long before the layers do.
    tolerance: float = Options.tolerance
    #: The working size above which an image is cut into tiles.
    tiled_above: int = MOST_WORKING
    #: The longest side of a tile at the working size, with its overlaps.
    tile: int = 512

    def __post_init__(self) -> None:
        make_plain(self)
        if isinstance(self.model, type) or not callable(self.model):
            raise TypeError(f"model must be a declaration such as DPY(), not {self.model!r}")
        for name in ("features", "shared_features"):
            check_methods(self.superpixels, features := getattr(self, name))
            object.__setattr__(self, name, None if features is None else tuple(features))
        if self.working_size is not None:
            check_count("working_size", self.working_size, MOST_PIXELS, least=64)
        check_positive("tolerance", self.tolerance)
        check_count("smallest", self.smallest, MOST_PIXELS, least=0)
        check_count("tiled_above", self.tiled_above, MOST_WORKING, least=64)
        check_count("tile", self.tile, math.isqrt(MOST_WORKING), least=32)

    @property
    def whole_size(self) -> int:
        """The working size of an image that is not cut into tiles."""
        return min(self.working_size or MOST_WORKING, MOST_WORKING)

    def changed(self, **settings: Any) -> Self:
        """A copy with other settings. `detail` is the model's, and "full" is a `working_size`."""
        if isinstance(size := settings.get("working_size"), str) and size == "full":
            settings["working_size"] = None
        if "detail" in settings:
            model = settings.get("model", self.model)
            settings["model"] = replace(model, detail=settings.pop("detail"))
        return replace(self, **settings)

    def __str__(self) -> str:
        """As code, with only those of the model's settings that are not its defaults."""
        own = {each.name: repr(getattr(self, each.name)) for each in fields(self)}
        if isinstance(self.model, Model):  # and not a program of the user's
            settings = [(each, getattr(self.model, each.name)) for each in fields(self.model)]
            changes = [f"{each.name}={x!r}" for each, x in settings if x != each.default]
            own["model"] = f"{type(self.model).__name__}({', '.join(changes)})"
        return "\n".join(["Preset(", *(f"    {name}={text}," for name, text in own.items()), ")"])


PRESETS = MappingProxyType(
    {
        "photo": Preset(tile=400),
        "bands": Preset(
            model=DPY(detail=1.15, likelihoods={"components": Gaussian(spread=0.03)}),
            superpixels=StepWatershed(),
            features=StepWatershed.features,
            shared_features=[Spectrum((8, 16, 32)), Mean(Spectrum())],
            working_size=None,
            race=False,
            tolerance=0.02,
        ),
        "texture": Preset(
            model=DPY(
                detail=0.45,
                likelihoods={"texture_factors": Gaussian(spread=0.1, concentration=30, variance=1)},
                borders=Borders(inside=-0.25, between=0.25, spread=0.58, per_detail=0),
            ),
            superpixels=TextureWatershed(),
            features=TextureWatershed.features,
            shared_features=[Patches(), Patches(step=2), Colour((8, 16))],
            working_size=None,
        ),
    }
)


def default_preset(spectral: bool) -> str:
    return "bands" if spectral else "photo"


def chosen_preset(preset: Preset | str | None, spectral: bool, **settings: Any) -> Preset:
    """The preset that is given or named, or else the image's, with the settings that are given."""
    preset = default_preset(spectral) if preset is None else preset
    if not isinstance(preset, Preset):
        if not (isinstance(preset, str) and preset in PRESETS):
            raise ValueError(f"preset must be one of {list(PRESETS)} or a Preset, not {preset!r}")
        preset = PRESETS[preset]
    size = settings.get("working_size")
    if isinstance(size, tuple | list) or (isinstance(size, int) and size <= LONGEST_SIDE):
        raise ValueError(f'working_size is an area, such as 800 * 600, or "full", not {size!r}')
    given = {name: value for name, value in settings.items() if value is not None}
    return preset.changed(**given) if given else preset
