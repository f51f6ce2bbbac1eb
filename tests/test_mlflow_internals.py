"""Each private part of MLflow that calibmon leans on. A failure here means that MLflow changed."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest
from mlflow.data.evaluation_dataset import EvaluationDataset
from mlflow.models.evaluation import EvaluationResult, base

from calibmon.serving.mlflow_internals import function_inside, implementation_of, parse_request
from calibmon_mlflow.evaluators import CalibrationEvaluator
from calibmon_mlflow.mlflow_internals import knows_spark
from support import FEATURES, loans

DATA = loans(3000, seed=2).drop(columns="loan").dropna()
CONFIG = {"register": True, "plots": "none"}


def evaluate(model, **options):
    return mlflow.models.evaluate(
        model, DATA, targets="outcome", model_type="classifier", **options
    )


def test_the_implementation_answers_past_the_signature(logged, lender):
    model, rows = mlflow.pyfunc.load_model(logged.model_uri), DATA[FEATURES].assign(age=30.5)
    with pytest.raises(mlflow.exceptions.MlflowException, match="schema"):
        model.predict(rows)
    assert list(implementation_of(model).predict(rows)) == list(lender.model.predict(rows))


def test_a_request_is_parsed_as_the_server_does(logged):
    model, rows = mlflow.pyfunc.load_model(logged.model_uri), DATA[FEATURES][:2]
    request = json.dumps({"dataframe_records": rows.to_dict("records"), "params": {"a": 1}})
    data, params = parse_request(model, request)
    assert (data.to_dict("records"), params) == (rows.to_dict("records"), {"a": 1})


def test_a_callable_is_found_in_mlflows_wrapper(client, monkeypatch):
    def risk(rows):
        return rows["age"] / 100

    def tell(self, model, run_id, **_):
        found.append(function_inside(model))
        return EvaluationResult({}, {}, run_id)

    found = []
    monkeypatch.setattr(CalibrationEvaluator, "evaluate", tell)
    evaluate(risk, evaluators="calibmon")
    assert found == [risk]


def test_a_data_set_tells_whether_it_may_be_sparks(monkeypatch):
    frame = pd.DataFrame({"x": [1], "y": [0]})
    monkeypatch.delitem(sys.modules, "pyspark", raising=False)
    assert not knows_spark(EvaluationDataset(frame, targets="y"))
    spark = SimpleNamespace(DataFrame=type("DataFrame", (), {}), Vector=type("Vector", (), {}))
    for name in ("pyspark", "pyspark.sql", "pyspark.sql.connect.dataframe", "pyspark.ml.linalg"):
        monkeypatch.setitem(sys.modules, name, spark)
    assert knows_spark(EvaluationDataset(frame, targets="y"))


@pytest.mark.parametrize(
    ("named", "expected"), [("calibmon", True), (["calibmon"], True), (None, False)]
)
def test_the_questions_tell_a_named_evaluator(logged, monkeypatch, named, expected):
    answers = []

    def tell(self, run_id, **_):
        answers.append((self.questions.suggest_a_name, self.questions.prove_a_name()))
        return EvaluationResult({}, {}, run_id)

    monkeypatch.setattr(CalibrationEvaluator, "evaluate", tell)
    quiet = {"pos_label": "default", "log_model_explainability": False}
    evaluate(logged.model_uri, evaluators=named, evaluator_config=None if named else quiet)
    assert answers == [(expected, expected)]


def test_an_mlflow_that_does_not_ask_in_advance_registers_nothing(client, logged, monkeypatch):
    resolve = base.resolve_evaluators_and_configs

    def without_asking(*arguments, **options):
        found = (each for each in resolve(*arguments, **options) if each.name == "calibmon")
        return [replace(each, evaluator=CalibrationEvaluator()) for each in found]

    monkeypatch.setattr(base, "resolve_evaluators_and_configs", without_asking)
    assert "calibmon/ece" in evaluate("models:/loans/1", evaluator_config=CONFIG).metrics
    assert len(client.search_model_versions()) == 1


@pytest.mark.parametrize("times", [0, 1])
def test_an_mlflow_that_asks_only_in_advance_registers_nothing(client, logged, times):
    def discover():
        evaluator = CalibrationEvaluator()
        for _ in range(times):
            evaluator.can_evaluate(model_type="classifier", evaluator_config=CONFIG)
        return evaluator

    with mlflow.start_run() as run:
        result = discover().evaluate(
            model=mlflow.pyfunc.load_model("models:/loans/1"),
            dataset=EvaluationDataset(DATA, targets="outcome", digest="0"),
            run_id=run.info.run_id,
            evaluator_config=CONFIG,
        )
    assert "calibmon/ece" in result.metrics and len(client.search_model_versions()) == 1
