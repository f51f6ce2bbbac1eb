"""A model, ready to score batches on a device."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibmon.errors import CalibmonError, UnscorableModel
from calibmon.inputs.batches import Chunk
from calibmon.inputs.columns import Column, InputSchema
from calibmon.scoring.device import resolve_device
from calibmon.scoring.input_schema import input_schema_of
from calibmon.scoring.network import ChunkedRunner, halving
from calibmon.serving.answers import NoScores
from calibmon.serving.correction import Correction
from calibmon.serving.flavours import flavour_of
from calibmon.serving.flavours.base import BadShape, Flavour, Scored
from calibmon.serving.flavours.pytorch import PyTorch
from calibmon.serving.flavours.transformers import Transformers
from calibmon.serving.model import read_correction
from calibmon.serving.views import fold
from calibmon.settings import Settings
from calibmon.stats.arrays import Array


class Scorer:
    """By itself, it takes the scores that were saved with the rows."""

    flavour: Flavour | None = None
    correction: Correction | None = None  # of a version that calibmon registered

    def __init__(self, settings: Settings) -> None:
        self.device = resolve_device(settings.device)
        self.saved = settings.scores
        self.input_schema = InputSchema(tuple(map(Column, settings.features)))

    def score(self, batch: Chunk, hidden: bool) -> Scored:
        assert batch.scores is not None
        return Scored(
            batch.scores, names=list(self.saved) if batch.scores.shape[1] == len(self.saved) else []
        )

    def tolerance(self, scores: Array) -> float:
        """By how much a probability may differ between two runs: rounding depends on the batch."""
        if not isinstance(self.flavour, PyTorch | Transformers):
            return 1e-6 if scores.dtype == np.float64 else 1e-3
        module = self.flavour.raw if isinstance(self.flavour, PyTorch) else self.flavour.raw.model
        if any(weights.element_size() < 4 for weights in module.parameters()):
            return 0.05
        # By default, CUDA's convolutions round their float32 inputs to ten bits.
        return 0.01 if self.device.type == "cuda" else 1e-3


class ModelScorer(Scorer):
    """For a version that calibmon registered, `model` is the one inside it, in `wrapper`.

    Records then hold uncorrected scores, so that a new correction can replace the old one.
    """

    flavour: Flavour

    def __init__(self, model: Any, settings: Settings, wrapper: Path | None = None) -> None:
        super().__init__(settings)
        self.saved, score_keys = (), settings.scores
        if wrapper is not None:
            self.correction, score_keys = read_correction(wrapper)
        try:
            self.flavour = flavour = flavour_of(model, score_keys)
        except NoScores as reason:
            raise UnscorableModel(str(reason)) from None
        self.input_schema = input_schema_of(flavour, settings.features)
        self._chunk_rows = settings.chunk_rows
        if isinstance(flavour, PyTorch):
            flavour.run = ChunkedRunner(flavour.network, self.device, settings.chunk_rows)
        elif isinstance(flavour, Transformers):
            flavour.batch_rows = settings.chunk_rows or flavour.batch_rows
            flavour.raw.model.to(self.device).eval()
            flavour.raw.device = self.device

    def score(self, batch: Chunk, hidden: bool) -> Scored:
        try:
            scored = self._score(batch.features, hidden)
        except NoScores as reason:
            raise UnscorableModel(str(reason)) from None
        except BadShape as reason:
            raise CalibmonError(str(reason)) from None
        except CalibmonError:
            raise
        except Exception as error:
            # The model is the user's code, and may raise anything at rows that it cannot take.
            first, last = batch.facts["row"].iloc[[0, -1]]
            cause = " ".join(str(error).rpartition("' with schema '")[2].split())[:400]
            raise CalibmonError(
                f"The model failed on rows {first} to {last}{_culprit(batch, cause)}. "
                f"Check that they are like its training rows. It said: {type(error).__name__}: "
                f"{cause}"
            ) from error
        return (
            scored
            if scored.scores.dtype == np.float32
            else replace(scored, scores=scored.scores.astype(float))
        )

    def _score(self, features: Any, hidden: bool) -> Scored:
        flavour = self.flavour
        if isinstance(flavour, Transformers):

            def attempt(rows: int) -> Scored:
                flavour.batch_rows = rows
                return flavour.score(features, hidden)

            return halving(attempt, flavour.batch_rows)[0]
        step = self._chunk_rows
        if step is None or isinstance(flavour, PyTorch):
            return flavour.score(features, hidden)
        parts = [
            flavour.score(features.iloc[at : at + step], hidden)
            for at in range(0, len(features), step)
        ]
        layers = [fold(part.hidden) for part in parts if part.hidden is not None]
        scores = np.concatenate([part.scores for part in parts])
        return replace(parts[0], scores=scores, hidden=np.concatenate(layers) if layers else None)


def _culprit(batch: Chunk, cause: str) -> str:
    """A model that complains of a missing or infinite value does not say where it is."""
    is_infinite = re.search(r"\binf", cause) is not None
    if not is_infinite and not re.search(r"(?i)\bnan\b|missing|null", cause):
        return ""
    bad = (
        batch.features.select_dtypes("number").abs() == np.inf
        if is_infinite
        else batch.features.isna()
    )
    rows, columns = np.nonzero(bad.to_numpy(bool))
    if not len(rows):
        return ""
    problem = "is infinite" if is_infinite else "has no value"
    return (
        f", where row {batch.facts['row'].iloc[rows[0]]} {problem} in column "
        f"{bad.columns[columns[0]]!r}"
    )
