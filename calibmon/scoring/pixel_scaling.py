"""The scaling of an image model's pixels is put to its logged example and to the labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from calibmon.errors import CalibmonError
from calibmon.inputs.batches import Chunk
from calibmon.inputs.formats import tensor_column
from calibmon.inputs.images import channel_axis, scaled_pixels
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.sample import Sample
from calibmon.scoring.scorer import Scorer
from calibmon.settings import Settings
from calibmon.stats.arrays import Array

_ROWS = 200
_STANDARD_ERRORS = 3.5
_LEAST_GAIN = 0.05
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CURE = "Set `image_mean` and `image_std` as in training"


@dataclass(frozen=True)
class _Scaling:
    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def span(self) -> tuple[float, float]:
        mean, std = np.array(self.mean), np.array(self.std)
        return float((-mean / std).min()), float(((1 - mean) / std).max())


_UNIT = _Scaling("from 0 to 1", (0.0,), (1.0,))
_BYTES = _Scaling("from 0 to 255", (0.0,), (1 / 255,))


def check_pixel_scaling(
    scorer: Scorer, sample: Sample, spec: OutputSpec, settings: Settings, are_files: bool
) -> list[str]:
    """Refuse a default that the evidence contradicts, and note a doubt about the user's own values.

    The sample's one column holds images: from files, or else from arrays of whole numbers.
    """
    assert scorer.flavour is not None
    is_given = bool(settings.image_mean or settings.image_std)
    used = _UNIT if are_files else _BYTES
    if is_given:
        used = _Scaling("as set", settings.image_mean or (0.0,), settings.image_std or (1.0,))
    elif sample.labels is not None:
        _check_against_labels(scorer, sample, spec, used)
    example = getattr(scorer.flavour.model, "input_example", None)
    example = next(iter(example.values())) if isinstance(example, dict) else example
    if not isinstance(example, np.ndarray) or example.dtype.kind != "f" or not _is_picture(example):
        return []
    (low, high), lowest, highest = used.span, float(example.min()), float(example.max())
    margin = (high - low) / 50
    if low - margin <= lowest and highest <= high + margin and highest - lowest > margin:
        return []
    doubt = (
        f"The pixels run from {low:.3g} to {high:.3g}, but those of the model's logged example "
        f"from {lowest:.3g} to {highest:.3g}."
    )
    if is_given:
        return [f"{doubt} Check `image_mean` and `image_std`."]
    raise CalibmonError(f"{doubt} {_CURE}; a mean of 0 and a std of 1 give pixels from 0 to 1.")


def _is_picture(example: Array) -> bool:
    """Many examples are random numbers, which neither repeat nor vary smoothly."""
    if example.ndim < 3 or not np.ptp(example):
        return False
    lines = np.moveaxis(example, -2, 0).astype(float)
    is_smooth = len(lines) > 1 and np.mean(np.diff(lines, axis=0) ** 2) < example.var()
    return bool(is_smooth or len(np.unique(example)) < 0.8 * example.size)


def _check_against_labels(scorer: Scorer, sample: Sample, spec: OutputSpec, used: _Scaling) -> None:
    labels = spec.encode(sample.labels)
    rows = np.flatnonzero(labels >= 0)[:_ROWS]
    if len(rows) <= _STANDARD_ERRORS**2:
        return
    cells = sample.features.iloc[rows, 0]
    pixels = np.stack(cells.to_numpy()) * used.std[0]

    def is_right(scores: Array) -> Array:
        return spec.correction.uncorrected_logits(scores).argmax(1) == labels[rows]

    before, tried = is_right(sample.scores[rows]), {}
    for other in _alternatives(pixels, used):
        scaled = scaled_pixels(pixels, other.mean, other.std).astype(np.float32)
        features = pd.DataFrame({cells.name: tensor_column(scaled)})
        chunk = Chunk(features, pd.DataFrame({"row": range(len(rows))}))
        tried[other] = is_right(scorer.score(chunk, hidden=False).scores)
    best, after = max(tried.items(), key=lambda pair: pair[1].sum())
    gain, changed = int(after.sum() - before.sum()), int((after != before).sum())
    if gain > max(_STANDARD_ERRORS * changed**0.5, _LEAST_GAIN * len(rows)):
        mean, std = (", ".join(f"{value:.4g}" for value in own) for own in (best.mean, best.std))
        raise CalibmonError(
            f"With pixels {used.name} the model gets {before.mean():.0%} of {len(rows)} rows "
            f"right, and {after.mean():.0%} with pixels {best.name} (mean {mean}; std {std}). "
            f"{_CURE}."
        )


def _alternatives(pixels: Array, used: _Scaling) -> Iterator[_Scaling]:
    axis = channel_axis(pixels.shape[1:])
    by_channel = pixels[None] if axis is None else np.moveaxis(pixels, axis, 0)
    by_channel = by_channel.reshape(len(by_channel), -1)
    mean, std = by_channel.mean(1).tolist(), by_channel.std(1).clip(1e-3).tolist()
    usual = [_UNIT, _BYTES, _Scaling("from -1 to 1", (0.5,), (0.5,))]
    yield from (other for other in usual if other != used)
    yield replace(used, name="standardised", mean=tuple(mean), std=tuple(std))
    if len(by_channel) == 3:
        yield _Scaling("normalised as for ImageNet", *_IMAGENET)
