"""What the table of calls in `cases/sparse.py` cannot say: bad input, huge input, tracing, and the Python module."""

import weakref

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu.batched_unary_embeddings_ops import BatchedUnaryEmbeddingBag
from torch.utils._pytree import tree_map_only

ops = torch.ops.fbgemm
tensor = torch.tensor
SQUARE, ORDER, FOUR = tensor([[1, 1], [1, 1]]), tensor([1, 0], dtype=torch.int32), torch.arange(4)

BAD = [
    ("segment_sum_csr", (1, tensor([0, 2, 2**28]), FOUR.float()), r"`csr_seg\[2\]` must be at most 4, .* 268435456"),
    ("segment_sum_csr", (-1, tensor([0, 2]), FOUR.float()), "`batch_size` must be .*, but is -1"),
    ("segment_sum_csr", (1, tensor([0.0, 2.0]), FOUR.float()), "`csr_seg` must be of type i32 or i64, but is f32"),
    ("permute_2D_sparse_data", (ORDER, tensor([[3, -1], [1, 1]]), FOUR), r"`lengths\[1\]` .* but is -1"),
    (
        "permute_2D_sparse_data",
        (ORDER, SQUARE * 25_000, torch.arange(100_000), None, 2),
        "`permuted_lengths_sum` must be 100000, .* but is 2",
    ),
    ("permute_2D_sparse_data", (ORDER, SQUARE, FOUR, None, -4), "`permuted_lengths_sum` .* but is -4"),
    ("permute_2D_sparse_data", (tensor([1, 2**28]), SQUARE, FOUR), r"`permute\[1\]` .* below 2, but is 268435456"),
    ("permute_2D_sparse_data", (ORDER, SQUARE, FOUR, torch.ones(1)), "`weights` must be 4 rows long"),
    ("permute_2D_sparse_data", (ORDER, FOUR, FOUR), "`lengths` must be 2-dimensional"),
    ("permute_1D_sparse_data", (ORDER, tensor([3, 3]), FOUR), "the sum of `lengths` must be at most 4, but is 6"),
    ("invert_permute", (tensor([3, 0, 1]),), r"`permute\[0\]` .* below 3, but is 3"),
    ("block_bucketize_sparse_features", (tensor([4]), FOUR, False, False, tensor([2]), 0), "`my_size` .* but is 0"),
    ("block_bucketize_sparse_features", (tensor([4]), FOUR, False, False, tensor([2]), -1), "`my_size` .* but is -1"),
    ("offsets_range", (tensor([0, 3, 1]), 4), r"`offsets\[2\]` must be at least 3, but is 1"),
    ("lengths_range", (tensor([2, 2]), [5]), "`shape` must be 4, .* but is 5"),
    ("lengths_range_out", (FOUR.int(), FOUR), "`output` must be of type i64"),
    ("group_index_select_dim0", ([SQUARE, FOUR], [ORDER]), "`indices_group` must be 2 long"),
    ("group_index_select_dim0", ([SQUARE, SQUARE], [ORDER, FOUR[:3]]), r"`indices\[2\]` .* below 2, but is 2"),
    ("batch_index_select_dim0", (FOUR, ORDER, [2], [2], [-2]), "`input_columns` .* but is -2"),
    ("permute102_baddbmm_permute102", (torch.ones(1, 2), torch.ones(1, 1, 3), torch.ones(1, 4, 2)), "`B` must be"),
]


@pytest.mark.parametrize(("name", "arguments", "message"), BAD, ids=[call[0] for call in BAD])
def test_bad_input_is_named(name, arguments, message, device, strict):
    with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
        getattr(ops, name)(*tree_map_only(torch.Tensor, lambda t: t.to(device), arguments))


def test_a_batch_without_samples_gives_empty_results(device, strict):
    none, order = FOUR[:0].to(device), ORDER.to(device)
    split = ops.block_bucketize_sparse_features(none, none, True, True, tensor([3, 3], device=device), 4, none.float())
    moved = ops.permute_2D_sparse_data_input1D(order, none, none, 0, none.float(), 0)
    assert [result.shape for result in (*split, *moved)] == [(0,)] * 8


def test_a_compiled_permutation_has_the_gradients_of_indexing(device):
    order, lengths = tensor([1, 1, 0], device=device), tensor([[1, 0], [1, 2]], device=device)
    inputs = [torch.randn(4, *rest, device=device, requires_grad=True) for rest in ((), (3,))]
    permute = torch.compile(ops.permute_2D_sparse_data, backend="aot_eager", fullgraph=True, dynamic=True)
    results = permute(order, lengths, *inputs, 7)[1:], [given[[1, 2, 3, 1, 2, 3, 0]] for given in inputs]
    seeds = [torch.randn_like(result) for result in results[1]]
    torch.testing.assert_close(*[(*result, *torch.autograd.grad(result, inputs, seeds)) for result in results])


