"""Image files and arrays reach a network as its training pixels did, or are refused."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow.models import infer_signature
from PIL import Image
from pytest import approx
from scipy.special import softmax
from torch import nn

from support import cli, takes

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, size=150)
NAMES = np.array(["dark", "grey", "light"])
# Each image is a little brighter at the bottom, as no random example is.
PIXELS = (
    50 + 45 * LABELS[:, None, None] + 6 * np.arange(6)[:, None] + RANDOM.normal(0, 3, (150, 6, 6))
)
PIXELS = PIXELS.astype(np.uint8)
NORMALISED = ((PIXELS / 255 - 0.43) / 0.15).astype(np.float32)[:, None]
AS_TRAINED = "--image-mean 0.43 --image-std 0.15"


def log_network(example=None):
    """Log a network that goes by normalised brightness, and return its Brier score."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 3)).eval()
    network[1].weight.data = torch.tensor([[-0.1], [0], [0.1]]).repeat(1, 36)
    network[1].bias.data = torch.tensor([0.0, 2, 0])
    mlflow.pytorch.log_model(
        network,
        name="model",
        registered_model_name="m",
        pip_requirements=["mlflow"],
        signature=infer_signature(NORMALISED),
        input_example=example,
        **takes(mlflow.pytorch.log_model, serialization_format="pickle"),
    )
    probabilities = softmax(network(torch.tensor(NORMALISED)).detach().numpy(), axis=1)
    return approx(((probabilities - np.eye(3)[LABELS]) ** 2).sum(1).mean(), abs=1e-5)


def save_images(pixels=PIXELS):
    paths = [Path("pictures", NAMES[label], f"{row}.png") for row, label in enumerate(LABELS)]
    for path, image in zip(paths, pixels, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    pd.DataFrame({"path": paths, "y": LABELS}).to_csv("labelled.csv", index=False)
    pd.DataFrame({"path": paths}).to_csv("unlabelled.csv", index=False)


def look(options, **how):
    return cli(f"watch --model models:/m/1 --plots none --resamples 0 --batch {options}", **how)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS.astype(np.uint16) * 257], ids=["8", "16"])
def test_files_folders_and_arrays_give_the_same_pixels(client, pixels):
    expected = log_network()
    save_images(pixels)
    np.savez("rows.npz", x=pixels[:, None], y=LABELS)
    for batch in ("labelled.csv", "pictures", "rows.npz"):
        assert look(f"{batch} --target y {AS_TRAINED}").one["metrics"]["brier"] == expected
    said = " ".join(look(f"pictures --target y {AS_TRAINED}", as_json=False).output.split())
    assert "scaled from 0 to 1, then normalised with mean 0.43 and std 0.15" in said


def test_the_labels_refute_a_default_scaling(client):
    log_network()
    save_images()
    np.savez("rows.npz", x=PIXELS[:, None], y=LABELS)
    for batch in ("labelled.csv", "rows.npz"):
        refused = look(f"{batch} --target y")
        assert refused.status == 2 and "100% with pixels standardised" in refused.errors


def test_the_logged_example_refutes_a_default_scaling(client):
    log_network(NORMALISED[:4])
    save_images()
    assert "logged example" in look("unlabelled.csv").errors
    assert look(f"unlabelled.csv {AS_TRAINED}").status == 0


def test_a_random_example_refutes_nothing(client):
    log_network(RANDOM.normal(size=(2, 1, 6, 6)).astype(np.float32))
    save_images()
    assert look("unlabelled.csv").status == 0
