"""These helpers let one piece of code run on NumPy's arrays and on torch's tensors.

A tensor can only come from a caller that has imported torch, so torch is never imported here.
"""

import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Values = TypeVar("Values", bound=Any)  # an array or a tensor; the result is of the same kind


def library_of(values: Any) -> Any:
    """Return the module, NumPy or torch, whose functions take `values`."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.is_tensor(values) else np


def as_type(values: Any, name: str) -> Any:
    library = library_of(values)
    return np.asarray(values, dtype=name) if library is np else values.to(getattr(library, name))


def beside(values: Any, array: Array) -> Any:
    """Return `array` in the library and on the device of `values`."""
    library = library_of(values)
    return array if library is np else library.tensor(array).to(values.device, non_blocking=True)
