"""Arguments that are loose but have a meaning, which FBGEMM takes: padded tails, totals that cut, unit axes."""

import fbgemm_gpu  # noqa: F401
import inference_scenario
import operators
import pytest
import torch
from operators import evaluate
from tables import SHAPES, batch, dense, noise, split, tbe, torch_device
from test_stored import stored
from torch import tensor
from torch.testing import assert_close

ops = torch.ops.fbgemm
CASES = {case.name: case for case in operators.all_cases()}
#: The positions of the lists that may be a row or a column.
LISTS = {
    "segment_sum_csr": [1],
    "expand_into_jagged_permute": [0, 1, 2],
    "permute_1D_sparse_data-repeats": [0, 1],
    "permute_2D_sparse_data-repeats": [0],
    "permute_sequence_embeddings": [0],
    "reorder_batched_ad_lengths-broadcast": [1],
    "reorder_batched_ad_indices": [0, 2, 3],
    "batched_unary_embeddings": [1, 2, 3],
    "permute_pooled_embs_auto_grad": [1, 2, 3],
    "repeat_arange": [0],
    "get_source_mask": [0, 1],
}


@pytest.fixture
def where(any_device, strict):
    return "cpu" if any_device == "emulator" else any_device


@pytest.mark.parametrize("name", LISTS)
def test_a_list_may_be_a_row_or_a_column(name, device):
    operator, arguments, keywords = CASES[name].call(device)
    expected = evaluate(operator, arguments, keywords)
    for change in (lambda t: t[None], lambda t: t[:, None], lambda t: torch.stack([t, t], 1)[:, :1]):
        changed = [change(value) if at in LISTS[name] else value for at, value in enumerate(arguments)]
        found = evaluate(operator, changed, keywords)
        assert_close([found["results"], found.get("gradients")], [expected["results"], expected.get("gradients")])


def padded_batches(where="cpu"):
    indices = [tensor(values, device=where) for values in ([1, 2, 3, 90, 91], [4, 5, 92], [6, 7], [93])]
    offsets = [tensor(values, device=where) for values in ([0, 1, 3], [0, 2], [0, 1], [0, 0])]
    weights = [torch.arange(count, dtype=torch.float32, device=where) + 2 for count in (5, 0, 2, 1)]
    return indices, offsets, weights, tensor([True, True, False, True])


def test_indices_after_a_closing_offset_move_to_the_end(where):
    indices, offsets, weights = ops.tbe_input_combine(*padded_batches(where))
    assert indices.tolist() == [1, 2, 3, 4, 5, 6, 7, 90, 91, 92, 93]
    assert offsets.tolist() == [0, 1, 3, 5, 6, 7, 7]
    assert weights.tolist() == [2, 3, 4, 1, 1, 2, 3, 1, 1, 1, 1]


def calls_that_keep_padding(where="cpu"):
    indices, offsets, weights, closed = padded_batches(where)
    lengths = [own.diff() for own in offsets]
    return {
        "padding_fused_tbe_input_combine": (indices, offsets, weights, closed, 3),
        "tbe_input_combine_with_length": (indices, lengths, weights),
        "padding_fused_tbe_input_combine_with_length": (indices, lengths, weights, 2),
    }


def test_the_other_combinations_keep_padding_in_place(where):
    all_bags = [0, 1, 5, 5, 8, 8, 8, 9, 10, 10, 11, 11, 11], [1, 2, 2, 1, 0], [1, 2, 2, 0, 1, 0, 0, 0]
    for (name, arguments), bags in zip(calls_that_keep_padding(where).items(), all_bags, strict=True):
        found = [result.tolist() for result in getattr(ops, name)(*arguments)]
        assert found == [[1, 2, 3, 90, 91, 4, 5, 92, 6, 7, 93], bags, [2, 3, 4, 5, 6, 1, 1, 1, 2, 3, 2]]


