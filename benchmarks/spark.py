"""Rows a second through `calibmon watch --spark`, on two executors of one core each."""

import os
from pathlib import Path

from benchmarks.commands import monitor
from benchmarks.memory import watch
from benchmarks.tables import print_header
from benchmarks.workload import rows

_PART_ROWS = 250_000


def main() -> None:
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    print_header("batch", "peak memory of the driver's Python", "time")
    with monitor():
        times = {}
        for parts in (2, 10):
            (folder := Path(f"{parts}.parquet")).mkdir()
            for part in range(parts):
                rows(_PART_ROWS, 100 * parts + part).to_parquet(folder / f"part-{part}.parquet")
            count = parts * _PART_ROWS
            _, times[count] = watch(
                f"{count:,} x 30", str(folder), "--spark", "local-cluster[2,1,2048]"
            )
    (few, short), (many, long) = times.items()
    print(
        f"\nBeyond start-up: {(many - few) / (long - short) / 2:,.0f} rows a second on each core."
    )


if __name__ == "__main__":
    main()
