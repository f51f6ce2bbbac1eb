"""Which rows without an id were delivered before.

Equal rows may be separate events, so no single row is ever taken for a repeat. Many are, when they
come again in the same order or in the same numbers, beyond anything that chance would give.
"""

import math
from collections.abc import Iterator

import numpy as np

from calibmon.inputs.row_hashes import mixed
from calibmon.monitor.row_index import mark_entries
from calibmon.scoring.row_keys import is_in, occurrences
from calibmon.stats.arrays import Array

_CONVINCING = 12.0  # minus the logarithm of the chance of a coincidence
_LEAST_SHARE = 0.9  # of a batch's distinct rows, which must come again as often as before
_RARE_ROWS, _LEAST_RARE_SHARE = 16, 0.8
_WINDOW = 32
_LEAST_CHANGES = 4
_SEARCHED_ROWS = 2**10
_CHUNK_ROWS = 2**20


def marks_of(batch: Array, delivery: Array, position: int) -> Array:
    """Return the few index entries by which a later delivery finds a batch that it may contain.

    Each entry's detail is how many of its kind must be found.
    """
    rare = np.concatenate([own[:_RARE_ROWS] for own in _singles(batch)])[:_RARE_ROWS]
    first, last = _varied_windows(batch[:_SEARCHED_ROWS]), _varied_windows(batch[-_SEARCHED_ROWS:])
    whole = mixed(delivery.sum(keepdims=True))
    return np.hstack(
        [
            mark_entries(rare, position, math.ceil(_LEAST_RARE_SHARE * len(rare))),
            mark_entries(np.concatenate([first[:1], last[-1:], whole]), position, 1),
        ]
    )


def marks_in(delivery: Array) -> Iterator[Array]:
    """Give every mark that an earlier batch inside this delivery could have left."""
    yield from _singles(delivery)
    total = np.zeros(1, np.uint64)
    for start in range(0, len(delivery), _CHUNK_ROWS):
        sums = total + np.cumsum(delivery[start : start + _CHUNK_ROWS])
        total = sums[-1:]
        yield mixed(sums)
        yield _windows(delivery[start : start + _CHUNK_ROWS + _WINDOW - 1])


def _singles(hashes: Array) -> Iterator[Array]:
    """Give the hashes that occur once, in rising order and a chunk at a time."""
    rising = np.sort(hashes)
    is_first = np.append(_is_change(rising), True)
    is_single = is_first[:-1] & is_first[1:]
    for start in range(0, len(rising), _CHUNK_ROWS):
        yield rising[start : start + _CHUNK_ROWS][is_single[start : start + _CHUNK_ROWS]]


def _windows(hashes: Array) -> Array:
    """Hash each run of `_WINDOW` rows, in their order."""
    for step in 2 ** np.arange(int(math.log2(_WINDOW))):
        hashes = mixed(hashes[:-step]) + hashes[step:]
    return hashes


def _varied_windows(hashes: Array) -> Array:
    """Leave out runs of nearly equal rows, which any batch may hold."""
    changes, windows = np.cumsum(_is_change(hashes)), _windows(hashes)
    return windows[changes[_WINDOW - 1 :] - changes[: len(windows)] >= _LEAST_CHANGES]


def _is_change(hashes: Array) -> Array:
    return np.concatenate([[True], hashes[1:] != hashes[:-1]])


class Delivery:
    """Hands each of its rows to at most one earlier batch."""

    def __init__(self, hashes: Array) -> None:
        self._free = hashes.copy()  # 0 once a row is taken
        self._hashes, self._rising = hashes, np.sort(hashes)

    def take(self, batch: Array, is_same_file: bool) -> tuple[Array, Array]:
        """Return the rows of `batch` that have come again, and their places in the delivery."""
        present = np.flatnonzero(batch)
        rows, places = self._at_the_start(batch[present]) if is_same_file else _NOTHING
        if not len(rows):
            rows, places = self._in_order(batch[present])
        if len(rows) < len(present):
            rows, places = max((rows, places), self._in_any_order(batch[present]), key=_size)
        self._free[places] = 0
        return present[rows], places

    def _at_the_start(self, batch: Array) -> tuple[Array, Array]:
        """Find a batch where a growing file would have it, however few its rows."""
        start = int(np.argmax(self._free != 0))
        has_grown = start > 0 or len(self._free) > len(batch)
        if has_grown and np.array_equal(self._free[start : start + len(batch)], batch):
            return np.arange(len(batch)), start + np.arange(len(batch))
        return _NOTHING

    def _in_order(self, batch: Array) -> tuple[Array, Array]:
        """Find runs from the batch's start onwards, and then from its end backwards."""
        rows, found = np.arange(len(batch)), [_NOTHING]
        for step in (1, -1):
            rows = rows[::step]
            while len(rows):
                at, length = _longest_start(batch[rows], self._free[::step])
                start = at if step == 1 else len(self._free) - at - length
                if not length or not self._is_convincing(start, start + length):
                    break
                found.append((rows[:length], np.arange(start, start + length)[::step]))
                self._free[start : start + length], rows = 0, rows[length:]
        rows, places = (np.concatenate(own) for own in zip(*found, strict=True))
        self._free[places] = self._hashes[places]  # The caller decides whether they are taken.
        return rows, places

    def _is_convincing(self, start: int, stop: int) -> bool:
        run = self._hashes[start:stop]
        # A stretch of equal rows is as surprising as one of them, since files are often sorted.
        changes = run[_is_change(run)][:_SEARCHED_ROWS]
        counts = self._rising.searchsorted(changes, "right") - self._rising.searchsorted(changes)
        surprise = np.log(len(self._rising) / counts).sum()
        return bool(surprise - math.log(len(self._rising) - len(run) + 1) >= _CONVINCING)

    def _in_any_order(self, batch: Array) -> tuple[Array, Array]:
        distinct, counts = np.unique(batch, return_counts=True)
        places = np.flatnonzero(is_in(distinct, self._free))
        at = np.searchsorted(distinct, self._free[places])
        is_same = np.bincount(at, minlength=len(distinct)) == counts
        # Two Poisson counts of mean c agree with a chance of about 1 / sqrt(4 pi c).
        surprise = (np.log(4 * np.pi * counts[is_same]).sum() - np.log(4 * np.pi * len(batch))) / 2
        if is_same.mean() < _LEAST_SHARE or surprise < _CONVINCING:
            return _NOTHING
        old, new = (own + mixed(occurrences(own)) for own in (batch, self._free[places]))
        _, rows, found = np.intersect1d(old, new, return_indices=True)
        return rows, places[found]


_NOTHING: tuple[Array, Array] = (np.empty(0, np.int64), np.empty(0, np.int64))


def _size(found: tuple[Array, Array]) -> int:
    return len(found[0])


def _longest_start(batch: Array, delivery: Array) -> tuple[int, int]:
    """Return where the longest start of `batch` stands in `delivery`, and its length."""
    needle, haystack, width = batch.tobytes(), delivery.tobytes(), batch.itemsize
    best, low, high, length = 0, 0, len(batch), len(batch)
    while low < high:
        at = haystack.find(needle[: length * width])
        best, low, high = (at // width, length, high) if at >= 0 else (best, low, length - 1)
        length = (low + high + 1) // 2
    return best, low
