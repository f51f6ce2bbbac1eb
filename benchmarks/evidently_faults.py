"""Evidently's drift preset meets the faults and clean batches of `benchmarks.causes`.

Run as `python -m benchmarks.evidently_faults FOLDER`. The preset has its default settings.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset

from benchmarks.input_faults import TUNED_ON, UNTOUCHED, Case, harmful_faults, load_case
from benchmarks.tables import print_header, print_row


def drifted_share(case: Case, batch: pd.DataFrame) -> float:
    """Return the share of drifted columns. An empty one makes it raise, which counts as all."""
    if batch[case.features].isna().all().any():
        return 1.0
    with warnings.catch_warnings(action="ignore"):
        found = Report([DataDriftPreset()]).run(batch[case.features], case.reference[case.features])
    return found.dict()["metrics"][0]["value"]["share"]


def main(folder: Path) -> None:
    names = "missed", "accused", "missed by any column", "accused by any column"
    print_header("table", "harmful faults", "clean batches", *names)
    for name in (*TUNED_ON, *UNTOUCHED):
        case, counts = load_case(folder, name), Counter[str]()
        for batch in case.batches:
            share = drifted_share(case, batch)
            counts.update({"accused": int(share >= 0.5), "accused by any column": int(share > 0)})
        for _, _, batches in harmful_faults(case):
            if (share := drifted_share(case, batches[0])) < 0.5:
                share = max(share, drifted_share(case, batches[1]))
            counts.update({"missed": int(share < 0.5), "missed by any column": int(share == 0)})
            counts["faults"] += 1
        print_row(name, counts["faults"], len(case.batches), *(counts[each] for each in names))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
