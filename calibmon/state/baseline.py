"""A model version, and all that its batches are compared with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibmon.alarms.rules import AlarmRules
from calibmon.causes.profile import InputProfile
from calibmon.inputs.columns import Column
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.sample import Sample
from calibmon.serving.novelty import Profile
from calibmon.stats.report import ReferenceStats


@dataclass(frozen=True)
class ModelRef:
    uri: str
    name: str | None = None
    version: str | None = None
    model_id: str | None = None
    logged_name: str | None = None
    uuid: str | None = None
    family: str | None = None  # the uuid of the model inside any correction
    alias: str | None = None  # by which the version was named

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
    """Holds the small part of a baseline, which every command reads."""

    model: ModelRef | None  # None where the scores are saved with the rows
    settings: dict[str, Any]
    columns: tuple[Column, ...]
    output_spec: OutputSpec
    reference: ReferenceStats
    rules: AlarmRules
    data_name: str
    has_profile: bool
    promotion: Promotion | None = None
    slice_values: dict[str, tuple[str, ...]] = field(default_factory=dict)
    slice_edges: dict[str, tuple[float, ...]] = field(default_factory=dict)
    has_input_profile: bool = False

    def way_out(self, afresh: str) -> str:
        """Name the commands that leave this baseline behind. `afresh` makes a new one."""
        return afresh if self.promotion is None else f"calibmon rollback, or {afresh}"


@dataclass(frozen=True)
class LoadedBaseline:
    """Holds a baseline with the larger files that scoring a batch against it needs."""

    baseline: Baseline
    profile: Profile | None
    sample: Sample
    fetch_records: Callable[[], Path]  # the reference's, which few batches need
    inputs: InputProfile | None = None
