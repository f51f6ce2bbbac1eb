"""Which rows of a delivery the monitor has counted before."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calibmon.inputs.row_hashes import mixed
from calibmon.monitor import overlap
from calibmon.monitor.row_index import REFERENCE, Matches, RowIndex, row_entries
from calibmon.monitor.timeline import Timeline
from calibmon.scoring.row_keys import RowKeys
from calibmon.state.batch import Batch
from calibmon.state.events import Catalogue
from calibmon.stats.arrays import Array
from calibmon.store.failures import unless_gone
from calibmon.store.files import MonitorFiles

NEW = -1
REPEATED = -2  # within the delivery itself

_LEAST_AGREEMENT = 0.9
_MOST_CHANCE_AGREEMENT = 0.5
_NEARLY_ALL = 0.99


@dataclass(frozen=True)
class KnownRows:
    """Gives each delivered row the position of the batch that has it, and its row there."""

    positions: Array  # or NEW, REPEATED or REFERENCE
    rows: Array

    @property
    def is_known(self) -> Array:
        return self.positions != NEW

    def by_batch(self) -> Iterator[tuple[int, Array]]:
        """Give each earlier batch's position with the delivered rows that it has."""
        known = np.flatnonzero(self.positions > REFERENCE)
        known = known[np.argsort(self.positions[known], kind="stable")]
        for members in np.split(known, np.flatnonzero(np.diff(self.positions[known])) + 1):
            if len(members):
                yield int(self.positions[members[0]]), members


def entries_for(
    new_rows: RowKeys, delivered: RowKeys, position: int, first_row: int = 0
) -> list[Array]:
    """Return the index entries by which a batch's new rows will be known."""
    entries = [row_entries(new_rows, position, first_row)]
    if len(own := _without_id(new_rows)):
        entries.append(overlap.marks_of(own, _without_id(delivered), position))
    return entries


def hashes_to_keep(keys: RowKeys) -> Array | None:
    """Return the hashes of rows without an id, and 0 for the others; None if all have one."""
    if keys.ids.all():
        return None
    return np.where(keys.ids == 0, keys.hashes, 0) if keys.ids.any() else keys.hashes


class RowFinder:
    """Looks rows up in the reference and in the batches from position `first` on."""

    def __init__(self, files: MonitorFiles, catalogue: Catalogue, first: int) -> None:
        self._files, self._catalogue, self._first = files, catalogue, first
        self._index = RowIndex(files, catalogue.reference_index + catalogue.index)
        self._timeline = Timeline(files, catalogue)

    def find(self, keys: RowKeys, name: str, period: Batch | None) -> KnownRows:
        """Find the rows of a delivery, which may be more of the batch `period`."""
        known = KnownRows(np.full(len(keys), NEW, np.int32), np.zeros(len(keys), np.int32))
        if keys.ids.any():
            self._by_id(keys, known)
            known.positions[keys.repeats() & ~known.is_known] = REPEATED
        if not keys.ids.all():
            self._by_overlap(keys, name, period, known)
        return known

    def _counts(self, position: int) -> bool:
        if position == REFERENCE:
            return True
        return position >= self._first and not self._timeline.batch(position).withdrawn

    def _by_id(self, keys: RowKeys, known: KnownRows) -> None:
        found = self._index.find(keys.ids, keys.hashes)
        has_same_inputs = found.have_hashes(keys.hashes)
        for same in (
            _with_same_scores(found.where(~has_same_inputs), keys),
            found.where(has_same_inputs),
        ):
            counted = list(filter(self._counts, np.unique(same.positions).tolist()))
            own = same.where(np.isin(same.positions, counted))
            own = own.where(np.argsort(own.positions, kind="stable"))  # The latest is set last.
            known.positions[own.query], known.rows[own.query] = own.positions, own.rows

    def _by_overlap(self, keys: RowKeys, name: str, period: Batch | None, known: KnownRows) -> None:
        candidates = self._candidates(hashes := _without_id(keys))
        if period is not None:
            candidates.add(period.position)
        if not (counted := list(filter(self._counts, sorted(candidates)))):
            return
        places = np.arange(len(keys), dtype=np.int32)[keys.ids == 0]
        delivery = overlap.Delivery(hashes)
        for position in counted:
            with unless_gone():
                rows, at, size = self._overlap(position, keys, name, delivery)
                # A format that keeps fewer digits changes the hash of a row here and there.
                if size == len(places) and len(at) >= _NEARLY_ALL * size:
                    known.positions[places[known.positions[places] == NEW]] = REPEATED
                known.positions[places[at]], known.rows[places[at]] = position, rows

    def _overlap(
        self, position: int, keys: RowKeys, name: str, delivery: overlap.Delivery
    ) -> tuple[Array, Array, int]:
        """Return an earlier batch's rows that have come again, their places, and its size."""
        batch = None if position == REFERENCE else self._timeline.batch(position)
        if file := batch.hashes if batch else self._catalogue.reference_hashes:
            with self._files.fetched(file) as path:
                earlier = np.load(path, allow_pickle=False)
        else:  # Format 1 kept no hashes, so the scores of a period's batch stand in.
            assert batch is not None
            earlier, delivery = (
                self._score_hashes(batch),
                overlap.Delivery(_score_hashes(keys)[keys.ids == 0]),
            )
        return *delivery.take(earlier, batch is not None and batch.name == name), len(earlier)

    def _candidates(self, hashes: Array) -> set[int]:
        found = Matches.joined([self._index.find(marks) for marks in overlap.marks_in(hashes)])
        hits = pd.DataFrame({"position": found.positions, "needed": found.details}).value_counts()
        return {position for (position, needed), count in hits.items() if count >= needed}

    def _score_hashes(self, batch: Batch) -> Array:
        with self._files.fetched(batch.records) as path:
            spec = self._files.baseline(batch.baseline).output_spec
            return _score_hashes(RowKeys.read(path, spec))


def _without_id(keys: RowKeys) -> Array:
    return keys.hashes[keys.ids == 0] if keys.ids.any() else keys.hashes


def _score_hashes(keys: RowKeys) -> Array:
    return mixed(keys.scores.view(np.uint32).astype(np.uint64)) * (keys.ids == 0)


def _with_same_scores(found: Matches, keys: RowKeys) -> Matches:
    """Keep the rows whose inputs were only rounded, or never hashed, and so score as before.

    Where ids are used again and a model gives few distinct scores, some agree by chance. So nearly
    all of a batch's rows must agree, and far fewer would with other rows of the delivery.
    """
    others = np.random.default_rng(0).integers(len(keys), size=len(found.query))
    agrees, by_chance = (
        np.isclose(found.scores, keys.scores[rows], rtol=1e-5, atol=1e-6)
        for rows in (found.query, others)
    )
    shares = pd.DataFrame({"own": agrees, "chance": by_chance}, dtype=float)
    shares = shares.groupby(found.positions).transform("mean")
    is_batch = (shares["own"] >= _LEAST_AGREEMENT) & (shares["chance"] <= _MOST_CHANCE_AGREEMENT)
    return found.where(agrees & is_batch.to_numpy())
