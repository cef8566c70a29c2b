"""Trains a table with the package that pip has put in the folder given."""

import importlib.metadata
import sys
from pathlib import Path

import fbgemm_gpu
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

package, distribution = Path(fbgemm_gpu.__file__).parent, importlib.metadata.distribution("fbgemm-rs")
assert package.parent == Path(sys.argv[1]) and (package / "py.typed").exists()
assert distribution.version == fbgemm_gpu.fbgemm_rs_version and distribution.read_text("licenses/LICENSE")

torch.manual_seed(0)
placement = EmbeddingLocation.HOST, ComputeDevice.CPU
tables = SplitTableBatchedEmbeddingBagsCodegen([(1000, 16, *placement)], learning_rate=1.0)
indices, offsets, goal = torch.tensor([7, 8, 3]), torch.tensor([0, 2, 3]), torch.randn(2, 16)
for _ in range(200):
    torch.nn.functional.mse_loss(tables(indices, offsets), goal).backward()
torch.testing.assert_close(tables(indices, offsets).detach(), goal, rtol=0, atol=1e-3)
