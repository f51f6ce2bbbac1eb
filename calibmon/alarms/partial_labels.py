"""Which windows of partly labelled batches may count as a random audit."""

import numpy as np

from calibmon.alarms.line_test import SECOND
from calibmon.stats.arrays import Array, ratio
from calibmon.stats.gaps import LEANING_ERRORS, Lean

# The logarithm of a likelihood ratio. Older batches that were labelled at the same rate may help
# to reach it, as long as the window itself does not disagree.
_SUPPORT = 3.5
_SAME_COVERAGE = 0.05


def is_even(leans: Array) -> Array:
    """Tell, for each window, that coverage leans on the score neither in it nor further back."""
    leaning = np.abs(Lean(leans).errors_from(0.0)) > LEANING_ERRORS
    longest_alike = _longest_alike(leans)
    return ~leaning & ~leaning[longest_alike]


def rules_out(selection: Array, leans: Array) -> Array:
    """Tell, for each window, that labels have not favoured an outcome by `selection`."""
    own = Lean(leans).support_for_an_audit(selection)
    pooled = Lean(leans[_longest_alike(leans)]).support_for_an_audit(selection)
    return (own > _SUPPORT) | ((own > 0) & (pooled > 2 * _SUPPORT))


def selection_for(shift: Array, pooled: Array, partial: Array) -> Array:
    """Return the selection among the partly labelled rows that shifts all rows by `shift`."""
    return shift * ratio(pooled[:, SECOND][:, 0], partial[:, SECOND][:, 0])


def _longest_alike(leans: Array) -> Array:
    """Find, for each window, the longest one that has about its coverage."""
    lean = Lean(leans)
    reach = _SAME_COVERAGE + 3 * lean.coverage_error
    alike = np.abs(lean.coverage[:, None] - lean.coverage) <= reach[:, None]
    return len(leans) - 1 - alike[:, ::-1].argmax(1)
