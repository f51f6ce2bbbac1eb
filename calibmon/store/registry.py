"""Versions and aliases in the model registry."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from calibmon.errors import CalibmonError, Refused
from calibmon.state.baseline import ModelRef
from calibmon.store.failures import is_missing
from calibmon.store.runs import Run
from calibmon.store.tracking import quietly

ALIAS, _UNUSED_ALIAS = "calibrated", "calibmon-unused"
METHOD_TAG = "calibmon.method"
FAMILY_TAG = "calibmon.family"
MONITOR_TAG = "calibmon.monitor"
RUN_TAG = "calibmon.run_id"
FOLDER_TAG = "calibmon.artifacts"


@dataclass(frozen=True)
class Version:
    name: str
    number: str
    tags: dict[str, str]
    description: str

    @classmethod
    def of(cls, found: ModelVersion | None) -> "Version | None":
        if found is None:
            return None
        return cls(found.name, str(found.version), found.tags, found.description or "")


def name_for(client: MlflowClient, source: ModelRef, asked: str | None) -> str:
    if name := asked or source.name:
        return name
    if name := source.logged_name:
        # Most logged models are called `model`, so that name may be another model's.
        holder = version_at(client, name, ALIAS)
        is_ours = holder is not None and holder.tags.get(FAMILY_TAG) == source.family
        if is_ours or _unless_missing(client.get_registered_model, name) is None:
            return name
    raise Refused(
        "The model does not belong to exactly one registered model. Set `name` to the one that "
        "should get the version."
    )


def version_at(client: MlflowClient, name: str, alias: str) -> Version | None:
    return Version.of(_unless_missing(client.get_model_version_by_alias, name, alias))


def version_if_visible(client: MlflowClient, name: str, alias: str) -> Version | None:
    """Someone who may read a monitor need not have any right to its model."""
    try:
        return version_at(client, name, alias)
    except MlflowException as error:
        if error.error_code != "PERMISSION_DENIED":
            raise
        return None


def number_at(client: MlflowClient, name: str, alias: str) -> str | None:
    found = version_at(client, name, alias)
    return found.number if found else None


def version_numbered(client: MlflowClient, name: str, number: str) -> Version | None:
    if not number.isdigit():
        return None
    return Version.of(_unless_missing(client.get_model_version, name, number))


def is_deleted(client: MlflowClient, model: ModelRef) -> bool:
    """Tell that a model was named by a version that is no longer there."""
    if model.name is None or model.version is None or model.uri != str(model):
        return False
    return version_numbered(client, model.name, model.version) is None


def tag_version(client: MlflowClient, name: str, number: str, tag: str, value: str) -> None:
    client.set_model_version_tag(name, number, tag, value)


def family_of(version: Version) -> str | None:
    """Return the uuid of a version's model, or of the model inside its correction."""
    if FAMILY_TAG in version.tags:
        return version.tags[FAMILY_TAG]
    with quietly():
        return Model.load(f"models:/{version.name}/{version.number}").model_uuid


def check_alias(alias: str) -> None:
    """Refuse a name that the registry would, before anything rests on it."""
    if not re.fullmatch(r"[\w-]{1,255}", alias) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise CalibmonError(
            f"MLflow does not allow the alias {alias!r}. Use letters, digits, - and _, and neither "
            "`latest` nor a name like `v2`."
        )


def check_rights(client: MlflowClient, version: Version, removes_alias: bool = False) -> None:
    """Make writes that change nothing, but need the rights that moving an alias needs."""
    client.update_model_version(version.name, version.number, version.description)
    if removes_alias:
        _unless_missing(client.delete_registered_model_alias, version.name, _UNUSED_ALIAS)


def _unless_missing(get: Callable[..., Any], *names: str) -> Any:
    try:
        return get(*names)
    except MlflowException as error:
        if is_missing(error):
            return None
        raise


def move_alias(client: MlflowClient, name: str, alias: str, version: str | None) -> None:
    if version is None:
        client.delete_registered_model_alias(name, alias)
    else:
        client.set_registered_model_alias(name, alias, version)


def register(
    run: Run,
    name: str,
    save: Callable[[dict[str, Any]], Path],
    tags: Mapping[str, str],
    description: str,
) -> tuple[str, bool]:
    """Register what `save` writes, and return its number and whether it got the alias."""
    client = run.client
    logged = client.create_logged_model(
        run.experiment_id, ALIAS, source_run_id=run.id, model_type="classifier"
    )
    try:
        identity = {
            "model_id": logged.model_id,
            "run_id": run.id,
            "artifact_path": logged.artifact_location,
        }
        client.log_model_artifacts(logged.model_id, str(save(identity)))
    except BaseException:
        client.finalize_logged_model(logged.model_id, "FAILED")
        raise
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run.id, [LoggedModelOutput(logged.model_id, step=0)])
    if monitor := run.params_and_tags()[1].get(MONITOR_TAG):
        tags = {**tags, MONITOR_TAG: monitor}
    version = str(mlflow.register_model(logged.model_uri, name, tags=dict(tags)).version)
    client.update_model_version(name, version, description)
    holder = version_at(client, name, ALIAS)
    is_ours = holder is None or METHOD_TAG in holder.tags
    if is_ours:
        move_alias(client, name, ALIAS, version)
    return version, is_ours
