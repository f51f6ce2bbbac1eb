"""Monitors that released versions stored must open, whole, and carry on."""

import json
import sqlite3
import subprocess
import zipfile
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pytest import approx

from calibmon.serving.versions import FORMAT_VERSION
from support import PROGRAMS, ROOT, cli

# New runs get new ids and times, and wording is free to improve.
FREE = {"run_id", "links", "watched", "message", "reason", "undefined", "overdue"}


@pytest.fixture
def unpack(tmp_path, use_store):
    def unpacked(version):
        with zipfile.ZipFile(ROOT / f"tests/stored/format-{version}.zip") as archive:
            for name in archive.namelist():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_bytes(archive.read(name).replace(b"/FOLDER", bytes(tmp_path)))
        with closing(sqlite3.connect("mlflow.db")) as database:
            database.executescript(Path("mlflow.sql").read_text())
        uri = f"sqlite:///{tmp_path}/mlflow.db"
        subprocess.run([PROGRAMS / "mlflow", "db", "upgrade", uri], check=True, capture_output=True)
        use_store(uri)
        return json.loads(Path("expected.json").read_text())

    return unpacked


def assert_holds(found, expected, where):
    """A later version may add fields."""
    if isinstance(expected, dict):
        for key in expected.keys() - FREE:
            assert_holds(found[key], expected[key], f"{where}: {key}")
    elif isinstance(expected, list):
        for each, wanted in zip(found, expected, strict=True):
            assert_holds(each, wanted, where)
    elif isinstance(expected, float):
        assert found == approx(expected, rel=1e-5, abs=1e-7), where
    else:
        assert found == expected, where


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_monitor_opens_and_carries_on(unpack, version):
    expected = unpack(version)
    served = mlflow.pyfunc.load_model("models:/loans@champion")
    for output, answer in expected["served"].items():
        found = served.predict(pd.DataFrame(expected["rows"]), params={"output": output})
        assert_holds(found.to_dict("records"), answer, output)
    for command, status, lines in expected["commands"]:
        done = cli(command)
        assert done.status == status, (command, done.errors)
        assert_holds(done.lines, lines, command)


def make_newer(file):
    newer = FORMAT_VERSION + 1
    if file.suffix == ".json":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": newer}))
    elif file.suffix == ".parquet":
        table = pq.read_table(file)
        pq.write_table(table.replace_schema_metadata({"calibmon_format_version": str(newer)}), file)
    else:
        arrays = dict(np.load(file))
        header = json.loads(arrays["header"].tobytes()) | {"format_version": newer}
        np.savez(file, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def test_each_kind_of_file_is_refused_in_a_newer_format(unpack):
    unpack(FORMAT_VERSION)
    readers = {
        "event.json": "status",
        "baseline.json": "status",
        "sample.parquet": "watch --batch third.csv",
        "profile.npz": "watch --batch third.csv",
        "correction.json": "watch --batch third.csv",
        "rows.parquet": "labels late.csv",
        "held_out.parquet": "promote",
    }
    stored = [f for f in Path("mlruns").rglob("*.*") if f.parent.name in ("data", "calibrated")]
    assert {file.name for file in stored} == readers.keys()
    for name, command in readers.items():
        if command == "promote":
            cli("rollback")
        originals = {file: file.read_bytes() for file in stored if file.name == name}
        for file in originals:
            make_newer(file)
        refused = cli(command)
        assert refused.status == 2, name
        assert f"{name} has format version {FORMAT_VERSION + 1}" in refused.errors
        assert "Upgrade calibmon" in refused.errors
        for file, content in originals.items():
            file.write_bytes(content)
    assert cli("status").one["batches"] == 2
