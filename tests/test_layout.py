"""The layout modules, and the layout operators on wrong and unusual input."""

import pytest
import torch
from conftest import needs_script
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from fbgemm_gpu.permute_pooled_embedding_modules_split import PermutePooledEmbeddingsSplit
from torch.testing import assert_close

ops = torch.ops.fbgemm
each_module = pytest.mark.parametrize("kind", [PermutePooledEmbeddings, PermutePooledEmbeddingsSplit])


@each_module
def test_modules_permute_features_and_their_gradients(kind, device):
    pooled = torch.randn(3, 6, device=device, requires_grad=True)
    found, expected = kind([2, 3, 1], [2, 0, 1])(pooled), pooled[:, [5, 0, 1, 2, 3, 4]]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result, pooled, pooled.detach()) for result in (found, expected)))
    assert kind([2, 3, 1], [2, 0, 1], torch.device("meta"))(pooled.to("meta")).shape == (3, 6)


@each_module
def test_modules_refuse_what_is_no_order(kind):
    with pytest.raises(ValueError, match=r"`permute` must be an order of the 2 features, but is \[1, 1\]"):
        kind([2, 2], [1, 1])


def test_the_split_module_keeps_its_order_in_its_state():
    module = PermutePooledEmbeddingsSplit([2, 3, 1], [2, 0, 1])
    assert {name: numbers.tolist() for name, numbers in module.state_dict().items()} == {
        "_offset_dim_list": [0, 2, 5, 6],
        "_permute": [2, 0, 1],
        "_inv_permute": [1, 2, 0],
        "_inv_offset_dim_list": [0, 1, 3, 6],
    }


@needs_script
def test_the_split_module_can_be_scripted():
    module = PermutePooledEmbeddingsSplit([2, 3, 1], [2, 0, 1])
    assert torch.jit.script(module)(torch.arange(6.0)[None]).tolist() == [[5, 0, 1, 2, 3, 4]]


def test_repeated_features_get_the_sum_of_their_gradients(device):
    lists = [torch.tensor(numbers, device=device) for numbers in ([0, 1, 3, 4], [1, 0, 1], [0, 2, 3, 5], [0])]
    pooled = torch.zeros(1, 4, device=device, requires_grad=True)
    ops.permute_duplicate_pooled_embs_auto_grad(pooled, *lists).backward(torch.arange(5.0, device=device)[None])
    assert pooled.grad.tolist() == [[2, 3, 5, 0]]


@pytest.mark.parametrize("source", ["cpu", "same"])
def test_shards_meet_on_the_target(device, source):
    target = torch.empty(0, device=device).device
    shards = [torch.randn(3, 4, device=device), torch.randn(3, 4, device=target if source == "same" else source)]
    moved = [shard.to(target) for shard in shards]
    assert_close(ops.all_to_one_device(shards, target), moved)
    assert ops.all_to_one_device(shards, target)[0] is shards[0]
    assert_close(ops.sum_reduce_to_one(shards, target), moved[0] + moved[1])
    assert_close(ops.merge_pooled_embeddings(shards, 3, target), torch.cat(moved, 1))
    assert_close(
        ops.merge_pooled_embeddings([shards[0].half().float(), shards[1].half()], 4, target, 0),
        torch.cat(moved).half().float(),
    )


def test_wrong_input_is_named(device, strict):
    matrix, ids = torch.ones(2, 4, device=device), torch.tensor([1, 2], device=device)
    offsets, order, target = torch.tensor([0, 1, 4], device=device), torch.tensor([0, 1], device=device), matrix.device
    calls = {
        "permute_pooled_embs_auto_grad: `pooled_embs` must be 2-dimensional": (
            matrix[0],
            offsets,
            order,
            offsets,
            order,
        ),
        "permute_pooled_embs: `inv_offset_dim_list` must be 3 elements long": (matrix, offsets, order, order, order),
        r"permute_pooled_embs: `permute_list\[1\]` must be .* below 2, but is 2": (
            matrix,
            offsets,
            ids,
            ids.new_tensor([0, 3, 4]),
            ids,
        ),
        'kt_regroup_arguments: `groups` names "b", which is not in `keys`': (
            matrix,
            [["a"]],
            [[4]],
            [["b"]],
        ),
        "kt_regroup_arguments: `lengths` must be zero or more, but is -4": (matrix, [["a"]], [[-4]], [["a"]]),
        "regroup_keyed_tensor: `lengths` must be one number for each of `keys`": ([matrix], [["a"]], [[1, 3]], [["a"]]),
        r"regroup_keyed_tensor: `pooled_embs` must have the widths \[5\]": ([matrix], [["a"]], [[5]], [["a"]]),
        "permute_multi_embedding: `permutes` must be 2-dimensional": ([matrix], ids, ids[:1], ids[:1], [4]),
        "merge_pooled_embeddings: `uncat_dim_size` must be 2, but is 7": ([matrix], 7, target),
        "merge_pooled_embeddings: `pooled_embeddings` must be of shape": ([matrix, matrix[:1]], 2, target),
        "merge_pooled_embeddings: `cat_dim` must be 0 or 1, but is 2": ([matrix], 2, target, 2),
        "sum_reduce_to_one: `input_tensors` must be of shape": ([matrix, matrix.T], target),
        "recat_embedding_grad_output_mixed_D: `dim_sum_per_rank` must add up to the 4 columns": (matrix, [2, 1]),
        "recat_embedding_grad_output: `num_features_per_rank` must be of sum 2": (matrix[None], [3]),
        "tbe_input_combine_with_length: `per_sample_weights` must be 2 elements long": ([ids], [ids[1:]], [matrix[0]]),
        "tbe_input_combine_with_length: `lengths_list` has 2 entries, but `indices_list` has 1": (
            [ids],
            [ids, ids],
            [matrix[0]],
        ),
    }
    for message, arguments in calls.items():
        with pytest.raises(RuntimeError, match=message):
            getattr(ops, message.split(":")[0])(*arguments)
