import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import calibmon
from calibmon.reports.reliability import on_log_odds
from support import binary, cli, loans, watch

RANDOM = np.random.default_rng(0)
EXTREME = {
    "one row": ([1], [0.8]),
    "one outcome": ([0] * 30, RANDOM.random(30)),
    "only 0 and 1": ([0, 1, 1], [0.0, 1.0, 0.0]),
    "one score": ([0, 1] * 40, [0.02] * 80),
    "rare": binary(RANDOM, 5000, mean=-5),
    "saturated": binary(RANDOM, 500, slope=0.05, spread=40),
}


def files_of(client, line):
    return Path(client.download_artifacts(line["run_id"], ""))


@pytest.mark.parametrize("name", EXTREME)
def test_extreme_batches_get_their_plots(client, name):
    labels, p = EXTREME[name]
    line = watch(pd.DataFrame({"y": labels, "p": p}), options="--scores p --target y").one
    drawn = {file.stem for file in files_of(client, line).glob("*.png")}
    assert {"reliability", "confidence"} <= drawn
    assert name != "rare" or "reliability_log_odds" in drawn


def test_one_row_with_every_report(client, monitor):
    line = watch(
        loans(1, seed=2),
        options="--plots pdf --evidently always --slice region --cluster branch --weight age",
    ).one
    assert {"evidently.html", "novelty.pdf", "report.html"} <= {
        file.name for file in files_of(client, line).iterdir()
    }


def test_users_text_stays_text(client):
    names = ["$\\frac{a", "<script>x</script>", "[a](http://b)|\x1b[2J"]
    frame = pd.DataFrame(RANDOM.dirichlet([1, 1, 1], 200), columns=names).assign(
        y=RANDOM.choice(names, 200)
    )
    frame.assign(group=frame["y"]).to_csv("rows.csv", index=False)
    Path("calibmon.toml").write_text(f"scores = {json.dumps(names)}\ntarget = 'y'\nslice = 'group'")
    line = cli("watch --batch rows.csv").one
    page = (files_of(client, line) / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert (files_of(client, line) / "worst_classes.png").exists()
    description = client.get_run(line["run_id"]).data.tags["mlflow.note.content"]
    assert "<script>" not in description and "[a]" not in description
    assert "\x1b" not in cli("watch --batch rows.csv", as_json=False).output


def test_a_bin_beyond_the_log_odds_axes_is_not_drawn_as_if_on_them():
    labels, p = EXTREME["saturated"]
    report = calibmon.assess(labels, probabilities=p)
    (axes,) = on_log_odds(report).axes
    dots, *arrows = (container.lines[0].get_xdata() for container in axes.containers)
    true = logit(report.curves.equal_mass["predicted"].to_numpy())
    fits = (true > axes.get_xlim()[0]) & (true < axes.get_xlim()[1])
    assert 0 < len(dots) < len(true) == len(dots) + sum(map(len, arrows))
    assert list(dots) == pytest.approx(true[fits])


def test_nothing_that_a_batch_stores_holds_its_input_values(client, monitor):
    rows = loans(120, seed=2)
    rows["income"] = (rows["income"] * 30 + 0.137).round(3)
    line = watch(rows, options="--evidently auto").one
    folder = files_of(client, line)
    assert "income" in (folder / "evidently.html").read_text() and line["status"] == "alarm"
    catalogue = Path(client.download_artifacts(cli("status").one["run_id"], ""))
    files = [file for own in (folder, catalogue) for file in own.rglob("*") if file.is_file()]
    stored = [
        gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files
    ]
    for value in rows["income"]:
        spellings = (repr(value).encode(), np.float64(value).tobytes())
        assert not any(spelling in content for spelling in spellings for content in stored)
