"""Times that are written with offsets from UTC -> a zone that has those offsets."""

import re
import zoneinfo
from datetime import timezone
from functools import cache

import pandas as pd

from calibmon.inputs.cells import trimmed

_OFFSET = r"(?<=:\d\d)(\.\d+)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"


def in_own_zone(utc: pd.Series, written: pd.Series) -> pd.Series:
    """Return times that show the clock as it was written, since a model may use their hour.

    `utc` are the same times without a zone. They are returned as they are if none has an offset.
    """
    text = trimmed(written).where(utc.notna())
    if not text.count() or not re.search(_OFFSET, text.dropna().iloc[0]):
        return utc
    clock = pd.to_datetime(
        text.str.replace(re.compile(_OFFSET), r"\1", regex=True), format="ISO8601", errors="coerce"
    )
    offsets, aware = (clock - utc).dropna(), utc.dt.tz_localize("UTC")
    if offsets.nunique() <= 1:
        return aware.dt.tz_convert(timezone(offsets.iloc[0])) if len(offsets) else aware
    # Any zone that has the same offsets at these times gives the model the same values.
    first = aware[offsets.drop_duplicates().index]
    for zone in _zones():
        fits = all(time.tz_convert(zone).utcoffset() == offsets[at] for at, time in first.items())
        if fits and (aware.dt.tz_convert(zone).dt.tz_localize(None) == clock)[offsets.index].all():
            return aware.dt.tz_convert(zone)
    return aware


@cache
def _zones() -> list[zoneinfo.ZoneInfo]:
    return [
        zoneinfo.ZoneInfo(name) for name in sorted(zoneinfo.available_timezones()) if "/" in name
    ]
