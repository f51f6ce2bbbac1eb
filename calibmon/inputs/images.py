"""A column of image paths -> what an image model takes."""

import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

from calibmon.errors import CalibmonError
from calibmon.inputs.cells import CellReader, trimmed
from calibmon.inputs.columns import Column
from calibmon.settings import Settings
from calibmon.stats.arrays import Array

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LONGEST_PATH = 1024
_MOST_THREADS = 8  # each holds one image at its full size


def read_images(
    cells: pd.Series, column: Column, folder: Path, reader: CellReader, settings: Settings
) -> Array:
    def pixels(path: str) -> Array:
        with Image.open(folder / path) as image:
            return _pixels(ImageOps.exif_transpose(image), column, settings)

    def encoded(path: str) -> str:
        # The pipeline would fetch a URL; the file's bytes keep it, and the stored sample, local.
        if len(path) > _LONGEST_PATH or path.startswith(("iVBOR", "/9j/")):  # base64 already
            return path
        with Image.open(folder / path):
            return base64.b64encode((folder / path).read_bytes()).decode()

    load: Callable[[str], Any] = pixels if column.kind == "image" else encoded
    loaded = np.empty(len(cells), dtype=object)
    # Pillow lets other threads run while it decodes and resizes.
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        images = pool.map(load, trimmed(cells).fillna(""))
        for position in range(len(cells)):
            try:
                loaded[position] = next(images)
            except (OSError, Image.DecompressionBombError) as error:
                cause = getattr(error, "strerror", None) or "not an image that can be read"
                problem = (
                    f"names no usable image ({cause}). Paths are local, and relative to the file."
                )
                reader.fail(cells, np.arange(len(cells)) == position, problem)
    return loaded


def _pixels(image: Image.Image, column: Column, settings: Settings) -> Array:
    shape = column.shape or ()
    channels_first = len(shape) == 3 and shape[0] in _MODES and shape[2] not in _MODES
    sides = (*shape[1:], shape[0]) if channels_first else (*shape, 1)[:3]
    height, width, channels = sides
    if channels not in _MODES:
        raise CalibmonError(
            f"The model's input shape {shape} is not an image's. Give tensors in .npz."
        )
    image = image.convert(_MODES[channels])
    if min(height, width) > 0:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    values = np.asarray(image).reshape(image.height, image.width, channels)
    if column.dtype != "uint8":
        if any(
            len(given) not in (0, 1, channels)
            for given in (settings.image_mean, settings.image_std)
        ):
            raise CalibmonError(f"Give `image_mean` and `image_std` one value, or {channels}.")
        scaled = (values / 255 - (settings.image_mean or 0)) / (settings.image_std or 1)
        values = scaled.astype(column.dtype or "float32")
    if channels_first:
        return values.transpose(2, 0, 1)
    return values[:, :, 0] if len(shape) == 2 else values
