"""Rows -> a report."""

from dataclasses import replace
from functools import partial

from calibmon.errors import Undefined
from calibmon.stats.accuracy import estimate_accuracy
from calibmon.stats.grouping import WHOLE, Group, summarise_groups
from calibmon.stats.metrics import Metrics
from calibmon.stats.predictions import RowSource
from calibmon.stats.report import Options, ReferenceStats, Report
from calibmon.stats.slice_table import slice_table
from calibmon.stats.summary import Summary


def measure(source: RowSource, options: Options, reference: ReferenceStats | None = None) -> Report:
    return measure_with_summaries(source, options, reference)[0]


def measure_with_summaries(
    source: RowSource, options: Options, reference: ReferenceStats | None = None
) -> tuple[Report, dict[Group, Summary]]:
    """The report, and the summaries of the whole and of each slice's groups."""
    summaries = source.total(partial(summarise_groups, options.bins))
    report = Metrics(summaries[WHOLE], source.score_spec, options, source).report(reference)
    if reference is not None:
        try:
            report.estimates["estimated_accuracy"] = estimate_accuracy(source, reference.accuracy)
        except Undefined as reason:
            report.undefined["estimated_accuracy"] = str(reason)
    if len(summaries) > 1:
        report = replace(report, slices=slice_table(summaries, source.score_spec, options))
    return report, summaries
