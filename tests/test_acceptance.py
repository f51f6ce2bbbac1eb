"""The threshold at which rows are accepted without review, and the promise that it makes."""

import math

import mlflow
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import softmax
from scipy.stats import binomtest

import calibmon
from support import FEATURES, cli, evaluate, loans, multiclass, scored


def draw(random, rows, flipped=0.0):
    """Confidences are uniform from 0.5 to 1 and true, so the error from t on is (1 - t) / 2."""
    confidence = random.uniform(0.5, 1, rows)
    is_right = (random.random(rows) < confidence) & (random.random(rows) >= flipped)
    return is_right.astype(int), confidence


def threshold_of(labels, confidence, max_error=0.1, **options):
    return calibmon.accept_threshold(
        labels, probabilities=confidence, max_error=max_error, **options
    )


def test_the_promise_holds_and_costs_few_rows(random):
    found = np.array([threshold_of(*draw(random, 4000)).threshold for _ in range(200)])
    assert np.mean((1 - found) / 2 > 0.1) <= 0.02
    # At the true limit of 0.8, 1,600 rows give the error within 0.0075, and 2.8 of those cost 0.04.
    assert np.median(found) == approx(0.84, abs=0.015)


def test_the_figures_are_those_of_the_accepted_rows(random):
    labels, logits = multiclass(random, 5000)
    found = calibmon.accept_threshold(labels, logits=logits, max_error=0.1)
    accepted = softmax(logits, axis=1).max(1) >= found.threshold
    wrong = int((logits.argmax(1) != labels)[accepted].sum())
    assert (found.accepted_share, found.error) == approx((accepted.mean(), wrong / accepted.sum()))
    exact = binomtest(wrong, int(accepted.sum()), 0.1, "less")
    point = found.curve.set_index("threshold").loc[found.threshold]
    assert exact.pvalue < 0.005 and point["error_high"] == approx(exact.proportion_ci().high)
    assert found.curve.iloc[-1]["error"] == approx(np.mean(logits.argmax(1) != labels))
    order = random.permutation(5000)
    assert calibmon.accept_threshold(labels[order], logits=logits[order], max_error=0.1) == found


def test_a_few_confident_errors_do_not_end_the_search(random):
    labels, confidence = draw(random, 20_000)
    labels[np.argsort(-confidence)[:30]] = 0
    assert threshold_of(labels, confidence).accepted_share > 0.3


def test_nothing_is_accepted_where_nothing_can_be_promised(random):
    for rows, flipped in ((30, 0), (5000, 0.2)):
        found = threshold_of(*draw(random, rows, flipped), classes=[0, 1])
        assert (found.threshold, found.accepted_share) == (math.inf, 0)
    with pytest.raises(calibmon.CalibmonError, match="`max_error` cannot be 5"):
        threshold_of(*draw(random, 100), max_error=5)


def test_copies_of_a_row_count_once_in_a_cluster(random):
    labels, confidence = draw(random, 2000)
    copies = np.arange(2000).repeat(10)
    alone = threshold_of(labels, confidence).threshold
    assert threshold_of(labels[copies], confidence[copies]).threshold < alone
    clustered = threshold_of(labels[copies], confidence[copies], clusters=copies)
    assert clustered.threshold == approx(alone, abs=0.003)


def test_evaluate_logs_the_threshold_and_its_curve(client):
    rows = scored(4000, seed=1)
    with mlflow.start_run() as run:
        found = evaluate(None, rows, "y", predictions="p", max_error=0.1, plots="png")
    expected = threshold_of(rows["y"], rows["p"])
    assert (found["accept_threshold"], found["accepted_share"], found["accepted_error"]) == approx(
        (expected.threshold, expected.accepted_share, expected.error)
    )
    assert "calibmon/acceptance.png" in [
        f.path for f in client.list_artifacts(run.info.run_id, "calibmon")
    ]


def test_a_monitor_alarms_when_the_promise_breaks(saved):
    monitor = saved(max_error=0.1)
    threshold = monitor.reference.metrics["accept_threshold"]
    for seed in (2, 3, 4):
        (result,) = monitor.watch(rows := scored(3000, seed))
        assert not result.alarms
    accepted = rows[np.maximum(rows["p"], 1 - rows["p"]) >= threshold]
    assert result.metrics["accepted_error"] == approx(
        ((accepted["p"] > 0.5) != accepted["y"]).mean()
    )
    (result,) = monitor.watch(scored(3000, seed=5, slope=0.6))
    (alarm,) = (own for own in result.alarms if own.kind == "performance")
    assert f"{result.metrics['accepted_error']:.1%} of the rows accepted without" in alarm.message
    assert alarm.next == "calibmon recalibrate --method auto --max-error 0.1"


def test_a_version_marks_the_accepted_rows_and_a_broken_promise_is_renewed(logged):
    def served(rows):
        version = mlflow.pyfunc.load_model("models:/loans@champion")
        answer = version.predict(rows[FEATURES], params={"output": "full"})
        return answer[answer["accept"]]

    def error_in(rows):
        accepted = served(rows)
        return np.mean(accepted["label"] != rows["outcome"][accepted.index])

    monitor = calibmon.Monitor.create(
        model="models:/loans/1", reference=loans(6000, 1, 2), target="outcome", plots="none"
    )
    # The model is calibrated, so only the threshold makes this version.
    made = monitor.recalibrate(max_error=0.1)
    assert (made.registered, made.method) == (True, "none")
    monitor.promote()
    assert not monitor.recalibrate().registered
    (result,) = monitor.watch(rows := loans(4000, 2, 2))
    assert not result.alarms and result.metrics["accept_threshold"] == made.accept_threshold
    assert result.metrics["accepted_share"] == len(served(rows)) / 4000
    assert result.metrics["accepted_error"] == approx(error_in(rows)) and error_in(rows) < 0.1

    (result,) = monitor.watch(loans(4000, seed=3, sharpness=1.3))
    (alarm,) = (own for own in result.alarms if own.kind == "performance")
    assert cli(f"{alarm.next.removeprefix('calibmon ')} --monitor loans").status == 0
    assert "performance" in monitor.promote().mended
    assert error_in(loans(20_000, seed=4, sharpness=1.3)) < 0.1


def test_a_matrix_does_not_choose_its_threshold_on_rows_that_it_has_seen(saved, random):
    def rows(count):
        labels, logits = multiclass(random, count, classes=12)
        mixed = logits @ (np.eye(12) + 0.5 * np.roll(np.eye(12), 1, axis=0))
        return pd.DataFrame(softmax(mixed, axis=1)).add_prefix("p").assign(y=labels)

    reference = rows(3000)
    monitor = saved(reference=reference, scores=list(reference)[:-1], classes=list(range(12)))
    made = monitor.recalibrate(method="matrix", max_error=0.25)
    # The right correction gives the true probabilities, whose error is known at every threshold.
    true = softmax(random.normal(0, 2, (100_000, 12)), axis=1).max(1)
    assert 0.15 < 1 - true[true >= made.accept_threshold].mean() < 0.25
