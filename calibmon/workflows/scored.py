"""A source and a model -> scored rows: what every workflow starts with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from calibmon.inputs.batches import Batch, BatchReader, expected_names
from calibmon.inputs.sources import Named, Readable
from calibmon.scoring.harvest import Harvest, Job, harvest
from calibmon.scoring.reading import settle_reading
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
    harvest: Harvest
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
    expectation, job = scorer.expectation, Job(settings.seed, builds_profile=builds_profile)
    if basis is not None:
        expectation = replace(expectation, columns=basis.baseline.columns)
        job = Job(settings.seed, basis.baseline.reading, basis.profile)
    elif like is not None and expectation.columns is None:
        inputs = BatchReader(
            like.open((), settings), expectation, settings, optional=optional
        ).columns
        expectation = replace(expectation, columns=inputs)
    table = source.open(expected_names(expectation, settings, scorer.saved), settings)
    reader = BatchReader(table, expectation, settings, scorer.saved, optional)
    path = folder / ROWS_FILE
    gathered = harvest(reader, _with_progress(reader), scorer, job, path)
    reading, where = job.reading, table.locate("{}")
    if reading is None:
        assert gathered.survey is not None
        survey = replace(gathered.survey, labels=gathered.survey.labels | other_labels)
        reading = settle_reading(scorer, gathered.first, survey, settings)
        check_records(path, reading, where)
    return ScoredRows(
        source,
        Records(path, reading, device_for_sums(scorer.device), where),
        gathered,
        reader.notes,
        str(scorer.device),
    )


def _with_progress(reader: BatchReader) -> Iterator[Batch]:
    with tqdm(
        total=reader.table.rows, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None
    ) as bar:
        for batch in reader:
            yield batch
            bar.update(len(batch.facts))
