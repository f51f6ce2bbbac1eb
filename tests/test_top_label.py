"""Classifiers that give only a chosen label and their confidence in it."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from pytest import approx
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss, roc_auc_score

import calibmon
from calibmon import CalibmonError
from support import cli, evaluate, multiclass

NAMES = np.array(["billing", "none", "refund", "shipping", "other"])
COLUMNS = {"predicted": "answer", "confidence": "sure"}
QUICK = {"plots": "none", "evidently": "never"}


def answers(seed, rows=2000, temperature=1.0):
    """Return a frame of top labels, and the probabilities that they came from."""
    labels, logits = multiclass(np.random.default_rng(seed), rows, temperature=temperature)
    probabilities = softmax(logits, axis=1)
    frame = pd.DataFrame({"answer": NAMES[logits.argmax(1)], "sure": probabilities.max(1)})
    ids = [f"{seed}-{row}" for row in range(rows)]
    return frame.assign(id=ids, outcome=NAMES[labels]), probabilities


def test_the_metrics_are_those_of_the_full_distribution_or_undefined(client):
    frame, probabilities = answers(0, temperature=2)
    full = calibmon.assess(frame["outcome"], probabilities=probabilities, classes=NAMES)
    spelled = frame["outcome"].str.upper()
    report = calibmon.assess(spelled, predicted=frame["answer"], confidence=frame["sure"])
    assert frame["sure"].min() < 0.5
    for name in ("ece", "ece_top_label", "accuracy", "mean_confidence", "overconfidence", "slope"):
        assert report.metrics[name] == approx(full.metrics[name])
    right = frame["answer"] == frame["outcome"]
    assert report.metrics["log_loss_top_label"] == approx(log_loss(right, frame["sure"]))
    assert report.metrics["auroc_top_label"] == approx(roc_auc_score(right, frame["sure"]))
    assert report.metrics["brier_top_label"] == approx(((frame["sure"] - right) ** 2).mean())
    for name in ("log_loss", "brier", "auroc", "ece_classwise", "average_precision"):
        assert name not in report.metrics and "chosen label" in report.undefined[name]
    assert (report.diagnosis.verdict, report.positive) == (full.diagnosis.verdict, None)

    frame.to_csv("rows.csv", index=False)
    line = cli("watch --batch rows.csv --predicted answer --confidence sure --target outcome").one
    assert line["metrics"] == approx(report.metrics)
    for column, other in (("answer", "confidence"), ("sure", "predicted")):
        assert evaluate(None, frame, predictions=column, **{other: COLUMNS[other]}) == approx(
            report.metrics
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: given | {"confidence": np.log(given["confidence"])}, "log-probabilities"),
        (lambda given: given | {"confidence": 100 * given["confidence"]}, "percentages"),
        (lambda given: given | {"predicted": given["predicted"].factorize()[0]}, "Spell the"),
        (lambda given: given | {"predicted": None}, "both `predicted` and `confidence`"),
        (lambda given: given | {"positive": "refund"}, "`positive`"),
    ],
)
def test_bad_input_is_named(change, message):
    frame, _ = answers(0, 200)
    with pytest.raises(CalibmonError, match=message):
        given = change({"predicted": frame["answer"], "confidence": frame["sure"]})
        calibmon.assess(frame["outcome"], **given)


def test_a_monitor_takes_late_labels_alarms_and_fits_a_correction(client):
    monitor = calibmon.Monitor.create(
        name="intents", reference=answers(0)[0], target="outcome", id="id", **COLUMNS, **QUICK
    )
    quiet, _ = answers(1)
    (result,) = monitor.watch(quiet.drop(columns="outcome"))
    accuracy = (quiet["answer"] == quiet["outcome"]).mean()
    assert result.status == "ok"
    assert result.metrics["estimated_accuracy"] == approx(accuracy, abs=0.03)
    monitor.labels(quiet[["id", "outcome"]][:1000])
    monitor.watch(quiet)  # The rows are known, and bring the other labels.
    assert monitor.history()["accuracy"].tolist() == approx([accuracy])

    for seed in (2, 3, 4):
        frame, _ = answers(seed)
        monitor.watch(frame.assign(sure=expit(logit(frame["sure"]) + 1.5)))
    (alarm,) = [own for own in monitor.status().alarms if own.kind == "calibration"]
    assert "over-predicts its own accuracy" in alarm.message
    found = monitor.recalibrate(method="auto")
    assert not found.registered and found.after["ece"] < 0.04 < 0.15 < found.before["ece"]


def test_a_models_confidence_is_corrected_and_its_labels_stay(client):
    random = np.random.default_rng(0)
    weights, names = random.normal(size=(3, 5)), NAMES

    class Model(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            scores = softmax(4 * model_input.to_numpy() @ weights, axis=1)
            return [{"answer": str(names[own.argmax()]), "sure": own.max()} for own in scores]

    rows = pd.DataFrame(random.normal(size=(2000, 3)), columns=["a", "b", "c"])
    frame = rows.assign(
        outcome=NAMES[(rows @ weights + random.gumbel(size=(2000, 5))).idxmax(axis=1)]
    )
    mlflow.pyfunc.log_model(
        name="model",
        python_model=Model(),
        signature=infer_signature(rows),
        registered_model_name="m",
        pip_requirements=["mlflow"],
    )
    before = pd.DataFrame(Model().predict(None, rows))
    right = before["answer"] == frame["outcome"]
    monitor = calibmon.Monitor.create(
        model="models:/m/1", reference=frame[:1500], target="outcome", **COLUMNS, **QUICK
    )
    assert monitor.recalibrate(method="platt", abstain=True).registered
    monitor.promote()
    version = mlflow.pyfunc.load_model("models:/m@champion")
    after = pd.DataFrame(version.predict(rows))
    assert after["answer"].equals(before["answer"])
    assert before["sure"].mean() - 0.2 > right.mean() == approx(after["sure"].mean(), abs=0.03)
    full = version.predict(rows, params={"output": "full"})
    assert full["label"].tolist() == after["answer"].tolist()
    assert full["confidence"].to_numpy() == approx(after["sure"])
    metrics = monitor.watch(frame[1500:])[0].metrics
    assert metrics["mean_confidence"] == approx(after["sure"][1500:].mean())
    assert metrics["accuracy"] == approx(right[1500:].mean())
