"""The share of an image that each class covers, and how far off that may be."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dpyseg.preprocessing.graph import crossings

if TYPE_CHECKING:
    import pandas as pd

LEVEL, DRAWS = 0.9, 400
DECIMALS = 4
#: These were chosen so that the intervals hold people's shares as often as they claim to.
BIAS = 1.5  # the standard deviation of an error in a class's log odds that a whole image shares
SHIFT = 2.0  # that of a border's position, in pixels at the working size
UNSEEN = 0.02  # the share that things too small or faint for a region of their own may add up to


class Cover(NamedTuple):
    """(C,) shares of an image's unmasked area."""

    share: np.ndarray  #: in the labels
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(
        cls,
        grid: np.ndarray,
        areas: np.ndarray,
        log_odds: np.ndarray,
        specks: np.ndarray | None = None,
    ) -> Cover:
        """From (h, w) classes, and the (M,) areas and (M, C) log odds of the regions behind them.

        A draw errs in three ways. A class may look unlike itself in this image, a region may be
        of another class, and a border may lie a little to one side. `specks` is (C, C): the
        share of the pixels that lie in regions of one class, but look like another alone.
        """
        rng, count = np.random.default_rng(0), log_odds.shape[1]
        share = np.bincount(grid[grid >= 0], minlength=count) / np.count_nonzero(grid >= 0)
        biased = log_odds + rng.normal(0, BIAS, (DRAWS, 1, count))
        chosen = (biased + rng.gumbel(size=biased.shape)).argmax(-1)
        drawn = areas / areas.sum() @ (chosen[..., None] == np.arange(count))
        rims = sum(
            np.bincount(grid[side][apart], minlength=count)
            for *sides, apart in crossings(grid)
            for side in sides
        )
        drawn += rng.normal(0, SHIFT, drawn.shape) * rims / areas.sum()
        low, high = np.quantile(drawn.clip(0, 1), [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
        lost, gained = (0, 0) if specks is None else (specks.sum(1), specks.sum(0))
        low, high = (
            np.minimum(low, share - UNSEEN) - lost,
            np.maximum(high, share + UNSEEN) + gained,
        )
        return cls(share, low.clip(min=0), high.clip(max=1))

    def by_id(self, ids: Iterable[int]) -> dict[int, list[float]]:
        """Each class's three numbers, rounded."""
        rows = np.transpose(self).astype(float).round(DECIMALS).tolist()
        return dict(zip(map(int, ids), rows, strict=True))


def cover_table(
    images: Mapping[str, Mapping[int, list[float]] | None], names: Mapping[int, str]
) -> pd.DataFrame:
    """A row for each image and class, given each image's `Cover.by_id`, or None if it is unknown.

    The classes are those of `names`, and any others that an image has.
    """
    import pandas as pd  # here, so that `segment` starts without it

    ids = sorted(set(names).union(*(own or () for own in images.values())))
    places, numbers = {id_: n for n, id_ in enumerate(ids)}, np.zeros((len(images), len(ids), 3))
    for rows, own in zip(numbers, images.values(), strict=True):
        if own is None:
            rows[:] = np.nan
        for id_, row in (own or {}).items():
            rows[places[id_]] = row
    return pd.DataFrame(
        {
            "image": np.repeat(np.array(list(images), object), len(ids)),
            "id": np.tile(ids, len(images)),
            "name": [names.get(id_) or f"category {id_}" for id_ in ids] * len(images),
            **dict(zip(Cover._fields, numbers.reshape(-1, 3).T, strict=True)),
        }
    )
