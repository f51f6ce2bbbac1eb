"""The JSON that a monitor stores. docs/architecture.md describes each file."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter

from calibmon.alarms.rules import Alarm, AlarmRules, AlarmState, Evidence
from calibmon.inputs.columns import Column
from calibmon.scoring.output_spec import OutputSpec
from calibmon.serving.versions import FORMAT_VERSION, check_version
from calibmon.stats.report import ReferenceStats

BASELINE_FILE = "data/baseline.json"
EVENT_FILE = "data/event.json"
PROFILE_FILE = "data/profile.npz"
ROWS_FILE = "data/rows.parquet"
SAMPLE_FILE = "data/sample.parquet"
HELD_OUT_FILE = "data/held_out.parquet"

Stored = TypeVar("Stored")
EventKind = Literal["reference", "batch", "labels", "promotion", "rollback"]


@dataclass(frozen=True)
class ModelRef:
    uri: str
    name: str | None = None
    version: str | None = None
    model_id: str | None = None
    logged_name: str | None = None
    uuid: str | None = None
    family: str | None = None  # the uuid of the model inside any correction

    def __str__(self) -> str:
        return (
            f"models:/{self.name}/{self.version}" if self.name else self.uri or "an unlogged model"
        )


@dataclass(frozen=True)
class Promotion:
    alias: str
    version_before: str | None  # where the alias pointed


@dataclass(frozen=True)
class Baseline:
    """A model version, and all that its batches are compared with."""

    model: ModelRef | None  # None where the scores are saved with the rows
    settings: dict[str, Any]
    columns: tuple[Column, ...]
    output_spec: OutputSpec
    reference: ReferenceStats
    rules: AlarmRules
    data_name: str
    has_profile: bool
    promotion: Promotion | None = None


@dataclass(frozen=True)
class Result:
    batch: str
    run_id: str
    metrics: dict[str, int | float]
    undefined: dict[str, str]
    alarms: tuple[Alarm, ...]
    text: str  # for the terminal

    @property
    def status(self) -> str:
        return "alarm" if self.alarms else "ok"


@dataclass(frozen=True)
class Entry:
    """A batch as an event left it. The newest entry for a batch is the one that holds."""

    result: Result
    position: int
    revision: int
    baseline: str  # run ids, like the next
    rows_run: str
    rows_path: str
    watched: int  # milliseconds since 1970
    evidence: Evidence
    standing_before: AlarmState
    verdict: str
    provenance: dict[str, str]
    ood_rows: list[dict[str, Any]]
    notes: list[str]


@dataclass(frozen=True)
class Brief:
    """One of the latest batches, for the monitor's status."""

    name: str
    run_id: str
    position: int
    watched: int
    status: str
    verdict: str
    metrics: dict[str, int | float]


@dataclass(frozen=True)
class State:
    baselines: tuple[str, ...] = ()  # the last is in use; a rollback returns to the one before
    standings: dict[str, AlarmState] = field(default_factory=dict)  # by baseline
    batches: int = 0
    pending_rows: int = 0
    recent: tuple[Brief, ...] = ()
    incidents: dict[str, str] = field(default_factory=dict)  # kind -> the event that opened it

    @property
    def standing(self) -> AlarmState:
        return (
            self.standings.get(self.baselines[-1], AlarmState()) if self.baselines else AlarmState()
        )


@dataclass(frozen=True)
class Event:
    run_id: str
    kind: EventKind
    key: str
    previous: str  # the event before; the first names the monitor's own run
    time: int
    state: State  # after the event
    entries: tuple[Entry, ...] = ()
    result: Result | None = None  # of a reference


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    kind: Any = type(value)
    fields = _adapter(kind).dump_python(value, warnings=False)
    path.write_text(
        json.dumps({"format_version": FORMAT_VERSION} | fields, allow_nan=False), encoding="utf-8"
    )


def read_json(path: Path, kind: type[Stored]) -> Stored:
    fields = json.loads(path.read_bytes())
    check_version(path.name, fields.pop("format_version"))
    return _adapter(kind).validate_python(fields)  # type: ignore[arg-type]
