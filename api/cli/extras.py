"""What `dpyseg segment` can write beside an image's labels and overlay."""

from dataclasses import dataclass

import numpy as np

from dpyseg.analysis.spreadsheets import as_csv
from dpyseg.api.files.layout import level_kind
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.tiling.result import TiledSegmentation

#: In a table's file. The share of one pixel in a large image must not round to 0.
DECIMALS = dict.fromkeys(["centre_x", "centre_y", "red", "green", "blue"], 2)
DECIMALS |= {"share": 9, "certainty": 3}


@dataclass(frozen=True)
class Extras:
    uncertainty: bool
    table: bool
    details: tuple[float, ...]  #: of the nested levels

    @property
    def kinds(self) -> list[str]:
        maps = ["boundaries", "uncertainty"] * self.uncertainty
        return [*maps, *["table"] * self.table, *map(level_kind, self.details)]

    def files(self, result: Segmentation | TiledSegmentation) -> dict[str, np.ndarray | bytes]:
        """By their kind, with the labels."""
        files: dict[str, np.ndarray | bytes] = {"labels": result.labels}
        if self.uncertainty:
            maps = {"boundaries": result.boundary_probability, "uncertainty": result.uncertainty}
            files |= {kind: np.rint(255 * values).astype(np.uint8) for kind, values in maps.items()}
        if self.table:
            table = result.table()
            # A band can be called red too, and its mean is not rounded.
            decimals = {k: n for k, n in DECIMALS.items() if k not in table.attrs.get("bands", ())}
            files["table"] = as_csv(table.round(decimals), for_sealing=True)
        if self.details:
            assert isinstance(result, Segmentation)
            levels = result.levels(self.details)
            files |= zip(map(level_kind, self.details), levels, strict=True)
        return files
