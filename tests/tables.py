"""Modules and batches for tests, through FBGEMM's public interface alone."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

SHAPES = [(30, 8), (4, 16), (100, 8)]


def torch_device(device):
    """The emulator's tensors are the CPU's."""
    return "cpu" if device == "emulator" else device


def split(on, shapes=SHAPES, optimizer="EXACT_SGD", pooling="SUM", dtype="FP32", locations=None, **options):
    place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    if on == "cpu":
        place, locations = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU), None
    if on == "emulator":
        options.setdefault("device", "cpu")
    locations = [tbe.EmbeddingLocation[name] for name in locations] if locations else [place[0]] * len(shapes)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, location, place[1]) for shape, location in zip(shapes, locations, strict=True)],
        optimizer=tbe.OptimType[optimizer],
        pooling_mode=tbe.PoolingMode[pooling],
        weights_precision=tbe.SparseType[dtype],
        **{"learning_rate": 0.1, "eps": 0.05, **options},
    )
    return filled(module)


def dense(device, shapes=SHAPES, pooling="SUM", **options):
    pooling_mode = tbe.PoolingMode[pooling]
    return filled(
        tbe.DenseTableBatchedEmbeddingBagsCodegen(shapes, pooling_mode=pooling_mode, use_cpu=device == "cpu", **options)
    )


def filled(module):
    for t, table in enumerate(module.split_embedding_weights()):
        if table.dtype == torch.uint8:
            table.copy_(int8_rows(noise((len(table), table.shape[1] - 8), t)))
        else:
            table.copy_(noise(table.shape, t))
    return module


def int8_rows(values):
    low, high = values.aminmax(dim=1, keepdim=True)
    scale = (high - low) / 255
    codes = ((values - low) / scale).round().to(torch.uint8)
    return torch.cat([codes, scale.view(torch.uint8), low.view(torch.uint8)], dim=1)


def noise(shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def batch(module, seed, samples=12, weighted=False, sizes=None, length=None):
    """The keyword arguments of a forward call. Bags are ragged unless they have a `length`."""
    generator = torch.Generator().manual_seed(seed)
    tables = module.split_embedding_weights()
    all_lengths, indices = [], []
    for f, t in enumerate(getattr(module, "feature_table_map", range(len(tables)))):
        bags = sum(sizes[f]) if sizes else samples
        lengths = torch.randint(6, (bags,), generator=generator) if length is None else torch.full((bags,), length)
        all_lengths.append(lengths)
        indices.append(torch.randint(len(tables[t]), (int(lengths.sum()),), generator=generator))
    indices, offsets = torch.cat(indices), torch.cat([torch.zeros(1, dtype=torch.int64), *all_lengths]).cumsum(0)
    arguments = {"indices": indices.to(tables[0].device), "offsets": offsets.to(tables[0].device)}
    if weighted:
        arguments["per_sample_weights"] = noise(len(indices), seed).to(tables[0].device).requires_grad_()
    return {**arguments, "batch_size_per_feature_per_rank": sizes} if sizes else arguments


def step(module, seed, call=None, **options):
    """One forward and backward pass. Returns the output and the gradient of the per-sample weights, if any."""
    arguments = batch(module, seed, **options)
    output = (module if call is None else call)(**arguments)
    output.backward(noise(output.shape, seed).to(output))
    weights = arguments.get("per_sample_weights")
    return [output.detach()] + ([] if weights is None else [weights.grad])


def state(module):
    return {name: value.detach().cpu().clone() for name, value in module.state_dict().items()}
