"""Which pixels have no data, given the values that are missing from each band."""

from dataclasses import dataclass

import numpy as np

from dpyseg.preprocessing.images.stores import strips


@dataclass(frozen=True, eq=False)
class NoData:
    """The rule for the bands of one file or array. It is inferred once for all of a scene."""

    value: float | None  #: as in `Header`
    live: np.ndarray  #: (B,), False for a band that is missing everywhere, and so masks nothing
    #: With nodata 0, pure red is still a colour. But -9999 in any one band spoils the pixel.
    could_be_data: bool

    @classmethod
    def of(cls, values: np.ndarray, value: float | None) -> NoData:
        """From (H, W, B) values, which may be a masked array."""
        if not _can_lack(values, value):
            return cls(value, np.ones(values.shape[2], bool), True)
        live, least, most = np.zeros(values.shape[2], bool), 0.0, 0.0
        for rows in strips(values):
            usable = ~np.logical_or(*_missing(values[rows], value))
            live |= usable.any(0).any(0)
            if value is not None and not np.isnan(value):
                own = np.where(usable, values[rows], 0)
                least, most = min(least, float(own.min())), max(most, float(own.max()))
        could_be_data = values.dtype == np.uint8 or 2 * least <= (value or 0) <= 2 * most
        return cls(value, live, could_be_data)

    def known(self, values: np.ndarray) -> np.ndarray | None:
        """(H, W), or None if that is all True."""
        if not (_can_lack(values, self.value) and self.live.any()):
            return None
        lacking = np.empty(values.shape[:2], bool)
        for rows in strips(values):
            absent, matches = (x[..., self.live] for x in _missing(values[rows], self.value))
            lacking[rows] = absent.any(2) | (
                matches.all(2) if self.could_be_data else matches.any(2)
            )
        return ~lacking if lacking.any() else None

    def cleared(self, values: np.ndarray, is_colour: bool) -> np.ndarray:
        """A plain array, with zeros for the bands that are missing everywhere."""
        if self.live.all():
            return np.ma.getdata(values)
        absent, matches = _missing(values, self.value)
        # A colour image whose red is 255 throughout is still red if its nodata is 255.
        missing = absent if is_colour and self.could_be_data else absent | matches
        return np.where(missing & ~self.live, values.dtype.type(0), values)


def known_in(colours: np.ndarray, value: float | None) -> np.ndarray | None:
    """As `NoData.known`, for an image that needs every one of its bands."""
    rule = NoData.of(colours, value)
    return NoData(value, np.ones_like(rule.live), rule.could_be_data).known(colours)


def _can_lack(values: np.ndarray, value: float | None) -> bool:
    declared = value is not None and (values.dtype.kind == "f" or not np.isnan(value))
    return declared or np.ma.is_masked(values)


def _missing(values: np.ndarray, value: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Where values are no numbers or are masked, and where they are the nodata value."""
    absent, values = np.ma.getmaskarray(values), np.ma.getdata(values)
    if value is None:
        return absent, np.zeros_like(absent)
    if abs(value) > 1e38:  # the end of a float's range, which programs round as they write it
        matches = values >= np.float64(1e38) if value > 0 else values <= np.float64(-1e38)
    else:
        matches = values == value
    return absent | ~np.isfinite(values), matches
