"""The commands."""

import gc
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from calibmon import __version__
from calibmon.cli.console import ALARM, OK, REFUSED, Console, command_body
from calibmon.cli.options import (
    COLUMNS,
    COMPUTING,
    DECISIONS,
    FILES,
    MEASURING,
    MODEL,
    remember_monitor,
    settings_options,
)

_EXISTING = click.Path(exists=True, path_type=Path)


def _example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_example(
        "calibmon init --model models:/fraud/3 --reference holdout.csv --target outcome",
        "calibmon watch --batch new.csv",
    ),
)
@click.version_option(__version__, prog_name="calibmon")
def cli() -> None:
    """Calibration and confidence drift of classifiers, recorded in MLflow.

    Exit status: 0 fine, 1 a fault in calibmon, 2 bad input or settings, 3 alarm, 4 refused,
    75 temporary (try again).
    """


@cli.command(
    epilog=_example(
        "calibmon init --model models:/fraud/3 --reference holdout.csv --target outcome --id txn"
    )
)
@click.option(
    "--replace",
    "replacing",
    is_flag=True,
    help="Start an existing monitor afresh; its history is kept.",
)
@settings_options(
    "reference", "name", *COLUMNS, *MODEL, *MEASURING, *COMPUTING, *FILES, *DECISIONS,
    "evidently", "false_alarm_rate", "overdue_after", "negative_after", "alias",
)  # fmt: skip
@command_body
def init(console: Console, given: dict[str, Any], replacing: bool) -> int:
    """Make a monitor from a model and its reference rows."""
    from calibmon.workflows.init import init

    name, result = init(given, replacing)
    console.show_result(result, monitor=name)
    remember_monitor(name)
    console.show("Next: calibmon watch --batch FILE")
    return OK


@cli.command(
    epilog=_example(
        "calibmon watch --batch new.csv",
        "calibmon watch --batch inbox --follow",
        "calibmon watch --batch new.csv --model models:/fraud/3 --target outcome",
    )
)
@click.option(
    "--batch",
    "batches",
    metavar="PATH",
    multiple=True,
    required=True,
    help="A file or a folder; repeatable.",
)
@click.option("--follow", is_flag=True, help="Keep watching, and take files as they arrive.")
@click.option(
    "--settle",
    type=click.FloatRange(0),
    default=5.0,
    show_default=True,
    help="Seconds for which a followed file must not change.",
)
@click.option(
    "--heartbeat",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file that --follow touches while all is well, for health checks.",
)
@settings_options(
    "monitor", "every", "again", "webhook", "evidently", "spark", "reference",
    *COLUMNS, *MODEL, *MEASURING, *COMPUTING, *FILES,
)  # fmt: skip
@command_body
def watch(
    console: Console,
    given: dict[str, Any],
    batches: tuple[str, ...],
    follow: bool,
    settle: float,
    heartbeat: Path | None,
) -> int:
    """Measure new batches, with or without labels."""
    from calibmon.cli import watching
    from calibmon.inputs.sources import Source

    for batch in batches:
        if not ("spark" in given and "://" in batch and not follow):
            Source.of(batch)  # a mistyped path fails before the model is loaded
    stop = watching.stop_on_signal() if follow else None
    step = watching.watcher(given, loads_model=follow)
    _collect_garbage_from_now()
    if stop is not None:
        return watching.follow(step, list(batches), settle, heartbeat, console, stop)
    return watching.catch_up(step, list(batches), console)


@cli.command(
    epilog=_example(
        "calibmon labels outcomes.csv", "calibmon labels chargebacks.csv --negative-after 60"
    )
)
@click.argument("file", type=_EXISTING)
@settings_options("monitor", "id", "target", "negative_after", "since", "webhook", "plots", *FILES)
@command_body
def labels(console: Console, given: dict[str, Any], file: Path) -> int:
    """Add labels that arrive later, joined on the monitor's id."""
    from calibmon.inputs.sources import Source
    from calibmon.reports.document import as_terminal_text
    from calibmon.workflows.labels import add_labels
    from calibmon.workflows.monitor import Monitor

    monitor = Monitor.open(given)
    _collect_garbage_from_now()
    outcome = add_labels(monitor, Source.of(file))
    for result in outcome.results:
        console.show_result(result, labels=outcome.counts)
    console.show(as_terminal_text(outcome.document(file.name)))
    return ALARM if outcome.in_alarm or any(result.alarms for result in outcome.results) else OK


