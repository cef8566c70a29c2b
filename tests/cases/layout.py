"""Calls of the layout operators."""

import torch
from operators import Case

WIDTHS = [4, 8, 3, 16, 1]
KEYS, LENGTHS = [["a", "b"], ["c", "d", "e"]], [[4, 8], [3, 16, 1]]
GROUPS = [["c", "a"], ["a", "e", "a"], ["d"]]
TABLE = [[1, 0, 0, 0, 3, 0], [0, 0, 0, 3, 4, 2], [0, 1, 0, 0, 4, -4], [1, 1, 19, 4, 1, 0], [0, 1, 0, 5, 4, -6]]
CPU = torch.device("cpu")


def offsets(widths):
    return torch.tensor([0, *widths]).cumsum(0)


def permutation(order, gradient):
    def arguments():
        matrix, places = torch.randn(5, sum(WIDTHS)).requires_grad_(gradient), torch.tensor(order)
        return matrix, offsets(WIDTHS), places, offsets(WIDTHS[feature] for feature in order), places.argsort()

    return arguments


def matrices(gradient=True):
    return [torch.randn(5, sum(widths)).requires_grad_(gradient) for widths in LENGTHS]


def table(whole=False):
    widths = [7, 9, 16 + 8 * whole]
    lists = [*TABLE, [1, 2, 3, 0, 16, 0], *[[0, 2, 4, 16, 8, 0]] * whole], [12, 20], widths
    return *(torch.tensor(numbers, dtype=torch.int32) for numbers in lists), widths


def batches(*bags, weighted=True):
    indices = [torch.randint(99, (5,), dtype=torch.int32), torch.randint(99, (3,))]
    return indices, [torch.tensor(own) for own in bags], [torch.randn(0), torch.randn(3 * weighted)]


def with_offsets():
    return *batches([0, 2, 2], [0, 1, 3]), torch.tensor([False, True])


ON_CPU, ON_GPU = {"peer": ("cpu",)}, {"peer": ("cuda",)}

CASES = [
    *(
        Case(f"permute_pooled_embs{suffix}", permutation([3, 0, 4, 2, 1], "grad" in suffix))
        for suffix in ("", "_split", "_auto_grad", "_auto_grad_split")
    ),
    # With repeats, FBGEMM's backward pass fails, and its GPU kernel makes an illegal access.
    *(
        Case(
            f"permute_duplicate_pooled_embs{suffix}",
            permutation([3, 0, 3, 2, 1, 4, 0], "grad" in suffix),
            peer_gradients=False,
            **ON_CPU,
        )
        for suffix in ("", "_split", "_auto_grad", "_auto_grad_split")
    ),
    Case("kt_regroup_arguments", lambda: (torch.zeros(1), KEYS, LENGTHS, GROUPS)),
    # FBGEMM does not write the gradient of a feature that no group has.
    Case("permute_multi_embedding", lambda: (matrices(), *table()), tolerance=1e-6, peer_gradients=False, **ON_CPU),
    Case("permute_multi_embedding", lambda: (matrices(), *table(True)), label="whole", tolerance=1e-6, **ON_CPU),
    Case("permute_multi_embedding", lambda: (matrices(False), *table()), label="forward"),
    Case("regroup_keyed_tensor", lambda: (matrices(), KEYS, LENGTHS, [*GROUPS, ["b"]]), tolerance=1e-6),
    Case("all_to_one_device", lambda: (matrices(False), CPU), **ON_CPU),
    Case("merge_pooled_embeddings", lambda: (matrices(False), 5, CPU)),
    Case("merge_pooled_embeddings", lambda: ([torch.randn(2, 3), torch.randn(4, 3)], 3, CPU, 0), label="rows"),
    Case("sum_reduce_to_one", lambda: ([torch.randn(2, 3, 4) for _ in range(3)], CPU), tolerance=1e-6, **ON_CPU),
    Case("recat_embedding_grad_output", lambda: (torch.randn(5, 4, 8), [1, 3]), **ON_GPU),
    Case("recat_embedding_grad_output_mixed_D", lambda: (torch.randn(5, 32), WIDTHS)),
    Case(
        "recat_embedding_grad_output_mixed_D_batch",
        lambda: (torch.randn(5, 32), torch.tensor([4, 20, 8]), torch.tensor([0, 4, 24])),
        **ON_GPU,
    ),
    Case("tbe_input_combine", with_offsets, on_host=(3,), **ON_CPU),
    Case("padding_fused_tbe_input_combine", lambda: (*with_offsets(), 4), **ON_CPU),
    Case("tbe_input_combine_with_length", lambda: batches([2, 0, 3], [1, 2])),
    Case("tbe_input_combine_with_length", lambda: batches([2, 0, 3], [1, 2], weighted=False), label="unweighted"),
    Case("padding_fused_tbe_input_combine_with_length", lambda: (*batches([2, 0, 3], [1, 2]), 4), **ON_CPU),
]
