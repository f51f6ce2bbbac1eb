"""A document becomes a page that needs no other file, or a piece of a notebook."""

import base64
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from calibmon.reports.document import Document, table_text

_PAGE_ROWS = 50
_STANDING = re.compile(r'<section id="standing">.*?</section>', re.DOTALL)


def page_of(
    document: Document,
    pictures: Mapping[str, bytes] | None = None,
    is_whole: bool = True,
    template: str = "base.html",
    most_rows: int = _PAGE_ROWS,
    **more: Any,
) -> str:
    """Put the pictures inside the page, since the UI's frame can load no other file."""
    shown = document.tables | document.details
    return (
        _templates()
        .get_template(template)
        .render(
            document=document,
            is_whole=is_whole,
            pictures={k: base64.b64encode(own).decode() for k, own in (pictures or {}).items()},
            tables={title: table_text(table, most_rows) for title, table in shown.items()},
            **more,
        )
    )


def restated_page(page: str, document: Document) -> str:
    """Give a page the standing and the alarms of `document`, and leave the rest as it is."""
    standing = _templates().get_template("standing.html").render(document=document)
    return _STANDING.sub(lambda _: standing, page, count=1)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("calibmon.reports", ".")
    return jinja2.Environment(loader=loader, autoescape=True, auto_reload=False)
