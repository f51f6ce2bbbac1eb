"""The files that a run shows: figures, tables and one self-contained page."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd

from calibmon.recalibration.judging import HoldoutEvaluation
from calibmon.reports.document import Document
from calibmon.reports.pages import page_of
from calibmon.reports.wording import BatchReport
from calibmon.stats.acceptance import Acceptance
from calibmon.stats.report import ReferenceStats, Report

PAGE = "report.html"
_RARE = 0.1

Files = dict[str, bytes]  # by path among a run's artifacts
Figures = dict[str, Callable[[], Any]]  # each draws one


def batch_files(batch: BatchReport, document: Document, plots: str) -> Files:
    report = batch.report
    tables = {"slices": report.slices, "classes": report.per_class, "strange_rows": batch.ood_rows}
    changes, segments = batch.inputs.changes, batch.search.segments if batch.search else ()
    for name, found in (("inputs", changes), ("segments", segments)):
        tables[name] = pd.DataFrame(map(vars, found)) if found else None
    tables["reliability"] = report.curves and report.curves.equal_width
    figures = {} if plots == "none" else _batch_figures(batch)
    return _files(document, tables, figures, plots, batch.acceptance)


def reliability_pictures(report: Report, reference: ReferenceStats | None = None) -> Files:
    if report.curves is None:
        return {}
    from calibmon.reports.reliability import reliability
    from calibmon.reports.style import render

    return {"reliability": render(partial(reliability, report, reference), {"png"})["png"]}


def _batch_figures(batch: BatchReport) -> Figures:
    from calibmon.reports import distributions, input_changes, reliability  # matplotlib is slow

    report = batch.report
    figures: Figures = {}
    if report.curves is not None:
        figures["reliability"] = partial(reliability.reliability, report, batch.reference)
        bins = report.curves.equal_width
        crowded = bins["rows"][(bins["predicted"] < _RARE) | (bins["predicted"] > 1 - _RARE)]
        if crowded.sum() > bins["rows"].sum() / 2:
            figures["reliability_log_odds"] = partial(reliability.on_log_odds, report)
    if report.classwise is not None:
        figures["worst_classes"] = partial(reliability.worst_classes, report.classwise.worst())
    if batch.inputs.pictures:
        figures["inputs"] = partial(input_changes.before_and_after, batch.inputs.pictures)
    figures["confidence"] = partial(distributions.confidence, report, batch.reference)
    if report.novelty_grid is not None and batch.reference is not None:
        figures["novelty"] = partial(distributions.novelty, report)
    return figures


def evaluation_files(
    evaluation: HoldoutEvaluation,
    document: Document,
    plots: str,
    acceptance: Acceptance | None = None,
) -> Files:
    figures: Figures = {}
    if plots != "none":
        from calibmon.reports.reliability import side_by_side

        both = {"Before": evaluation.before, "After": evaluation.after}
        figures["before_after"] = partial(side_by_side, both)
    return _files(document, evaluation.tables, figures, plots, acceptance)


def _files(
    document: Document,
    tables: Mapping[str, pd.DataFrame | None],
    figures: Figures,
    plots: str,
    acceptance: Acceptance | None,
) -> Files:
    if acceptance is not None:
        tables = {**tables, "acceptance": acceptance.curve}
    if acceptance is not None and plots != "none":
        from calibmon.reports.acceptance_curve import error_against_share

        figures = figures | {"acceptance": partial(error_against_share, acceptance)}
    # Tables have the layout of `mlflow.log_table`. A CSV file would let a spreadsheet run a label.
    files = {
        f"tables/{name}.json": table.to_json(
            orient="split", index=False, double_precision=15
        ).encode()
        for name, table in tables.items()
        if table is not None
    }
    pictures = {}
    for name, draw in figures.items():
        from calibmon.reports.style import render

        rendered = render(draw, {"png", plots})
        files[f"{name}.{plots}"], pictures[name] = rendered[plots], rendered["png"]
    return files | {PAGE: page_of(document, pictures).encode()}
