"""Agreement with plain PyTorch, above all where FBGEMM is wrong or lacks the feature."""

import pytest
import torch
import torch.nn.functional as F
from tables import batch, dense, noise, split, step, tbe
from torch.testing import assert_close

ODD = [(30, 1), (4, 7), (9, 130)]


def plain(tables, features, arguments, pooling="SUM"):
    indices, offsets, weights = arguments["indices"], arguments["offsets"], arguments.get("per_sample_weights")
    samples, outputs = (len(offsets) - 1) // len(features), []
    for f, t in enumerate(features):
        own = offsets[f * samples : (f + 1) * samples + 1]
        rows = F.embedding(indices[own[0] : own[-1]], tables[t])
        if pooling == "NONE":
            outputs.append(rows)
            continue
        rows = rows if weights is None else rows * weights[own[0] : own[-1], None]
        sums = rows.new_zeros(samples, rows.shape[1]).index_add(0, torch.repeat_interleave(own.diff()), rows)
        outputs.append(sums / own.diff().clamp(min=1)[:, None] if pooling == "MEAN" else sums)
    return torch.cat(outputs, dim=0 if pooling == "NONE" else 1)


def copies(module):
    return [table.float().clone().requires_grad_() for table in module.split_embedding_weights()]


def plain_step(module, tables, seed, pooling="SUM", **options):
    return step(
        module, seed, lambda **arguments: plain(tables, module.feature_table_map, arguments, pooling), **options
    )


@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        ("EXACT_SGD", {}, lambda tables: torch.optim.SGD(tables, lr=0.1)),
        ("EXACT_ADAGRAD", {}, lambda tables: torch.optim.Adagrad(tables, lr=0.1, eps=0.05)),
        ("ADAM", {"weight_decay": 0.1}, lambda tables: torch.optim.AdamW(tables, lr=0.1, eps=0.05, weight_decay=0.1)),
    ],
)
def test_weighted_means_train_as_torch_optimizers_do(device, name, options, theirs):
    # The batch touches every row, so that sparse and dense Adam are the same.
    module = split(device, [(5, 1), (4, 7), (6, 130)], name, "MEAN", feature_table_map=[0, 1, 2, 0], **options)
    tables = copies(module)
    optimizer = theirs(tables)
    for seed in range(4):
        optimizer.zero_grad()
        expected = plain_step(module, tables, seed, "MEAN", weighted=True, samples=40)
        assert_close(step(module, seed, weighted=True, samples=40), expected, rtol=1e-4, atol=1e-4)
        optimizer.step()
    assert_close(module.split_embedding_weights(), tables, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1.0, 2.0**-30])
@pytest.mark.parametrize(("name", "theirs"), [("EXACT_ADAGRAD", torch.optim.Adagrad), ("ADAM", torch.optim.Adam)])
def test_the_default_eps_acts_as_in_torch_optimizers(device, name, theirs, scale):
    # The smaller gradients add up to about eps. All are positive, so that no sum cancels, which eps would not damp.
    module = split(device, [(5, 1), (4, 7), (6, 130)], name, eps=1e-8)
    tables = copies(module)
    optimizer = theirs(tables, lr=0.1, eps=1e-8)
    for seed in range(4):
        optimizer.zero_grad()
        arguments = batch(module, seed, samples=40)
        for output in plain(tables, module.feature_table_map, arguments), module(**arguments):
            output.backward((noise(output.shape, seed).abs() * scale).to(output))
        optimizer.step()
    assert_close(module.split_embedding_weights(), tables, rtol=1e-5, atol=1e-5)


def norm(rows):
    return rows.norm(dim=1, keepdim=True)


def adam_direction(w, g, rowwise):
    return g / ((g.square().mean(1, keepdim=True) if rowwise else g.square()).sqrt() + 0.05) + 0.2 * w


def lamb(w, z):
    return w - 0.1 * norm(w) / norm(z) * z


def rowwise_rate(h):
    return 0.1 / (h.square().mean(1, keepdim=True).sqrt() + 0.05)


def limited(w):
    return w * (1.5 / norm(w)).clamp(max=1)


def cow_clipped(w, g):
    rate = rowwise_rate(g) * ((0.5 * norm(w)).clamp(min=0.1) / norm(g)).clamp(max=1)
    return (1 - 0.2 * 0.1) * w - rate * g


