"""A label image as runs of pixels down its columns.

There are far fewer runs than pixels. So one pass over a large image serves all of its segments,
where a mask for each would take a pass for each.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Runs:
    """R runs of S segments, in order of segment, column and row. None can be made longer."""

    shape: tuple[int, ...]  #: of the image
    ids: np.ndarray  #: (S,) in rising order
    segments: np.ndarray  #: (R,) the place in `ids` of each run's segment
    columns: np.ndarray  #: (R,)
    tops: np.ndarray  #: (R,) the first row
    bottoms: np.ndarray  #: (R,) the row after the last

    @classmethod
    def of(cls, labels: np.ndarray) -> Self:
        """Of (H, W) ids. Pixels with a negative id are in no run."""
        height, width = labels.shape
        begins = np.ones(labels.shape, bool)
        np.not_equal(labels[1:], labels[:-1], out=begins[1:])
        # Sorting the few beginnings is much quicker than reading the image column by column.
        rows, columns = np.divmod(np.flatnonzero(begins), width)
        starts = np.sort(columns * height + rows)
        columns, tops = np.divmod(starts, height)
        bottoms, owners = tops + np.diff(starts, append=labels.size), labels[tops, columns]
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        ids, segments = np.unique(owners[order], return_inverse=True)
        return cls(labels.shape, ids, segments, columns[order], tops[order], bottoms[order])

    @cached_property
    def firsts(self) -> np.ndarray:
        """(S,): the first run of each segment."""
        return np.searchsorted(self.segments, np.arange(len(self.ids)))

    @cached_property
    def areas(self) -> np.ndarray:
        """(S,) in pixels."""
        return np.add.reduceat(self.bottoms - self.tops, self.firsts)

    @property
    def boxes(self) -> np.ndarray:
        """(S, 4): the first column and row of each segment, and its width and height."""
        left, top = (np.minimum.reduceat(x, self.firsts) for x in (self.columns, self.tops))
        ends = self.columns + 1, self.bottoms
        right, bottom = (np.maximum.reduceat(x, self.firsts) for x in ends)
        return np.stack([left, top, right - left, bottom - top], 1)

    @property
    def centres(self) -> np.ndarray:
        """(S, 2): the mean column and row of each segment's pixels."""
        middles = np.stack([self.columns, (self.tops + self.bottoms - 1) / 2], 1)
        sums = np.add.reduceat(middles * (self.bottoms - self.tops)[:, None], self.firsts)
        return sums / self.areas[:, None]

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of the stretches outside a segment and inside it, in turn.

        The columns are read as one line. A segment's first stretch is outside, and only it may be
        empty. Returns those of all segments together, and the place at which each one's begin.
        """
        height, width = self.shape
        ends = np.full((len(self.tops), 3), height * width)  # of a gap, a run, and the last gap
        ends[:, :2] = self.columns[:, None] * height + np.stack([self.tops, self.bottoms], 1)
        last = np.diff(self.segments, append=-1) != 0
        wraps = (ends[:-1, 1] == ends[1:, 0]) & ~last[:-1]  # from one column's foot to the next
        kept = np.ones(ends.shape, bool)
        kept[:-1, 1] = kept[1:, 0] = ~wraps
        kept[:, 2] = last & (ends[:, 1] < ends[:, 2])
        lengths, starts = np.diff(ends[kept], prepend=0), kept.cumsum()[3 * self.firsts] - 1
        lengths[starts] = ends[self.firsts, 0]
        return lengths, starts
