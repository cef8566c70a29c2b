"""Tensors of more than 2^31 elements, and sizes that no machine has room for."""

import time

import pytest
import torch
from fbgemm_gpu.experimental import hstu
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from tables import tbe
from torch.testing import assert_close

ops = torch.ops.fbgemm
#: Segments have 8 rows of 128 values, and the last 3 lie beyond 2^31 of those.
SEGMENTS, LAST = 2**21 + 3, 5
ROWS = 8 * SEGMENTS


@pytest.fixture
def roomy(gpu, strict):
    if torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("this needs 36 GiB of free GPU memory")
    with torch.device(gpu):
        yield gpu
    torch.cuda.empty_cache()


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def whole(*shape):
    """Small whole numbers, whose sums are exact."""
    return torch.empty(shape, dtype=torch.half).random_(-4, 5)


def test_gated_norm_and_joining(roomy):
    def last_results(function, x):
        output = function(x)
        return output[-8:].detach().clone(), torch.autograd.grad(output, x, output.detach())[0][-8:].clone()

    def rejoined(x):
        offsets = torch.arange(len(x) // 8 + 1) * 3
        left, right = hstu.split_2D_jagged(None, x, max_len_right=5, offsets_left=offsets)
        return hstu.concat_2D_jagged(None, right, left, offsets_right=offsets)

    rows = whole(ROWS, 128).requires_grad_()
    weight = torch.rand(128)
    for function in (lambda x: hstu.gated_norm(x, x.detach(), weight, weight), rejoined):
        same(last_results(function, rows), last_results(function, rows[-8:].detach().requires_grad_()))


def test_attention(roomy):
    rows = torch.empty(2**23 + 1024, 2, 128, dtype=torch.bfloat16).normal_().requires_grad_()
    offsets = torch.arange(0, len(rows) + 1, 256)

    def last_results(function, x, offsets):
        output = function(x, offsets)
        return output[-1].detach().clone(), torch.autograd.grad(output, x, output.detach())[0][-256:].clone()

    for function in (
        lambda x, offsets: hstu.hstu_mha(256, 0.1, x, x.detach(), x.detach(), offsets),
        lambda x, offsets: hstu.hstu_mha(256, 0.1, x.detach(), x, x.detach(), offsets),
        lambda x, offsets: hstu.single_query_attention(x.detach()[::256], x, x, offsets),
    ):
        last = rows[-256:].detach().requires_grad_()
        same(last_results(function, rows, offsets), last_results(function, last, offsets[:2]))


def training(device, rows, dim=128, **options):
    where = ("DEVICE", "CUDA") if device == "cuda" else ("HOST", "CPU")
    specs = [(rows, dim, tbe.EmbeddingLocation[where[0]], tbe.ComputeDevice[where[1]])]
    types = {"weights_precision": tbe.SparseType.FP16, "output_dtype": tbe.SparseType.FP16}
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=1.0, **types, **options)


def serving(device, rows, dim=128, **options):
    location = tbe.EmbeddingLocation["DEVICE" if device == "cuda" else "HOST"]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, dim, tbe.SparseType.INT8, location)], device=torch.empty(0, device=device).device, **options
    )
    module.initialize_weights()
    return module


@pytest.mark.parametrize("pooling", [tbe.PoolingMode.SUM, tbe.PoolingMode.NONE])
def test_the_last_rows_of_a_table_and_of_its_output(roomy, pooling):
    module = training(roomy, ROWS, pooling_mode=pooling)
    table = module.split_embedding_weights()[0].copy_(whole(ROWS, 128))
    indices, before = torch.arange(ROWS).roll(7), table.clone()
    output, gradient = module(indices, torch.arange(ROWS + 1)), whole(ROWS, 128)
    assert torch.equal(output, before.roll(7, 0))
    output.backward(gradient)
    assert torch.equal(table, before.sub_(gradient.roll(-7, 0)))


