"""Calls of the metrics."""

import torch
from operators import Case


def ranked():
    return 3, torch.rand(3, 5000).argsort(), torch.randint(2, (3, 5000)).float(), torch.rand(3, 5000)


def counts(bins):
    examples = torch.randint(40, (bins,)).double()
    return examples, examples * torch.rand(bins)


def feature():
    lengths = torch.randint(2, (300,))
    return torch.randn(300), torch.randint(6, (int(lengths.sum()),)), lengths, 4, *counts(5 * 7)


CASES = [
    Case("batch_auc", ranked, peer=("cuda",), tolerance=1e-5),
    Case(
        "histogram_binning_calibration", lambda: (torch.randn(300), *counts(7), 0.4, 0.0, 1.0, 10, 0.9), tolerance=1e-6
    ),
    Case("histogram_binning_calibration_by_feature", lambda: (*feature(), 7, 0.4, 0.0, 1.0, 10, 0.9), tolerance=1e-6),
    Case(
        "generic_histogram_binning_calibration_by_feature",
        lambda: (*feature(), torch.rand(6).double().sort().values, 0.4, 10, 0.9),
        tolerance=1e-6,
    ),
]
