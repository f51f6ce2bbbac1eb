"""Try a correction and, if it proves itself, register it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pyarrow as pa

from calibmon.errors import Refused
from calibmon.recalibration.judging import HoldoutEvaluation, try_correction
from calibmon.reports.artifacts import write_evaluation, write_page
from calibmon.reports.document import Document, as_markdown
from calibmon.reports.recalibration_wording import describe_evaluation
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import read_tables, uncorrected_predictions, write_tables
from calibmon.scoring.sample import Sample
from calibmon.scoring.scorer import Scorer
from calibmon.scratch import scratch
from calibmon.serving.correction import Correction
from calibmon.serving.mlflow_internals import implementation_of
from calibmon.serving.novelty import Profile
from calibmon.settings import Settings
from calibmon.stats.arrays import device_for_sums
from calibmon.store import registry
from calibmon.store.basis import Basis
from calibmon.store.formats import HELD_OUT_FILE
from calibmon.store.models import LoadedModel
from calibmon.store.packaging import save_corrected
from calibmon.store.runs import Run
from calibmon.workflows.provenance import with_counts
from calibmon.workflows.scored import ScoredRows

_CHECKED_ROWS = 200


@dataclass(frozen=True)
class CalibrationSet:
    """Labelled rows, and the model that scored them."""

    table: pa.Table
    output_spec: OutputSpec
    model: LoadedModel | None
    scorer: Scorer
    sample: Sample
    profile: Profile | None
    provenance: dict[str, str]

    @classmethod
    def of(
        cls,
        rows: ScoredRows,
        model: LoadedModel | None,
        scorer: Scorer,
        basis: Basis | None,
        provenance: dict[str, str],
    ) -> "CalibrationSet":
        table = pa.concat_tables(read_tables(rows.records.path))
        profile = basis.profile if basis else None
        return cls(
            table, rows.records.output_spec, model, scorer, rows.output.sample, profile, provenance
        )


@dataclass(frozen=True)
class Recalibrated:
    registered: bool
    name: str | None
    version: str | None
    method: str
    reason: str
    document: Document
    temperature: float | None = None
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    provenance: dict[str, str] = field(default_factory=dict)

    @property
    def metrics(self) -> dict[str, float]:
        sides = {"before": self.before, "after": self.after}
        logged = {
            f"{side}/{name}": value for side, own in sides.items() for name, value in own.items()
        }
        return logged | (
            {} if self.temperature is None else {"fitted_temperature": self.temperature}
        )


def correct(
    material: CalibrationSet, settings: Settings, run: Run, folder: Path, under: str
) -> Recalibrated:
    """Writes its files to `folder`, which the caller logs at `under`. A refusal is a result."""
    name = settings.name or (material.model.ref.name if material.model else None)
    try:
        trial, held_out = _try(material, settings)
    except Refused as refusal:
        reason = str(refusal)
        document = Document("Nothing was registered", verdict=[reason])
        return Recalibrated(
            False, name, None, settings.method, reason, document, provenance=material.provenance
        )
    pictures = write_evaluation(folder, trial, settings.plots)
    reason, version, headline = trial.reason, None, "Nothing was registered"
    facts = material.provenance | {"split": trial.split.description, "method": trial.method}
    facts = with_counts(facts, trial.before)
    try:
        if trial.proved:
            write_tables(folder / HELD_OUT_FILE, [held_out])
            # A version must never exist without the rows that a promotion needs.
            run.upload(folder, under or None)
            name, version, has_alias = _register(
                material, trial.correction, settings, run, under, reason
            )
            headline = f"Registered {name} version {version}"
            if has_alias:
                headline += f" as @{registry.ALIAS}"
            else:
                reason = (
                    f"The alias {registry.ALIAS!r} is yours, on a version that calibmon did not "
                    f"make, so it stays. {reason}"
                )
    except Refused as refusal:
        reason = f"{refusal} {reason}"
    document = describe_evaluation(trial, headline, reason, facts)
    write_page(folder, document, pictures)
    return Recalibrated(
        version is not None, name, version, trial.method, reason, document,
        trial.correction.temperature, trial.before.metrics, trial.after.metrics, facts,
    )  # fmt: skip


def _try(material: CalibrationSet, settings: Settings) -> tuple[HoldoutEvaluation, pa.Table]:
    table = material.table
    rows = uncorrected_predictions(
        table, material.output_spec, device_for_sums(material.scorer.device)
    )
    usable = np.flatnonzero((rows.labels >= 0) & (rows.weight_array() > 0))
    if not len(usable):
        raise Refused(
            "There are no labelled rows. Give --data FILE with labels, or add them with calibmon "
            "labels."
        )
    times = table["time"].to_numpy()[usable] if "time" in table.column_names else None
    trial = try_correction(rows.take(usable), material.output_spec.correction, times, settings)
    return trial, table.take(usable[trial.split.judging])


def _register(
    material: CalibrationSet,
    correction: Correction,
    settings: Settings,
    run: Run,
    under: str,
    reason: str,
) -> tuple[str, str, bool]:
    model, flavour = material.model, material.scorer.flavour
    if model is None or flavour is None:
        raise Refused(
            "The scores were saved with the rows, so there is no model to register: apply the "
            "correction where they are made."
        )
    name = registry.name_for(run.client, model.ref, settings.name)
    if settings.abstain and material.profile is None:
        raise Refused("`abstain` needs a reference of at least 200 rows.")
    tags = {
        registry.METHOD_TAG: correction.method,
        registry.FAMILY_TAG: model.ref.family or "",
        registry.RUN_TAG: run.id,
        registry.FOLDER_TAG: under,
        "calibmon.temperature": repr(correction.temperature),
        "calibmon.source": str(model.ref),
    }
    with scratch() as folder:

        def save(identity: dict[str, Any]) -> Path:
            profile = material.profile if settings.abstain else None
            saved = save_corrected(folder, model, correction, flavour, profile, identity)
            _check_loaded_back(saved, correction, material)
            return saved

        description = as_markdown(
            Document(f"{model.ref}, recalibrated by calibmon", verdict=[reason])
        )
        return name, *registry.register(run, name, save, tags, description)


def _check_loaded_back(saved: Path, correction: Correction, material: CalibrationSet) -> None:
    features, scores = (
        material.sample.features.iloc[:_CHECKED_ROWS],
        material.sample.scores[:_CHECKED_ROWS],
    )
    try:
        loaded = mlflow.pyfunc.load_model(
            str(saved), True, model_config={"device": str(material.scorer.device)}
        )
        # Past the signature, which may refuse gaps in integers that the model itself takes.
        answer = implementation_of(loaded).predict(features, {"output": "probabilities"}).to_numpy()
    except Exception as error:  # it runs the user's model
        raise Refused(
            f"The version could not be loaded back and run: {type(error).__name__}: {error}"
        ) from error
    gap = float(np.abs(answer - correction.probabilities(scores)).max())
    if not gap <= material.scorer.tolerance(scores):
        raise Refused(
            "Loaded back, the version's probabilities differ from the judged ones by up to "
            f"{gap:.2g}. Check that the model gives the same answer each time."
        )
