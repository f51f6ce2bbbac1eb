"""The dashboard and the report of a period, and that all which a monitor shows agrees."""

import html
import json
import re
from collections import Counter
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.metrics import log_loss, roc_auc_score

import calibmon
from calibmon.reports.charts import MOST_COLUMNS
from calibmon.reports.dashboard import dashboard_of
from calibmon.reports.document import Document
from support import cli, evaluate, loans, runs_of, scored

MARKUP = "<img src=x onerror=alert(1)>"
DESCRIPTION = "mlflow.note.content"


def page_of(client, run_id, name):
    return Path(client.download_artifacts(run_id, name)).read_text(encoding="utf-8")


def text_of(page):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]+>", " ", page, flags=re.DOTALL))


def chart_in(page, title):
    """Each point's name and figure, and its height on the page."""
    (chart,) = re.findall(rf'<svg[^>]*aria-label="{title}">.*?</svg>', page, re.DOTALL)
    dots = re.findall(r'cy="([\d.]+)"[^>]*><title>(.*?): ([^<]*)</title>', chart)
    return {html.unescape(name): (float(figure.rstrip("%")), float(y)) for y, name, figure in dots}


def assert_all_agree(client, monitor):
    status, history = monitor.status(), monitor.history()
    root, page = client.get_run(status.run_id), page_of(client, status.run_id, "dashboard.html")
    experiment = client.get_experiment(root.info.experiment_id).tags[DESCRIPTION]
    assert root.data.tags["calibmon.status"] == status.status
    assert ("ALARM" in root.info.run_name) == (": alarm" in experiment) == bool(status.alarms)
    assert all("dashboard.html" in own for own in (experiment, root.data.tags[DESCRIPTION]))
    assert page.count('class="alarm"') == len(status.alarms) and status.model in page
    for alarm in status.alarms:
        assert alarm.finding in text_of(page) and alarm.next in html.unescape(page)
    labelled = history.dropna(subset="ece") if "ece" in history else history[:0].assign(ece=0)
    if len(labelled):
        drawn = {name: figure for name, (figure, _) in chart_in(page, "ECE").items()}
        assert drawn == approx(dict(zip(labelled["batch"], labelled["ece"], strict=True)), abs=6e-4)
    charts = status.links["Charts"].split("/runs/")[1][:32]
    for name, expected in (
        ("ece", labelled["ece"]),
        ("mean_confidence", history["mean_confidence"]),
    ):
        points = sorted(
            client.get_metric_history(charts, f"calibmon/{name}"), key=lambda m: m.timestamp
        )
        assert [own.value for own in points] == approx(expected.tolist())
    assert [pd.Timestamp(own.timestamp, unit="ms").floor("s") for own in points] == history[
        "time"
    ].tolist()
    statuses = dict(zip(history["run_id"], history["status"], strict=True))
    for run in runs_of(client, monitor.name, "batch"):
        own = statuses.get(run.info.run_id, "withdrawn")
        assert run.data.tags["calibmon.status"] == own
        for shown in (run.data.tags[DESCRIPTION], page_of(client, run.info.run_id, "report.html")):
            found = {"ok": "No alarm.", "alarm": "Alarm.", "withdrawn": "Withdrawn."}
            assert [key for key, words in found.items() if words in shown] == [own]
    return page


