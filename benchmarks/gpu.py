"""Scoring and statistics on a GPU, or at a small size on the CPU. MLflow is not needed."""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.tables import print_header, print_ratio, print_row, race
from calibmon.scoring.device import resolve_device
from calibmon.scoring.network import ChunkedRunner
from calibmon.serving.flavours.network import Network
from calibmon.stats.measure import measure
from calibmon.stats.predictions import Predictions, ScoreSpec
from calibmon.stats.report import Options
from calibmon.stats.temperature import find_temperature
from calibmon.stats.validation import check_scores


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, width, 1),
            nn.ReLU(),
            *_convolution(width, width, 3, stride),
            nn.ReLU(),
            *_convolution(width, 4 * width, 1),
        )
        self.skip = nn.Sequential(
            *(_convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (self.body(values) + self.skip(values)).relu()


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50() -> nn.Module:
    """With random weights, which run as fast as trained ones."""
    layers, inputs = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def checked(logits: torch.Tensor, labels: Any) -> Predictions:
    """What `calibmon.assess` makes of its arguments, less the settings, which need pydantic."""
    check_scores(logits, "logits")
    return Predictions(logits, ScoreSpec("logits", tuple(range(logits.shape[1])), None, 0), labels)


def awaited(work: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    def run() -> Any:
        result = work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    return run


def scoring(name: str, module: nn.Module, shape: tuple[int, ...], device: torch.device) -> None:
    resident = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))
    rows, labels = resident.cpu().numpy(), np.random.default_rng(0).integers(10, size=shape[0])
    runner = ChunkedRunner(Network(module.eval().to(device)), device)
    runner(rows[:2])
    host = torch.from_numpy(rows).pin_memory() if device.type == "cuda" else torch.from_numpy(rows)

    @torch.no_grad()
    def bare() -> torch.Tensor:
        return torch.cat([module(chunk) for chunk in resident.split(runner.chunk_rows)])

    contenders = (
        lambda: measure(checked(runner(rows)[0], labels), Options(12, 1000, 0)),
        bare,
        lambda: resident.copy_(host, non_blocking=True),
    )
    (ours, forward, copy), (report, logits, _) = race(
        *(awaited(each, device) for each in contenders), rounds=3
    )
    np.testing.assert_allclose(
        report.metrics["mean_confidence"], float(logits.softmax(1).amax(1).mean()), atol=1e-3
    )
    limit = "the copy" if copy > forward else "a bare forward loop"
    print_ratio(
        f"{name}, {shape[0]:,} rows from host memory, statistics included",
        ours,
        limit,
        max(forward, copy),
        0.9,
    )


def statistics(count: int, classes: int, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(0)
    logits = 4 * torch.randn(count, classes, device=device, generator=generator)
    labels = torch.multinomial((logits / 2).softmax(1), 1, generator=generator)[:, 0]
    host_labels = labels.cpu().numpy()

    def torchmetrics() -> float:
        from torchmetrics.functional import classification

        classification.multiclass_auroc(logits, labels, classes, validate_args=False)
        nn.functional.cross_entropy(logits, labels)
        return float(
            classification.multiclass_calibration_error(
                logits, labels, classes, 12, validate_args=False
            )
        )

    def probmetrics() -> float:
        from probmetrics.calibrators import get_calibrator
        from probmetrics.distributions import CategoricalLogits

        fitted = get_calibrator("temp-scaling").fit_torch(CategoricalLogits(logits), labels)
        return 1 / float(getattr(fitted, "cal_", fitted).invtemp_)

    pairs = {
        "assess": (
            lambda: measure(checked(logits, host_labels), Options(12, 0, 0)).metrics["ece"],
            torchmetrics,
        ),
        "fit_temperature": (
            lambda: find_temperature(checked(logits, host_labels)).value,
            probmetrics,
        ),
    }
    for name, (ours, peer) in pairs.items():
        work = f"`{name}`, {count:,} x {classes:,} on the device"
        if find_spec(peer.__name__) is None:
            (alone,), _ = race(awaited(ours, device), rounds=3)
            print_row(work, f"{alone:.3g} s", f"{peer.__name__} is not installed", "", "", "2x")
            continue
        times, found = race(awaited(ours, device), awaited(peer, device), rounds=3)
        np.testing.assert_allclose(*found, rtol=5e-3)
        print_ratio(work, times[0], peer.__name__, times[1], 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = resolve_device(parser.parse_args().device)
    full = device.type == "cuda"
    print(
        torch.cuda.get_device_name(device) if full else f"No CUDA device: small sizes on {device}."
    )
    print_header("work", "calibmon", "peer", "its time", "ratio", "target")
    mlp = nn.Sequential(
        nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
    )
    scoring("MLP", mlp, (2_000_000 if full else 20_000, 784), device)
    scoring("ResNet-50", resnet50(), (10_000 if full else 64, 3, 224, 224), device)
    statistics(1_000_000 if full else 50_000, 1_000, device)


if __name__ == "__main__":
    main()
