"""Calls of the jagged operators."""

import torch
from operators import Case

LENGTHS = [3, 0, 9, 1, 0, 6]
ROWS, BATCH, LONGEST = sum(LENGTHS), len(LENGTHS), max(LENGTHS)


def lengths(dtype=torch.int64):
    return torch.tensor(LENGTHS, dtype=dtype)


def offsets(dtype=torch.int64, of=LENGTHS):
    return torch.tensor([0, *of]).cumsum(0).to(dtype)


def nested():
    return [offsets(of=[2, 0, 4]), offsets()]


def real(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def ids(*shape):
    return torch.randint(20, shape)


def picks(dtype=torch.int64):
    return torch.tensor([2, 5, 2, 1, 0], dtype=dtype)


def elementwise(operator, count=1):
    def arguments(dtype, levels, *dense):
        return lambda: (real(ROWS, 8, dtype=dtype), levels(), *(real(*dense, 8, dtype=dtype) for _ in range(count)))

    return [
        Case(operator, arguments(torch.float32, lambda: [offsets()], BATCH, 5), tolerance=1e-6),
        Case(operator, arguments(torch.half, lambda: [offsets()], BATCH, LONGEST), label="half", tolerance=2e-3),
        Case(operator, arguments(torch.float32, nested, 3, 4, LONGEST), label="nested", tolerance=1e-6),
    ]


def products(dtype, tolerance):
    def case(operator, arguments):
        return Case(operator, arguments, label=str(dtype), tolerance=tolerance)

    def of(*shape):
        return real(*shape, dtype=dtype)

    return [
        case("jagged_softmax", lambda: (of(ROWS, 8), offsets(), LONGEST)),
        case("jagged_dense_bmm", lambda: (of(ROWS, 8), offsets(), of(BATCH, 8, 5), LONGEST)),
        case("jagged_jagged_bmm", lambda: (of(ROWS, 8), of(ROWS, 5), offsets(), LONGEST)),
        case("batched_dense_vec_jagged_2d_mul", lambda: (of(BATCH * 2, 7), of(ROWS, 8), offsets())),
    ]


def stacked(values):
    return values, lengths().view(2, 3), [0, 12, ROWS], [4, 7], 3


def keyed(values):
    return values, lengths(torch.int32), offsets(torch.int32), torch.tensor([2, 0, 2, 1]), 3


ON_CPU, ON_GPU = {"peer": ("cpu",)}, {"peer": ("cuda",)}

CASES = [
    Case("jagged_to_padded_dense", lambda: (real(ROWS, 4), [offsets()], [5])),
    Case("jagged_to_padded_dense", lambda: (ids(ROWS), [offsets(torch.int32)], [12], -1.0), label="ids"),
    Case("jagged_to_padded_dense", lambda: (real(ROWS, 3), nested(), [3, 4], 0.5), label="nested"),
    Case("jagged_2d_to_dense", lambda: (real(ROWS, 8, dtype=torch.bfloat16), offsets(), 5)),
    Case("jagged_1d_to_dense", lambda: (real(ROWS), offsets(), 5, -2)),
    Case("stacked_jagged_1d_to_dense", lambda: stacked(ids(ROWS))),
    Case("stacked_jagged_2d_to_dense", lambda: stacked(real(ROWS, 4))),
    Case("dense_to_jagged", lambda: (real(BATCH, 5, 4), [offsets()])),
    Case("dense_to_jagged", lambda: (real(3, 4, LONGEST, 8, dtype=torch.half), nested(), ROWS), label="nested"),
    Case("pack_segments", lambda: (real(ROWS, 2, 3), lengths(), LONGEST)),
    # FBGEMM gives the gradients of cut segments to the wrong rows.
    Case("pack_segments", lambda: (real(ROWS), lengths(torch.int32), 2), label="cut", peer_gradients=False),
    Case("pack_segments_v2", lambda: (real(ROWS, 4), lengths(), 10, True, True)),
    Case("pack_segments_v2", lambda: (ids(ROWS), lengths(), 4), label="ids"),
    *elementwise("jagged_dense_elementwise_add"),
    *elementwise("jagged_dense_elementwise_add_jagged_output"),
    *elementwise("jagged_dense_dense_elementwise_add_jagged_output", 2),
    *elementwise("jagged_dense_elementwise_mul"),
    Case(
        "jagged_dense_elementwise_add",
        lambda: (real(ROWS, 4, dtype=torch.half), [offsets()], real(1, 5, 4)),
        label="broadcast-and-promoted",
        tolerance=1e-6,
        **ON_CPU,
    ),
    *products(torch.float32, 1e-5),
    *products(torch.half, 1e-2),
    Case("jagged_index_select", lambda: (real(ROWS, 4), lengths(), picks()), tolerance=1e-6),
    Case("jagged_index_select", lambda: (ids(ROWS, 1), lengths(torch.int32), picks(torch.int32), 27), label="ids"),
    Case(
        "jagged_index_select_2d_forward_v2",
        lambda: (ids(ROWS, 2), picks(), offsets()[1:], lengths()[picks()].cumsum(0)),
    ),
    # FBGEMM gives the weights no gradient.
    Case(
        "keyed_jagged_index_select_dim1",
        lambda: (*keyed(real(ROWS)), real(ROWS)),
        tolerance=1e-6,
        peer_gradients=False,
        **ON_GPU,
    ),
    Case("keyed_jagged_index_select_dim1", lambda: keyed(real(ROWS)), label="unweighted", tolerance=1e-6, **ON_GPU),
    Case("keyed_jagged_index_select_dim1", lambda: keyed(ids(ROWS)), {"selected_lengths_sum": 34}, "ids", **ON_GPU),
    Case("jagged_slice", lambda: (real(ROWS), lengths(), torch.tensor([1, 0, 2, 1, 0, 4]), 3), **ON_CPU),
    Case("jagged_1d_to_truncated_values", lambda: (ids(ROWS), lengths(), 4), **ON_CPU),
    Case("masked_select_jagged_1d", lambda: (ids(ROWS), lengths(torch.int32), ids(ROWS) < 10), **ON_CPU),
    Case("repeat_arange", lambda: (lengths(torch.int32),)),
    Case("get_source_mask", lambda: (lengths(), lengths().flip(0), 2 * ROWS)),
    Case(
        "jagged_unique_indices",
        lambda: (torch.tensor([0, 0, 20, 40]), torch.tensor([0, 2, 2, 3]), offsets(), ids(ROWS)),
        **ON_GPU,
    ),
    Case("jagged_hash_size_cumsum", lambda: (offsets(), ids(ROWS), 2), **ON_GPU),
    Case("jagged_acc_weights_and_counts", lambda: (torch.randn(50), ids(50), 21), tolerance=1e-5),
]