def test_after_late_labels_a_withdrawal_and_a_promotion_everything_agrees(client, logged, lender):
    monitor = calibmon.Monitor.create(
        model="models:/loans/1",
        reference=loans(3000, 1, 2).assign(day="2026-01-01"),
        target="outcome",
        positive="default",
        id="loan",
        time="day",
        slice="branch",
        plots="none",
    )
    experiment = client.get_run(monitor.status().run_id).info.experiment_id
    earlier = client.get_experiment(experiment).tags[DESCRIPTION]
    client.set_experiment_tag(experiment, DESCRIPTION, f"{earlier}\n\nAsk the credit team.")
    days = {
        f"{MARKUP}{n}": loans(1500, n, 2, 1.2 * (n > 2)).assign(day=f"2026-02-0{n}")
        for n in (2, 3, 4, 5)
    }
    for name, rows in days.items():
        monitor.watch(rows.drop(columns="outcome"), name)
    assert_all_agree(client, monitor)
    # These labels raise an alarm in the two later batches too, which have none yet.
    monitor.labels(days[f"{MARKUP}3"])
    assert monitor.history()["status"].tolist() == ["ok", "alarm", "alarm", "alarm"]
    assert_all_agree(client, monitor)
    monitor.labels(days[f"{MARKUP}5"])
    for name in ("labelled_rows", "rows"):
        steps = [
            m.step for m in client.get_metric_history(monitor.status().run_id, f"calibmon/{name}")
        ]
        assert max(Counter(steps).values()) == 1
    monitor.withdraw(f"{MARKUP}3")
    assert monitor.history()["status"].tolist() == ["ok", "ok", "alarm"]
    assert_all_agree(client, monitor)
    monitor.acknowledge(note=MARKUP, by="the credit team")
    assert monitor.recalibrate(method="intercept").registered
    monitor.promote()
    assert_all_agree(client, monitor)
    later = loans(1500, 6, 2, 1.2).assign(day="2026-02-06")
    (result,) = monitor.watch(later, "later")
    plain = log_loss(later["outcome"] == "default", lender.risk(later))
    assert result.metrics["log_loss"] < result.metrics["uncorrected_log_loss"] == approx(plain)
    page = assert_all_agree(client, monitor)
    assert MARKUP not in page and "http" not in page
    for told in (
        f"the uncorrected model's {plain:.4f}",
        "promotion: version 2",
        "the credit team",
        "calibration alarm opened",
        "calibration alarm cleared",
        "branch = 007",
    ):
        assert told in text_of(page)
    assert client.get_experiment(experiment).tags[DESCRIPTION].endswith("Ask the credit team.")
    assert text_of(monitor._repr_html_()).split() == text_of(page.partition("</title>")[2]).split()


