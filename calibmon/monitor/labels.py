"""Labels that arrive later -> the batches that they belong to, measured again without the model."""

import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from calibmon.clock import DAY, now, parse_since
from calibmon.errors import CalibmonError
from calibmon.inputs.row_hashes import text_keys
from calibmon.inputs.sources import Source
from calibmon.monitor.changes import Changes
from calibmon.monitor.history import batch_called, result_of
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.monitor.row_index import Matches, RowIndex, row_entries
from calibmon.pipeline.publishing import Publication, publish
from calibmon.reports.document import as_markdown
from calibmon.results import LabelledBatch, LabelsResult
from calibmon.scoring.label_files import read_labels
from calibmon.scoring.records import read_tables
from calibmon.scoring.relabelling import NewLabels, Relabelling, coverage_table
from calibmon.scoring.row_keys import RowKeys
from calibmon.scratch import scratch
from calibmon.settings import Settings
from calibmon.state.batch import Batch, LabelTerms
from calibmon.state.events import State
from calibmon.store.failures import gone_explained

_LEAST_SUSPECT_CORRECTIONS = 10
_LEAST_KAPPA = 0.5


@dataclass(frozen=True)
class _Relabelled:
    batch: Batch  # as it was
    counts: Relabelling
    records: Path  # as they will be
    terms: LabelTerms

    @property
    def is_change(self) -> bool:
        return bool(self.counts.changes) or self.batch.is_affected_by(self.terms)


def add_labels(
    monitor: OpenMonitor, source: Source, only_batch: str | None, overwrite: bool
) -> LabelsResult:
    baseline_id = monitor.head().state.baseline_id
    settings, baseline = monitor.settings(baseline_id), monitor.baseline(baseline_id)
    if settings.id is None or baseline.settings["id"] is None:
        raise CalibmonError(
            "Late labels are joined on an id, and this monitor has none. Repeat calibmon init with "
            "--id COLUMN --replace, and then watch the batches with --again."
        )
    labels = read_labels(source, settings, baseline.output_spec)
    while True:
        head = monitor.head_for_writing()
        is_repeat = monitor.ledger.published("labels", source.digest) is not None
        with scratch() as folder:
            found = _find_rows(monitor, head.state, labels, settings, only_batch)
            plan = _relabel(
                monitor, head.state, found, settings, is_repeat and not overwrite, folder
            )
            if not overwrite:
                _check_corrections(plan, source.name)
            if is_repeat and not any(each.is_change for each in plan):
                monitor.tell_webhook(head)
                return _result(monitor, head.state, source.name, labels, found, plan, None)
            with monitor.draft(head, "labels", f"labels: {source.name}", source.digest) as draft:
                changes = Changes(monitor, draft)
                for each in plan:
                    if each.is_change:
                        records = each.records if each.counts.changes else None
                        changes.measure(changes.revised(each.batch, each.terms, records))
                state, restated = changes.replay(head.state)
                result = _result(monitor, state, source.name, labels, found, plan, changes)
                publish(draft.run, _publication(source, result), now())
                changes.commit(state, restated)
        if draft.event is not None:
            return result


def _find_rows(
    monitor: OpenMonitor,
    state: State,
    labels: pd.Series,
    settings: Settings,
    only_batch: str | None,
) -> pd.DataFrame:
    """Return a row for each watched row that has one of the ids, with its batch and new label."""
    keys, timeline = text_keys(labels.index.to_series()), monitor.timeline(state)
    parts = [RowIndex(monitor.files, state.catalogued.index).find(keys)]
    for position in state.catalogued.unindexed if len(keys) else ():
        parts += _search_records(monitor, timeline.batch(position), keys)
    matches = Matches.joined(parts)
    positions = np.unique(matches.positions).tolist()
    if only_batch is not None:
        positions = [batch_called(timeline, only_batch).position]
    batches = {b.position: b for b in _chosen(map(timeline.batch, positions), settings)}
    matches = matches.where(np.isin(matches.positions, list(batches)))
    found = pd.DataFrame(
        {
            "id": labels.index[matches.query],
            "label": labels.array[matches.query],
            "position": matches.positions,
            "row": matches.rows,
            "score": matches.scores,
        }
    )
    _check_one_case_per_id(monitor, found, batches)
    return found


def _chosen(batches: Iterable[Batch], settings: Settings) -> list[Batch]:
    since = None if settings.since is None else parse_since(settings.since)
    return [b for b in batches if not b.withdrawn and (since is None or b.watched >= since)]


def _search_records(monitor: OpenMonitor, batch: Batch, keys: np.ndarray) -> list[Matches]:
    parts, done, spec = [], 0, monitor.baseline(batch.baseline).output_spec
    with monitor.files.fetched(batch.records) as path:
        for table in read_tables(path):
            entries = row_entries(RowKeys.of(table, spec), batch.position, done)
            parts.append(Matches.among(entries, keys))
            done += len(table)
    return parts


