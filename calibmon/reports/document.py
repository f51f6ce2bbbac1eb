"""One description of a result, and its plain-text and Markdown forms."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

_SHOWN_ROWS = 10


@dataclass(frozen=True)
class Advice:
    """Holds a finding with the step that it calls for, such as a command."""

    finding: str
    step: str

    def __str__(self) -> str:
        return f"{self.finding} {self.step}"


@dataclass(frozen=True)
class Document:
    """Holds plain text only; each form escapes it in its own way."""

    title: str
    alarms: Sequence[Advice] = field(default_factory=list)
    verdict: Sequence[str | Advice] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: dict[str, pd.DataFrame] = field(default_factory=dict)  # for the page alone
    links: dict[str, str] = field(default_factory=dict)
    shown_rows: int = _SHOWN_ROWS  # of each table, in the terminal


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return "-"
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if value.is_integer() or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.2g}"


def table_text(table: pd.DataFrame, most: int = _SHOWN_ROWS) -> list[list[str]]:
    """The header and the first rows."""
    rows = [
        list(map(cell_text, row)) for row in table.head(most).astype(object).to_numpy().tolist()
    ]
    if len(table) > most:
        rows.append([f"and {len(table) - most:,} more", *[""] * (table.shape[1] - 1)])
    return [[str(name).replace("_", " ") for name in table.columns], *rows]


def printable(text: str) -> str:
    """Control characters in a label or a file's name could redraw a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_terminal_text(document: Document) -> str:
    def wrapped(text: str | Advice) -> str:
        # A command stands on a line of its own, so that it can be copied.
        parts = [text.finding, text.step] if isinstance(text, Advice) else [text]
        return "\n".join(
            textwrap.fill(
                printable(part),
                100,
                initial_indent="  ",
                subsequent_indent="    ",
                break_on_hyphens=False,
            )
            for part in parts
        )

    lines = [printable(document.title)]
    lines += [wrapped(Advice(f"ALARM: {alarm.finding}", alarm.step)) for alarm in document.alarms]
    lines += map(wrapped, document.verdict)
    lines += [f"  {printable(line)}" for line in document.numbers]
    for title, table in document.tables.items():
        rows = [list(map(printable, row)) for row in table_text(table, document.shown_rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines.append(f"  {printable(title)}:")
        lines += ["    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [wrapped(f"Note: {note}") for note in document.notes]
    lines += [f"  {printable(name)}: {url}" for name, url in document.links.items()]
    return "\n".join(lines)


def as_markdown(document: Document) -> str:
    blocks = [f"**{_escaped(document.title)}**"]
    blocks += [f"**Alarm.** {_escaped(alarm)}" for alarm in document.alarms]
    blocks += map(_escaped, document.verdict)
    blocks.append("\n".join(f"- {_escaped(line)}" for line in document.numbers))
    for title, table in document.tables.items():
        header, *rows = ("| " + " | ".join(map(_escaped, row)) + " |" for row in table_text(table))
        blocks += [_escaped(title), "\n".join([header, "|---" * table.shape[1] + "|", *rows])]
    blocks += map(_escaped, document.notes)
    blocks += [
        f"[{_escaped(name)}]({url[url.index('#') :]})" for name, url in document.links.items()
    ]
    return "\n\n".join(filter(None, blocks))


def _escaped(text: str | Advice) -> str:
    # Entities, because the UI's Markdown dialect does not honour a backslash before every mark.
    return re.sub(
        r"[\\`*_\[\]<>&|~#!@]|:(?=//)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", printable(str(text))
    )
