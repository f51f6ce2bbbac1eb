"""How often the estimated accuracy's interval holds the truth, on real streams in their order."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import mlflow
import pandas as pd

import calibmon
from benchmarks.real_streams import STREAMS, RealStream, real_stream
from benchmarks.tables import print_header, print_row


def replay(stream: RealStream, name: str, period: str, gives_labels: bool) -> pd.DataFrame:
    """Watch each period without labels. They come, if at all, before the next period does."""
    columns = [*stream.features, "id", "date", "p"]
    monitor = calibmon.Monitor.create(
        name=name,
        reference=stream.reference[[*columns, "y"]],
        scores="p",
        features=stream.features,
        target="y",
        id="id",
        time="date",
        plots="none",
        evidently="never",
    )
    found = []
    for _, rows in stream.later.groupby(stream.later["date"].dt.to_period(period)):
        (result,) = monitor.watch(rows[columns])
        found.append(result.metrics | {"truth": ((rows["p"] > 0.5) == rows["y"]).mean()})
        if gives_labels:
            monitor.labels(rows[["id", "y"]])
    return pd.DataFrame(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the three streams' files")
    parser.add_argument("--periods", nargs="+", choices=["M", "W"], default=["M", "W"])
    given = parser.parse_args()
    data = given.data.absolute()
    print_header("stream", "batches", "labels", "defined", "of those, covered", "median width")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        for name in STREAMS:
            stream = real_stream(data, name)
            for period in given.periods:
                for gives_labels in (True, False):
                    every = replay(stream, f"{name}-{period}-{gives_labels}", period, gives_labels)
                    own = every.dropna(subset="estimated_accuracy")
                    low, high = own["estimated_accuracy_low"], own["estimated_accuracy_high"]
                    print_row(
                        name,
                        {"M": "months", "W": "weeks"}[period],
                        "a batch late" if gives_labels else "never",
                        f"{len(own)} of {len(every)}",
                        str(own["truth"].between(low, high).sum()),
                        f"{(high - low).median():.0%}",
                    )


if __name__ == "__main__":
    main()