def test_a_folder_gives_a_line_a_batch_and_a_current_dashboard(client, saved):
    monitor, _ = saved(), Path("inbox").mkdir()
    for day in range(6):
        scored(1000, day + 2, intercept=day // 5).to_csv(f"inbox/{day}.csv", index=False)
    lines = cli("watch --monitor saved --batch inbox", as_json=False).output.splitlines()
    assert [line.split(";")[0] for line in lines[4:7]] == [
        "4.csv: ok",
        f"5.csv: ALARM ({', '.join(alarm.kind for alarm in monitor.status().alarms)})",
        "Monitor saved: alarm",
    ]
    assert lines[-1].endswith(monitor.status().links["Dashboard"])
    root = monitor.status().run_id
    assert len(chart_in(page_of(client, root, "dashboard.html"), "Shift")) == 6
    # A process that died before its last drawing leaves the page to the next one.
    client.log_text(root, "stale", "dashboard.html")
    client.set_tag(root, "calibmon.dashboard", "an earlier event")
    cli("watch --monitor saved --batch inbox")
    assert len(chart_in(page_of(client, root, "dashboard.html"), "Shift")) == 6


def points(values, step=86_400_000):
    return [
        {"name": f"b{at}", "time": step and at * step, "watched": at, "baseline": "a", "alarms": {}}
        | {
            "inputs": {"age": 0.1} if at % 7 else {},
            "slices": {},
            "slope": value,
            "slope_reference": 1.0,
        }
        for at, value in enumerate(values)
    ]


@pytest.mark.parametrize("values", [[1.0], [1.0, 1.0], [0.5, -3e5, 1e-9], [0.9, None, 1.1]])
@pytest.mark.parametrize("step", [86_400_000, 0, None])
def test_any_short_history_is_drawn_to_scale(values, step):
    page = dashboard_of(Document("a"), points(values, step), [])
    figures, heights = np.array(list(chart_in(page, "Slope").values())).T
    assert figures == approx([own for own in values if own is not None], abs=0.005)
    assert "nan" not in page and ((heights > 0) & (heights < 130)).all()
    assert np.all(np.diff(heights[np.argsort(figures)]) <= 0)


def test_a_long_history_is_pooled_and_its_band_ignores_a_step(random):
    values = random.normal(1, 0.1, 2000) - 0.6 * (np.arange(2000) >= 1500)
    page = dashboard_of(Document("a"), points(values), [])
    figures, heights = np.array(list(chart_in(page, "Slope").values())).T
    assert MOST_COLUMNS / 2 < len(figures) <= MOST_COLUMNS and len(page) < 60_000
    assert (figures[:80].mean(), figures[-20:].mean()) == approx((1, 0.4), abs=0.02)
    top, bottom = re.search(r'class="band" d="M\S+ ([\d.]+)H[\d.]+V([\d.]+)', page).groups()
    assert abs((float(top) - float(bottom)) / np.polyfit(figures, heights, 1)[0]) == approx(
        0.4, rel=0.1
    )


def test_the_report_of_a_period_pools_its_rows(saved):
    monitor = saved(reference=scored(5000, 1, "2026-01-01"), time="day")
    days = [scored(1500, n + 2, f"2026-02-0{n} 18:00", intercept=n // 4) for n in range(1, 6)]
    for day, rows in enumerate(days, 1):
        monitor.watch(rows, f"{MARKUP}{day}")
    monitor.withdraw(f"{MARKUP}3")
    made = cli("report --monitor saved --since 2026-02-02 --until 2026-02-04 --output q.html").one
    pooled, page = pd.concat([days[1], days[3]]), Path("q.html").read_text(encoding="utf-8")
    alone = calibmon.assess(pooled["y"], probabilities=pooled["p"]).metrics
    assert (made["batches"], made["metrics"]["rows"]) == (2, 3000)
    assert made["metrics"]["auroc"] == approx(roc_auc_score(pooled["y"], pooled["p"]), abs=1e-4)
    assert made["metrics"]["ece"] == approx(alone["ece"]) and f"ECE {alone['ece']:.3f}" in page
    assert list(chart_in(page, "Shift")) == [f"{MARKUP}2", f"{MARKUP}4"] and MARKUP not in page
    assert "open in 1 of 2 batches" in page and "How the numbers were made" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"]
    for options, cause in (
        ("--since 2027-01-01 --output r.html", "from 2026-02-01 18:00 UTC to 2026-02-05"),
        ("--since 2026-02-04 --until 2026-02-02 --output r.html", "Swap"),
        ("--until yesterday --output r.html", "`until` cannot be"),
        ("--output absent/r.html", "folder that exists"),
    ):
        assert cause in cli(f"report --monitor saved {options}").errors
    assert not list(Path().glob("*r.html*"))


def test_many_evaluations_in_one_run_get_a_step_each_and_leave_its_tables_whole(client):
    rows = scored(200, seed=1)
    with mlflow.start_run() as run:
        tables = [
            {"path": f"calibmon-{n}/tables/reliability.json", "type": "table"} for n in range(120)
        ]
        mlflow.set_tag(
            "mlflow.loggedArtifacts", json.dumps([{"path": "own.json", "type": "table"}, *tables])
        )
        for _ in range(3):
            evaluate(None, rows, "y", predictions="p", resamples=0)
        mlflow.log_table({"a": [1]}, "more.json")
    listed = json.loads(client.get_run(run.info.run_id).data.tags["mlflow.loggedArtifacts"])
    assert {"own.json", "more.json", "calibmon-3/tables/reliability.json"} <= {
        own["path"] for own in listed
    }
    assert [m.step for m in client.get_metric_history(run.info.run_id, "calibmon/ece")] == [0, 1, 2]
