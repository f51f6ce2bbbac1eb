"""Times, which a monitor keeps as milliseconds since 1970 in UTC."""

import time

import pandas as pd

from calibmon.errors import CalibmonError

MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR


def now() -> int:
    return int(time.time() * 1000)


def as_text(milliseconds: int) -> str:
    return f"{pd.Timestamp(milliseconds, unit='ms'):%Y-%m-%d %H:%M} UTC"


def parse_since(text: str, name: str = "since") -> int:
    date = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    if pd.isna(date):
        raise CalibmonError(f"`{name}` cannot be {text!r}. Write a date such as 2025-03-31.")
    return int(date.timestamp() * 1000)
