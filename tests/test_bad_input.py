import pytest
import torch
from fbgemm_gpu import faults
from tables import batch, dense, split, state, step, tbe
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"enable_raw_embedding_streaming": True}, NotImplementedError, "`enable_raw_embedding_streaming`.*True"),
        ({"optimizer_state_dtypes": {"sum": tbe.SparseType.BF16}}, ValueError, "`optimizer_state_dtypes`.*sum"),
        ({"optimizer": "ADAM", "optimizer_state_dtypes": {"momentum2": tbe.SparseType.FP16}}, ValueError, "f16"),
        ({"ensemble_mode": tbe.EnsembleModeDefinition()}, ValueError, "`ensemble_mode`.*EXACT_SGD"),
        ({"dtype": "NFP8", "optimizer": "NONE", "shapes": [(4, 4)]}, ValueError, "`weights_precision` NFP8"),
        ({"optimizer": "SHAMPOO"}, NotImplementedError, "SHAMPOO"),
        ({"dtype": "INT4"}, NotImplementedError, "`weights_precision`.*INT4"),
        ({"max_norm": 1.0}, ValueError, "`max_norm`"),
        ({"weight_decay_mode": tbe.WeightDecayMode.COUNTER}, ValueError, "`counter_based_regularization`"),
        ({"eps": -1.0}, ValueError, "`eps`.*-1"),
        ({"feature_table_map": [0, 3]}, ValueError, r"`features\[1\]`.*3"),
        ({"shapes": [(-1, 4)]}, ValueError, "`embedding_specs`.*-1"),
        ({"shapes": [(4, 0)]}, ValueError, r"`tables\[0\].dim`"),
        ({"pooling": "NONE"}, ValueError, "one embedding dim"),
        ({"gradient_accumulation_steps": 0}, ValueError, "`gradient_accumulation_steps`"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        split("cpu", **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda b: {"indices": b["indices"].float()},
            RuntimeError,
            "tbe_forward: `indices` must be of type i32 or i64, but is f32",
        ),
        (lambda b: {"indices": b["indices"].bool()}, RuntimeError, "`indices`"),
        (lambda b: {"indices": b["indices"][None]}, RuntimeError, "`indices` must be one-dimensional"),
        (lambda b: {"indices": None}, RuntimeError, "`indices`"),
        (lambda b: {"offsets": b["offsets"][1:]}, RuntimeError, "`offsets`.*3 features.*36 long"),
        (lambda b: {"per_sample_weights": b["offsets"].float()}, RuntimeError, r"`per_sample_weights`.*\[37\]"),
        (lambda b: {"batch_size_per_feature_per_rank": [[12], [25], [-1]]}, RuntimeError, "per_rank`.*-1"),
        (lambda b: {"batch_size_per_feature_per_rank": [[12], [12, 12]]}, ValueError, r"lengths \[1, 2\]"),
        (lambda b: {"vbe_output": b["offsets"]}, ValueError, "`vbe_output`"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(device, change, error, message):
    module = split(device)
    arguments, before = batch(module, 0), state(module)
    with pytest.raises(error, match=message):
        module(**{**arguments, **change(arguments)})
    assert_close(state(module), before)


def test_tensors_on_two_devices_are_refused(gpu):
    for module, other in [(split(gpu), "cpu"), (split("cpu"), gpu)]:
        arguments = batch(module, 0)
        with pytest.raises(RuntimeError, match="`indices` must be on"):
            module(arguments["indices"].to(other), arguments["offsets"])


def test_freed_or_overlapping_storage_is_refused(device):
    module = split(device)
    output = module(**batch(module, 0))
    with pytest.raises(RuntimeError, match="`grad_output` overlaps `weights` in memory"):
        output.backward(module.split_embedding_weights()[2].view(-1)[:384].view(12, 32))
    arguments = batch(module, 0)
    storage = module.split_embedding_weights()[0].untyped_storage()
    for size in (16, 0):
        storage.resize_(size)
        with pytest.raises(RuntimeError, match="`weights` must be"):
            module(**arguments)


def test_pending_lookups_that_are_not_sorted_are_refused():
    """Two threads would update one row."""
    module = split("cpu", gradient_accumulation_steps=2)
    arguments = batch(module, 0)
    module(**arguments).sum().backward()
    lookups = len(arguments["indices"])
    keys = module.state_dict()["accumulated_rows_0"][-2 * lookups : -lookups]
    keys.copy_(keys.flip(0))
    with pytest.raises(RuntimeError, match="`saved`.*not sorted"):
        module.apply_accumulated_gradients()


def test_bad_indices_mean_row_zero_and_minus_one_means_none(device, capfd):
    module = split(device, [(6, 4)])
    indices, offsets = torch.tensor([6, -9, -1], device=device), torch.tensor([0, 1, 2, 3], device=device)
    table = module.split_embedding_weights()[0]
    expected = table.clone()
    output = module(indices, offsets)
    assert_close(output, torch.stack([expected[0], expected[0], torch.zeros_like(expected[0])]))
    output.sum().backward()
    faults.check(device)
    expected[0] -= 0.2
    assert_close(table, expected)
    assert module.bounds_check_warning.item() == 2 and indices.tolist() == [6, -9, -1]
    assert "warning: tbe_forward: `indices[" in capfd.readouterr().err


def test_fatal_mode_raises_and_training_goes_on(device, strict):
    for module in (split(device, bounds_check_mode=tbe.BoundsCheckMode.FATAL), dense(device)):
        arguments = batch(module, 0)
        arguments["indices"][1] = 30
        with pytest.raises(
            RuntimeError, match=r"`indices\[1\]` must be -1 or one of the 30 rows of feature 0, but is 30"
        ):
            module(**arguments)
        step(module, 0)


def test_unusual_batches(device):
    module = split(device, [(5, 4), (5, 4100)])
    before = state(module)
    assert step(module, 0, samples=0)[0].shape == (0, 4104)
    assert_close(state(module), before)
    indices, offsets = batch(module, 0).values()
    assert_close(module(indices.int().repeat_interleave(2)[::2], offsets), module(indices, offsets))


def test_bounds_check_follows_strides_and_variable_batches(device, strict):
    def tensor(*values):
        return torch.tensor(values, device=device)

    backing, offsets, warning = tensor(1, 77, 9, 77, 4, 77), tensor(0, 1, 2, 5), tensor(0)
    check = torch.ops.fbgemm.bounds_check_indices
    with pytest.raises(RuntimeError, match="bounds_check_indices"):
        check(tensor(6, 3), backing[::2], offsets, 0, warning, B_offsets=tensor(0, 2, 3).int())
    check(tensor(6, 3), backing[::2], offsets, 1, warning, B_offsets=tensor(0, 2, 3).int())
    assert (backing.tolist(), offsets.tolist(), warning.item()) == ([1, 77, 0, 77, 0, 77], [0, 1, 2, 3], 3)
    with pytest.raises(RuntimeError, match="`offsets` overlaps `indices` in memory"):
        check(tensor(6), offsets, offsets, 1, warning)
