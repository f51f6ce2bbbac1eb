import subprocess
import sys
import warnings

import mlflow
import numpy as np
import pytest
from mlflow.models import MetricThreshold
from pytest import approx
from sklearn.linear_model import LinearRegression, LogisticRegression

import calibmon
from calibmon import CalibmonError
from support import FEATURES, evaluate, loans, log_sklearn, runs_of

DATA = loans(1500, seed=2).drop(columns="loan").dropna()


def test_every_form_of_model_uri(client, logged, lender):
    client.set_registered_model_alias("loans", "champion", "1")
    expected = calibmon.assess(
        DATA["outcome"], probabilities=lender.risk(DATA), positive="default"
    ).metrics
    uris = [
        logged.model_uri,
        "models:/loans/1",
        "models:/loans@champion",
        "models:/loans/latest",
        f"runs:/{logged.run_id}/model",
    ]
    for model in [
        *uris,
        mlflow.artifacts.download_artifacts(logged.model_uri),
        mlflow.pyfunc.load_model("models:/loans/1"),
    ]:
        assert evaluate(model, DATA, positive="default") == approx(expected)
        run = client.get_run(mlflow.last_active_run().info.run_id)
        assert len(client.get_metric_history(run.info.run_id, "calibmon/ece")) == 1
        assert [each.model_id for each in run.inputs.model_inputs] == [logged.model_id]
        linked = [
            m
            for m in client.get_logged_model(logged.model_id).metrics
            if m.run_id == run.info.run_id
        ]
        assert len(linked) == len(expected)
        assert {m.dataset_digest for m in linked} == {run.inputs.dataset_inputs[0].dataset.digest}


def test_the_older_entry_point_with_plots_and_a_gate(client, logged, tmp_path):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        result = mlflow.evaluate(
            "models:/loans/1",
            DATA,
            targets="outcome",
            model_type="classifier",
            evaluators="calibmon",
        )
    assert result.artifacts["calibmon/reliability"].content.size == (960, 1180)
    result.save(tmp_path / "saved")
    run_id = mlflow.last_active_run().info.run_id
    assert mlflow.load_table("calibmon/tables/reliability.json", [run_id])["rows"].sum() == len(
        DATA
    )
    run = client.get_run(run_id).data
    assert "too extreme" in run.tags["mlflow.note.content"]
    recorded = {
        "data",
        "data_digest",
        "split",
        "rows",
        "positives",
        "bins",
        "epsilon",
        "resampling_unit",
        "resamples",
        "seed",
        "device",
        "version",
    }
    assert {f"calibmon/{name}" for name in recorded} <= run.params.keys()
    assert (run.params["calibmon/model"], run.params["calibmon/positive"]) == (
        "models:/loans/1",
        "repaid",
    )
    mlflow.validate_evaluation_results(
        {"calibmon/ece": MetricThreshold(0.5, greater_is_better=False)}, result
    )
    with pytest.raises(mlflow.exceptions.MlflowException, match="calibmon/ece"):
        mlflow.validate_evaluation_results(
            {"calibmon/ece": MetricThreshold(0.01, greater_is_better=False)}, result
        )


def test_the_digest_covers_every_row(logged):
    digests = []
    for frame in (DATA, DATA.assign(age=np.where(np.arange(len(DATA)) == 700, 99, DATA["age"]))):
        evaluate("models:/loans/1", frame)
        digests.append(mlflow.last_active_run().data.params["calibmon/data_digest"])
    assert digests[0] != digests[1]


def test_two_evaluations_in_a_users_run_keep_what_it_holds(client, logged):
    with mlflow.start_run(description="My experiment") as run:
        evaluate("models:/loans/1", DATA[:500])
        evaluate("models:/loans/1", DATA[500:], bins=20)
    data = client.get_run(run.info.run_id).data
    assert data.tags["mlflow.note.content"].startswith("My experiment")
    assert (data.params["calibmon/bins"], data.params["calibmon/2/bins"]) == ("12", "20")
    assert {each.path for each in client.list_artifacts(run.info.run_id)} == {
        "calibmon",
        "calibmon-2",
    }


