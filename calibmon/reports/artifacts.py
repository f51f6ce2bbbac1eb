"""The files that a run shows: figures, tables and one self-contained page."""

import base64
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from calibmon.recalibration.judging import HoldoutEvaluation
from calibmon.reports.document import Document, table_text
from calibmon.reports.wording import BatchReport

PAGE = "report.html"
_PAGE_ROWS = 50
_RARE = 0.1

Pictures = dict[str, bytes]


def write_finding(folder: Path, batch: BatchReport, plots: str) -> Pictures:
    report = batch.report
    tables = {"slices": report.slices, "classes": report.per_class, "strange_rows": batch.ood_rows}
    _write_tables(folder, tables | {"reliability": report.curves and report.curves.equal_width})
    if plots == "none":
        return {}
    from calibmon.reports import distributions, reliability  # matplotlib is slow to import

    figures: dict[str, Callable[[], Any]] = {}
    if report.curves is not None:
        figures["reliability"] = partial(reliability.reliability, report)
        bins = report.curves.equal_width
        crowded = bins["rows"][(bins["predicted"] < _RARE) | (bins["predicted"] > 1 - _RARE)]
        if crowded.sum() > bins["rows"].sum() / 2:
            figures["reliability_log_odds"] = partial(reliability.on_log_odds, report)
    if report.classwise is not None:
        figures["worst_classes"] = partial(reliability.worst_classes, report.classwise.worst())
    figures["confidence"] = partial(distributions.confidence, report, batch.reference)
    if report.novelty_grid is not None and batch.reference is not None:
        figures["novelty"] = partial(distributions.novelty, report)
    return _write_figures(folder, figures, plots)


def write_evaluation(folder: Path, evaluation: HoldoutEvaluation, plots: str) -> Pictures:
    _write_tables(folder, evaluation.tables)
    if plots == "none":
        return {}
    from calibmon.reports.reliability import side_by_side

    both = partial(side_by_side, {"Before": evaluation.before, "After": evaluation.after})
    return _write_figures(folder, {"before_after": both}, plots)


def write_page(folder: Path, document: Document, pictures: Pictures) -> None:
    """The UI shows it in a frame that can load no other file, so the pictures are inside it."""
    page = _template().render(
        document=document,
        pictures={name: base64.b64encode(picture).decode() for name, picture in pictures.items()},
        tables={
            title: table_text(table, _PAGE_ROWS)
            for title, table in (document.tables | document.details).items()
        },
    )
    (folder / PAGE).write_text(page, encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    source = resources.files("calibmon.reports").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True).from_string(source)


def _write_tables(folder: Path, tables: Mapping[str, pd.DataFrame | None]) -> None:
    """In the layout of `mlflow.log_table`. A CSV file would let a spreadsheet run a label."""
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        if table is not None:
            table.to_json(
                folder / "tables" / f"{name}.json", orient="split", index=False, double_precision=15
            )


def _write_figures(folder: Path, figures: Mapping[str, Callable[[], Any]], plots: str) -> Pictures:
    from calibmon.reports.style import render

    pictures = {}
    for name, draw in figures.items():
        files = render(draw, {"png", plots})
        (folder / f"{name}.{plots}").write_bytes(files[plots])
        pictures[name] = files["png"]
    return pictures
