"""These peers are timed both on the CPU and on a GPU."""

import torch


def torchmetrics_three(labels: torch.Tensor, logits: torch.Tensor) -> list[float]:
    """Return the ECE, the macro AUROC and the log loss."""
    from torchmetrics.functional import classification

    shared = {"num_classes": logits.shape[1], "validate_args": False}
    return [
        float(classification.multiclass_calibration_error(logits, labels, n_bins=12, **shared)),
        float(classification.multiclass_auroc(logits, labels, **shared)),
        float(torch.nn.functional.cross_entropy(logits, labels)),
    ]
