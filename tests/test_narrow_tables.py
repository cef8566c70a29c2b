"""Tables of 8 bits, state of BF16, and the optimizers that work on all rows. The Rust tests have their references."""

import copy
import io

import pytest
import scenarios
import torch
from fbgemm_gpu.serving import load_tables, read_tables, save_tables
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import batch, noise, split, state, step, tbe
from torch.testing import assert_close

SHAPES = [(30, 8), (4, 16), (100, 6)]
MIXED = ["MANAGED_CACHING", "DEVICE", "MANAGED"]
BF16_STATE = {"momentum1": tbe.SparseType.BF16, "momentum2": tbe.SparseType.BF16}
NARROW_ADAM = {"optimizer": "PARTIAL_ROWWISE_ADAM", "optimizer_state_dtypes": BF16_STATE}
AVERAGE = {"optimizer": "EMAINPLACE_ROWWISE_ADAGRAD", "emainplace_mode": tbe.EmainplaceModeDefinition(2, 0, 0.4)}
ENSEMBLE = {"optimizer": "ENSEMBLE_ROWWISE_ADAGRAD", "ensemble_mode": tbe.EnsembleModeDefinition(2, 3, 2, 0.4)}
RMSPROP = {"optimizer": "ROWWISE_RMSPROP_AR", "ar_alpha": 1.5, "ema_beta": 0.75, "min_shrinkage": 0.6}


def values_of(table):
    if table.dtype != torch.uint8:
        return table.float()
    scale, bias = table[:, -8:].clone(memory_format=torch.contiguous_format).view(torch.float32).split(1, dim=1)
    return table[:, :-8] * scale + bias


def contents(module):
    tables = [values_of(table.clone()) for table in module.split_embedding_weights()]
    return tables, [[own.clone() for own in states] for states in module.split_optimizer_states()]


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "element", "padding"), [("NFP8", torch.float8_e4m3fn, 0), ("INT8", torch.uint8, 8)])
def test_a_step_is_that_of_fp32_rounded(device, dtype, element, padding):
    narrow, wide = (split(device, SHAPES, "EXACT_ROWWISE_ADAGRAD", dtype=own) for own in (dtype, "FP32"))
    narrow.init_embedding_weights_uniform(-2.0, 3.0)
    tables = narrow.split_embedding_weights()
    assert [(table.dtype, table.shape) for table in tables] == [(element, (n, dim + padding)) for n, dim in SHAPES]
    assert -2.01 <= values_of(tables[2]).min() < -1.7 and 2.7 < values_of(tables[2]).max() <= 3.01
    for table, twin in zip(tables, wide.split_embedding_weights(), strict=True):
        twin.copy_(values_of(table))
    assert_close(step(narrow, 0, weighted=True), step(wide, 0, weighted=True), rtol=1e-5, atol=2e-5)
    for table, twin in zip(tables, wide.split_embedding_weights(), strict=True):
        spacing = (twin.amax(1, True) - twin.amin(1, True)) / 255 if padding else (twin.abs() / 8).clamp(min=2**-9)
        assert ((values_of(table) - twin).abs() <= spacing + 1e-5).all()

    arguments = batch(narrow, 1)
    served = SplitEmbInferenceConverter(tbe.SparseType.FP32, None).convert_model(narrow)
    # The output is FP16.
    found = served(arguments["indices"].int(), arguments["offsets"].int()).float()
    assert_close(found, narrow(**arguments).detach(), rtol=2**-10, atol=1e-5)

    narrow.reset_embedding_weight_momentum(*(torch.tensor(own) for own in ([3], [0, 1], [2], [0])))
    assert not values_of(tables[2])[3].any() and values_of(tables[2])[4].any()


