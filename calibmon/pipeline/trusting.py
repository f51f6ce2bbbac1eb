"""Which labels may count, by what the user has said of them and by what their gaps show."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa
import torch

from calibmon.errors import Refused
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import (
    joined,
    labels_in,
    minutes_in,
    uncorrected_predictions,
    without_labels,
)
from calibmon.scoring.row_times import RowTimes
from calibmon.state.batch import LabelTerms
from calibmon.stats.classes import UNLABELLED
from calibmon.stats.corrected import corrected
from calibmon.stats.diagnosis import WAITING, WAITING_FOR_AGE, WAITING_FOR_BOTH_OUTCOMES
from calibmon.stats.gaps import GapTest, summarise_gaps
from calibmon.stats.grouping import WHOLE
from calibmon.stats.report import GapRule
from calibmon.stats.temperature import event_cells

_NO_LABELS = (
    "There are no labelled rows. Give --data FILE with labels, or add them with calibmon labels."
)
_WHY_NOT = {"judge": WAITING, "wait": WAITING_FOR_AGE, "trust": WAITING_FOR_BOTH_OUTCOMES}


@dataclass(frozen=True)
class Trust:
    rule: GapRule
    labels_until: int | None = None  # where the later rows wait and the earlier ones count
    notes: list[str] = field(default_factory=list)


def trust_in(times: RowTimes | None, terms: LabelTerms, watched: int) -> Trust:
    """Apply the terms to a batch's rows. `watched` dates those that have no time."""
    settled = terms.settled_until
    if settled is None:
        return Trust("trust" if terms.selective else "judge")
    if times is None:
        return Trust("trust" if watched <= settled else "wait")
    if times.first_gap_after(settled) is None:
        return Trust("trust")
    if (young := times.labelled_after(settled)) == times.labelled:
        return Trust("wait")
    when = pd.Timestamp(settled, unit="ms")
    note = (
        f"The {young:,} labels of rows after {when:%Y-%m-%d %H:%M} are left out of every figure "
        "until those rows are old enough to have all of theirs."
    )
    return Trust("trust", settled, [note] if young else [])


@dataclass(frozen=True)
class LabelledPart:
    """Holds the records of one batch or file, with or without labels."""

    table: pa.Table
    terms: LabelTerms
    watched: int


def rows_to_learn_from(parts: Sequence[LabelledPart], spec: OutputSpec) -> pa.Table:
    """Join the parts whose labels can be trusted, with their unlabelled rows too.

    Parts that nobody vouches for are judged together, as one audit. Failing that, each counts only
    if its gaps are too few to matter.
    """
    trusted: dict[int, pa.Table] = {}
    doubted: dict[int, pa.Table] = {}
    reason = _NO_LABELS
    for index, part in enumerate(parts):
        table = part.table
        times = RowTimes.of(table, spec) if "time" in table.column_names else None
        trust = trust_in(times, part.terms, part.watched)
        if trust.labels_until is not None:
            table = without_labels(table, minutes_in(table) > trust.labels_until)
        labels = labels_in(table, spec)
        if (labels != UNLABELLED).any():
            reason = _WHY_NOT[trust.rule].summary
        if (labels != UNLABELLED).all():
            trusted[index] = table
        elif trust.rule != "wait" and len(set(labels) - {UNLABELLED}) > 1:
            (trusted if trust.rule == "trust" else doubted)[index] = table
    if doubted and not _gap_test(joined(doubted.values()), spec).supports_a_correction():
        doubted = {at: own for at, own in doubted.items() if _gap_test(own, spec).cannot_matter()}
    if not trusted and not doubted:
        raise Refused(reason)
    return joined(table for _, table in sorted((trusted | doubted).items()))


def _gap_test(table: pa.Table, spec: OutputSpec) -> GapTest:
    rows = corrected(uncorrected_predictions(table, spec, torch.device("cpu")), spec.correction)
    labelled = rows.where((rows.labels != UNLABELLED) & (rows.weight_array() > 0))
    return GapTest(summarise_gaps(rows)[WHOLE], event_cells(labelled))
