"""How much each period counts in a fit, by what has predicted later periods so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibmon.stats.arrays import Array

MEMORY = 26  # the half-life, in periods, of a record of losses
_SHARPNESS = 4.0
_ODDS_OF_NO_DECAY = 4.0  # beside a decay with the same record


@dataclass(frozen=True)
class Decay:
    """Weighs rows by their age, except for a share of the weight that all rows divide evenly."""

    half_life: float  # in periods of the usual size
    even_share: float = 0.0
    first: int = 0  # Once this period is in, those before it do not count.

    def shares(self, sizes: Array) -> Array:
        """Return each period's share of the weight, given their sizes, oldest first."""
        ages = (sizes[::-1].cumsum()[::-1] - sizes / 2) / np.median(sizes)
        recent = sizes * 0.5 ** ((ages - ages[-1]) / self.half_life)
        if self.first < len(sizes):
            recent[: self.first] = 0
        return (1 - self.even_share) * recent / recent.sum() + self.even_share * sizes / sizes.sum()


NO_DECAY, FASTEST = Decay(math.inf), Decay(0.5)
# An even share suits a stream that wanders and comes back.
DECAYS = (NO_DECAY, Decay(8), Decay(2, 0.3), Decay(0.5, 0.3), Decay(1, 0.1), FASTEST)


def remembered(record: Array) -> Array:
    """Fade the losses of earlier periods, which are the rows of `record`."""
    return record * 0.5 ** (np.arange(len(record))[::-1, None] / MEMORY)


def blend(decays: Sequence[Decay], record: Array, lag: int) -> Array:
    """Return how much to trust each decay, given their losses on earlier periods.

    Taking the best alone would follow luck. Each counts as far as it cannot be told from the best,
    with periods as the units, since the rows of one share their luck.
    """
    is_even = np.array([own.half_life == math.inf for own in decays])
    if len(record) < 3:
        return is_even / is_even.sum()
    faded, fading = remembered(record), remembered(np.ones((len(record), 1)))
    excess = faded - faded[:, [faded.sum(0).argmin()]]
    total = excess.sum(0)
    # Forecasts that are `lag` periods ahead overlap, and so do their errors.
    variance = lag * ((excess - total * fading / fading.sum()) ** 2).sum(0)
    trust = np.exp(-_SHARPNESS * total**2 / (variance + 1e-9))
    trust[is_even] *= _ODDS_OF_NO_DECAY
    return trust / trust.sum()
