"""Which device to compute on."""

import re

import torch

from calibmon.errors import CalibmonError


def resolve_device(name: str) -> torch.device:
    """A device that was asked for and is absent is an error, never a silent run on the CPU."""
    name = name.strip().lower()
    if name == "auto":
        name = (
            "cuda"
            if torch.cuda.is_available()
            else "mps"
            if torch.backends.mps.is_available()
            else "cpu"
        )
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise CalibmonError(
            f"There is no device {name!r}. Set `device` to auto, cpu, cuda, cuda:N or mps."
        )
    device = torch.device(name)
    present = {
        "cpu": 1,
        "mps": int(torch.backends.mps.is_available()),
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
    }[device.type]
    if (device.index or 0) >= present:
        raise CalibmonError(
            f"The device {name!r} is absent: torch {torch.__version__} finds {present} of that "
            "kind. Install a build of torch and a driver for it, or set `device` to cpu."
        )
    # Tensors name their device with its index, and devices are compared.
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)


def device_for_sums(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device
