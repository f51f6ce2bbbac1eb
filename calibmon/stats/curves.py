"""Observed against predicted probability, ready to draw. Each is worked out when first used."""

from functools import cached_property

import pandas as pd

from calibmon.stats.bins import Bins
from calibmon.stats.cells import Cells
from calibmon.stats.ece import equal_mass_table, reliability_table
from calibmon.stats.spline import smooth_curve


class Curves:
    def __init__(self, bins: Bins, cells: Cells) -> None:
        self._bins, self._cells = bins, cells

    @cached_property
    def equal_width(self) -> pd.DataFrame:
        return reliability_table(self._bins, self._cells)

    @cached_property
    def equal_mass(self) -> pd.DataFrame:
        return equal_mass_table(self._cells, self._bins.count)

    @cached_property
    def smooth(self) -> pd.DataFrame | None:
        return smooth_curve(self._cells)
