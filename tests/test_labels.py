import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import calibmon
from support import cli, is_timeless, loans, runs_of, watch

BATCHES = [loans(700, seed=2), loans(700, seed=3, shift=0.7), loans(700, seed=4, shift=0.7)]
OUTCOMES = pd.concat(BATCHES, ignore_index=True)[["loan", "outcome"]]


def watch_unlabelled():
    return [
        watch(batch.drop(columns="outcome"), f"day{index}.csv").one
        for index, batch in enumerate(BATCHES)
    ]


def labels(frame, name="labels.csv", options=""):
    frame.to_csv(name, index=False)
    return cli(f"labels {name} {options}")


def state(client, name="loans"):
    status = cli(f"status --monitor {name}").one
    runs = [
        (
            {k: v for k, v in run.data.metrics.items() if is_timeless(k)},
            run.data.tags["calibmon.status"],
        )
        for run in runs_of(client, name, "batch")
    ]
    return status["alarms"], status["pending_rows"], runs


def test_any_order_ends_as_if_the_labels_had_come_with_the_rows(client, monitor):
    watch_unlabelled()
    shuffled = OUTCOMES.sample(frac=1, random_state=0)
    first = labels(OUTCOMES[1400:], "last.csv")
    assert first.one["labels"] == {
        "matched": 700,
        "unknown": 0,
        "corrected": 0,
        "assumed_negative": 0,
        "pending": 1400,
    }
    labels(shuffled[:900], "some.csv")
    last = labels(shuffled[900:], "rest.csv")
    assert (last.status, [line["batch"] for line in last.lines]) == (
        3,
        ["day0.csv", "day1.csv", "day2.csv"],
    )

    cli(
        "init --model models:/loans/1 --name direct --reference reference.csv --target outcome "
        "--positive default --id loan --plots none"
    )
    for index, batch in enumerate(BATCHES):
        watch(batch, f"day{index}.csv")
    alarms, pending, runs = state(client, "direct")
    # A GPU adds in no fixed order.
    close = [(approx(metrics, rel=1e-9), status) for metrics, status in runs]
    assert state(client) == (alarms, pending, close)
    assert [alarm["kind"] for alarm in state(client)[0]] == ["calibration"]


def test_the_model_is_not_needed_and_the_batchs_run_is_updated(client, monitor, logged, lender):
    first, *_ = watch_unlabelled()
    shutil.rmtree(
        client.get_logged_model(logged.model_id).artifact_location.removeprefix("file://")
    )
    added = labels(pd.concat([BATCHES[0][:500], loans(20, seed=9)]), options="--plots png")
    assert (added.one["run_id"], added.one["labels"]["unknown"]) == (first["run_id"], 20)
    expected = calibmon.assess(
        BATCHES[0]["outcome"][:500], probabilities=lender.risk(BATCHES[0][:500]), positive="default"
    )
    run = client.get_run(first["run_id"])
    assert run.data.metrics["calibmon/slope"] == approx(expected.metrics["slope"])
    assert "500 labelled" in run.data.tags["mlflow.note.content"]
    assert "reliability.png" in {each.path for each in client.list_artifacts(first["run_id"])}
    assert "0.8 to 1" in added.errors


def test_a_file_twice_changes_nothing_and_undoes_no_correction(client, monitor):
    watch_unlabelled()
    once = labels(OUTCOMES, "all.csv")
    before = state(client)
    again = cli("labels all.csv")
    assert [line["metrics"] for line in again.lines] == [line["metrics"] for line in once.lines]
    assert (state(client), len(runs_of(client, "loans", "labels"))) == (before, 1)
    flipped = OUTCOMES[:30].replace({"default": "REPAID", "repaid": "Default"})
    assert labels(flipped, "fix.csv").one["labels"]["corrected"] == 30
    corrected = state(client)
    cli("labels all.csv")
    assert state(client) == corrected != before


def test_labels_that_came_before_their_batch_can_be_given_again(monitor):
    assert labels(OUTCOMES).lines == []
    watch_unlabelled()
    assert cli("labels labels.csv").lines[0]["labels"]["pending"] == 0


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_ids_are_joined_as_written(monitor, ending):
    ids = ["00123", "123", "9007199254740993", "9007199254740992"]
    watch(loans(4, seed=2).assign(loan=ids).drop(columns="outcome"))
    late = pd.DataFrame({"loan": ["00123", "9007199254740993", "0123"], "outcome": "default"})
    if ending != "csv":
        late = pd.DataFrame(
            {
                "loan": pd.array([123, 9007199254740993, 7, None], "Int64"),
                "outcome": ["default"] * 3 + [None],
            }
        )
    writers = {
        "csv": late.to_csv,
        "parquet": late.to_parquet,
        "jsonl": lambda path: Path(path).write_text(
            "\n".join(map(json.dumps, late.to_dict("records")))
        ),
    }
    writers[ending](f"late.{ending}")
    line = cli(f"labels late.{ending}").one
    assert (line["metrics"]["labelled_rows"], line["labels"]["unknown"]) == (2, 1)


def test_only_positives_are_listed(client, monitor):
    watch_unlabelled()
    positives = OUTCOMES[OUTCOMES["outcome"] == "default"]
    waiting = labels(positives[5:][["loan"]], options="--negative-after 30")
    assert waiting.status == 0 and waiting.lines[0]["labels"]["pending"] == 2105 - len(positives)
    assert cli("labels labels.csv --negative-after 0").lines[0]["labels"]["pending"] == 0
    assert labels(positives[:5], "late.csv").one["labels"]["corrected"] == 5
    assert sum(metrics["calibmon/positives"] for metrics, _ in state(client)[2]) == len(positives)


def test_labels_stay_with_the_version_that_scored_the_row(monitor):
    watch(BATCHES[0].drop(columns="outcome"), "before.csv")
    cli("recalibrate")
    cli("promote")
    watch(loans(700, seed=5).drop(columns="outcome"), "after.csv")
    before, after = labels(pd.concat([BATCHES[0], loans(700, seed=5)])).lines
    assert (before["metrics"]["slope"], after["metrics"]["slope"]) == approx((0.5, 1), abs=0.2)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (OUTCOMES.replace("repaid", "pending"), "'pending' in row"),
        (
            pd.concat([OUTCOMES[:1].assign(outcome=label) for label in ("repaid", "default")]),
            "second, different label",
        ),
        (OUTCOMES.rename(columns={"loan": "loans"}), "Did you mean 'loans'"),
    ],
)
def test_a_bad_file_changes_nothing(client, monitor, frame, message):
    watch_unlabelled()
    before, refused = state(client), labels(frame)
    assert (refused.status, state(client)) == (2, before)
    assert message in refused.errors


def test_an_id_that_names_different_cases_is_refused(monitor):
    watch(BATCHES[0].drop(columns="outcome"), "a.csv")
    watch(BATCHES[1].drop(columns="outcome").assign(loan=BATCHES[0]["loan"]), "b.csv")
    assert "ambiguous" in labels(BATCHES[0]).errors
