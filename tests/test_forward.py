"""A monitor's corrections: which rows teach them, and how they are judged forward in time."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import calibmon
from calibmon.recalibration.forward import _cross_fitted, trial_forward
from calibmon.recalibration.history import Course, History
from calibmon.recalibration.judging import judge
from calibmon.serving.correction import Correction
from calibmon.settings import Settings
from calibmon.stats.predictions import Predictions, ScoreSpec
from support import binary, cli, loans, log_sklearn, multiclass, watch

AUTO = Settings(method="auto", resamples=0)
NONE = Correction("logits", (0, 1), 1, 0)


def history(batches, pending=0, times=None, **course):
    labels, logits = (np.concatenate(own) for own in zip(*batches, strict=True))
    logits = logits.reshape(len(labels), -1)
    classes = tuple(range(max(logits.shape[1], 2)))
    spec = ScoreSpec("logits", classes, 1 if len(classes) == 2 else None, 0)
    numbers = np.repeat(range(len(batches)), [len(own) for own, _ in batches])
    names = tuple(map(str, range(len(batches) + pending)))
    rows = Predictions(torch.tensor(logits), spec, labels)
    return History(rows, numbers, times, Course(names, names, **course))


def days(random, shifts, rows=500, slope=1.0):
    drawn = (binary(random, rows, slope, shift) for shift in shifts)
    return [(labels, logit(p)) for labels, p in drawn]


def evaluated(past, current=NONE, settings=AUTO):
    return judge(trial_forward(past, current, settings), past.rows, current, settings)


def share_of_the_gain(probabilities, log_odds, shift):
    true = expit(log_odds + shift)

    def loss(p):
        return -np.mean(true * np.log(p) + (1 - true) * np.log1p(-p))

    return (loss(expit(log_odds)) - loss(probabilities)) / (loss(expit(log_odds)) - loss(true))


@pytest.mark.parametrize(
    "course", [{}, {"changed_at": 25}, {"changed_at": 25, "pending": 4}], ids=str
)
def test_a_late_shift_is_mended_with_or_without_an_alarm(random, course):
    found = evaluated(history(days(random, [0] * 25 + [0.8] * 3, 1000), **course))
    log_odds = random.normal(-1, 1.5, 10_000)
    mended = found.correction.probabilities(log_odds[:, None])[:, 1]
    assert found.proved and share_of_the_gain(mended, log_odds, 0.8) > 0.9


def test_each_judged_row_is_scored_by_a_fit_on_earlier_rows_only(random):
    batches = days(random, np.linspace(0, 1.5, 8))
    flipped = [*batches[:5], *((1 - labels, -logits / 2) for labels, logits in batches[5:])]
    one, other = (trial_forward(history(own), NONE, AUTO) for own in (batches, flipped))
    same = [a == b for (_, a), (_, b) in zip(one.folds, other.folds, strict=True)]
    assert [rows[0] // 500 for rows, _ in one.folds] == list(range(1, 8))
    assert same == [True] * 5 + [False] * 2


def test_the_record_and_the_last_fit_match_scikit_learn(random):
    batches = days(random, [0.3] * 3, 800, slope=0.5)
    found = evaluated(history(batches), settings=Settings(method="platt", resamples=0))

    def fitted(count):
        labels, x = map(np.concatenate, zip(*batches[:count], strict=True))
        return LogisticRegression(C=1e9, tol=1e-8).fit(x[:, None], labels)

    losses = [
        log_loss(y, fitted(at).predict_proba(x[:, None])) for at, (y, x) in enumerate(batches) if at
    ]
    assert found.after.metrics["log_loss"] == approx(np.mean(losses), abs=1e-4)
    assert 1 / found.correction.temperature == approx(fitted(3).coef_.item(), abs=1e-3)


def versions(batches, start=4):
    """Recalibrate and promote after each batch. Return what was live for each next one."""
    current, unseen, live = NONE, 0, []
    for count in range(start, len(batches) + 1):
        found = evaluated(history(batches[:count], first_unseen=unseen), current)
        if found.proved:
            current, unseen = found.correction, count
        live.append(current)
    return live


def test_a_stable_stream_gets_few_versions_and_a_moving_one_is_followed(random):
    assert 1 <= len(set(versions(days(random, random.normal(0, 0.15, 14), slope=0.5)))) <= 2
    followed = versions(days(random, np.linspace(0, 2, 11), 1000))
    assert followed[-1].probabilities(np.zeros((1, 1)))[0, 1] == approx(expit(2), abs=0.05)


def test_a_wild_last_batch_is_not_chased_where_wild_batches_pass(random):
    found = evaluated(history(days(random, [*random.normal(0, 0.4, 30), 1.0], 1000, slope=0.5)))
    assert found.proved and abs(found.correction.logits(np.zeros((1, 1)))[0, 1]) < 0.3


def test_a_mended_shift_is_not_undone_by_the_older_rows(random):
    batches = days(random, [0] * 20 + [0.8] * 6)
    mended = evaluated(history(batches[:23], changed_at=20)).correction
    for count in (23, 24, 26):
        assert not evaluated(history(batches[:count], first_unseen=23, mended_at=20), mended).proved


def test_the_method_named_for_a_fault_that_is_left_registers_on_the_same_rows(random):
    batches = days(random, [0.8] * 6, 1000, slope=0.5)
    first = evaluated(history(batches), settings=Settings(resamples=0))
    assert first.proved and "A fault is left" in first.reason and first.better_method == "platt"
    asked = Settings(method=first.better_method, resamples=0)
    second = evaluated(history(batches, first_unseen=6), first.correction, asked)
    assert (second.proved, second.after.diagnosis.verdict) == (True, "calibrated")


def test_auto_drops_a_method_that_does_not_carry_over(random):
    """Each batch mixes the classes in a way of its own, which a matrix learns in vain."""

    def batch():
        logits = log_softmax(random.normal(0, 6, (600, 4)), axis=1)
        true = logits @ (np.eye(4) + random.normal(0, 0.5, (4, 4))) / 3
        return (true + random.gumbel(size=true.shape)).argmax(1), logits

    none = Correction("logits", (0, 1, 2, 3), None, 0)
    batches = [batch() for _ in range(4)]
    assert trial_forward(history(batches[:1]), none, AUTO).method == "matrix"
    assert trial_forward(history(batches), none, AUTO).method != "matrix"


@given(st.lists(st.integers(1, 700), min_size=1, max_size=30), st.booleans())
def test_periods_cover_the_rows_and_cut_only_a_long_batch(sizes, has_times):
    batches = [(np.zeros(size, dtype=int), np.zeros(size)) for size in [3000, *sizes]]
    dates = np.concatenate([np.arange(3000) // 300, np.repeat(range(10, 10 + len(sizes)), sizes)])
    times = dates.astype("datetime64[D]") if has_times else None
    edges = history(batches, times=times, starts_with_reference=True).edges()
    starts = {0, *np.cumsum([3000, *sizes]), *(range(0, 3000, 300) if has_times else ())}
    assert (edges[0], edges[-1]) == (0, len(dates))
    assert set(edges) <= starts and np.diff(edges).min() >= 200


def identity_model(name, classes=2):
    """Its logits are its inputs, with two classes the one input."""
    columns = ["x"] if classes == 2 else [f"x{each}" for each in range(classes)]
    example = pd.DataFrame(np.eye(classes)[:, : len(columns)], columns=columns)
    model = LogisticRegression().fit(example, range(classes))
    model.coef_[:], model.intercept_[:] = np.eye(len(columns)), 0
    log_sklearn(model, example, name)
    return {"model": f"models:/{name}/1", "target": "y", "plots": "none", "evidently": "never"}


def served(name, features):
    model = mlflow.pyfunc.load_model(f"models:/{name}@champion")
    return model.predict(features, params={"output": "probabilities"}).to_numpy()


@pytest.mark.parametrize("time", ["day", None])
def test_an_alarm_s_own_command_mends_what_it_found(client, random, time):
    frames = [
        pd.DataFrame({"x": x, "y": y, "day": pd.Timestamp("2026-01-01") + pd.Timedelta(days=day)})
        for day, (y, x) in enumerate(days(random, [0] * 14 + [0.8] * 3, 600))
    ]
    monitor = calibmon.Monitor.create(
        reference=pd.concat(frames[:8]), time=time, **identity_model("m")
    )
    for day, frame in enumerate(frames[8:]):
        monitor.watch(frame, batch=f"day {day}")
    (alarm,) = (own for own in monitor.status().alarms if own.kind == "calibration")
    assert cli(f"{alarm.next.removeprefix('calibmon ')} --monitor m").status == 0
    monitor.promote()
    x = pd.DataFrame({"x": random.normal(-1, 1.5, 10_000)})
    assert share_of_the_gain(served("m", x)[:, 1], x["x"], 0.8) > 0.9
    again = monitor.recalibrate(method="auto")
    assert not again.registered and "fitted on these same rows" in again.reason


def test_a_monitor_carries_on_under_a_matrix(client, random):
    mixing = 0.6 * np.eye(3) + 0.35 * np.eye(3, k=1)

    def rows(count, temperature=1.0):
        logits = multiclass(random, count, 3)[1]
        true = log_softmax(logits, axis=1) @ mixing / temperature
        frame = pd.DataFrame(logits, columns=["x0", "x1", "x2"])
        return frame.assign(y=(true + random.gumbel(size=true.shape)).argmax(1)), softmax(true, 1)

    monitor = calibmon.Monitor.create(reference=rows(6000)[0], **identity_model("m", 3))
    assert monitor.recalibrate(method="auto").method == "matrix"
    monitor.promote()
    frame, true = rows(3000)
    (batch,) = monitor.watch(frame, batch="first")
    probabilities = served("m", frame.drop(columns="y"))
    assert (batch.status, np.abs(probabilities - true).mean()) == ("ok", approx(0, abs=0.02))
    assert batch.metrics["log_loss"] == approx(log_loss(frame["y"], probabilities))
    frame, true = rows(3000, temperature=2)
    assert monitor.watch(frame, batch="second")[0].status == "alarm"
    assert monitor.recalibrate().registered and monitor.promote().version == "3"
    assert np.abs(served("m", frame.drop(columns="y")) - true).mean() < 0.02
    monitor.rollback()
    assert monitor.watch(rows(3000)[0], batch="third")[0].verdict == "calibrated"


def test_foreign_rows_teach_nothing_until_they_are_acknowledged(monitor):
    watch(loans(2000, seed=2), "first.csv")
    usual = cli("recalibrate").one["temperature"]
    foreign = loans(2000, seed=3, sharpness=0.1)
    foreign.loc[:999, ["income", "age", "debt"]] *= [3, 4, 20]
    kinds = {alarm["kind"] for alarm in watch(foreign, "foreign.csv").one["alarms"]}
    assert "ood" in kinds and "input" not in kinds
    without = cli("recalibrate").one
    assert without["temperature"] == usual and "foreign.csv" in without["reason"]
    cli("acknowledge --kind ood")
    assert cli("recalibrate").one["temperature"] > 1.5 * usual


def test_few_rows_since_a_change_all_judge_but_never_their_own_fit(random):
    past = history(days(random, [0] * 6 + [0.3] * 2, 100), changed_at=6)
    asked = Settings(method="intercept")
    trial = _cross_fitted(trial_forward(past, NONE, asked), past.since(6), NONE, asked)
    assert sorted(trial.split.judging) == list(range(600, 800))
    for own, correction in trial.folds:
        others = past.rows.take(np.setdiff1d(trial.split.judging, own))
        mean = correction.probabilities(others.scores.numpy())[:, 1].mean()
        assert mean == approx(others.labels.mean(), abs=1e-4)
