"""Calls of the `sll_*` operators. FBGEMM's GPU versions need Triton, so only those for the CPU are compared."""

import torch
from operators import Case

from .jagged import BATCH, LENGTHS, LONGEST, ROWS, lengths, offsets, real

SQUARES = [length * length for length in LENGTHS]
ELEMENTS = sum(SQUARES)


def case(name, arguments, **options):
    return Case(f"sll_{name}", arguments, **{"peer": ("cpu",), "tolerance": 1e-5, **options})


def rows():
    return lengths(), offsets()


def squares():
    return torch.tensor(SQUARES), offsets(of=SQUARES)


def sources():
    return offsets(of=[length + 1 for length in LENGTHS]), offsets(of=SQUARES), LONGEST


def masked(mask):
    return real(ELEMENTS), mask, lengths(), offsets(of=SQUARES), LONGEST


def qkv(*shape):
    return real(*shape), real(*shape), real(*shape)


def times_rows(longest):
    return real(ELEMENTS), real(ROWS, 8), *squares(), *rows(), *rows(), longest, False


CASES = [
    case("jagged_dense_bmm", lambda: (real(ROWS, 8), real(BATCH, 8, 5), offsets(), LONGEST, False)),
    case("jagged_jagged_bmm", lambda: (real(ROWS, 8), real(ROWS, 5), offsets(), LONGEST, False)),
    case("jagged_softmax", lambda: (real(ROWS, 8), offsets(), LONGEST)),
    case("jagged_dense_elementwise_add", lambda: (real(ROWS, 8), offsets(), real(BATCH, LONGEST, 8), LONGEST)),
    # FBGEMM gives these two no gradient.
    case("dense_jagged_cat_jagged_out", lambda: (real(BATCH), real(ROWS), offsets(), LONGEST), peer_gradients=False),
    case("jagged_self_substraction_jagged_out", lambda: (real(ROWS + BATCH), *sources()), peer_gradients=False),
    case(
        "jagged_self_substraction_jagged_out",
        lambda: (torch.randint(2**60, (ROWS + BATCH,)), *sources()),
        label="times",
        tolerance=0,
    ),
    case(
        "dense_jagged_cat_jagged_out",
        lambda: (torch.randint(99, (BATCH,), dtype=torch.int32), torch.randint(2**60, (ROWS,)), offsets(), LONGEST),
        label="promoted",
        tolerance=0,
    ),
    case("jagged2_to_padded_dense", lambda: (real(ELEMENTS), offsets(of=SQUARES), LONGEST + 1, -2.5)),
    case("jagged_dense_elementwise_mul_jagged_out", lambda: masked(torch.randn(10, 11))),
    case("jagged_dense_elementwise_mul_jagged_out", lambda: masked(torch.randn(9, 9) > 0), label="mask"),
    case("jagged2_softmax", lambda: (real(ELEMENTS), offsets(), offsets(of=SQUARES), LONGEST, False)),
    case("jagged2_softmax", lambda: (real(ELEMENTS), offsets(), offsets(of=SQUARES), LONGEST, True), label="columns"),
    case(
        "jagged_jagged_bmm_jagged_out",
        lambda: (real(ROWS, 8), real(ROWS, 8), *rows(), *rows(), *squares(), LONGEST, False),
    ),
    case("array_jagged_bmm_jagged_out", lambda: times_rows(LONGEST)),
    # FBGEMM gives a gradient to the elements that it has cut off.
    case("array_jagged_bmm_jagged_out", lambda: times_rows(5), label="cut", peer_gradients=False),
    case("jagged_flash_attention_basic", lambda: (*qkv(ROWS, 8), offsets(), LONGEST, True), label="masked"),
    case("jagged_flash_attention_basic", lambda: (*qkv(ROWS, 8), offsets(), LONGEST + 2)),
    case("multi_head_jagged_flash_attention", lambda: (*qkv(2, ROWS, 8), offsets(), LONGEST), peer=()),
    case(
        "jagged_dense_flash_attention",
        lambda: (real(ROWS, 8), real(BATCH, 8, 5), real(ROWS, 8), real(BATCH, LONGEST, 5), offsets(), LONGEST),
    ),
]
