import pytest
import torch
from fbgemm_gpu import metrics


@pytest.mark.parametrize("label_type", [torch.float32, torch.bool, torch.int64])
def test_the_area_is_the_share_of_pairs_in_order(device, label_type):
    predictions, weights = torch.rand(2, 3, 200, dtype=torch.float64, device=device)
    labels = torch.rand(3, 200, device=device) < predictions
    pairs = (weights * labels)[:, :, None] * (weights * ~labels)[:, None, :]
    expected = (pairs * (predictions[:, :, None] > predictions[:, None, :])).sum((1, 2)) / pairs.sum((1, 2))
    torch.testing.assert_close(metrics.BatchAuc()(3, predictions, labels.to(label_type), weights), expected)


def test_the_number_of_tasks_is_checked():
    with pytest.raises(RuntimeError, match=r"batch_auc: `num_tasks` must be 3, .* but is 2"):
        metrics.auc(2, *torch.rand(3, 3, 5))
