"""The threshold at which a corrected version accepts rows without review."""

from dataclasses import dataclass, replace

import pyarrow as pa
import torch

from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import uncorrected_predictions
from calibmon.serving.correction import Correction
from calibmon.serving.promise import Promise
from calibmon.stats.acceptance import Acceptance, find_acceptance
from calibmon.stats.corrected import corrected


@dataclass(frozen=True)
class Promising:
    acceptance: Acceptance
    is_needed: bool  # the version in use makes no such promise, or one that these rows break


def promise_for(
    rows: pa.Table, spec: OutputSpec, correction: Correction, max_error: float, made: Promise | None
) -> Promising:
    """Choose the threshold under `correction`. `made` is the promise of the version in use."""
    own = replace(spec, correction=correction).promising(None)
    found = find_acceptance(
        corrected(uncorrected_predictions(rows, own, torch.device("cpu")), correction), max_error
    )
    is_kept = made is not None and made.max_error == max_error
    if made is not None and is_kept:
        accepted = found.curve[made.accepts(found.curve["threshold"])]
        is_kept = accepted.empty or accepted["error"].iloc[-1] <= max_error
    return Promising(found, found.promise is not None and not is_kept)
