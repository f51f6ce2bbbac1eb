"""A monitor lends its reference to `mlflow.evaluate`. Its history stays as it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from calibmon.errors import CalibmonError
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.settings import Settings, parse_settings
from calibmon.state.baseline import LoadedBaseline, ModelRef


def borrow_baseline(
    given: Mapping[str, Any], model: ModelRef | None, frame: pd.DataFrame
) -> tuple[Settings, LoadedBaseline]:
    monitor = OpenMonitor.open({name: value for name, value in given.items() if name != "scores"})
    baseline_id = monitor.head().state.baseline_id
    watched = monitor.baseline(baseline_id).model
    if (watched and watched.uuid) != (model and model.uuid):
        raise CalibmonError(
            f"The monitor {monitor.ledger.name!r} watches {watched or 'saved scores'}, so its "
            "reference says nothing about these scores. Give `reference` instead of `monitor`."
        )
    settings = monitor.settings(baseline_id)
    # The monitor's ids, times and slices need not be in this frame.
    absent: dict[str, Any] = {
        role: None
        for role in ("id", "time", "target")
        if role not in given and getattr(settings, role) not in frame
    }
    slices = tuple(name for name in settings.slice if "slice" in given or name in frame)
    scores = (
        settings.scores if settings.confidence else parse_settings(given).scores or settings.scores
    )
    settings = replace(settings, slice=slices, scores=scores, **absent)
    return settings, monitor.loaded_baseline(baseline_id)
