"""The evidence of past batches, in a space that grows with the logarithm of their number."""

from dataclasses import dataclass, replace

import numpy as np

from calibmon.stats.arrays import Array

_BUCKETS_PER_SIZE = 3
_LARGEST_BUCKET = 128


@dataclass(frozen=True)
class Bucket:
    batches: int
    first: str  # the name of its earliest batch
    number: int  # that batch's, which rises with each batch in the history
    sums: list[list[float]]  # groups x the detector's width


@dataclass(frozen=True)
class History:
    """Holds evidence, newest first. Old batches are merged, so only recent windows are exact."""

    buckets: tuple[Bucket, ...] = ()

    @property
    def last_number(self) -> int:
        return self.buckets[0].number if self.buckets else 0

    def with_batch(self, sums: list[list[float]], name: str) -> "History":
        buckets, start = [Bucket(1, name, self.last_number + 1, sums), *self.buckets], 0
        while (end := start + _BUCKETS_PER_SIZE) < len(buckets) and buckets[end].batches == buckets[
            start
        ].batches:
            newer, older = buckets[end - 1], buckets.pop(end)
            if older.batches == _LARGEST_BUCKET:
                break
            buckets[end - 1] = replace(
                older, batches=2 * older.batches, sums=np.add(newer.sums, older.sums).tolist()
            )
            start = end - 1
        return History(tuple(buckets))

    def windows(self) -> Array:
        """Sum the newest bucket, the newest two, and so on, into windows x groups x width."""
        return np.cumsum([bucket.sums for bucket in self.buckets], axis=0)

    def start_of(self, window: int) -> str:
        return self.buckets[window].first

    def starts_after(self, number: int) -> Array:
        """Tell, for each window, whether it holds only batches later than `number`."""
        return np.array([bucket.number > number for bucket in self.buckets])

    def forgetting(self, window: int, group: int | None) -> "History":
        """Drop what came before `window`, for one group or for all."""
        recent, older = self.buckets[: window + 1], self.buckets[window + 1 :]
        if group is None:
            return History(recent)

        def cleared(bucket: Bucket) -> Bucket:
            sums = [[0.0] * len(own) if at == group else own for at, own in enumerate(bucket.sums)]
            return replace(bucket, sums=sums)

        return History((*recent, *map(cleared, older)))
