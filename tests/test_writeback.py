"""Under write-back, a row gets only the gradient of its first lookup."""

import pytest
import tables
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from torch.testing import assert_close

FEATURES = [0, 1, 0]
SAMPLES = 20


def writing(device, first_only=False, **options):
    config = tbe.UserEnabledConfigDefinition(use_writeback_bwd_prehook=True, writeback_first_feature_only=first_only)
    dims = (8, 8) if options.get("pooling") == "NONE" else (8, 4)
    shapes = [(6, dim) for dim in dims]
    return tables.split(device, shapes, feature_table_map=FEATURES, extra_optimizer_config=config, **options)


def sparse_batch(module, seed):
    """Bags of one index or none."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, (len(FEATURES) * SAMPLES,), generator=generator)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    indices = torch.randint(6, (int(offsets[-1]),), generator=generator)
    return indices.to(module.current_device), offsets.to(module.current_device)


def reference_update(weights, indices, offsets, gradient, pooled, first_only):
    seen = set()
    columns = [0, 8, 12]
    for bag in range(len(offsets) - 1):
        feature, sample = divmod(bag, SAMPLES)
        table = FEATURES[feature]
        for position in range(offsets[bag], offsets[bag + 1]):
            if (table, indices[position]) not in seen and not (first_only and feature):
                seen.add((table, indices[position]))
                own = gradient[sample, columns[feature] :] if pooled else gradient[position]
                weights[table][indices[position]] -= own[: weights[table].shape[1]]


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
@pytest.mark.parametrize("first_only", [False, True])
def test_rows_get_their_first_gradient(any_device, pooling, first_only):
    module = writing(any_device, first_only, pooling=pooling, learning_rate=1.0)
    expected = [table.cpu().clone() for table in module.split_embedding_weights()]
    batches = [sparse_batch(module, seed) for seed in range(2)]
    # Each backward pass must follow its own batch, and not the last one.
    outputs = [module(*batch) for batch in batches]
    for seed, (batch, output) in enumerate(zip(batches, outputs, strict=True)):
        with torch.no_grad():
            assert seed or torch.equal(output, module(*batch))
        gradient = tables.noise(output.shape, seed)
        output.backward(gradient.to(output))
        reference_update(expected, *(part.tolist() for part in batch), gradient, pooling == "SUM", first_only)
    assert_close(module.split_embedding_weights(), expected, rtol=0, atol=0, check_device=False)
    (masked,) = module.writeback_hook(module, (torch.ones_like(outputs[1]),))
    assert 0 < masked.sum() <= 6 * (8 if first_only else 16)


def test_what_write_back_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="needs EXACT_SGD, but `optimizer` is ADAM"):
        writing("cpu", optimizer="ADAM")
    module = writing("cpu")
    with pytest.raises(ValueError, match="at most one index, but one has 2"):
        module(**tables.batch(module, 0, length=2))
    with pytest.raises(ValueError, match="cannot be used with `batch_size_per_feature_per_rank`"):
        module(**tables.batch(module, 0, length=1, sizes=[[1], [2], [1]]))
