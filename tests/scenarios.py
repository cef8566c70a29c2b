"""What both implementations run. As a program, this runs one function on whichever `fbgemm_gpu` is importable."""

import sys

import fbgemm_gpu
import torch
from tables import batch, dense, split, state, step, tbe

ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD"}
# FBGEMM's CPU build drops weight decay for pooled FP32 tables, so decay is compared without pooling.
UNPOOLED = {"pooling": "NONE", "shapes": [(30, 8), (4, 8)]}


def counter(decay, half_life, rate_mode="EQUAL"):
    definition = tbe.CounterBasedRegularizationDefinition(
        counter_weight_decay_mode=tbe.CounterWeightDecayMode[decay],
        counter_halflife=half_life,
        adjustment_iter=1,
        adjustment_ub=0.5,
        learning_rate_mode=tbe.LearningRateMode[rate_mode],
        tail_id_threshold=tbe.TailIdThreshold(1.2),
    )
    return {
        **ROWWISE,
        "weight_decay": 0.2,
        "weight_decay_mode": tbe.WeightDecayMode.COUNTER,
        "counter_based_regularization": definition,
    }


# The module's options, and the batch's.
ON_BOTH = {
    "sgd": ({}, {}),
    "sgd-weighted": ({}, {"weighted": True}),
    "rowwise-mean": ({**ROWWISE, "pooling": "MEAN"}, {}),
    "rowwise-shared": ({**ROWWISE, "feature_table_map": [0, 0, 1, 2]}, {}),
    "rowwise-variable": (ROWWISE, {"sizes": [[3, 5], [1, 2], [4, 4]]}),
    "rowwise-l2": ({**ROWWISE, **UNPOOLED, "weight_decay": 0.2, "weight_decay_mode": tbe.WeightDecayMode.L2}, {}),
    "rowwise-decoupled": (
        {**ROWWISE, **UNPOOLED, "weight_decay": 0.2, "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE},
        {},
    ),
    "rowwise-clipped": ({**ROWWISE, "gradient_clipping": True, "max_gradient": 0.3}, {}),
    "rowwise-fp16": ({**ROWWISE, "dtype": "FP16", "stochastic_rounding": False}, {}),
    "average": (
        {"optimizer": "EMAINPLACE_ROWWISE_ADAGRAD", "emainplace_mode": tbe.EmainplaceModeDefinition(2, 3, 0.4)},
        {},
    ),
}
TRAINING = {
    "cpu": {**ON_BOTH, "adagrad": ({"optimizer": "EXACT_ADAGRAD"}, {}), "counter": (counter("DECOUPLE", 3), {})},
    "cuda": {
        **ON_BOTH,
        "adam": ({"optimizer": "ADAM", "weight_decay": 0.1}, {}),
        "adam-by-row": ({"optimizer": "ADAM", "extra_optimizer_config": tbe.UserEnabledConfigDefinition(True)}, {}),
        "max-norm": ({**ROWWISE, "max_norm": 1.5}, {}),
    },
}


def train(device, starts=None):
    """Three steps of each scenario, from a checkpoint if there is one: the steps' results, and the next checkpoint."""
    results = {}
    for name, (options, batch_options) in TRAINING[device].items():
        module = split(device, **options)
        if starts:
            module.load_state_dict(starts[name])
        if starts and name == "counter" and not hasattr(fbgemm_gpu, "fbgemm_rs_version"):
            # FBGEMM's checkpoints lack this step. We find it from the rows, and FBGEMM must be told.
            module.set_optimizer_step(3)
        outputs = [value.cpu() for seed in range(3) for value in step(module, seed, **batch_options)]
        results[name] = (outputs, state(module))
    return results


def train_dense():
    results = []
    for pooling, weighted in [("SUM", True), ("MEAN", False)]:
        module = dense("cpu", pooling=pooling)
        results.append((step(module, 0, weighted=weighted), module.weights.grad, state(module)))
    return results


def layouts():
    """The checkpoints' and optimizer states' keys, types and shapes, for tables on a GPU."""
    options = [
        {"optimizer": name}
        for name in ["LAMB", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB", "ADAM", "LARS_SGD", "NONE"]
    ]
    options += [counter("ADAGRADW", -1), {"dtype": "FP16"}]
    narrow = {"momentum1": tbe.SparseType.BF16, "momentum2": tbe.SparseType.BF16}
    options += [
        {"optimizer": name, "optimizer_state_dtypes": narrow}
        for name in ["PARTIAL_ROWWISE_ADAM", "ENSEMBLE_ROWWISE_ADAGRAD"]
    ]
    options += [
        {**ROWWISE, "weight_decay_mode": tbe.WeightDecayMode.COWCLIP, "cowclip_regularization": tbe.CowClipDefinition()}
    ]
    options += [
        {
            **ROWWISE,
            "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE_GLOBAL,
            "global_weight_decay": tbe.GlobalWeightDecayDefinition(),
        }
    ]

    def described(tensors):
        return [(name, str(value.dtype), list(value.shape)) for name, value in tensors.items()]

    results = []
    for option in options:
        option = dict(option)
        kind, dtype = option.pop("optimizer", "EXACT_SGD"), tbe.SparseType[option.pop("dtype", "FP32")]
        specs = [(rows, 4, tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA) for rows in (5, 7)]
        module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            specs,
            [1, 0, 1],
            optimizer=tbe.OptimType[kind],
            weights_precision=dtype,
            device=torch.device("meta"),
            **option,
        )
        states = [] if kind in ("LARS_SGD", "NONE") else module.get_optimizer_state()
        results.append((described(module.state_dict()), [described(of_table) for of_table in states]))
    return results


def repairs():
    results = []
    for dtype, mode in [(torch.int32, tbe.BoundsCheckMode.WARNING), (torch.int64, tbe.BoundsCheckMode.IGNORE)]:
        indices, offsets = torch.tensor([1, 9, -1, -4, 2], dtype=dtype), torch.tensor([0, 2, 1, 4, 4], dtype=dtype)
        torch.ops.fbgemm.bounds_check_indices(
            torch.tensor([6, 2]), indices, offsets, mode, torch.zeros(1, dtype=torch.int64)
        )
        results += [indices, offsets]
    module = split("cpu")
    arguments = batch(module, 0)
    arguments["indices"][[0, 5]] = torch.tensor([30, -9])
    arguments["offsets"][7] = 1
    return [*results, module(**arguments).detach()]


def interface():
    types = [(t.as_int(), str(t.as_dtype()), t.bit_rate(), t.align_size(), t.is_float()) for t in tbe.SparseType]
    return types, str(torch.ops.fbgemm.bounds_check_indices.default._schema)


if __name__ == "__main__":
    function, arguments = torch.load(sys.argv[1])
    torch.save(globals()[function](*arguments), sys.argv[1])
