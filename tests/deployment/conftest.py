"""These tests need programs that pip does not install. `.ci/run` installs them."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import free_port


def program(name):
    found = shutil.which(
        name,
        path=os.pathsep.join(
            [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
        ),
    )
    assert found, f"{name} is not installed; .ci/run shows how to install it"
    return found


@contextmanager
def _postgres(user, database, password):
    # PostgreSQL refuses to run as root.
    account = {"user": "postgres"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if account:
            shutil.chown(folder, "postgres")
        port, data = free_port(), f"{folder}/data"
        Path(folder, "password").write_text(password)

        def run(name, *arguments):
            environment = os.environ | {"PGPASSWORD": password}
            subprocess.run(
                [program(name), *arguments],
                check=True,
                cwd=folder,
                env=environment,
                stdout=subprocess.DEVNULL,
                **account,
            )

        run(
            "initdb",
            data,
            "--username",
            user,
            "--pwfile",
            "password",
            "--auth",
            "scram-sha-256",
            "--no-sync",
        )
        run(
            "pg_ctl",
            "start",
            "-D",
            data,
            "-l",
            "log",
            "-o",
            f"-p {port} -k {folder} -c listen_addresses=127.0.0.1",
        )
        try:
            run("createdb", "-h", "127.0.0.1", "-p", str(port), "-U", user, database)
            yield port
        finally:
            run("pg_ctl", "stop", "-D", data, "-m", "immediate")


@pytest.fixture(scope="session")
def postgres():
    """A context manager that gives the port of a new server."""
    return _postgres


@pytest.fixture(scope="session")
def installed():
    return program
