"""Rows -> a report."""

from dataclasses import replace
from functools import partial

from calibmon.errors import Undefined
from calibmon.stats.accuracy import estimate_accuracy
from calibmon.stats.groups import WHOLE, Group, summarise_groups
from calibmon.stats.measurement import Measurement
from calibmon.stats.predictions import RowSource
from calibmon.stats.report import Options, Reference, Report
from calibmon.stats.slices import slice_table
from calibmon.stats.summary import Summary


def measure(source: RowSource, options: Options, reference: Reference | None = None) -> Report:
    return measure_with_summaries(source, options, reference)[0]


def measure_with_summaries(
    source: RowSource, options: Options, reference: Reference | None = None
) -> tuple[Report, dict[Group, Summary]]:
    """The report, and the summaries of the whole and of each slice's groups."""
    summaries = source.total(partial(summarise_groups, options.bins))
    report = Measurement(summaries[WHOLE], source.scale, options, source).report(reference)
    if reference is not None:
        try:
            report.estimates["estimated_accuracy"] = estimate_accuracy(source, reference.accuracy)
        except Undefined as reason:
            report.undefined["estimated_accuracy"] = str(reason)
    if len(summaries) > 1:
        report = replace(report, slices=slice_table(summaries, source.scale, options))
    return report, summaries
