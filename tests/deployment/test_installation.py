"""New environments: calibmon from each kind of distribution, and its versions without it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
import requests
import skops.io
import torch
from pytest import approx

from support import FEATURES, ROOT, evaluate, free_port, loans, service


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *requirements)
    return folder / "bin"


def test_the_main_job_from_a_wheel_an_sdist_and_git(tmp_path):
    source = tmp_path / "source"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes((ROOT / name).read_bytes())
    for step in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.invalid commit -m source",
    ):
        run("git", *step.split(), cwd=source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    (wheel,), (sdist,) = ((tmp_path / "dist").glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
    programs = environment(
        tmp_path / "clean", f"torch=={torch.__version__.partition('+')[0]}", wheel
    )
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MLFLOW_TRACKING", "MLFLOW_EXP", "PYTHON"))
    }
    here = {"cwd": tmp_path / "work", "env": variables}
    here["cwd"].mkdir()
    run(programs / "python", ROOT / "examples/tutorial/prepare.py", **here)
    check = (
        "import importlib.util as u, mlflow.models as m; print(bool(u.find_spec('plugins')), "
        "bool(u.find_spec('calibmon_evidently')), 'calibmon_drift' in m.list_evaluators())"
    )
    for count, distribution in enumerate([wheel, sdist, f"git+file://{source}"], start=1):
        run(programs / "pip", "install", "--force-reinstall", "--no-deps", distribution)
        for line in (
            (
                f"init --name m{count} --model models:/fraud/1 --reference holdout.csv --target "
                "outcome"
            ),
            "watch --batch new.csv --evidently always",
            "recalibrate",
        ):
            run(programs / "calibmon", *line.split(), **here)
        assert len(list(here["cwd"].rglob("evidently.html"))) == count
        assert len(list(here["cwd"].rglob("report.html"))) == 3 * count
        assert run(programs / "python", "-c", check, **here) == "False True True\n"


def sklearn_model(lender):
    trusted = skops.io.get_untrusted_types(data=skops.io.dumps(lender.model))
    mlflow.sklearn.log_model(
        lender.model,
        name="m",
        input_example=lender.example,
        registered_model_name="m",
        skops_trusted_types=trusted,
    )
    rows = loans(3000, seed=2).dropna()
    return (
        rows[[*FEATURES, "outcome"]],
        "outcome",
        rows[FEATURES][:5],
        {"dataframe_split": rows[FEATURES][:5].to_dict("split")},
    )


def torch_model(lender):
    random = np.random.default_rng(0)
    rows, layer = random.normal(size=(3000, 3)).astype(np.float32), torch.nn.Linear(3, 3).eval()
    layer.weight.data = 4 * torch.eye(3)
    mlflow.pytorch.log_model(layer, name="m", input_example=rows[:2], registered_model_name="m")
    return (
        rows,
        (rows + random.gumbel(size=rows.shape)).argmax(1),
        rows[:5],
        {"inputs": rows[:5].tolist()},
    )


@pytest.mark.parametrize("log", [sklearn_model, torch_model])
def test_serving_from_the_versions_own_requirements(client, lender, tmp_path, log):
    data, targets, rows, request = log(lender)
    for abstain in (False, True):
        assert evaluate("models:/m/1", data, targets, register=True, abstain=abstain)["registered"]
    folders = [
        Path(mlflow.artifacts.download_artifacts(f"models:/m/{version}")) for version in (2, 3)
    ]
    assert len({(folder / "requirements.txt").read_text() for folder in folders}) == 1
    programs = environment(tmp_path / "serving", "--requirement", folders[0] / "requirements.txt")
    assert "calibmon" not in run(programs / "pip", "list")
    variables = os.environ | {"PATH": f"{programs}:/usr/bin:/bin", "PYTHONPATH": ""}
    for folder, outputs in zip(
        folders, (["probabilities"], ["probabilities", "full"]), strict=True
    ):
        url = f"http://127.0.0.1:{(port := free_port())}"
        command = [
            programs / "mlflow",
            "models",
            "serve",
            "-m",
            folder,
            "--env-manager",
            "local",
            "--port",
            str(port),
        ]
        with service(command, f"{url}/ping", tmp_path / "serve.log", env=variables):
            assert len(requests.post(f"{url}/invocations", json=request).json()["predictions"]) == 5
            for output in outputs:
                answer = requests.post(
                    f"{url}/invocations", json=request | {"params": {"output": output}}
                ).json()
                expected = mlflow.pyfunc.load_model(str(folder)).predict(
                    rows, params={"output": output}
                )
                assert answer["predictions"] == [
                    approx(row, abs=1e-6) for row in json.loads(expected.to_json(orient="records"))
                ]
