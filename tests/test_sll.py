"""What the `sll_*` operators do beyond FBGEMM's CPU versions, with which `cases/sll.py` compares them."""

import fbgemm_gpu.sll  # noqa: F401
import torch
from cases import sll
from cases.jagged import BATCH, LENGTHS, LONGEST, ROWS, offsets, real
from torch.testing import assert_close

ops = torch.ops.fbgemm


def assert_same_gradients(found, expected, inputs):
    assert_close(found, expected)
    seed = torch.randn_like(found)
    assert_close(torch.autograd.grad(found, inputs, seed), torch.autograd.grad(expected, inputs, seed))


def on(device, *tensors):
    return [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in tensors]


def squares_of(values):
    return [part.view(length, length) for part, length in zip(values.split(sll.SQUARES), LENGTHS, strict=True)]


def test_a_value_in_front_has_gradients(device):
    a, b, bounds = on(device, real(BATCH), real(ROWS), offsets())
    expected = torch.cat([part for pair in zip(a.split(1), b.split(LENGTHS), strict=True) for part in pair])
    assert_same_gradients(ops.sll_dense_jagged_cat_jagged_out(a, b, bounds, LONGEST)[0], expected, [a, b])


def test_a_value_in_front_may_have_another_type(device):
    a, b, bounds = on(device, real(BATCH).bfloat16(), real(ROWS), offsets())
    expected = torch.cat([part for pair in zip(a.split(1), b.split(LENGTHS), strict=True) for part in pair])
    assert_same_gradients(ops.sll_dense_jagged_cat_jagged_out(a, b, bounds, LONGEST)[0], expected, [a, b])


def test_differences_have_gradients(device):
    a, *bounds = on(device, real(ROWS + BATCH), *sll.sources()[:2])
    expected = torch.cat([(part[:-1, None] - part[1:]).flatten() for part in a.split([n + 1 for n in LENGTHS])])
    assert_same_gradients(ops.sll_jagged_self_substraction_jagged_out(a, *bounds, LONGEST), expected, [a])


def test_the_shared_factor_has_a_gradient(device):
    x, y, *rest = on(device, *sll.masked(real(10, 12))[:4])
    expected = torch.cat([(square * y[: len(square), : len(square)]).flatten() for square in squares_of(x)])
    assert_same_gradients(ops.sll_jagged_dense_elementwise_mul_jagged_out(x, y, *rest, LONGEST), expected, [x, y])


def test_what_is_cut_off_has_no_gradient(device):
    x, y, *rest = on(device, *sll.times_rows(5)[:8])
    pairs = zip(squares_of(x), y.split(LENGTHS), strict=True)
    expected = [part for a, b in pairs for part in (a[:5, :5] @ b[:5], torch.zeros_like(b[5:]))]
    assert_same_gradients(ops.sll_array_jagged_bmm_jagged_out(x, y, *rest, 5, False), torch.cat(expected), [x, y])


def test_products_take_mixed_types_under_autocast(device):
    x, y, lengths, bounds, *squares = on(device, real(ROWS, 8), real(ROWS, 8), *sll.rows(), *sll.squares())
    rows = lengths, bounds

    def scores(y):
        return ops.sll_jagged_jagged_bmm_jagged_out(x.bfloat16(), y, *rows, *rows, *squares, LONGEST, False)

    def product(weights):
        return ops.sll_array_jagged_bmm_jagged_out(weights, y, *squares, *rows, *rows, LONGEST, False)

    with torch.autocast(device, torch.bfloat16):
        found = product(scores(y))
    assert_same_gradients(found, product(scores(y.bfloat16()).float()), [x, y])


def test_each_head_attends_as_a_single_one_does(device):
    """FBGEMM has no CPU version of the operator with heads."""
    q, k, v, bounds = on(device, *sll.qkv(3, ROWS, 8), offsets())
    heads = [ops.sll_jagged_flash_attention_basic(*own, bounds, LONGEST) for own in zip(q, k, v, strict=True)]
    found = ops.sll_multi_head_jagged_flash_attention(q, k, v, bounds, LONGEST)
    assert_same_gradients(found, torch.stack(heads), [q, k, v])


def test_rows_outside_all_sequences_are_zero_under_the_mask(device):
    q, k, v, bounds = on(device, *sll.qkv(ROWS + 2, 8), offsets())
    found = ops.sll_jagged_flash_attention_basic(q, k, v, bounds, LONGEST, True)
    for tensor in (found, *torch.autograd.grad(found.sum(), [q, k, v])):
        assert tensor.isfinite().all() and not tensor[ROWS:].any()
