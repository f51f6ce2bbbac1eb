"""MLflow's arguments -> calibmon's pipeline.

MLflow imports this for every evaluation in the environment, so it imports nothing heavy up front.
"""

import logging
from typing import Any

from mlflow.models.evaluation import EvaluationResult, ModelEvaluator

from calibmon.credentials import without_credentials
from calibmon.errors import CalibmonError, UnscorableModel
from calibmon.settings import FIELDS
from calibmon_mlflow.mlflow_internals import Questions

_log = logging.getLogger("calibmon")


class CalibrationEvaluator(ModelEvaluator):
    model_type = "classifier"

    def __init__(self) -> None:
        self.questions = Questions()

    def can_evaluate(self, *, model_type: str, evaluator_config: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        self.questions.record()
        return model_type == self.model_type

    @property
    def _was_asked_for(self) -> bool:
        return self.questions.suggest_a_name

    def evaluate(
        self, *, model: Any = None, dataset: Any, run_id: str, evaluator_config: Any, **kwargs: Any
    ) -> EvaluationResult | None:
        config = dict(evaluator_config or {})
        # MLflow's own evaluator takes this name, and both must measure the same class.
        positive = config.pop("pos_label", None)
        if not self._was_asked_for:
            # Somebody's plain call: it runs only on settings of its own.
            config = {key: value for key, value in config.items() if key in FIELDS}
            if not config:
                return None
        if positive is not None:
            config.setdefault("positive", positive)
        is_named_by_type = self.model_type != CalibrationEvaluator.model_type
        if config.get("register") and not (is_named_by_type or self.questions.prove_a_name()):
            del config["register"]
            _log.warning('calibmon registers a version only with evaluators="calibmon".')
        try:
            from calibmon_mlflow.arguments import run_evaluation

            labelled = self.model_type == CalibrationEvaluator.model_type
            return run_evaluation(model, dataset, run_id, config, labelled, **kwargs)
        except Exception as error:
            if self._was_asked_for and not isinstance(error, UnscorableModel):
                raise
            # No metrics are returned, so a gate on them fails.
            reason = (
                str(error)
                if isinstance(error, CalibmonError)
                else f"{type(error).__name__}: {error}"
            )
            reason = without_credentials(reason)
            _log.warning("calibmon measured nothing. %s", reason)
            from calibmon.store.runs import Run

            Run.open(run_id).log_facts({}, {"calibmon.skipped": reason[:4000]})
            return EvaluationResult({}, {}, run_id)


class DriftEvaluator(CalibrationEvaluator):
    model_type = "calibmon_drift"

    @property
    def _was_asked_for(self) -> bool:
        return True  # by its model type