@pytest.mark.parametrize("pooling", [tbe.PoolingMode.SUM, tbe.PoolingMode.NONE])
def test_the_last_rows_of_a_quantized_table_and_of_its_output(roomy, pooling):
    module = serving(roomy, ROWS, pooling_mode=pooling)
    codes, parameters = module.split_embedding_weights()[0]
    codes.random_(), parameters.copy_(torch.tensor([1.0, 0.0]).half().view(torch.uint8))
    output = module(torch.arange(ROWS).roll(7).int(), torch.arange(ROWS + 1).int())
    assert torch.equal(output, codes.roll(7, 0).half())


def padded(rows):
    return rows.view(-1, 8, 128)


#: Each takes rows and their offsets, and treats all segments alike.
CALLS = {
    "jagged_to_padded_dense": lambda rows, offsets: (rows, [offsets], [9]),
    "dense_to_jagged": lambda rows, offsets: (padded(rows), [offsets]),
    "jagged_dense_elementwise_add": lambda rows, offsets: (rows, [offsets], padded(rows)),
    "jagged_dense_elementwise_mul": lambda rows, offsets: (rows, [offsets], padded(rows)),
    "jagged_index_select": lambda rows, offsets: (rows, offsets.diff(), offsets[:-1] // 8),
    "jagged_softmax": lambda rows, offsets: (rows, offsets, 8),
    "jagged_dense_bmm": lambda rows, offsets: (rows, offsets, rows.view(-1, 128, 8), 8),
    "jagged_jagged_bmm": lambda rows, offsets: (rows, rows[:, :8], offsets, 8),
    "batched_dense_vec_jagged_2d_mul": lambda rows, offsets: (rows[::8, :8], rows, offsets),
    "pack_segments": lambda rows, offsets: (rows, offsets.diff(), 9),
    "segment_sum_csr": lambda rows, offsets: (128, offsets, rows.flatten()),
    "index_select_dim0": lambda rows, offsets: (padded(rows), offsets[:-1] // 8),
    "permute_pooled_embs": lambda rows, offsets: (
        rows,
        *map(torch.tensor, [[0, 32, 128], [1, 0], [0, 96, 128], [1, 0]]),
    ),
    "HalfToFused8BitRowwiseQuantized": lambda rows, offsets: (rows,),
    "Fused8BitRowwiseQuantizedToHalf": lambda rows, offsets: (ops.HalfToFused8BitRowwiseQuantized(rows),),
    "quantize_fp8_per_row": lambda rows, offsets: (rows,),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_last_segments_come_out_as_they_do_alone(roomy, name):
    def first_result(rows):
        results = getattr(ops, name)(*CALLS[name](rows, torch.arange(0, len(rows) + 1, 8)))
        result = results if isinstance(results, torch.Tensor) else results[0]
        return result.view(torch.uint8) if result.element_size() == 1 else result

    rows = whole(ROWS, 128)
    alone, found = first_result(rows[-8 * LAST :].clone()), first_result(rows)
    assert alone.any() and len(found) * LAST == len(alone) * SEGMENTS
    same(found[-len(alone) :], alone)


@pytest.mark.parametrize("make", [training, serving])
@pytest.mark.parametrize(("rows", "dim"), [(2**40, 128), (2**50, 128), (2**62, 128), (2**70, 128), (1, 2**40)])
def test_tables_that_cannot_be_allocated_are_a_quick_error(device, make, rows, dim):
    make(device, 1)
    start = time.process_time()
    with pytest.raises((RuntimeError, ValueError), match=r"out of memory|allocate|`tables|`embedding_specs"):
        make(device, rows, dim)
    assert time.process_time() - start < 5


@pytest.mark.parametrize("kind", ["host_mapped", "managed", "vanilla_managed"])
def test_host_memory_that_cannot_be_allocated_is_an_error(gpu, kind):
    with pytest.raises(RuntimeError, match="out of memory|cannot allocate"):
        getattr(ops, f"new_{kind}_tensor")(torch.zeros(0, device=gpu), [2**44])
