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


def as_type(values: Any, dtype: Any) -> Any:
    """Convert to `dtype`, which is a name or one of the library's own types."""
    if (library := library_of(values)) is np:
        return np.asarray(values, dtype=dtype)
    return values.to(getattr(library, dtype) if isinstance(dtype, str) else dtype)


def beside(values: Any, array: Array) -> Any:
    """Return `array` in the library and on the device of `values`."""
    if (library := library_of(values)) is np:
        return array
    # A copy from pinned memory does not wait for the kernels that are queued before it.
    tensor = library.tensor(array).pin_memory() if values.is_cuda else library.tensor(array)
    return tensor.to(values.device, non_blocking=values.is_cuda)
