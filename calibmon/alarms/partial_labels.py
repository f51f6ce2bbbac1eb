"""Which windows of partly labelled batches may count as a random audit."""

import numpy as np

from calibmon.alarms.line_test import SECOND
from calibmon.stats.arrays import Array, ratio
from calibmon.stats.gaps import LEANING_ERRORS, Lean

# Windows are tested again after every batch, so a selection must be ruled out by a wide margin.
_RULED_OUT_ERRORS = 3.5
# Older batches that were labelled at the same rate may help, if the window itself agrees.
_AGREEING_ERRORS = 1.5
_SAME_COVERAGE = 0.1
_EXPLAINED_SHARE = 0.85


def is_even(leans: Array) -> Array:
    """Tell, for each window, that coverage leans on the score neither in it nor in a longer one."""
    leaning = np.abs(Lean(leans).errors_from(0.0)) > LEANING_ERRORS
    longest_alike = _longest_alike(leans)
    return ~leaning & ~leaning[longest_alike]


def rules_out(selection: Array, leans: Array) -> Array:
    """Tell, for each window, that labels cannot have favoured an outcome by `selection`."""
    own = Lean(leans).errors_short_of(selection)
    pooled = Lean(leans[_longest_alike(leans)]).errors_short_of(selection)
    return (own > _RULED_OUT_ERRORS) | ((own > _AGREEING_ERRORS) & (pooled > _RULED_OUT_ERRORS))


def least_explaining(shift: Array) -> Array:
    """Return the part of a shift that a selection must cause, for chance to supply the rest."""
    return _EXPLAINED_SHARE * shift


def selection_for(shift: Array, pooled: Array, partial: Array) -> Array:
    """Return the selection among the partly labelled rows that shifts all rows by `shift`."""
    return shift * ratio(pooled[:, SECOND][:, 0], partial[:, SECOND][:, 0])


def _longest_alike(leans: Array) -> Array:
    """Find, for each window, the longest one that has about its coverage."""
    coverage = Lean(leans).coverage
    alike = np.abs(coverage[:, None] - coverage) <= _SAME_COVERAGE
    return len(leans) - 1 - alike[:, ::-1].argmax(1)
