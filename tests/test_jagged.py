"""The jagged operators on wrong, unusual and huge input."""

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from torch.testing import assert_close

ops = torch.ops.fbgemm


@pytest.fixture
def tensor(device):
    return lambda values, **options: torch.tensor(values, device=device, **options)


def test_wrong_input_is_named(device, tensor, strict):
    rows, padded, offsets = torch.ones(4, 2, device=device), torch.ones(3, 3, 2, device=device), tensor([0, 1, 1, 4])
    calls = {
        r"jagged_to_padded_dense: `offsets\[2\]` must be at most 4, but is 6": (rows, [tensor([0, 2, 6])], [3]),
        "jagged_to_padded_dense: `offsets` must be of type i32 or i64, but is f32": (rows, [offsets.float()], [3]),
        "jagged_to_padded_dense: `offsets` must have from 1 to 7 tensors, but has 0": (rows, [], []),
        "jagged_to_padded_dense: `offsets` must be at least one element long": (rows, [offsets[:0]], [3]),
        "jagged_to_padded_dense: `max_lengths` must have one entry for each": (rows, [offsets], [3, 3]),
        "jagged_to_padded_dense: `max_lengths` must be zero or more, but is -1": (rows, [offsets], [-1]),
        "jagged_to_padded_dense: .* exceeds the address space": (rows, [offsets], [2**62]),
        "jagged_1d_to_dense: `padding_value` must be within the range of i32": (rows.int(), offsets, 3, 2**31),
        r"dense_to_jagged: `x_offsets\[2\]` must be at least 3, but is 1": (padded, [tensor([0, 3, 1, 4])]),
        "dense_to_jagged: `dense` must have 3 segments and 2 axes or more": (padded[:2], [offsets]),
        "pack_segments: the sum of `lengths` must be at most 4, but is 6": (rows, tensor([2, 4]), 4),
        "pack_segments_v2: `padding_value` must be within .* but is -inf": (rows.long(), tensor([4]), 4, True),
        "stacked_jagged_2d_to_dense: `offset_per_key`": (rows, tensor([[4]]), [0, 5], [4]),
        r"jagged_dense_elementwise_mul: `y` must be of shape \[3, 3, 2\]": (rows, [offsets], padded[..., :1]),
        "jagged_softmax: `values` must be of type f32 or f16 or bf16, but is i64": (rows.long(), offsets, 3),
        r"jagged_dense_bmm: `y` must be of shape \[3, 2, 2\]": (rows, offsets, padded, 3),
        r"jagged_jagged_bmm: `y_values` must be of shape \[4, 2\]": (rows, rows[:3], offsets, 3),
        "batched_dense_vec_jagged_2d_mul: `v` has 4 rows, but needs 3 times a number of heads": (rows, rows, offsets),
        "masked_select_jagged_1d: `mask` must be 4 elements long": (rows, tensor([4]), tensor([True])),
        "keyed_jagged_index_select_dim1: `weights` must have the 4 rows of `values`": (
            *(rows, offsets.diff(), offsets, tensor([0]), 3, rows[:1]),
        ),
    }
    for message, arguments in calls.items():
        with pytest.raises(RuntimeError, match=message):
            getattr(ops, message.split(":")[0])(*arguments)


def test_selecting_no_indices_gives_empty_results(device, tensor):
    values = torch.ones(4, 2, device=device, requires_grad=True)
    chosen, lengths = ops.jagged_index_select(values, tensor([1, 3]), tensor([], dtype=torch.int64))
    assert (chosen.shape, lengths.shape) == ((0, 2), (0,))
    assert_close(torch.autograd.grad(chosen.sum(), values)[0], torch.zeros_like(values))


def test_lengths_may_have_strides(tensor):
    packed = ops.pack_segments(tensor([1.0, 2.0, 3.0]), tensor([1, 9, 2, 9])[::2], 2)
    assert packed.tolist() == [[1, 0], [2, 3]]


def test_integer_padding_is_exact(tensor):
    assert ops.jagged_1d_to_dense(tensor([5]), tensor([0, 1]), 2, 2**63 - 1).tolist() == [[5, 2**63 - 1]]


def test_the_gradient_of_a_sum_marks_what_was_taken(device, tensor):
    dense = torch.zeros(2, 2, 1, device=device, requires_grad=True)
    ops.dense_to_jagged(dense, [tensor([0, 1, 4])])[0].sum().backward()
    assert dense.grad.flatten().tolist() == [1, 0, 1, 1]


