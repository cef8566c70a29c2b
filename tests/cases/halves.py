"""The operators that FBGEMM's exported graphs hold in place of the public ones, on the arguments of those."""

import dataclasses

import torch
from operators import Case

from . import jagged, layout, sparse


def half(name, whole, arrange=lambda *arguments: arguments, **changes):
    case = next(case for case in jagged.CASES + layout.CASES + sparse.CASES if case.operator == whole)
    own = {"operator": name, "arguments": lambda: arrange(*case.arguments()), "label": "", "peer_gradients": False}
    return dataclasses.replace(case, **own | changes)


def constant(*arguments):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


def selection(name, whole, arrange=lambda *arguments: arguments):
    """FBGEMM returns what it saves for its backward kernels, where we return empty tensors."""
    return half(name, whole, lambda *arguments: constant(*arrange(*arguments)), peer=(), keywords={})


JAGGED = """jagged_to_padded_dense dense_to_jagged jagged_dense_dense_elementwise_add_jagged_output
jagged_dense_elementwise_mul jagged_softmax jagged_dense_bmm jagged_jagged_bmm batched_dense_vec_jagged_2d_mul"""

CASES: list[Case] = [
    *(half(f"{whole}_forward", whole) for whole in JAGGED.split()),
    *(
        selection(f"{whole}_forward_{device}_impl", whole, lambda *arguments: (*arguments, False)[:6])
        for whole in ("batch_index_select_dim0", "batch_index_select_dim0_tensor")
        for device in ("cpu", "cuda")
    ),
    selection(
        "group_index_select_dim0_gpu_impl",
        "group_index_select_dim0",
        lambda tables, indices: ([*indices, *tables], len(tables)),
    ),
    selection(
        "keyed_jagged_index_select_dim1_forward",
        "keyed_jagged_index_select_dim1",
        lambda *arguments: (*arguments, None, None)[:7],
    ),
    half("permute_multi_embedding_function", "permute_multi_embedding", constant),
]
