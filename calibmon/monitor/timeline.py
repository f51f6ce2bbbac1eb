"""Finding batches. Each baseline's are stored in pages, in the order of their data."""

from collections.abc import Callable, Iterator
from functools import cached_property

from calibmon.alarms.incidents import AlarmState
from calibmon.state.batch import Batch, FileRef
from calibmon.state.events import Catalogue, Page, PageOfBatches
from calibmon.store.failures import unless_gone
from calibmon.store.files import MonitorFiles
from calibmon.store.formats import INHERITED_FILE

_BEFORE_ALL_TIMES = -(2**62)


class Timeline:
    """Reads only the pages that a question needs."""

    def __init__(self, files: MonitorFiles, catalogue: Catalogue) -> None:
        self._files, self._catalogue = files, catalogue

    def batch(self, position: int) -> Batch:
        found = self._on_pages(lambda page: page.positions[0] <= position <= page.positions[1])
        return next(batch for batch in found if batch.position == position)

    def batches(self) -> list[Batch]:
        """Return every batch, withdrawn ones too, in the order of the data."""
        return sorted(self._on_pages(lambda _: True), key=lambda batch: batch.sort_key)

    def scored_by(self, baseline_id: str, since: int = _BEFORE_ALL_TIMES) -> Iterator[Batch]:
        """Give a baseline's batches that count, from the page that reaches `since` on."""
        for page in self._catalogue.timelines.get(baseline_id, ()):
            if page.last[0] >= since:
                yield from (batch for batch in self.read(page) if not batch.withdrawn)

    def with_gaps_until(self, time: int) -> list[Batch]:
        """Return the batches in which a row from `time` or before lacks a label."""
        return self._due(lambda each: each.first_gap, time)

    def unsettled_until(self, time: int) -> list[Batch]:
        """Return those in which such a row was still expected to get one."""
        return self._due(lambda each: each.unsettled_since, time)

    def latest(self, count: int) -> list[Batch]:
        """Return the last batches that count, in the order of the data."""
        found: list[Batch] = []
        for page in sorted(self._pages, key=lambda page: page.last, reverse=True):
            if len(found) == count and found[0].sort_key > page.last:
                break
            found += (batch for batch in self.read(page) if not batch.withdrawn)
            found = sorted(found, key=lambda batch: batch.sort_key)[-count:]
        return found

    def before(self, batch: Batch) -> Iterator[Batch]:
        """Give the batches of its baseline that count, from the one before it backwards."""
        for page in reversed(self._catalogue.timelines.get(batch.baseline, ())):
            if page.first < batch.sort_key:
                earlier = (own for own in self.read(page)[::-1] if own.sort_key < batch.sort_key)
                yield from (own for own in earlier if not own.withdrawn)

    def first_state(self, baseline_id: str) -> AlarmState:
        """Return the alarms' state before a baseline's first batch, which a promotion inherits."""
        if self._files.baseline(baseline_id).promotion is not None:
            with unless_gone():  # The promotions of format 1 inherited nothing.
                return self._files.read(FileRef(baseline_id, INHERITED_FILE), AlarmState)
        return AlarmState()

    def last_state(self, baseline_id: str) -> AlarmState:
        if pages := self._catalogue.timelines.get(baseline_id):
            return self._files.read(pages[-1].checkpoint, AlarmState)
        return self.first_state(baseline_id)

    @property
    def last_order(self) -> int:
        return max((page.last[0] for page in self._pages), default=_BEFORE_ALL_TIMES)

    def pages(self) -> list[tuple[str, Page]]:
        """Return every page, with its baseline."""
        return [(own, page) for own, pages in self._catalogue.timelines.items() for page in pages]

    def read(self, page: Page) -> tuple[Batch, ...]:
        return self._files.read(page.batches, PageOfBatches).batches

    @cached_property
    def _pages(self) -> list[Page]:
        return [page for pages in self._catalogue.timelines.values() for page in pages]

    def _on_pages(self, may_hold: Callable[[Page], bool]) -> Iterator[Batch]:
        for page in filter(may_hold, self._pages):
            yield from self.read(page)

    def _due(self, time_of: Callable[[Page | Batch], int | None], deadline: int) -> list[Batch]:
        def is_due(each: Page | Batch) -> bool:
            return (time := time_of(each)) is not None and time <= deadline

        return [batch for batch in self._on_pages(is_due) if is_due(batch) and not batch.withdrawn]