MODE = tbe.WeightDecayMode
COW_CLIP = tbe.CowClipDefinition(tbe.CounterWeightDecayMode.DECOUPLE, 4, 0.5, 0.1)
FIRST_STEPS = [
    ("PARTIAL_ROWWISE_ADAM", {}, lambda w, g: w - 0.1 * adam_direction(w, g, True)),
    ("LAMB", {}, lambda w, g: lamb(w, adam_direction(w, g, False))),
    ("PARTIAL_ROWWISE_LAMB", {}, lambda w, g: lamb(w, adam_direction(w, g, True))),
    ("LARS_SGD", {"eta": 0.5}, lambda w, g: w - 0.05 * norm(w) / (norm(g) + 0.2 * norm(w)) * (g + 0.2 * w)),
    (
        "EXACT_ROWWISE_ADAGRAD",
        {"weight_decay_mode": MODE.L2},
        lambda w, g: w - rowwise_rate(g + 0.2 * w) * (g + 0.2 * w),
    ),
    (
        "EXACT_ROWWISE_ADAGRAD",
        {"weight_decay_mode": MODE.DECOUPLE, "max_norm": 1.5},
        lambda w, g: limited(0.98 * w - rowwise_rate(g) * g),
    ),
    ("EXACT_ROWWISE_ADAGRAD", {"weight_decay_mode": MODE.COWCLIP, "cowclip_regularization": COW_CLIP}, cow_clipped),
]


@pytest.mark.parametrize(("name", "options", "formula"), FIRST_STEPS)
def test_first_steps_follow_their_formulas(device, name, options, formula):
    module = split(device, ODD, name, weight_decay=0.2, **options)
    tables = copies(module)
    plain_step(module, tables, 0)
    step(module, 0)
    expected = [torch.where(norm(w.grad) > 0, formula(w, w.grad), w) for w in tables]
    assert_close(module.split_embedding_weights(), expected, rtol=1e-4, atol=1e-5)


def test_global_decay_covers_missed_steps(device):
    decay = {"weight_decay_mode": MODE.DECOUPLE_GLOBAL, "global_weight_decay": tbe.GlobalWeightDecayDefinition()}
    module = split(device, [(2, 4)], "EXACT_ROWWISE_ADAGRAD", weight_decay=0.5, **decay)
    first = module.split_embedding_weights()[0][0].clone()
    for row in [0, 1, 1, 0]:
        output = module(torch.tensor([row], device=device), torch.tensor([0, 1], device=device))
        output.backward(torch.zeros_like(output))
    assert_close(output[0], first * 0.95**3)
    assert_close(module.split_embedding_weights()[0][0], first * 0.95**4)


@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
def test_dense_and_sparse_gradients(device, pooling):
    shapes = [(30, 6), (4, 6)]
    with_dense, with_sparse = dense(device, shapes, pooling), split(device, shapes, "NONE", pooling)
    tables = copies(with_dense)
    expected = plain_step(with_dense, tables, 0, pooling)
    assert_close([step(with_dense, 0), step(with_sparse, 0)], [expected] * 2)
    gradient = torch.cat([table.grad for table in tables])
    sparse = (with_sparse.weights_host if device == "cpu" else with_sparse.weights_dev).grad
    assert sparse.is_sparse and sparse._nnz() == (norm(gradient) > 0).sum()
    assert_close([with_dense.weights.grad.view(-1, 6), sparse.to_dense()], [gradient] * 2)
    assert_close(with_sparse.split_embedding_weights(), tables)


@pytest.mark.parametrize("dtype", ["FP16", "BF16"])
def test_half_precision_tables_and_outputs(device, dtype):
    module = split(device, ODD, dtype=dtype, output_dtype=tbe.SparseType[dtype], stochastic_rounding=False)
    tables, arguments = copies(module), batch(module, 0)
    output, expected = module(**arguments), plain(tables, [0, 1, 2], arguments)
    gradient = noise(output.shape, 0).to(output)
    output.backward(gradient)
    expected.backward(gradient.float())
    assert_close(output, expected.to(tbe.SparseType[dtype].as_dtype()))
    assert_close(module.split_embedding_weights(), [(w - 0.1 * w.grad).to(output) for w in tables])


def test_unwanted_features_get_no_weight_gradient(device):
    module, wanted = split(device, learning_rate=0.0), torch.tensor([1, 0, 1], dtype=torch.int32, device=device)
    _, expected = step(module, 0, weighted=True, length=2)
    _, found = step(
        module, 0, lambda **arguments: module(**arguments, feature_requires_grad=wanted), weighted=True, length=2
    )
    assert_close(found.view(3, -1), expected.view(3, -1) * wanted[:, None])
