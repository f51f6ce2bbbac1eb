"""A model with its correction, as MLflow serves it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .correction import Correction
from .flavours import flavour_of
from .flavours.base import row_count
from .loading import load_pyfunc
from .novelty import FLAG_LEVEL, Profile
from .versions import FORMAT_VERSION, check_version
from .views import view_of

BASE_FOLDER = "base"
CORRECTION_FILE = "correction.json"
PROFILE_FILE = "profile.npz"
_STORED_FIELDS = (
    *("output", "classes", "positive", "epsilon", "normalised"),
    *("method", "temperature", "biases", "floor", "scales", "matrix", "knots", "slopes"),
)
_OUTPUTS = ("original", "probabilities", "full")


def write_correction(folder: Path, correction: Correction, score_keys: Sequence[str]) -> None:
    stored = {"format_version": FORMAT_VERSION, "score_keys": score_keys}
    stored |= {name: getattr(correction, name) for name in _STORED_FIELDS}
    (folder / CORRECTION_FILE).write_text(json.dumps(stored, indent=2), encoding="utf-8")


def read_correction(folder: Path) -> tuple[Correction, tuple[str, ...]]:
    """The correction, and the keys of the scores in the wrapped model's answer."""
    stored = json.loads((folder / CORRECTION_FILE).read_text(encoding="utf-8"))
    check_version(CORRECTION_FILE, stored.pop("format_version"))
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    score_keys = fields.pop("score_keys")
    return Correction(**fields), score_keys


class CalibratedModel:
    """Later versions of calibmon read `base` and `folder` off models that this code loaded."""

    def __init__(self, path: str, model_config: dict[str, Any]) -> None:
        self.folder = Path(path)
        self.base = load_pyfunc(str(self.folder / BASE_FOLDER), model_config)
        self._correction, score_keys = read_correction(self.folder)
        self._flavour = flavour_of(self.base, score_keys)
        self._flavour.serve_on(model_config.get("device"))
        profile = self.folder / PROFILE_FILE
        self._profile = Profile.load(profile) if profile.exists() else None

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        params = dict(params or {})
        output = params.pop("output", "original")
        if output == "original":
            return self._flavour.corrected_answer(data, params, self._correction)
        if output not in _OUTPUTS:
            raise ValueError(f"The parameter 'output' is one of {_OUTPUTS}, not {output!r}.")
        index = data.index if isinstance(data, pd.DataFrame) else None
        if output == "full":
            return pd.DataFrame(self._full(data), index=index)
        probabilities = self._correction.probabilities(self._flavour.score(data).scores)
        return pd.DataFrame(probabilities, columns=list(self._correction.classes), index=index)

    def _full(self, data: Any) -> dict[str, Any]:
        profile, correction = self._profile, self._correction
        if profile is None:
            raise ValueError("The output 'full' needs a version registered with `abstain`.")
        scored = self._flavour.score(data, hidden=profile.hidden is not None)
        view = view_of(data, profile.numeric, profile.categorical, scored.hidden, row_count(data))
        novelty = profile.p_values(
            profile.strangeness(view, correction.uncorrected_logits(scored.scores))
        )
        probabilities = correction.probabilities(scored.scores)
        return {
            "label": [correction.classes[index] for index in probabilities.argmax(1)],
            "confidence": probabilities.max(1),
            "novelty_p_value": novelty,
            "flag": novelty <= FLAG_LEVEL,
        }
