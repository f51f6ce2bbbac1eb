"""Changed inputs and miscalibrated segments are told in words and small tables."""

from collections.abc import Sequence

import pandas as pd

from calibmon.causes.changes import InputChange
from calibmon.causes.segments import SegmentSearch
from calibmon.reports.document import Document

INPUTS = "Inputs that changed, most harmful first"
SEGMENTS = "Segments where calibration is off, worst first"


def _inputs_table(changes: Sequence[InputChange], most: int | None) -> pd.DataFrame | None:
    rows = [(round(c.effect, 3), c.change) for c in changes if c.kind != "none"][:most]
    return pd.DataFrame(rows, columns=["moves scores by", "change"]) if rows else None


def _segments_table(search: SegmentSearch | None) -> pd.DataFrame | None:
    if search is None or not search.segments:
        return None
    return pd.DataFrame(
        {
            "rule": each.rule,
            "rows": each.rows,
            "predicted": each.predicted,
            "observed": each.observed,
            "held-out shift": "{shift:+.2f} ({shift_low:+.2f} to {shift_high:+.2f})".format(
                **vars(each)
            ),
        }
        for each in search.segments
    )


def segments_sentence(search: SegmentSearch, is_binary: bool) -> str:
    if search.obstacle is not None:
        return f"No segments were looked for: {search.obstacle}."
    among = f"{search.rows:,} labelled rows"
    if not search.segments:
        return f"Among {among}, no short rule singles out some whose calibration is off."
    worst, what = search.segments[0], "positives" if is_binary else "right answers"
    direction = "more" if worst.excess > 0 else "fewer"
    part = worst.excess / search.excess if search.excess else 0
    of_all = f", which is {part:.0%} of the whole gap" if 0 < part <= 1 else ""
    return (
        f"Of {among}, the {worst.share:.0%} where {worst.rule} have {abs(worst.excess):,.0f} "
        f"{direction} {what} than predicted{of_all}."
    )


def cause_tables(
    search: SegmentSearch | None, changes: Sequence[InputChange], most: int | None = None
) -> dict[str, pd.DataFrame]:
    """Return those of the two tables that have rows, with at most `most` inputs."""
    tables = {SEGMENTS: _segments_table(search), INPUTS: _inputs_table(changes, most)}
    return {title: table for title, table in tables.items() if table is not None}


def describe_causes(
    title: str, search: SegmentSearch, changes: Sequence[InputChange], is_binary: bool
) -> Document:
    tables, verdict = cause_tables(search, changes), [segments_sentence(search, is_binary)]
    if changes and INPUTS not in tables:
        verdict.append("Every input is distributed as in the reference.")
    return Document(title, verdict=verdict, tables=tables)
