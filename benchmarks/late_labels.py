"""Hotel bookings replayed by the day on which each outcome became known, beside complete labels."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd

import calibmon
from benchmarks.real_streams import real_stream
from benchmarks.tables import print_header, print_row

WEEK = pd.Timedelta(days=7)
# Each week's bookings are scored this long before their guests are due.
LEAD = 3 * WEEK


def without_drift(later: pd.DataFrame) -> tuple[pd.DataFrame, ...]:
    """Deal the bookings out to the dates at random. Each keeps how early its outcome was known."""
    lag = pd.to_datetime(later["label_date"]) - later["date"]
    dates = np.random.default_rng(0).permutation(later["date"])
    dealt = later.assign(date=dates, label_date=dates + lag)
    is_first = dealt["date"] < dealt["date"].min() + 8 * WEEK
    return dealt[is_first], dealt[~is_first]


def replay(name: str, reference: pd.DataFrame, later: pd.DataFrame) -> list[object]:
    settings = {"scores": "p", "target": "y", "id": "id", "time": "date", "plots": "none"}
    late, complete = (
        calibmon.Monitor.create(
            name=f"{name} {kind}", reference=reference, evidently="never", **settings
        )
        for kind in ("late", "complete")
    )
    known_on, weeks = pd.to_datetime(later["label_date"]), []
    given = watched = pd.Series(False, later.index)
    for today in pd.date_range(later["date"].min() - LEAD, later["date"].max() - LEAD, freq=WEEK):
        due = later["date"].between(today + LEAD, today + LEAD + WEEK, "left")
        late.watch(later.loc[due, ["id", "date", "p"]])
        complete.watch(later[due])
        watched = watched | due
        news = watched & ~given & (known_on <= today)
        results = late.labels(later.loc[news, ["id", "y"]]) if news.any() else []
        given = given | news
        in_alarm = [
            any(alarm.kind == "calibration" for alarm in each.status().alarms)
            for each in (late, complete)
        ]
        weeks.append([*in_alarm, sum(each.verdict == "waiting for labels" for each in results)])
    by_late, by_complete, waiting = np.array(weeks).T
    unmatched = (np.diff(by_late, prepend=0) > 0) & (by_complete == 0)
    return [name, len(weeks), by_complete.sum(), by_late.sum(), unmatched.sum(), waiting.sum()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    hotel = real_stream(parser.parse_args().data, "hotel")
    print_header(
        "bookings", "weeks", "in alarm with complete labels", "with late ones",
        "alarms that only late ones raise", "verdicts that waited",
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        print_row(*replay("in their real order", hotel.reference, hotel.later))
        print_row(*replay("dealt out at random", *without_drift(hotel.later)))


if __name__ == "__main__":
    main()
