"""Writing to, and reading from, one run."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, LoggedModelInput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from calibmon.errors import CalibmonError
from calibmon.store.tracking import run_link

PREFIX = "calibmon/"
DESCRIPTION = "mlflow.note.content"
_TABLES = "mlflow.loggedArtifacts"
_EVALUATIONS = "calibmon.evaluations"
_LONGEST_TAG = 8_000
_LONGEST_PARAM = 6_000


@dataclass(frozen=True)
class Links:
    """What a run's metrics are about."""

    model_id: str | None = None
    data_name: str | None = None
    data_digest: str | None = None


_NO_LINKS = Links()


def experiment_id(client: MlflowClient, name: str) -> str:
    """Made if need be. Names are unique, so two processes that race get the same one."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(
                name, tags={"mlflow.experimentKind": "custom_model_development"}
            )
        except MlflowException:
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise CalibmonError(
            f"The experiment {name!r} is deleted. Restore it with `mlflow experiments restore "
            f"--experiment-id {experiment.experiment_id}`, or choose another `name`."
        )
    return experiment.experiment_id


@dataclass(frozen=True)
class Run:
    client: MlflowClient
    experiment_id: str
    id: str

    @classmethod
    def start(
        cls, client: MlflowClient, experiment: str, name: str, tags: Mapping[str, str]
    ) -> "Run":
        run = client.create_run(experiment, tags=dict(tags), run_name=name[:200])
        return cls(client, experiment, run.info.run_id)

    @classmethod
    def start_alone(cls, client: MlflowClient, name: str, kind: str) -> "Run":
        """Outside any monitor: in MLflow's chosen experiment, else in one called calibmon."""
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or experiment_id(
            client, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "calibmon"
        )
        return cls.start(client, experiment, name, {"calibmon.kind": kind})

    def sibling(self, run_id: str) -> "Run":
        return Run(self.client, self.experiment_id, run_id)

    def link(self, page: str = "") -> str:
        return run_link(self.experiment_id, self.id, page)

    def log_metrics(
        self, metrics: Mapping[str, float], timestamp: int, step: int = 0, links: Links = _NO_LINKS
    ) -> None:
        """A repeat with the same timestamp adds nothing."""
        digest = links.data_digest and links.data_digest[:32]
        logged = [
            Metric(
                PREFIX + name,
                float(value),
                timestamp,
                step,
                links.model_id,
                links.data_name,
                digest,
                self.id,
            )
            for name, value in metrics.items()
        ]
        self.client.log_batch(self.id, metrics=logged, synchronous=True)

    def log_inputs(self, links: Links) -> None:
        datasets = []
        if links.data_name and links.data_digest:
            source = json.dumps({"uri": links.data_name})
            datasets = [
                DatasetInput(Dataset(links.data_name, links.data_digest[:32], "local", source))
            ]
        models = [LoggedModelInput(links.model_id)] if links.model_id else []
        self.client.log_inputs(self.id, datasets, models)

    def log_facts(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        self.client.log_batch(
            self.id,
            params=[Param(PREFIX + name, value[:_LONGEST_PARAM]) for name, value in params.items()],
            tags=[RunTag(name, value[:_LONGEST_TAG]) for name, value in tags.items()],
            synchronous=True,
        )

    def upload(self, folder: Path, under: str | None = None) -> None:
        self.client.log_artifacts(self.id, str(folder), under)

    def download(self, path: str, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        return Path(self.client.download_artifacts(self.id, path, str(folder)))

    def claim(self, key: str, value: str) -> bool:
        """True for the one caller whose value stands. A parameter can be set only once."""
        try:
            self.client.log_param(self.id, key, value, synchronous=True)
        except MlflowException:
            standing = self.client.get_run(self.id).data.params.get(key)
            if standing is None:
                raise
            return standing == value
        return True

    def finish(self, status: str = "FINISHED") -> None:
        self.client.set_terminated(self.id, status)


def table_tag(folder: Path, under: str = "", earlier: str = "[]") -> dict[str, str]:
    """What tells the UI, and `mlflow.load_table`, that the folder's tables are tables."""
    paths = [
        Path(under, file.relative_to(folder)).as_posix()
        for file in sorted(folder.glob("**/tables/*.json"))
    ]
    return {
        _TABLES: json.dumps(
            json.loads(earlier) + [{"path": path, "type": "table"} for path in paths]
        )
    }


def foreign_folder(run: Run) -> str:
    """The artifact folder for the next evaluation in a user's run."""
    earlier = int(run.client.get_run(run.id).data.tags.get(_EVALUATIONS, 0))
    return f"calibmon-{earlier + 1}" if earlier else "calibmon"


def add_to_foreign_run(
    run: Run,
    folder: Path,
    under: str,
    params: Mapping[str, str],
    description: str,
    undefined: Mapping[str, str],
) -> None:
    """Log beside whatever the user's run already holds."""
    run.upload(folder, under)
    present, number = run.client.get_run(run.id).data.tags, under.partition("-")[2]
    tags = {_EVALUATIONS: number or "1", "calibmon.undefined": json.dumps(undefined)}
    tags |= table_tag(folder, under, present.get(_TABLES, "[]"))
    earlier = present.get(DESCRIPTION, "")
    if len(earlier) < _LONGEST_TAG / 2:
        tags[DESCRIPTION] = f"{earlier}\n\n{description}".strip()
    # A parameter cannot change, so a later evaluation in the same run numbers its own.
    run.log_facts({f"{number}/{name}".lstrip("/"): value for name, value in params.items()}, tags)
