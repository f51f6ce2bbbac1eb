"""Whatever users delete, a monitor goes on with what is left, or names the command that will."""

import shutil
import sqlite3

import mlflow
import numpy as np
import pytest

import calibmon
from support import cli, delete_for_good, loans, log_sklearn, runs_of, scored, watch


def following_advice(command):
    """Run a command, and first whatever its errors name, with a new reference for FILE."""
    for attempt in range(5):
        outcome = cli(command)
        if outcome.status != 2:
            return outcome
        cure = outcome.errors.rpartition(": calibmon ")[2].partition(", or")[0].strip()
        assert cure and not cure.startswith("Error"), outcome.errors
        scored(600, seed=900 + attempt).to_csv("new.csv", index=False)
        assert cli(cure.replace("FILE", "new.csv")).status == 0
    pytest.fail(f"{command} is stuck: {outcome.errors}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_commands_and_deletions_keeps_the_history(client, seed):
    random, labelled, gone = np.random.default_rng(seed), {}, set()
    scored(600, seed=1).to_csv("reference.csv", index=False)
    cli("init --name m --scores p --target y --id id --reference reference.csv --plots none")
    monitor = calibmon.Monitor("m")
    root = client.get_run(monitor.status().run_id).info
    for step, action in enumerate(
        ["watch", *random.choice(["watch", "labels", "withdraw", "gc"], 16)]
    ):
        name = str(random.choice(sorted(labelled))) if labelled else None
        if action == "watch" or name is None:
            scored(100, 10 + step).drop(columns="y").to_csv(name := f"{10 + step}.csv", index=False)
            following_advice(f"watch --batch {name}")
            labelled[name] = 0
        elif action == "labels":
            scored(100, int(name.removesuffix(".csv"))).to_csv("labels.csv", index=False)
            following_advice("labels labels.csv")
            # A batch whose rows are gone is withdrawn on the way, by the advice.
            if name in monitor.history()["batch"].tolist():
                labelled[name] = 100
            else:
                assert name in gone or labelled[name]
                del labelled[name]
        elif action == "withdraw":
            following_advice(f"withdraw {name}")
            del labelled[name]
        else:
            runs = [own.info for own in client.search_runs([root.experiment_id])]
            runs = [own for own in runs if own.run_id != root.run_id]
            chosen = [own for at, own in enumerate(runs) if at == 0 or random.random() < 0.3]
            gone |= {own.run_name for own in chosen}
            delete_for_good(*(own.run_id for own in chosen))
        for opened in (monitor, calibmon.Monitor("m")):
            history = opened.history()
            assert (
                dict(zip(history["batch"], history.get("labelled_rows", []), strict=True))
                == labelled
            )
            assert opened.status().batches == len(labelled)


def test_retired_models_and_collected_recalibrations_block_nothing(client, monitor, logged, lender):
    rows = loans(2000, seed=2)
    watch(rows.drop(columns="outcome"), "old.csv")
    cli("recalibrate")
    delete_for_good(runs_of(client, "loans", "recalibration")[0].info.run_id)
    refused = cli("promote")
    assert refused.status == 4 and "Run calibmon recalibrate" in refused.errors
    assert cli("recalibrate").one["version"] == cli("promote").one["version"] == "3"
    client.delete_model_version("loans", "3")
    loans(500, seed=3).to_csv("later.csv", index=False)
    assert following_advice("watch --batch later.csv").one["new"]
    assert cli("status").one["model"] == "models:/loans/1"

    log_sklearn(lender.model, lender.example, "other")
    cli("init --replace --model models:/other/1 --reference reference.csv")
    client.delete_logged_model(logged.model_id)
    delete_for_good()
    rows.to_csv("labels.csv", index=False)
    assert cli("labels labels.csv").one["metrics"]["labelled_rows"] == 2000
    assert cli("status").status == 0


def test_a_moved_folder_and_a_read_only_database_are_named(client, saved, tmp_path):
    saved().watch(scored(100, seed=2))
    shutil.move("mlruns", "moved")
    outcome = cli("status --monitor saved")
    assert outcome.status == 2 and f"in {tmp_path}/mlruns/" in outcome.errors
    shutil.move("moved", "mlruns")
    scored(100, seed=3).to_csv("new.csv", index=False)
    mlflow.set_tracking_uri(f"sqlite:///file:{tmp_path}/mlflow.db?mode=ro&uri=true")
    outcome = cli("watch --monitor saved --batch new.csv")
    assert outcome.status == 2 and "is read-only" in outcome.errors


@pytest.mark.skipif(mlflow.__version__.startswith("3.0."), reason="it tries to migrate the store")
def test_an_old_database_is_refused_with_mlflows_reason(client, tmp_path):
    with sqlite3.connect(shutil.copy("mlflow.db", "old.db")) as database:
        database.execute("UPDATE alembic_version SET version_num = 'cfd24bdc0731'")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/old.db")
    outcome = cli("status --monitor saved")
    assert outcome.status == 2 and "mlflow db upgrade" in outcome.errors
