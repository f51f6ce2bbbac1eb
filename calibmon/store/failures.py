"""Reaching the tracking store, and what its failures mean to a user."""

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import mlflow
import requests
import sqlalchemy
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from calibmon.credentials import without_credentials
from calibmon.errors import CalibmonError, TrackingUnavailable
from calibmon.serving.novelty import NewerFormat

_AWAY = re.compile(
    r"API request to .* failed with (timeout )?exception|error code 50[234]|too many 50[0234]"
    r"|Could not connect to the endpoint|Connection (refused|reset|aborted|broken)|ConnectionError"
    r"|Max retries exceeded|database is locked|OperationalError",
    re.DOTALL,
)
_FULL = re.compile(
    r"No space left|disk is full|disk I/O error|quota exceeded|File too large", re.IGNORECASE
)


def connect() -> MlflowClient:
    uri = mlflow.get_tracking_uri()
    path = Path(uri.removeprefix("sqlite:///"))
    if (
        uri.startswith("sqlite:///")
        and "?" not in uri
        and ":memory:" not in uri
        and not path.exists()
    ):
        # MLflow builds a new store in many steps. Building it aside means that neither a second
        # process nor a kill half-way can leave a broken one.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=path.parent, prefix=".calibmon-", ignore_cleanup_errors=True
        ) as folder:
            draft = Path(folder, path.name).absolute()
            MlflowClient(f"sqlite:///{draft}").search_experiments(max_results=1)
            # Another process was first, or this file system has no links and MLflow builds it.
            with suppress(OSError):
                os.link(draft, path)
    elif uri.startswith(("postgresql", "mysql", "mssql")):
        # MLflow would retry a wrong password or an absent database for minutes.
        sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
    return MlflowClient()


def run_link(experiment_id: str, run_id: str, page: str = "") -> str:
    """For a store without a server, the address that `mlflow ui` gives it."""
    uri = mlflow.get_tracking_uri()
    base = (
        without_credentials(uri).rstrip("/") if uri.startswith("http") else "http://127.0.0.1:5000"
    )
    return f"{base}/#/experiments/{experiment_id}/runs/{run_id}{page}?workflowType=machine_learning"


def is_missing(error: MlflowException) -> bool:
    not_found = error.error_code == "INVALID_PARAMETER_VALUE" and "not found" in str(error)
    return not_found or error.error_code in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")


@contextmanager
def failures_explained() -> Iterator[None]:
    """Turns failures of the store that a user can mend, or wait out, into calibmon's errors."""
    try:
        yield
    except CalibmonError:
        raise
    except NewerFormat as error:
        raise CalibmonError(
            "{} has format version {}, which a newer calibmon wrote. Upgrade calibmon.".format(
                *error.args
            )
        ) from None
    except Exception as error:
        explained = explain_failure(error)
        if explained is None:
            raise
        raise explained from None


def explain_failure(error: Exception) -> CalibmonError | None:
    text, where = f"{type(error).__name__}: {error}", without_credentials(mlflow.get_tracking_uri())
    code = getattr(error, "error_code", None)
    if code == "UNAUTHENTICATED" or re.search(r"error code 401|401 Client Error", text):
        return CalibmonError(
            f"The tracking server {where} did not accept the credentials. Check "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
        )
    if re.search(
        r"authentication failed|no password supplied|Access denied for user|Login failed", text
    ):
        return CalibmonError(
            f"The database {where} did not accept the credentials. Check MLFLOW_TRACKING_URI."
        )
    if "Invalid Host header" in text:
        return CalibmonError(
            f"The tracking server {where} refuses that name. Add it to its --allowed-hosts."
        )
    if code == "PERMISSION_DENIED" or re.search(r"error code 403|403 Client Error", text):
        return CalibmonError(
            f"The tracking server {where} denies this user permission. Ask for the right to "
            "edit the monitor's experiment and the registered model."
        )
    if re.search(r"NoCredentialsError|InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied", text):
        return CalibmonError(
            "The artifact store did not accept the credentials. Check those of its bucket."
        )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL.search(text):
        return TrackingUnavailable(
            "A disk is full. Free some space and run the same command again."
        )
    unreachable = isinstance(error, requests.ConnectionError | requests.Timeout)
    if unreachable or code == "TEMPORARILY_UNAVAILABLE" or _AWAY.search(text):
        return TrackingUnavailable(
            f"The tracking store {where} or its artifact store cannot be reached. "
            "Nothing is lost: run the same command again."
        )
    return None
