"""Trains a table through TorchRec, with the package that an installer has put in the folder given."""

import importlib.metadata
import sys
from pathlib import Path

import fbgemm_gpu
import torch
import torchrec
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

package = Path(fbgemm_gpu.__file__).parent
distribution = importlib.metadata.distribution("fbgemm-rs")
assert package.parent == Path(sys.argv[1]) and (package / "py.typed").exists()
assert distribution.version == fbgemm_gpu.fbgemm_rs_version and distribution.read_text("licenses/LICENSE")
assert "_fbgemm_rs_guard" in sys.modules

torch.manual_seed(0)
table = torchrec.EmbeddingBagConfig(name="table", num_embeddings=1000, embedding_dim=16, feature_names=["item"])
tables = FusedEmbeddingBagCollection([table], torch.optim.SGD, {"lr": 1.0}, device=torch.device("cpu"))
batch = torchrec.KeyedJaggedTensor(["item"], torch.tensor([7, 8, 3]), lengths=torch.tensor([2, 1]))
goal = torch.randn(2, 16)
for _ in range(200):
    torch.nn.functional.mse_loss(tables(batch).values(), goal).backward()
torch.testing.assert_close(tables(batch).values().detach(), goal, rtol=0, atol=1e-3)

# An error unwinds from torch's C++ through our library, so the two must have been linked to one unwinder.
try:
    torch.ops.fbgemm.invert_permute(torch.tensor([5]))
except RuntimeError as error:
    assert "invert_permute" in str(error)
else:
    raise AssertionError("a bad permutation has been accepted")
