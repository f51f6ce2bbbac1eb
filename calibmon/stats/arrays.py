"""Array types, and conversions between NumPy and torch."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


def to_tensor(values: Array) -> torch.Tensor:
    """A tensor on the array's own memory wherever torch can address it."""
    if any(stride < 0 or stride % values.itemsize for stride in values.strides):
        values = values.copy()
    with warnings.catch_warnings():
        # pandas and Arrow hand out read-only arrays; calibmon never writes to its inputs.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(values)


def to_array(values: torch.Tensor) -> Array:
    if values.dtype == torch.bfloat16:  # NumPy has no such type
        values = values.float()
    return values.detach().cpu().numpy()


def ratio(numerator: Array, denominator: Array, empty: float = 0.0) -> Array:
    """`numerator / denominator`, and `empty` where the denominator is not positive."""
    result = np.full(np.broadcast(numerator, denominator).shape, empty)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def softplus(values: Array) -> Array:
    """log(1 + exp(values)), faster than `numpy.logaddexp` gives it."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def device_for_sums(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device
