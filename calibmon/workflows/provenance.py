"""How a run's numbers were made."""

import json

from calibmon import __version__
from calibmon.scoring.output_spec import OutputSpec
from calibmon.settings import Settings
from calibmon.stats.report import Report
from calibmon.store.formats import ModelRef
from calibmon.workflows.scored import ScoredRows


def provenance(
    name: str,
    digest: str,
    output_spec: OutputSpec,
    device: object,
    model: ModelRef | None,
    settings: Settings,
) -> dict[str, str]:
    facts = {
        "data": name,
        "data_digest": digest,
        "split": "none: every row is measured",
        "model": model or "scores saved with the rows",
        "output": output_spec.score_spec.output,
        "classes": json.dumps(output_spec.score_spec.classes[:200], ensure_ascii=False),
        "positive": output_spec.score_spec.event if output_spec.score_spec.binary else None,
        "weight": settings.weight,
        "bins": settings.bins,
        "epsilon": output_spec.score_spec.epsilon,
        "resampling_unit": f"cluster ({settings.cluster})" if settings.cluster else "row",
        "resamples": settings.resamples,
        "seed": settings.seed,
        "device": device,
        "version": __version__,
    }
    return {key: str(value) for key, value in facts.items() if value is not None}


def with_counts(facts: dict[str, str], report: Report) -> dict[str, str]:
    return facts | {
        name: str(report.metrics[name]) for name in ("rows", "positives") if name in report.metrics
    }


def provenance_of(rows: ScoredRows, model: ModelRef | None, settings: Settings) -> dict[str, str]:
    source, output_spec = rows.source, rows.records.output_spec
    return provenance(source.name, source.digest, output_spec, rows.device, model, settings)
