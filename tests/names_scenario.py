"""What ours and FBGEMM 1.9.0 both run: helpers whose results are not random, and a description of public names."""

import enum
import inspect
import os
import pkgutil
import sys

import fbgemm_gpu
import torch


def run():
    from fbgemm_gpu import sparse_ops
    from fbgemm_gpu import split_embedding_configs as configs
    from fbgemm_gpu import split_table_batched_embeddings_ops_training_common as vbe
    from fbgemm_gpu.config import FeatureGateName
    from fbgemm_gpu.quantize_comm import QuantizedCommCodec
    from fbgemm_gpu.tbe import bench, config
    from fbgemm_gpu.tbe.utils import offsets
    from fbgemm_gpu.utils import updated_env, writeback_util

    SparseType = configs.SparseType
    results = {}
    for optimizer in configs.EmbOptimType:
        for types in ({}, {"momentum1": SparseType.BF16, "momentum2": SparseType.BF16}):
            splits = optimizer.ssd_state_splits([(5, 6), (3, 1)], types, bool(types))
            results[f"{optimizer.name} {list(types)}"] = [
                optimizer.state_names(),
                optimizer.state_size_table(7),
                optimizer.state_size_nbytes(7, types),
                optimizer.byte_offsets_along_row(7, SparseType.FP16, types),
                [[(each.shape, each.dtype) for each in own] for own in optimizer.empty_states([5, 3], [6, 1], types)],
                [(tuple(layout), name, dtype) for layout, name, dtype in splits],
            ]
    results["sizes"] = [
        configs.pad4(5),
        configs.pad16(17),
        sorted((k.name, v) for k, v in configs.ELEMENT_SIZE.items()),
    ]
    results["constants"] = [getattr(config, name) for name in sorted(dir(config)) if name.isupper()]
    results["enums"] = [[(m.name, m.value) for m in kind] for kind in (FeatureGateName, config.EmbeddingSpecInfo)]
    choose = config.EmbeddingLocation.from_device_and_clf
    results["locations"] = [choose(torch.device(on), share) for on in ("cpu", "cuda") for share in (0, 0.3, 1)]
    results["mask"] = sparse_ops.get_source_mask(torch.tensor([2, 0, 3]), torch.tensor([1, 2, 0]))
    results["ranges"] = sparse_ops.repeat_arange(torch.tensor([2, 0, 3]))
    results["offsets"] = offsets.get_offsets_from_dense(torch.arange(6).view(3, 2))

    for sizes in (None, [[2, 0, 3], [1, 4, 4]]):
        arguments = (torch.arange(15), sizes, config.PoolingMode.SUM, torch.tensor([8, 4]), torch.device("cpu"))
        results[f"metadata {sizes}"] = vbe.generate_vbe_metadata(*arguments)._asdict()

    for is_on in "01":
        with updated_env({"TORCHREC_ENABLE_FP8_ROWWISE_PADDING": is_on}):
            codec = QuantizedCommCodec(SparseType.FP8, row_dim=16)
            context = codec.create_context()
            padded = codec.padded_size(torch.empty(2, 40), [8, 40, 32], 1, context)
            results[f"padding {is_on}"] = [padded, context.padded_dim_sum_per_rank]

    indices = torch.tensor([4, 2, 4, 4, 2, 2, 9, 2])
    gradient = (torch.arange(1.0, 17).view(8, 2),)
    for flags in ((False, False), (True, False), (False, True)):
        results[f"writeback {flags}"] = [
            writeback_util.compute_writeback_indices_dispatch(indices, torch.arange(9), [0, 1], *flags),
            writeback_util.writeback_gradient(gradient, indices, torch.arange(9), [0, 1], *flags),
        ]

    law = bench.IndicesParams(torch.tensor([0.25]), 1.0, 2.0, torch.int32, torch.int64)
    parts = (bench.BatchParams(4, 2, vbe_num_ranks=3), law, bench.PoolingParams(3, Ls=[1.5, 4]))
    results["configuration"] = bench.TBEDataConfig(2, 9, 4, False, True, *parts, indices_params_list=[law, law]).dict()
    sizes, output, starts = bench.generate_merged_output_and_offsets([4, 8], [5, 7], torch.uint8, "meta", 3)
    results["shared output"] = [sizes, output.shape, starts.shape]
    results["its offsets"] = bench.generate_merged_output_and_offsets([4, 8], [5, 7], torch.uint8, "cpu", 3)[2]
    return {name: repr(plain(result)) for name, result in results.items()}


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def default(value):
    """Records compare by their own signatures, and an empty collection means what None does."""
    if hasattr(value, "_fields"):
        return type(value).__name__
    return "None" if isinstance(value, list | dict) and not value else repr(value)


def describe(paths):
    """An enum's members or a callable's parameters, for each of these names that exists."""
    found = {}
    for path in paths:
        try:
            thing = pkgutil.resolve_name(path)
        except (ModuleNotFoundError, AttributeError):
            continue
        if isinstance(thing, enum.EnumMeta):
            # Sentences of help are each package's own.
            found[path] = [(member.name, "HelperText" in path or member.value) for member in thing]
        elif inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing):
            parameters = inspect.signature(thing).parameters.values()
            found[path] = [(str(each).split(":")[0].split("=")[0], default(each.default)) for each in parameters]
    return found


def run_and_describe(paths):
    return run(), describe(paths)


if __name__ == "__main__":
    # The libraries of 1.9.0 need a later torch, so its Python runs on those of 1.6.0, which are loaded by now.
    for name in [name for name in sys.modules if name.startswith("fbgemm_gpu.") and "sparse_ops" not in name]:
        del sys.modules[name]
        vars(fbgemm_gpu).pop(name.removeprefix("fbgemm_gpu."), None)
    fbgemm_gpu.__path__[:] = [os.path.join(os.environ["FBGEMM_RS_PEER_NAMES"], "fbgemm_gpu")]
    function, arguments = torch.load(sys.argv[1])
    torch.save(globals()[function](*arguments), sys.argv[1])
