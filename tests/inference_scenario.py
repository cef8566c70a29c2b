"""Calls of the inference module that run alike on our package and on FBGEMM's."""

import inspect
import sys

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.tbe import utils

Module = inference.IntNBitTableBatchedEmbeddingBagsCodegen
TYPES = [SparseType[name] for name in ("FP32", "FP16", "FP8", "INT8", "INT4", "INT2")]
ROWS = 30


def location(device):
    return EmbeddingLocation.HOST if device == "cpu" else EmbeddingLocation.DEVICE


def build(device, types, dims, **options):
    """A module, with the values that it was made from."""
    torch.manual_seed(1)
    values = [torch.randn(ROWS, dim) for dim in dims]
    weights = [utils.quantize_embs(own, kind, kind.default_config()) for own, kind in zip(values, types, strict=True)]
    specs = [
        (f"t{t}", ROWS, dim, kind, location(device)) for t, (dim, kind) in enumerate(zip(dims, types, strict=True))
    ]
    return Module(specs, weight_lists=weights, device="cpu" if device == "cpu" else 0, **options), values


def batch(device, features, rows=ROWS, bags=7):
    torch.manual_seed(2)
    offsets = torch.cat([torch.zeros(1), torch.randint(6, (features * bags,)).cumsum(0)]).int()
    count = int(offsets[-1])
    return torch.randint(rows, (count,)).int().to(device), offsets.to(device), torch.rand(count).to(device)


def remapping():
    return torch.where(torch.arange(2 * ROWS) % 2 == 0, torch.arange(2 * ROWS) // 2, -1).int()


def stored(module):
    views = [module.split_embedding_weights_with_scale_bias(mode) for mode in (0, 1, 2)]
    return [[[part if part is None else part.clone() for part in own] for own in mode] for mode in views]


def lookups(device):
    found, dims = {}, [8, 16, 24, 32, 128, 64]
    for pooling, output in [("SUM", "FP32"), ("MEAN", "FP16"), ("SUM", "BF16")]:
        options = {"pooling_mode": PoolingMode[pooling], "output_dtype": SparseType[output]}
        module, _ = build(device, TYPES, dims, feature_table_map=[0, 1, 2, 3, 3, 4, 5], **options)
        indices, offsets, weights = batch(device, 7)
        found[f"{pooling} {output}"] = module(indices, offsets), module(indices, offsets, weights)
    for kind in TYPES:
        module, _ = build(device, [kind] * 2, [16, 16], pooling_mode=PoolingMode.NONE, output_dtype=SparseType.FP32)
        found[f"unpooled {kind}"] = module(*batch(device, 2)[:2])
    for use_array in (True, False):
        pruning = {"index_remapping": [remapping()] * 2, "use_array_for_index_remapping": use_array}
        module, _ = build(device, TYPES[3:5], [16, 32], output_dtype=SparseType.FP32, **pruning)
        found[f"pruned {use_array}"] = module(*batch(device, 2, 2 * ROWS))
    for kind, ratio in [(SparseType.INT8, None), (SparseType.INT4, 0.5)]:
        compute = training.ComputeDevice[device.upper()]
        trained = training.SplitTableBatchedEmbeddingBagsCodegen([(ROWS, 16, location(device), compute)] * 2)
        torch.manual_seed(3)
        for table in trained.split_embedding_weights():
            table.copy_(torch.randn(table.shape))
        found[f"converted {kind}"] = SplitEmbInferenceConverter(kind, ratio).convert_model(
            torch.nn.Sequential(trained)
        )[0](*batch(device, 2))
    return found


def layouts(device):
    found = {}
    for alignment in (None, 16):
        module, _ = build(device, TYPES, [8, 16, 24, 32, 128, 64], row_alignment=alignment)
        size = module.split_embedding_weights(False)[3][0].shape[1]
        module.embedding_inplace_update([3], [[4, 1]], [torch.arange(2 * size).view(2, size).byte().to(device)])
        found[alignment] = stored(module), module.weights_physical_offsets, dict(module.state_dict())
    for use_array in (True, False):
        pruning = {"index_remapping": [remapping()] * 2, "use_array_for_index_remapping": use_array}
        found[f"pruned {use_array}"] = dict(build(device, TYPES[3:5], [16, 32], **pruning)[0].state_dict())
    return found


def codes(device):
    """Outputs of 8 bits. FBGEMM pools into them only on a GPU."""
    modes = [PoolingMode.NONE] + [PoolingMode.SUM] * (device == "cuda")
    modules = [
        build(device, [SparseType.INT8] * 2, [16, 16], pooling_mode=m, output_dtype=SparseType.INT8) for m in modes
    ]
    return [module(*batch(device, 2)[:2]) for module, _ in modules]


def bytes_of(quantized):
    return torch.empty(0, dtype=torch.uint8, device=quantized.device).set_(quantized.untyped_storage())


def loose():
    """Arguments that have a meaning, though not the usual shapes and types."""
    options = {"output_dtype": SparseType.FP32, "row_alignment": 16, "pruning_hash_load_factor": 2.0}
    module, _ = build("cpu", TYPES[3:5], [8, 16], index_remapping=[remapping().float()] * 2, **options)
    header = torch.tensor([0.5, -1], dtype=torch.half).view(torch.uint8)
    module.assign_embedding_weights([(torch.arange(8), header), (torch.arange(30.0).view(30, 1), header[None])])
    unpadded = torch.cat([header, torch.full([8], 9, dtype=torch.uint8)])
    module.embedding_inplace_update([0], [[2]], [unpadded[None]])
    indices, offsets, weights = batch("cpu", 2)
    found = [stored(module), module(indices, offsets, weights[:0])]
    module.reset_weights_placements_and_offsets(torch.device("cpu"), int(EmbeddingLocation.HOST))
    found += [module.row_alignment, module.weights_offsets, module.max_int4_D]
    nibbles, _ = build("cpu", TYPES[4:5] * 2, [16, 16], pooling_mode=PoolingMode.NONE, output_dtype=SparseType.INT4)
    output = nibbles(indices, offsets)
    return [*found, list(output.shape), bytes_of(output)]


def signatures():
    names = "forward split_embedding_weights split_embedding_weights_with_scale_bias assign_embedding_weights "
    names += "set_index_remappings embedding_inplace_update embedding_inplace_update_internal move_to_device_with_cache"
    functions = [
        Module,
        SplitEmbInferenceConverter,
        inference.rounded_row_size_in_bytes,
        inference.nbit_construct_split_state,
    ]
    functions += [utils.quantize_embs, utils.dequantize_embs, utils.fake_quantize_embs]
    functions += [getattr(Module, name) for name in names.split()]
    return [[(p.name, repr(p.default)) for p in inspect.signature(own).parameters.values()] for own in functions]


def everything(device):
    """FBGEMM's lookups are taken from the CPU, since on a GPU it gets FP32 output from INT2 tables wrong."""
    found = {"lookups on the cpu": lookups("cpu"), "layouts": layouts(device), "codes": codes(device)}
    return found | {"signatures": signatures()}


if __name__ == "__main__":
    function, arguments = torch.load(sys.argv[1])
    torch.save(globals()[function](*arguments), sys.argv[1])