@cli.command(epilog=_example("calibmon status --monitor fraud"))
@settings_options("monitor", "overdue_after")
@command_body
def status(console: Console, given: dict[str, Any]) -> int:
    """Show the monitor's alarms and latest batches."""
    from calibmon.reports.document import as_terminal_text
    from calibmon.workflows.monitor import Monitor
    from calibmon.workflows.presenting import now
    from calibmon.workflows.status import overdue, status_document

    monitor = Monitor.open(given)
    state = monitor.head().state
    baseline = monitor.baseline(state.baselines[-1])
    late = overdue(state, now(), monitor.settings(state.baselines[-1]).overdue_after)
    document = replace(
        status_document(monitor.ledger, state, baseline), verdict=[late] if late else []
    )
    record = {
        "monitor": monitor.ledger.name,
        "run_id": monitor.ledger.root.id,
        "model": baseline.model and str(baseline.model),
        "status": "alarm" if document.alarms else "ok",
        "alarms": [
            {"kind": alarm.kind, "message": alarm.message} for alarm in state.standing.alarms
        ],
        "overdue": late is not None,
        "batches": state.batches,
        "pending_rows": state.pending_rows,
        "recent": [asdict(brief) for brief in state.recent],
        "links": document.links,
    }
    console.show(as_terminal_text(document), record)
    return ALARM if document.alarms else OK


@cli.command(
    epilog=_example(
        "calibmon recalibrate",
        "calibmon recalibrate --data labelled.csv --method auto --threshold 0.3",
    )
)
@click.option(
    "--data",
    type=_EXISTING,
    help="Labelled rows; by default the monitor's batches, else its reference.",
)
@settings_options(
    "monitor", "method", "abstain", "since", "holdout", "name", *DECISIONS,
    *COLUMNS, *MODEL, *MEASURING, *COMPUTING, *FILES,
)  # fmt: skip
@command_body
def recalibrate(console: Console, given: dict[str, Any], data: Path | None) -> int:
    """Fit a correction, and register it if it proves better on held-out rows."""
    from calibmon.reports.document import as_terminal_text
    from calibmon.workflows.recalibrate import recalibrate

    _collect_garbage_from_now()
    outcome = recalibrate(given, data)
    shown = ("registered", "name", "version", "method", "temperature", "before", "after", "reason")
    console.show(
        as_terminal_text(outcome.document), {name: getattr(outcome, name) for name in shown}
    )
    if outcome.registered and "monitor" in given:
        console.show("Next: calibmon promote")
    return OK if outcome.registered else REFUSED


@cli.command(epilog=_example("calibmon promote", "calibmon promote --alias production"))
@click.option(
    "--version", help="The version to promote; by default the one at the alias `calibrated`."
)
@settings_options("monitor", "alias", "name")
@command_body
def promote(console: Console, given: dict[str, Any], version: str | None) -> int:
    """Point an alias, and the monitor, at the calibrated version."""
    from calibmon.workflows.monitor import Monitor
    from calibmon.workflows.promotion import promote

    moved = promote(Monitor.open(given), version)
    console.show(f"{moved} Undo with: calibmon rollback", asdict(moved))
    return OK


@cli.command(epilog=_example("calibmon rollback"))
@settings_options("monitor")
@command_body
def rollback(console: Console, given: dict[str, Any]) -> int:
    """Undo the last promotion."""
    from calibmon.workflows.monitor import Monitor
    from calibmon.workflows.promotion import rollback

    moved = rollback(Monitor.open(given))
    console.show(str(moved), asdict(moved))
    return OK


def _collect_garbage_from_now() -> None:
    gc.freeze()
    gc.enable()


def main() -> None:
    # Importing torch and MLflow makes millions of objects and no garbage. Searching them, during
    # the imports and again at exit, would take a third of a small job's time.
    gc.disable()
    logging.disable(logging.INFO)  # MLflow and Alembic narrate what they do
    try:
        cli()
    finally:
        gc.freeze()