def _check_one_case_per_id(
    monitor: OpenMonitor, found: pd.DataFrame, batches: dict[int, Batch]
) -> None:
    """Refuse an id that names different cases. One case may be scored twice, or by two models."""
    models = {position: monitor.baseline(b.baseline).model for position, b in batches.items()}
    families = {position: (model and model.family) or "" for position, model in models.items()}
    found = found.assign(family=found["position"].map(families)).sort_values("position")
    first = found.groupby(["id", "family"])[["score", "position"]].transform("first")
    differs = ~np.isclose(first["score"], found["score"], rtol=1e-3, atol=1e-4)
    if not differs.any():
        return
    at = int(np.argmax(differs))
    one, other = (batches[int(own["position"].iloc[at])] for own in (first, found))
    problem = f"The id {found['id'].iloc[at]!r} is ambiguous: it has different scores in"
    if one is other:
        raise CalibmonError(
            f"{problem} several rows of {one.name}. Use an id that names one prediction, or "
            "deliver such rows with their labels."
        )
    earlier, later = (
        shlex.quote(batch.run_id if one.name == other.name else batch.name)
        for batch in (one, other)
    )
    raise CalibmonError(
        f"{problem} {one.name} and in {other.name}. If the first was a bad delivery, take it out: "
        f"calibmon withdraw {earlier}. If ids are used again, say which batch these labels are "
        f"for, as with --batch {later}."
    )


def _relabel(
    monitor: OpenMonitor,
    state: State,
    found: pd.DataFrame,
    settings: Settings,
    fill_only: bool,
    folder: Path,
) -> list[_Relabelled]:
    """Apply the labels, and the passing of time, to copies of the records concerned."""
    timeline, moment = monitor.timeline(state), now()
    given = {int(at): own.set_index("row")["label"] for at, own in found.groupby("position")}
    due, negative_until = [], None
    if settings.negative_after is not None:
        negative_until = moment - int(settings.negative_after * DAY)
        due += timeline.with_gaps_until(negative_until)
    if (settled := LabelTerms().with_labels(settings, moment).settled_until) is not None:
        due += [batch for batch in timeline.unsettled_until(settled) if batch.is_partly_labelled]
    batches = {b.position: b for b in [*map(timeline.batch, given), *_chosen(due, settings)]}
    plan = []
    for batch in sorted(batches.values(), key=lambda batch: batch.sort_key):
        labels = NewLabels(given.get(batch.position, pd.Series()), fill_only, negative_until)
        spec, target = monitor.baseline(batch.baseline).output_spec, folder / str(batch.position)
        with gone_explained(batch.name), monitor.files.fetched(batch.records) as path:
            counts = labels.apply(path, target, spec, batch.watched)
        plan.append(_Relabelled(batch, counts, target, batch.terms.with_labels(settings, moment)))
    return plan


def _check_corrections(plan: list[_Relabelled], name: str) -> None:
    """Refuse labels that look like those of other rows: too many differ, or as if by chance."""
    pairs = sum((each.counts.pairs for each in plan), Counter[tuple[int, int]]())
    corrections = {pair: count for pair, count in pairs.items() if pair[0] != pair[1]}
    corrected, total = sum(corrections.values()), pairs.total()
    # Corrections that all go one way, such as chargebacks, are no sign of a mix-up.
    if corrected < _LEAST_SUSPECT_CORRECTIONS or len({new for _, new in corrections}) < 2:
        return
    earlier = sum((each.counts.earlier for each in plan if each.counts.pairs), Counter[int]())
    is_bulk = corrected > (earlier.total() - max(earlier.values())) / 2
    old, new = (pd.Series(pairs).groupby(level=side).sum() / total for side in (0, 1))
    kappa = 1 - corrected / total / (1 - old.mul(new, fill_value=0).sum())
    if is_bulk or (total - corrected >= _LEAST_SUSPECT_CORRECTIONS and kappa < _LEAST_KAPPA):
        raise CalibmonError(
            f"{name} would change {corrected:,} of the {total:,} labels that its ids already have, "
            "too many for corrections. If ids are used again, as when they restart each day, watch "
            "these labels' batch first and name it in --batch. If they are corrections, add "
            "--overwrite."
        )


def _result(
    monitor: OpenMonitor,
    state: State,
    name: str,
    labels: pd.Series,
    found: pd.DataFrame,
    plan: list[_Relabelled],
    changes: Changes | None,
) -> LabelsResult:
    matched, positions = found["id"].nunique(), set(found["position"])
    plan = [each for each in plan if each.is_change or each.batch.position in positions]
    counts = {
        "matched": matched,
        "unknown": len(labels) - matched,
        "corrected": sum(each.counts.corrected for each in plan),
        "assumed_negative": sum(each.counts.assumed for each in plan),
        "pending": state.pending_rows,
    }
    timeline, documents = monitor.timeline(state), changes.documents if changes else {}
    results = [
        result_of(monitor, state, timeline.batch(each.batch.position), documents) for each in plan
    ]
    batches = [LabelledBatch(**vars(replace(each, new=False)), labels=counts) for each in results]
    return LabelsResult(name, batches, counts, coverage_table(each.counts for each in plan))


def _publication(source: Source, result: LabelsResult) -> Publication:
    metrics = {f"labels/{name}": count for name, count in result.counts.items()}
    facts = {"data": source.name, "data_digest": source.digest}
    return Publication(as_markdown(result.describe()), metrics, facts)
