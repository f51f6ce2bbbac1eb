"""Which device to compute on."""

import re

import torch

from calibmon.errors import CalibmonError


def resolve_device(name: str) -> torch.device:
    """A device that was asked for and is absent is an error, never a silent run on the CPU."""
    name = name.strip().lower()
    present = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(kind for kind, count in present.items() if count)
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise CalibmonError(
            f"There is no device {name!r}. Set `device` to auto, cpu, cuda, cuda:N or mps."
        )
    device = torch.device(name)
    if (device.index or 0) >= (count := present[device.type]):
        raise CalibmonError(
            f"The device {name!r} is absent: torch {torch.__version__} finds {count} of that "
            "kind. Install a build of torch and a driver for it, or set `device` to cpu."
        )
    # Tensors name their device with its index, and devices are compared.
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)
