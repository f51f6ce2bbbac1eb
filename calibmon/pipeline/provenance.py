"""How a run's numbers were made."""

import json

from calibmon import __version__
from calibmon.pipeline.scoring import ScoredRows
from calibmon.scoring.output_spec import OutputSpec
from calibmon.settings import Settings
from calibmon.state.baseline import ModelRef
from calibmon.stats.report import Report


def provenance(
    name: str,
    digest: str,
    output_spec: OutputSpec,
    device: object,
    model: ModelRef | None,
    settings: Settings,
) -> dict[str, str]:
    scores = output_spec.score_spec
    facts = {
        "data": name,
        "data_digest": digest,
        "split": "none: every row is measured",
        "model": model or "scores saved with the rows",
        "output": scores.output,
        "classes": json.dumps(scores.classes[:200], ensure_ascii=False),
        "positive": scores.event if scores.binary else None,
        "weight": settings.weight,
        "bins": settings.bins,
        "epsilon": scores.epsilon,
        "resampling_unit": f"cluster ({settings.cluster})" if settings.cluster else "row",
        "resamples": settings.resamples,
        "seed": settings.seed,
        "device": device,
        "version": __version__,
    }
    return {key: str(value) for key, value in facts.items() if value is not None}


def provenance_of(rows: ScoredRows, model: ModelRef | None, settings: Settings) -> dict[str, str]:
    source, spec = rows.source, rows.stored.records.output_spec
    return provenance(source.name, source.digest, spec, rows.device, model, settings)


def with_measurement(
    facts: dict[str, str], report: Report, clustered_by_id: bool = False
) -> dict[str, str]:
    """Add the facts that only the rows themselves can tell."""
    counts = {name: report.metrics.get(name) for name in ("rows", "positives")}
    unit = {"resampling_unit": "cluster (the rows of an id)"} if clustered_by_id else {}
    return facts | unit | {name: str(count) for name, count in counts.items() if count is not None}
