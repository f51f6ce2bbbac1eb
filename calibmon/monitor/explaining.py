"""Files are read again to find causes, since a monitor's batches store no inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from calibmon.causes.changes import compare_inputs
from calibmon.causes.summary import InputSummary
from calibmon.inputs.sources import Source
from calibmon.inputs.table import TEXT
from calibmon.monitor.known_rows import RowFinder
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.pipeline.causes import search_segments
from calibmon.pipeline.scoring import ScoredRows, score
from calibmon.reports.cause_wording import describe_causes
from calibmon.results import Explanation
from calibmon.scoring.kept_rows import KeptRows
from calibmon.scoring.records import read_tables
from calibmon.scratch import scratch
from calibmon.state.events import State
from calibmon.stats.predictions import add
from calibmon.store.failures import unless_gone

_FEW_GAPS = 0.05


def explain(monitor: OpenMonitor, sources: Sequence[Source]) -> Explanation:
    """Look at the sources as one batch. Nothing is stored, and no row becomes evidence."""
    state = monitor.head_for_writing().state
    settings, scorer = monitor.settings(state.baseline_id), monitor.model(state.baseline_id)[1]
    against = replace(monitor.loaded_baseline(state.baseline_id), profile=None)
    kept: KeptRows | None = None
    summary: InputSummary | None = None
    total, spec = 0, against.baseline.output_spec
    for number, source in enumerate({each.digest: each for each in sources}.values()):
        with scratch() as folder:
            rows = score(
                source,
                scorer,
                replace(settings, seed=settings.seed + number),
                folder / "rows.parquet",
                against,
                optional=("target", "id", "time"),
                hashes_rows=True,
                keeps_unlabelled=True,
            )
            kept = add(kept, _with_known_labels(monitor, state, rows))
            total += len(rows.stored.keys or ())
        summary = add(summary, rows.output.inputs)
    search, notes = search_segments(kept, spec, settings.seed), []
    if kept is not None and not search.rows:
        obstacle = (
            "no row has a label. Give a file that has the labels, or watch it and add them with "
            "calibmon labels"
        )
        search = replace(search, obstacle=obstacle)
    elif kept is not None and (gaps := 1 - search.rows / len(kept.keys)) > _FEW_GAPS:
        notes.append(
            f"{gaps:.0%} of the rows have no label. A segment may only be where the labels of one "
            "outcome come sooner."
        )
    inputs = compare_inputs(against.inputs, summary).changes
    name = sources[0].name if len(sources) == 1 else f"{len(sources):,} files"
    document = describe_causes(f"{name}: {total:,} rows", search, inputs, spec.score_spec.binary)
    document = replace(document, notes=notes)
    return Explanation(total, search.rows, search.segments, inputs, describe=lambda: document)


def _with_known_labels(monitor: OpenMonitor, state: State, rows: ScoredRows) -> KeptRows | None:
    """Fill the gaps among the kept rows' labels from the batches that have those rows."""
    kept, keys = rows.output.kept, rows.stored.keys
    if kept is None or keys is None:
        return kept
    facts = kept.rows.facts
    labels = facts["label"] if "label" in facts else pd.Series(None, facts.index, TEXT)
    labels = labels.set_axis(facts["row"])
    if labels.hasnans:
        known = RowFinder(monitor.files, state.catalogued, 1).find(keys, rows.source.name, None)
        tables = read_tables(rows.stored.records.path, ["row"])
        numbers = np.concatenate([table["row"].to_numpy() for table in tables])
        for position, members in known.by_batch():
            members = members[np.isin(numbers[members], labels.index)]
            with unless_gone():
                stored = _stored_labels(monitor, state, position).iloc[known.rows[members]]
                labels = labels.fillna(stored.set_axis(numbers[members]))
    return replace(kept, rows=replace(kept.rows, facts=facts.assign(label=labels.array)))


def _stored_labels(monitor: OpenMonitor, state: State, position: int) -> pd.Series:
    with monitor.files.fetched(monitor.timeline(state).batch(position).records) as path:
        tables = read_tables(path, ["label"])
        return pd.concat([table["label"].to_pandas().astype(TEXT) for table in tables])