@pytest.mark.parametrize(
    "options", [{"dtype": "NFP8", **RMSPROP}, {"dtype": "INT8", **ENSEMBLE}, NARROW_ADAM], ids=["fp8", "int8", "state"]
)
def test_training_resumes_bit_for_bit(device, options):
    first = split(device, SHAPES, **options)
    for seed in range(3):
        step(first, seed)
    file = io.BytesIO()
    torch.save((first, first.state_dict()), file)
    file.seek(0)
    unpickled, checkpoint = torch.load(file, weights_only=False)
    torch.manual_seed(1)
    loaded = split(device, SHAPES, **options)
    loaded.load_state_dict(checkpoint)
    modules = [first, loaded, unpickled, copy.deepcopy(first)]
    for module in modules:
        for seed in range(3, 6):
            step(module, seed)
        same(contents(module), contents(first))


@pytest.mark.parametrize("dtype", ["NFP8", "INT8"])
def test_stored_tables_train_alike_and_export_their_values(tmp_path, dtype):
    plain = split("cpu", SHAPES, dtype=dtype, **NARROW_ADAM)
    options = {"weights_precision": tbe.SparseType[dtype], "optimizer": tbe.OptimType.PARTIAL_ROWWISE_ADAM}
    options.update(optimizer_state_dtypes=BF16_STATE, learning_rate=0.1, eps=0.05)
    stored = SSDTableBatchedEmbeddingBags(SHAPES, None, 1, str(tmp_path), **options)
    for view, table in zip(stored.split_embedding_weights()[0], plain.split_embedding_weights(), strict=True):
        view.copy_(table)
    for seed in range(3):
        output, expected = (module(**batch(plain, seed)) for module in (stored, plain))
        same(output, expected)
        torch.autograd.backward([output, expected], [output.detach()] * 2)
    stored.flush()
    tables, states = contents(plain)
    same([values_of(view.clone()) for view in stored.split_embedding_weights()[0]], tables)
    same([[view.clone() for view in own] for own in stored.split_optimizer_states()], states)
    assert_close([own.rows for own in stored.get_changes().tables], tables)


def test_int8_rows_are_not_taken_for_floats():
    int8, floats = (split("cpu", SHAPES, dtype=dtype) for dtype in ("INT8", "FP32"))
    for module, other in [(int8, floats), (floats, int8)]:
        with pytest.raises(RuntimeError, match="INT8 rows have a layout of their own"):
            module.load_state_dict(other.state_dict())


def test_state_has_the_types_that_were_asked_for():
    def dtypes(**options):
        return {name: own.dtype for name, own in split("cpu", **options).get_optimizer_state()[0].items()}

    assert dtypes(**NARROW_ADAM) == {"exp_avg": torch.bfloat16, "exp_avg_sq": torch.bfloat16}
    assert dtypes(**ENSEMBLE, optimizer_state_dtypes=BF16_STATE) == {"sum": torch.float32, "sparse_ema": torch.bfloat16}
    assert dtypes(**RMSPROP) == {"sum": torch.float32, "prev_iter": torch.float32, "iter": torch.int64}


def test_rmsprop_follows_its_formula(device):
    module = split(device, [(3, 4)], **RMSPROP)
    rows = module.split_embedding_weights()[0].cpu().double()
    squares, last = [0.0] * 3, [0] * 3
    for number, row in enumerate([0, 0, 1, 1, 1, 0, 2, 1], 1):
        gradient = noise((1, 4), number)
        module(torch.tensor([row], device=device), torch.tensor([0, 1], device=device)).backward(gradient.to(device))
        squares[row] = 0.75 * squares[row] + 0.25 * gradient.square().mean().item()
        shrinkage = max(0.6, 1 - 0.1 * 1.5 * (number - last[row] if last[row] else 1))
        rows[row] = shrinkage * rows[row] - 0.1 * gradient[0] / (squares[row] ** 0.5 + 0.05)
        last[row] = number
    assert_close(module.split_embedding_weights()[0].cpu(), rows.float())


