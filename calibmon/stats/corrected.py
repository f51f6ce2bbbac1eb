"""Predictions as a corrected version gives them."""

from dataclasses import replace

from calibmon.serving.correction import Correction
from calibmon.stats.arrays import to_array
from calibmon.stats.predictions import Predictions


def corrected(predictions: Predictions, correction: Correction) -> Predictions:
    if correction.method == "none":
        return predictions
    logits = predictions.on_device(correction.logits(to_array(predictions.scores)))
    return replace(
        predictions, scores=logits, score_spec=replace(predictions.score_spec, output="logits")
    )
