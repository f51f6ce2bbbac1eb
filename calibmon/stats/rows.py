"""Per-row quantities in float64, on the device that holds the scores."""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import softplus

from calibmon.serving.correction import as_logits, clipped_logs
from calibmon.stats.classes import UNKNOWN
from calibmon.stats.predictions import Predictions, ScoreSpec


@dataclass(frozen=True)
class Forecasts:
    """Probabilities of one or more events, rows x events."""

    probability: torch.Tensor
    log_odds: torch.Tensor
    rank: torch.Tensor  # orders the rows without ties made by clipping or saturation


@dataclass(frozen=True)
class Rows:
    """What the scores alone say about each row."""

    event: Forecasts  # the positive class or, with more than two classes, the top label
    predicted: torch.Tensor
    confidence: torch.Tensor
    confidence_log_odds: torch.Tensor
    clipped: torch.Tensor
    classwise: Forecasts | None = None
    log_probability: torch.Tensor | None = None

    def happened(self, labels: torch.Tensor, score_spec: ScoreSpec) -> torch.Tensor:
        return labels == (self.predicted if score_spec.positive is None else score_spec.positive)


def describe_rows(predictions: Predictions) -> Rows:
    scores = predictions.scores.double()
    describe = _binary_rows if predictions.score_spec.binary else _multiclass_rows
    return describe(scores, predictions.score_spec)


def logits_of(scores: torch.Tensor, score_spec: ScoreSpec) -> torch.Tensor:
    """Turn multiclass scores into float64 logits, by the rule that serving follows."""
    return as_logits(scores, score_spec.output, score_spec.epsilon)


def log_losses(rows: Rows, labels: torch.Tensor, score_spec: ScoreSpec) -> torch.Tensor:
    if rows.log_probability is not None:
        losses = -rows.log_probability.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return losses.masked_fill_(labels == UNKNOWN, 0)
    log_odds = rows.event.log_odds[:, 0]
    return softplus(
        torch.where(rows.happened(labels, score_spec), -log_odds, log_odds), threshold=40
    )


def _log_odds(probability: torch.Tensor, epsilon: float) -> torch.Tensor:
    of_zero, of_one = clipped_logs(epsilon)
    bound = of_one - of_zero
    return (probability / (1 - probability)).log_().nan_to_num_(posinf=bound, neginf=-bound)


def _binary_rows(scores: torch.Tensor, score_spec: ScoreSpec) -> Rows:
    assert score_spec.positive is not None
    two_columns = scores.shape[1] == 2
    scored_class = score_spec.positive if two_columns else 1
    score = scores[:, scored_class if two_columns else 0].contiguous()
    if score_spec.output == "logits":
        rank = log_odds = score - scores[:, 1 - scored_class] if two_columns else score
        probability = log_odds.sigmoid()
        clipped = torch.zeros_like(score, dtype=torch.bool)
    else:
        rank = probability = score
        log_odds = _log_odds(score, score_spec.epsilon)
        clipped = (score == 0) | (score == 1)
    if scored_class != score_spec.positive:
        probability, log_odds, rank = 1 - probability, -log_odds, -rank
    return Rows(
        event=Forecasts(probability[:, None], log_odds[:, None], rank[:, None]),
        predicted=(log_odds > 0 if score_spec.positive == 1 else log_odds < 0).long(),
        confidence=torch.maximum(probability, 1 - probability),
        confidence_log_odds=log_odds.abs(),
        clipped=clipped,
    )


def _multiclass_rows(scores: torch.Tensor, score_spec: ScoreSpec) -> Rows:
    highest, top = scores.max(1, keepdim=True)
    if score_spec.output == "logits":
        centred = scores - highest
        # The top label's odds come from the other logits: 1 - p would round to 0.
        others = centred.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)
        log_probability = centred.sub_(others.exp().log1p_())
        probability = log_probability.exp()
        rank = log_odds = (log_probability - (1 - probability).log_()).scatter_(1, top, -others)
        clipped = torch.zeros_like(top[:, 0], dtype=torch.bool)
    else:
        rank = probability = scores
        log_probability = logits_of(scores, score_spec)
        log_odds = _log_odds(scores, score_spec.epsilon)
        clipped = (scores.amin(1) == 0) | (highest[:, 0] == 1)
    event = Forecasts(*(values.gather(1, top) for values in (probability, log_odds, rank)))
    return Rows(
        event=event,
        predicted=top[:, 0],
        confidence=event.probability[:, 0],
        confidence_log_odds=event.log_odds[:, 0],
        clipped=clipped,
        classwise=Forecasts(probability, log_odds, rank),
        log_probability=log_probability,
    )