def test_grad_sum_decay_changes_nothing_and_says_so():
    options = scenarios.counter("DECOUPLE", 3)
    plain = split("cpu", **options)
    definition = {**vars(options["counter_based_regularization"]), "grad_sum_decay": tbe.GradSumDecay.CTR_DECAY}
    options["counter_based_regularization"] = tbe.CounterBasedRegularizationDefinition(**definition)
    with pytest.warns(UserWarning, match="`grad_sum_decay` has no effect"):
        decayed = split("cpu", **options)
    for seed in range(3):
        same(step(decayed, seed), step(plain, seed))


def test_averages_can_be_called_for(device):
    moving, ensemble = (split(device, [(5, 4)], **options) for options in (AVERAGE, ENSEMBLE))
    for module in (moving, ensemble):
        step(module, 0)
    (table,) = moving.split_embedding_weights()
    before = table.clone()
    moving.ema_inplace({"step_ema": 2, "step_start": 0, "step_ema_coef": 0.25})
    same(table, before)
    moving.ema_inplace({"step_ema": 1, "step_start": 0, "step_ema_coef": 0.25})
    assert_close(table, torch.cat([before[:, :2], before[:, 2:].lerp(before[:, :2], 0.25)], dim=1))

    (table,) = ensemble.split_embedding_weights()
    before = table.clone()
    ensemble.ensemble_and_swap(
        {"step_ema": 1, "step_swap": 1, "step_start": 0, "step_ema_coef": 0.25, "step_mode": 2.0}
    )
    assert_close([table, ensemble.split_optimizer_states()[0][1]], [0.75 * before] * 2)


@pytest.mark.parametrize(
    "options", [{"dtype": "INT8", **AVERAGE}, {"dtype": "INT8", **ENSEMBLE}], ids=["moving", "ensemble"]
)
def test_tables_in_host_memory_are_averaged_alike(any_gpu, options):
    cached, plain = (split(any_gpu, SHAPES, locations=own, cache_sets=1, **options) for own in (MIXED, None))
    for seed in range(4):
        cached.prefetch(**batch(plain, seed))
        output, expected = (module(**batch(plain, seed)) for module in (cached, plain))
        same(output, expected)
        torch.autograd.backward([output, expected], [output.detach()] * 2)
    same(contents(cached), contents(plain))


def test_tables_in_host_memory_get_a_sparse_gradient(any_gpu):
    shapes = [(30, 8), (4, 8), (100, 8)]
    in_host, plain = (split(any_gpu, shapes, "NONE", locations=own) for own in (MIXED, None))
    assert in_host.weights_uvm.requires_grad and not in_host.weights_dev.numel()
    for module in (in_host, plain):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for seed in range(2):
            optimizer.zero_grad()
            step(module, seed)
            optimizer.step()
    same(in_host.split_embedding_weights(), plain.split_embedding_weights())
    for target, source in [(in_host, plain), (plain, copy.deepcopy(in_host))]:
        target.init_embedding_weights_uniform(0, 0)
        target.load_state_dict(state(source))
        same(target.split_embedding_weights(), source.split_embedding_weights())
        assert target.split_embedding_weights()[2].any()


def test_a_captured_graph_averages_cached_tables(gpu):
    cached, plain = (split(gpu, SHAPES, locations=own, cache_sets=1, **ENSEMBLE) for own in (MIXED, None))
    arguments = batch(plain, 0)
    gradient = noise((12, 30), 0).to(gpu)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        cached(**arguments).backward(gradient)
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cached(**arguments).backward(gradient)
    for _ in range(6):
        graph.replay()
    for _ in range(7):
        plain(**arguments).backward(gradient)
    same(contents(cached), contents(plain))


@pytest.mark.parametrize("dtype", ["NFP8", "INT8"])
def test_tables_of_8_bits_are_saved_for_serving_as_their_values(device, dtype, tmp_path):
    first, second = (split(device, SHAPES, dtype=dtype, table_names=["a", "b", "c"]) for _ in range(2))
    step(first, 0)
    save_tables(first, tmp_path / "saved")
    values, _ = contents(first)
    assert_close(list(read_tables(tmp_path / "saved").values()), values, check_device=False)
    load_tables(second, tmp_path / "saved")
    assert_close(contents(second)[0], values)