def test_unary_embeddings_ignore_padding(where):
    weights = torch.arange(1.0, 7, device=where).view(1, 6, 1).requires_grad_()
    lists = [tensor(values, device=where) for values in ([0, 2, 6], [0, 1, 3], [1, 2, 2, 0, 99, -5])]
    sums = ops.batched_unary_embeddings(weights, *lists)
    sums.backward(tensor([[[3.0, 7.0]]], device=where))
    assert sums.tolist() == [[[2, 10]]] and weights.grad.flatten().tolist() == [0, 3, 0, 0, 14, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dropped", [0, 1, 19])
@pytest.mark.parametrize(
    ("dim", "least", "ratio", "prunes"),
    [(2, 0, 1.0, True), (1, 0, 1.0, False), (4, 1, 0.31, True), (4, 1, 0.29, False)],
)
def test_whether_a_table_is_pruned_does_not_depend_on_the_rows_kept(dtype, dropped, dim, least, ratio, prunes, device):
    table = torch.randn(20, dim, device=device).to(dtype)
    indicators = torch.arange(1.0, 21, device=device)
    rows, places = ops.embedding_bag_rowwise_prune(table, indicators, dropped + 0.5, torch.int32, True, least, ratio)
    assert torch.equal(rows, table[dropped:] if prunes else table)
    assert places.tolist() == ([-1] * dropped + list(range(20 - dropped)) if prunes else [0])


def test_padding_is_no_row_of_a_pruned_table(device):
    indices, offsets = tensor([2, 1, 7, 1, 55]).int(), tensor([0, 2, 3]).int()
    table, slots = torch.full((8, 2), -1).int(), tensor([0, 4, 8])
    ops.pruned_hashmap_insert(indices, tensor([5, 6, 7, 8, 9]).int(), offsets, table, slots)
    assert sorted(table[:, 1].tolist()) == [-1] * 5 + [5, 6, 7]
    for name, lists, rows in [
        ("pruned_hashmap_lookup", (table, slots), [5, 6, 7]),
        ("pruned_array_lookup", (tensor([0, -1, 1]).int(), tensor([0, 3, 3])), [1, -1, 7]),
    ]:
        found = getattr(ops, name)(*(own.to(device) for own in (indices, offsets, *lists)))
        assert found.tolist() == [*rows, -1, -1]


@pytest.mark.parametrize("total", [0, 1, 3, 6, 7, 9])
def test_a_total_cuts_a_jagged_result_and_its_gradient(total, where):
    dense = torch.arange(1.0, 25, device=where).view(3, 4, 2).requires_grad_()
    values, _ = ops.dense_to_jagged(dense, [tensor([0, 2, 2, 7], device=where)], total)
    zeros = dense.new_zeros(3, 2)
    expected = torch.cat([dense[0, :2], dense[2], zeros])[:total]
    assert_close(values, expected)
    seed = torch.randn_like(expected)
    assert_close(torch.autograd.grad(values, dense, seed), torch.autograd.grad(expected, dense, seed))


@pytest.mark.parametrize(("bags", "spare"), [(0, 3), (3, 1), (3, 9000), (2000, 70)])
def test_a_permutation_with_room_to_spare_ends_in_zeros(bags, spare, where):
    lengths = torch.randint(5, (2, bags), device=where)
    lengths[0, bags // 2 :] = 0
    first, count = int(lengths[0].sum()), int(lengths.sum())
    values = torch.arange(1, count + 3, device=where)
    weights = torch.arange(1.0, count + 6, device=where)
    found = ops.permute_2D_sparse_data(tensor([1, 0], device=where), lengths, values, weights, count + spare)
    expected = torch.cat([values[first:count], values[:first], values.new_zeros(spare)])
    assert_close(found, (lengths.flip(0), expected, expected.float()))


def test_padded_weights_get_a_gradient_of_their_length(device):
    weights = torch.ones(5, device=device, requires_grad=True)
    order, lengths, values = (tensor(each, device=device) for each in ([1], [[1], [2]], [7, 8, 9]))
    ops.permute_2D_sparse_data(order, lengths, values, weights)[2].sum().backward()
    assert weights.grad.tolist() == [0, 1, 1, 0, 0]


def test_padded_ads_end_in_zeros(device):
    _, (offsets, values, *rest), _ = CASES["reorder_batched_ad_indices-plain"].call(device)
    expected = torch.cat([ops.reorder_batched_ad_indices(offsets, values, *rest), values.new_zeros(2)])
    assert_close(ops.reorder_batched_ad_indices(offsets, torch.cat([values, values[:2] + 1]), *rest), expected)


@pytest.mark.parametrize("name", ["cat_reorder_batched_ad_indices", "cat_reorder_batched_ad_indices-broadcast"])
def test_padding_after_one_request_is_no_value_of_the_next(name, where):
    _, (offsets, parts, *rest), _ = CASES[name].call(where)
    expected = ops.cat_reorder_batched_ad_indices(offsets, parts, *rest)
    padded = [torch.cat([part, part.new_full([spare], -7)]) for part, spare in zip(parts, [2, 1, 0], strict=True)]
    assert_close(ops.cat_reorder_batched_ad_indices(offsets, padded, *rest), expected)


def test_a_permutation_fills_the_buffers_that_it_is_given(device):
    order, lengths, values = (tensor(each, device=device) for each in ([1, 0], [[1], [2]], [7, 8, 9]))
    buffer = torch.full([4], -1, device=device)
    found = ops.permute_2D_sparse_preallocated_out(order, lengths, values, permuted_indices_out=buffer)
    assert found[0].tolist() == [[2], [1]] and found[1] is buffer and found[2] is None
    assert buffer.tolist() == [8, 9, 7, 0]
    with pytest.raises(RuntimeError, match=r"`permuted_lengths_out` must be of shape \[2, 1\]"):
        ops.permute_2D_sparse_preallocated_out(order, lengths, values, None, 3, lengths.new_zeros(3, 1))


def test_a_variable_batch_is_described(where):
    _, arguments, _ = CASES["generate_vbe_metadata"].call(where)
    outputs, words = ops.generate_vbe_metadata(*arguments)
    assert outputs.tolist() == [0, 36, 40, 4, 12, 20, 28]
    assert words.tolist() == [0, 1, 2, *range(1 << 26, (1 << 26) + 4)]
    outputs, _ = ops.generate_vbe_metadata(*arguments, tensor([[100, 200], [300, 400]], device=where))
    assert outputs.tolist() == [100, 300, 304, 200, 208, 216, 224]
    outputs, _ = ops.generate_vbe_metadata(*CASES["generate_vbe_metadata-unpooled"].call(where)[1])
    assert outputs.tolist() == [0, 36, 40, 4, 8, 12, 16]
    with pytest.raises(RuntimeError, match=r"`B_offsets\[2\]` must be 9, but is 7"):
        ops.generate_vbe_metadata(*arguments[:-1], 9)


def test_mx4_by_its_gpu_names_rounds_exponents_down(device):
    values = tensor([7.0, 2.5, -0.25, 1.0] * 8, device=device)
    found = ops.dequantize_mx_cuda(ops.quantize_mx_cuda(values, 8, 2, 3, 6.0, 32), 32)
    assert found.tolist() == [6, 3, -0.5, 1] * 8


def test_a_gate_follows_the_environment(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_V2", "1")
    assert ops.check_feature_gate_key("TBE_V2") and not ops.check_feature_gate_key("NO_SUCH_GATE")


def test_an_empty_list_of_borders_is_none(device):
    operator, arguments, _ = CASES["block_bucketize_sparse_features"].call(device)
    assert_close(evaluate(operator, arguments, {"block_bucketize_pos": []}), evaluate(operator, arguments, {}))


def loose_calls():
    # FBGEMM takes padding out only if all offsets are closed.
    *lists, closed = padded_batches()
    calls = {"padded": ("tbe_input_combine", (*(each[:2] for each in lists), closed[:2]), {})}
    calls |= {name: (name, arguments, {}) for name, arguments in calls_that_keep_padding().items()}
    for name in CASES:
        if "calibration" in name:
            operator, (logits, *rest), keywords = CASES[name].call("cpu")
            calls[name] = operator, (logits[:, None], *rest), keywords
    return calls


def test_loose_calls_agree_with_the_peer(on_peer):
    calls = loose_calls()
    assert_close(operators.evaluate_all(calls), on_peer("evaluate_all", calls, script="operators.py"))


def test_meta_tensors_give_meta_results():
    matrices = [torch.empty(2, 3, device="meta")] * 2
    cpu = torch.device("cpu")
    results = [
        ops.repeat_arange(torch.empty(4, dtype=torch.int32, device="meta")),
        ops.merge_pooled_embeddings(matrices, 2, cpu),
        ops.sum_reduce_to_one(matrices, cpu),
        ops.all_to_one_device(matrices, cpu)[0],
    ]
    assert [tuple(result.shape) for result in results if result.is_meta] == [(0,), (2, 6), (2, 3), (2, 3)]


UNCHECKED = {"bounds_check_mode": tbe.BoundsCheckMode.NONE}


def with_padding(values, count):
    return torch.cat([values.detach(), values.new_ones(count)])


@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
@pytest.mark.parametrize("tier", ["plain", "cached", "stored"])
def test_training_without_a_bounds_check_ignores_padding(any_device, tier, pooling, tmp_path):
    shapes = [(rows, 8) for rows, _ in SHAPES]
    given = batch(split(any_device, shapes), 0, weighted=pooling == "SUM")
    count = len(given["indices"])

    def trained(padding):
        options = {"pooling": pooling, "optimizer": "EXACT_ROWWISE_ADAGRAD", **UNCHECKED}
        torch.manual_seed(0)
        if tier == "stored":
            module = stored(tmp_path / str(padding), shapes, **options)
        else:
            module = split(
                any_device, shapes, locations=["MANAGED_CACHING"] * 3 if tier == "cached" else None, **options
            )
        weights = with_padding(given["per_sample_weights"], padding).requires_grad_() if pooling == "SUM" else None
        output = module(with_padding(given["indices"], padding), given["offsets"], per_sample_weights=weights)
        output.backward(noise([len(output), output.shape[1]], 0).to(torch_device(any_device)))
        assert pooling != "NONE" or not output[count:].any()
        assert weights is None or not weights.grad[count:].any()
        return output[:count], weights is None or weights.grad[:count], module(given["indices"], given["offsets"])

    assert_close(trained(7), trained(0))


@pytest.mark.parametrize("pruned", [False, True])
def test_inference_without_a_bounds_check_ignores_padding(device, pruned):
    options = {"index_remapping": [inference_scenario.remapping()] * 2} if pruned else {}
    module, _ = inference_scenario.build(device, [tbe.SparseType.INT8] * 2, [8, 16], **options, **UNCHECKED)
    indices, offsets, _ = inference_scenario.batch(device, 2)
    expected = module(indices, offsets)
    for form in [module, *([torch.jit.script(module)] if hasattr(torch.jit, "script") else [])]:
        assert_close(form(torch.cat([indices, indices.new_zeros(5)]), offsets), expected)


@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
def test_dense_tables_ignore_padding_and_still_check_indices(device, pooling):
    shapes = [(rows, 8) for rows, _ in SHAPES]

    def differentiated(padding):
        module = dense(device, shapes, pooling)
        given = batch(module, 0)
        count = len(given["indices"])
        output = module(with_padding(given["indices"], padding), given["offsets"])
        assert pooling != "NONE" or not output[count:].any()
        output.square().sum().add(output.sum()).backward()
        with pytest.raises(RuntimeError, match="`indices"):
            module(with_padding(given["indices"], padding) + 10**6, given["offsets"])
            module.state_dict()
        return output[:count], module.weights.grad

    assert_close(differentiated(7), differentiated(0), rtol=0, atol=0)
