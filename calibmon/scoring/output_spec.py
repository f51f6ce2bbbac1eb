"""How a model's scores and labels are to be read. It is settled once, on all the rows."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from calibmon.errors import UnscorableModel
from calibmon.scoring.scorer import Scorer
from calibmon.serving.answers import LABELS_ONLY
from calibmon.serving.correction import Correction
from calibmon.serving.flavours.base import Scored
from calibmon.settings import Settings
from calibmon.stats.classes import Label, classes_in_names, settle_classes, spelling_key
from calibmon.stats.predictions import Output, ScoreSpec
from calibmon.stats.validation import epsilon_for, first_row_not_summing_to_one, smallest_gap


@dataclass(frozen=True)
class OutputSpec:
    score_spec: ScoreSpec  # of the uncorrected scores
    correction: Correction  # its method is "none" for a model that calibmon did not register
    unknown_labels: Literal["error", "wrong"]

    @property
    def served_spec(self) -> ScoreSpec:
        return (
            self.score_spec
            if self.correction.method == "none"
            else replace(self.score_spec, output="logits")
        )


@dataclass(frozen=True)
class ScoreStats:
    """What some rows show of a model's scores and labels. Adds up over chunks."""

    lowest: float
    highest: float
    sum_to_one: bool
    exponentials_sum_to_one: bool
    whole_numbers: bool
    gaps: tuple[float, ...]  # the least distance from 0 or 1: of each of two columns, else of all
    labels: frozenset[str]

    @classmethod
    def of(cls, scores: torch.Tensor, labels: frozenset[str]) -> "ScoreStats":
        lowest, highest = map(float, torch.aminmax(scores))
        in_range, wide = lowest >= 0 and highest <= 1, scores.shape[1] > 1
        columns = scores.split(1, dim=1) if scores.shape[1] == 2 else [scores]
        return cls(
            lowest,
            highest,
            in_range and first_row_not_summing_to_one(scores) is None,
            wide and highest <= 0 and bool((scores.logsumexp(1).abs() < 1e-3).all()),
            bool((scores == scores.round()).all()),
            tuple(smallest_gap(part) if in_range else 1.0 for part in columns),
            labels,
        )

    def __add__(self, other: "ScoreStats") -> "ScoreStats":
        return ScoreStats(
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.sum_to_one and other.sum_to_one,
            self.exponentials_sum_to_one and other.exponentials_sum_to_one,
            self.whole_numbers and other.whole_numbers,
            tuple(map(min, self.gaps, other.gaps)),
            self.labels | other.labels,
        )


def settle_output_spec(
    scorer: Scorer, first: Scored, score_stats: ScoreStats, settings: Settings
) -> OutputSpec:
    """`first` is any chunk's answer, for what the model itself says about its scores."""
    columns, labels = first.scores.shape[1], sorted(score_stats.labels)
    known = scorer.correction
    own = known.classes if known else scorer.flavour.classes if scorer.flavour else None
    # `classes` can rename a model's classes, but the model knows the order of its own names.
    is_reordering = own and set(map(spelling_key, own)) == set(map(spelling_key, settings.classes))
    named = (own if is_reordering else settings.classes or own) or classes_in_names(
        first.names, labels
    )
    asked = settings.positive
    if asked is None and known is not None and known.positive is not None and named:
        asked = named[known.positive]
    if named is None and columns == 1 and scorer.flavour is not None:
        named = _numbered(labels)
    classes, positive = settle_classes(columns, labels, named or None, asked)
    if columns == 1 and positive == 0 and scorer.flavour is None:
        classes, positive = classes[::-1], 1  # a saved column is the positive class's score
    if known is not None:
        output: Output = "logits" if known.output == "logits" else "probabilities"
        return OutputSpec(
            ScoreSpec(output, classes, positive, known.epsilon),
            replace(known, classes=classes),
            settings.unknown_labels,
        )
    output = _output(scorer, first, score_stats, settings)
    gap = (
        score_stats.gaps[positive] if positive is not None and columns == 2 else score_stats.gaps[0]
    )
    epsilon = settings.epsilon or epsilon_for(gap, output)
    normalised = output == "logits" and score_stats.exponentials_sum_to_one
    correction = Correction(output, classes, positive, epsilon, normalised)
    return OutputSpec(
        ScoreSpec(output, classes, positive, epsilon), correction, settings.unknown_labels
    )


def _numbered(labels: list[str]) -> tuple[Label, ...] | None:
    """A model's single output scores class 1, whichever class the user calls positive."""
    if not {spelling_key(label) for label in labels} <= {"0", "1"}:
        return None
    return settle_classes(1, labels, None, None)[0] if labels else None


def _output(scorer: Scorer, first: Scored, score_stats: ScoreStats, settings: Settings) -> Output:
    if settings.output != "auto":
        return settings.output
    if first.output is not None:
        return "logits" if first.output == "logits" else "probabilities"
    is_one_model_column = scorer.flavour is not None and first.scores.shape[1] == 1
    if is_one_model_column and score_stats.whole_numbers and score_stats.lowest >= 0:
        raise UnscorableModel(f"{LABELS_ONLY} If its 0s and 1s are probabilities, set `output`.")
    if score_stats.sum_to_one:
        return "probabilities"
    # Otherwise only a network's scores, or a model's that go well below 0, are taken for logits.
    # A saved -1 or a 1.3 is more often a fault, and checking them as probabilities names it.
    is_network = scorer.flavour is not None and scorer.flavour.is_network
    goes_negative = scorer.flavour is not None and score_stats.lowest < -0.01
    return "logits" if is_network or goes_negative else "probabilities"