def test_rows_that_packing_cuts_get_no_gradient(device, tensor):
    values = torch.zeros(6, device=device, requires_grad=True)
    ops.pack_segments(values, tensor([5, 1]), 2).backward(tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert values.grad.tolist() == [1, 2, 0, 0, 0, 3]


def test_samples_of_keys_are_chosen_on_any_device(tensor):
    values, weights = (tensor([1.0, 2.0, 3.0, 4.0, 5.0], requires_grad=True) for _ in range(2))
    lengths, offsets = tensor([2, 1, 0, 2], dtype=torch.int32), tensor([0, 2, 3, 3, 5])
    chosen = ops.keyed_jagged_index_select_dim1(values, lengths, offsets, tensor([1, 1]), 2, weights)
    assert [part.tolist() for part in chosen] == [[3, 3, 4, 5, 4, 5], [1, 1, 2, 2], [3, 3, 4, 5, 4, 5]]
    (chosen[0] + 2 * chosen[2]).sum().backward()
    assert (values.grad.tolist(), weights.grad.tolist()) == ([0, 0, 2, 2, 2], [0, 0, 4, 4, 4])


def test_offsets_come_back_as_they_are(device, tensor):
    offsets = tensor([0, 1, 2])
    assert ops.jagged_softmax(torch.ones(2, 1, device=device), offsets, 1)[1] is offsets
    assert ops.dense_to_jagged(torch.ones(2, 1, 1, device=device), [offsets])[1][0] is offsets


def attention(values, offsets, queries, positions):
    values = ops.jagged_dense_elementwise_add_jagged_output(values, [offsets], positions)[0]
    weights = ops.jagged_softmax(ops.jagged_dense_bmm(values, offsets, queries, 5)[0], offsets, 5)[0]
    return ops.jagged_jagged_bmm(weights, values, offsets, 5)


def test_attention_compiles_and_equals_its_padded_form(device, tensor):
    lengths, offsets = tensor([2, 5, 1]), tensor([0, 2, 7, 8])
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(8, 4), (3, 4, 2), (3, 5, 4)]]
    present = (torch.arange(5, device=device) < lengths[:, None])[..., None]
    padded = torch.zeros_like(inputs[2]).masked_scatter(present, inputs[0]) + inputs[2]
    expected = (padded @ inputs[1]).masked_fill(~present, -torch.inf).softmax(1).mT @ padded
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    found, seed = compiled(inputs[0], offsets, *inputs[1:]), torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, inputs, seed), torch.autograd.grad(expected, inputs, seed))


def test_attention_replays_in_a_graph(gpu):
    offsets = torch.tensor([0, 2, 7, 8], device=gpu)
    values, *others = (torch.randn(shape, device=gpu) for shape in [(8, 4), (3, 4, 2), (3, 5, 4)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = attention(values, offsets, *others)
    offsets[1] = 4
    graph.replay()
    assert_close(found, attention(values, offsets, *others), rtol=0, atol=0)


def test_tensors_beyond_32_bit_positions(gpu):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("this needs 20 GiB on the GPU")
    batch, length, width = 2**16 + 9, 256, 128
    values = torch.empty(batch * length, width, device=gpu, dtype=torch.half).normal_()
    offsets, last = torch.arange(batch + 1, device=gpu) * length, values[-length:].float()
    dense = values.view(batch, length, width)
    matrices = torch.randn(1, width, width, device=gpu).half().expand(batch, -1, -1)

    def ends_with(found, expected):
        assert_close(found.flatten()[-expected.numel() :].float(), expected.flatten(), rtol=2e-3, atol=2e-3)

    ends_with(ops.jagged_to_padded_dense(values, [offsets], [length]), last)
    ends_with(ops.jagged_to_padded_dense(values[:, 0], [offsets], [2**15])[:, :length], last[:, 0])
    ends_with(ops.jagged_dense_elementwise_add_jagged_output(values, [offsets], dense)[0], 2 * last)
    ends_with(ops.jagged_softmax(values, offsets, length)[0], last.softmax(0))
    ends_with(ops.jagged_dense_bmm(values, offsets, matrices, length)[0], last @ matrices[0].float())
    ends_with(ops.jagged_jagged_bmm(values, values, offsets, length), last.T @ last)
    ends_with(ops.jagged_index_select(values, offsets.diff(), torch.arange(batch, device=gpu))[0], last)
    halves, swap = torch.tensor([0, 64, 128], device=gpu), torch.tensor([1, 0], device=gpu)
    ends_with(ops.permute_pooled_embs(values, halves, swap, halves, swap), last.roll(64, 1))
    ends_with(ops.recat_embedding_grad_output_mixed_D(values, [64, 64]), last[:, 64:])