def test_a_plain_call_is_left_alone(client, logged, random):
    def plain(model, data, model_type="classifier", **config):
        config["log_model_explainability"] = False
        return mlflow.models.evaluate(
            model, data, targets="outcome", model_type=model_type, evaluator_config=config
        ).metrics

    metrics = plain("models:/loans/1", DATA, pos_label="default")
    assert "accuracy_score" in metrics and not any("calibmon" in name for name in metrics)
    assert "calibmon/ece" in plain(
        "models:/loans/1", DATA, pos_label="default", register=True, plots="none"
    )
    assert len(client.search_model_versions()) == 1
    numbers = DATA[["income", "age"]].assign(outcome=random.integers(2, size=len(DATA)))
    assert "accuracy_score" in plain(lambda rows: (rows["age"] > 40).astype(int), numbers, bins=5)
    assert "accuracy_score" in plain("models:/loans/1", DATA, pos_label="default", bins="many")
    log_sklearn(
        LinearRegression().fit(numbers[["income", "age"]], numbers["outcome"]), None, "line"
    )
    assert "r2_score" in plain("models:/line/1", numbers, "regressor")


def test_finding_the_plugin_imports_nothing_heavy():
    program = (
        "import mlflow.models.evaluation.evaluator_registry as r, sys; assert "
        "r._model_evaluation_registry.is_registered('calibmon'); print({'torch', 'evidently', "
        "'calibmon.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_beside_the_built_in_evaluator(logged):
    config = {
        "default": {"log_model_explainability": False, "pos_label": "default"},
        "calibmon": {"plots": "none"},
    }
    metrics = mlflow.models.evaluate(
        "models:/loans/1",
        DATA,
        targets="outcome",
        model_type="classifier",
        evaluators=["default", "calibmon"],
        evaluator_config=config,
    ).metrics
    assert metrics["calibmon/accuracy"] == approx(metrics["accuracy_score"])
    assert metrics["calibmon/log_loss"] == approx(metrics["log_loss"])


def test_listing_the_classes_in_another_order_swaps_nothing(logged):
    reordered = evaluate("models:/loans/1", DATA, classes=["repaid", "default"])
    assert reordered == approx(evaluate("models:/loans/1", DATA), rel=1e-9)


def test_an_unknown_setting_suggests_the_nearest(logged):
    with pytest.raises(CalibmonError, match=r"'postive'.*Did you mean 'positive'"):
        evaluate("models:/loans/1", DATA, postive="default")


def drift(model, data, **config):
    config |= {"plots": "none", "evidently": "never"}
    metrics = mlflow.models.evaluate(
        model,
        data,
        model_type="calibmon_drift",
        evaluators="calibmon_drift",
        evaluator_config=config,
    ).metrics
    return {name.removeprefix("calibmon/"): value for name, value in metrics.items()}


def test_drift_against_a_frame_a_file_or_a_monitor(client, monitor, lender):
    reference, shifted = loans(3000, seed=1), DATA[FEATURES].assign(income=DATA["income"] * 12)
    by_frame, by_file = (
        drift("models:/loans/1", shifted, reference=each, target="outcome")
        for each in (reference, "reference.csv")
    )
    by_monitor = drift("models:/loans/1", shifted, monitor="loans")
    confidence = [
        lender.model.predict_proba(rows[FEATURES]).max(1).mean() for rows in (shifted, reference)
    ]
    for metrics in (by_frame, by_file, by_monitor):
        assert metrics["confidence_shift"] == approx(confidence[0] - confidence[1])
        assert metrics["confidence_drift_p_value"] < 1e-9
        assert metrics["ood_confident_share"] > 0.95
        assert "ece" not in metrics
    assert not runs_of(client, "loans", "batch")
    same = evaluate("models:/loans/1", DATA, reference=reference)
    assert same["alarms"] == 0 and same["ood_share"] < 0.03 and "ece" in same


def test_arrays_and_callables_with_a_reference(client, random):
    rows = random.normal(size=(1200, 3))
    labels = (rows[:, 0] + random.logistic(size=1200) > 0).astype(int)
    model = LogisticRegression().fit(rows, labels)
    log_sklearn(model, rows, "plain")
    assert (
        evaluate(
            "models:/plain/1", rows[:600] + 6, labels[:600], reference=rows[600:], evidently="never"
        )["ood_share"]
        > 0.9
    )
    frame = DATA[["income", "age"]]
    assert (
        drift(lambda rows: rows.prod(axis=1) / 1e6, frame[:700], reference=DATA[700:])["ood_share"]
        < 0.04
    )


def test_a_monitor_of_another_model_is_refused(monitor, lender):
    log_sklearn(lender.model, lender.example, "loans")
    with pytest.raises(CalibmonError, match="watches models:/loans/1"):
        evaluate("models:/loans/2", DATA, monitor="loans")