def test_each_tensor_of_a_list_gets_its_own_gradient(device):
    twice, unused = (torch.ones(3, 2, device=device, requires_grad=True) for _ in range(2))
    inner, picks = 2 * twice, torch.tensor([1, 0, 1], device=device)
    chosen = ops.group_index_select_dim0([twice, twice.detach(), unused, inner], [picks] * 4)
    # The graph keeps no input that its gradient does not need.
    inner = weakref.ref(inner)
    assert inner() is None
    (chosen[0].sum() + chosen[1].sum() + chosen[3].sum()).backward()
    assert twice.grad[:, 0].tolist() == [3, 6, 0] and not unused.grad.any()


def test_lengths_range_out_resizes_its_output(device):
    output = torch.zeros(1, dtype=torch.int64, device=device)
    assert ops.lengths_range_out(output, tensor([2, 0, 3], device=device)) is output
    assert output.tolist() == [0, 1, 0, 1, 2]


def test_zipf_is_seeded_and_skewed():
    numbers = ops.zipf_cuda(2.0, 100_000, 1)
    assert numbers.is_cuda == torch.cuda.is_available()
    assert torch.equal(numbers, ops.zipf_cuda(2.0, 100_000, 1))
    shares = torch.bincount(numbers.clamp(max=4))[:4].cpu() / len(numbers)
    torch.testing.assert_close(shares, tensor([0, 1, 1 / 4, 1 / 9]) * 6 / torch.pi**2, rtol=0.05, atol=0)


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_script)], ids=["eager", "script"])
def test_unary_embeddings_equal_embedding_bags(scripted, device):
    module = BatchedUnaryEmbeddingBag(2, [4, 400]).to(device)
    if scripted:
        module = torch.jit.script(module)
    tables = [table.clone().requires_grad_() for table in module.split_embedding_weights()]
    assert [table.shape for table in tables] == [(4, 1), (400, 1)] * 2
    assert 0.04 < tables[3].abs().max() <= 0.05
    indices = torch.randint(4, (2, 5, 3), device=device)
    found = module(torch.arange(0, 31, 3, device=device), indices.flatten())
    bags = [torch.nn.functional.embedding_bag(indices[at % 2], table, mode="sum") for at, table in enumerate(tables)]
    expected, seed = torch.stack([torch.cat(bags[:2], 1), torch.cat(bags[2:], 1)]), torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    found.backward(seed)
    torch.testing.assert_close(module.weight.grad.flatten(0, 1), torch.cat(torch.autograd.grad(expected, tables, seed)))


def test_joined_ads_can_be_pinned(gpu):
    offsets = tensor([0, 4])
    joined = ops.cat_reorder_batched_ad_indices(offsets, [FOUR], offsets, tensor([0, 1]), 1, False, 4, True)
    assert joined.is_pinned() and torch.equal(joined, FOUR)


def test_scans_run_side_by_side_and_in_graphs(gpu):
    lengths, graph = torch.randint(9, (300_000,), device=gpu), torch.cuda.CUDAGraph()
    ops.asynchronous_inclusive_cumsum(lengths)
    with torch.cuda.graph(graph):
        replayed = ops.asynchronous_inclusive_cumsum(lengths)
    for _ in range(3):
        lengths.random_(9)
        torch.cuda.synchronize()
        found = [replayed]
        for stream in [torch.cuda.Stream() for _ in range(3)] * 20:
            with torch.cuda.stream(stream):
                found.append(ops.asynchronous_inclusive_cumsum(lengths))
        graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(sums, lengths.cumsum(0)) for sums in found)


def test_positions_beyond_32_bits(gpu, strict):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("this needs 20 GiB of free GPU memory")
    half = 2**31 + 3
    values = torch.zeros(2 * half, dtype=torch.uint8, device=gpu)
    values[half - 2 : half + 2], values[-1] = tensor([1, 2, 3, 4]), 5
    lengths, order = tensor([half, half], device=gpu), ORDER.to(gpu)
    for moved in (
        ops.permute_1D_sparse_data(order, lengths, values)[1],
        ops.index_select_dim0(values.view(2, -1), order),
    ):
        assert moved.flatten()[[0, 1, half - 1, half, -2, -1]].tolist() == [3, 4, 5, 0, 1, 2]
