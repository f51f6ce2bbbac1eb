"""The errors that a user can mend."""

import difflib
from collections.abc import Iterable


class CalibmonError(Exception):
    """The base of every error that a user can mend. The message names the cause and the cure."""


class UnscorableModel(CalibmonError):
    """The model gives nothing from which class probabilities follow."""


class Undefined(CalibmonError):
    """The rows at hand cannot define the quantity that was asked for."""


class Refused(CalibmonError):
    """A recalibration, promotion or rollback was not carried out."""


class TrackingUnavailable(CalibmonError):
    """The tracking server is away; the same call may work later."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice most like `word`, or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[matches[0]]!r}?" if matches else ""


def listing(values: Iterable[object], most: int = 12) -> str:
    """Values quoted for a message, cut to a readable number."""
    items = list(values)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
