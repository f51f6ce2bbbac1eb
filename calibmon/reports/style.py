"""The look that all figures share."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

# Okabe and Ito's colours stay apart for colour-blind readers and in grey.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#8C8C8C"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,
    "svg.hashsalt": "calibmon",
    "text.parse_math": False,  # a class called $5 to $10 is text
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": None,
}


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render(draw: Callable[[], Figure], formats: set[str]) -> dict[str, bytes]:
    files = {}
    with styled():
        figure = draw()
        for ending in formats:
            buffer = io.BytesIO()
            options: dict[str, Any] = (
                {"pil_kwargs": {"compress_level": 3}} if ending == "png" else {}
            )
            figure.savefig(buffer, format=ending, dpi=200, facecolor="white", **options)
            files[ending] = buffer.getvalue()
    return files
