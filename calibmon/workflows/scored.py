"""A source and a model -> scored rows: what every workflow starts with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from calibmon.inputs.batches import BatchReader, Chunk, expected_names
from calibmon.inputs.sources import Named, Readable
from calibmon.scoring.model_pass import Job, ScoringOutput, run_model
from calibmon.scoring.output_spec import settle_output_spec
from calibmon.scoring.records import Records, check_records
from calibmon.scoring.scorer import ModelScorer, Scorer
from calibmon.settings import Settings
from calibmon.stats.arrays import device_for_sums
from calibmon.store.basis import Basis
from calibmon.store.formats import ROWS_FILE
from calibmon.store.models import LoadedModel


@dataclass(frozen=True)
class ScoredRows:
    source: Named
    records: Records
    output: ScoringOutput
    notes: list[str]
    device: str


def scorer_for(model: LoadedModel | None, settings: Settings) -> Scorer:
    return Scorer(settings) if model is None else ModelScorer(model.pyfunc, settings, model.wrapper)


def score(
    source: Readable,
    scorer: Scorer,
    settings: Settings,
    folder: Path,
    basis: Basis | None = None,
    *,
    builds_profile: bool = False,
    optional: tuple[str, ...] = (),
    other_labels: frozenset[str] = frozenset(),
    like: Readable | None = None,
) -> ScoredRows:
    """Without a `basis`, the reading is settled on these rows, and on `other_labels` too.

    A model that does not name its inputs gets the columns that it would get of `like`.
    """
    input_schema, job = scorer.input_schema, Job(settings.seed, builds_profile=builds_profile)
    if basis is not None:
        input_schema = replace(input_schema, columns=basis.baseline.columns)
        job = Job(settings.seed, basis.baseline.output_spec, basis.profile)
    elif like is not None and input_schema.columns is None:
        inputs = BatchReader(
            like.open((), settings), input_schema, settings, optional=optional
        ).columns
        input_schema = replace(input_schema, columns=inputs)
    table = source.open(expected_names(input_schema, settings, scorer.saved), settings)
    reader = BatchReader(table, input_schema, settings, scorer.saved, optional)
    path = folder / ROWS_FILE
    gathered = run_model(reader, _with_progress(reader), scorer, job, path)
    output_spec, where = job.output_spec, table.locate("{}")
    if output_spec is None:
        assert gathered.score_stats is not None
        score_stats = replace(
            gathered.score_stats, labels=gathered.score_stats.labels | other_labels
        )
        output_spec = settle_output_spec(scorer, gathered.first, score_stats, settings)
        check_records(path, output_spec, where)
    return ScoredRows(
        source,
        Records(path, output_spec, device_for_sums(scorer.device), where),
        gathered,
        reader.notes,
        str(scorer.device),
    )


def _with_progress(reader: BatchReader) -> Iterator[Chunk]:
    with tqdm(
        total=reader.table.rows, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None
    ) as bar:
        for batch in reader:
            yield batch
            bar.update(len(batch.facts))
