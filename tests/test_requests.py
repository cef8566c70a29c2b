import pytest
import torch
from fbgemm_gpu.tbe.utils import b_indices, generate_requests, generate_requests_for_grouped_tables
from fbgemm_gpu.tbe.utils import requests as steps
from tables import split


def requests(**options):
    return generate_requests(**{"iters": 3, "B": 200, "T": 2, "L": 5, "E": 1000, "use_cpu": True, **options})


def test_plain_requests_feed_a_module():
    made = requests(weighted=True, Es=[1000, 7])
    indices, offsets, weights = made[2].unpack_3()
    assert len(made) == 3 and (indices.dtype, offsets.dtype, weights.shape) == (torch.int32, torch.int64, (2000,))
    assert (
        offsets.tolist() == list(range(0, 2001, 5))
        and indices[:1000].max() > 900
        and set(indices[1000:].tolist()) == set(range(7))
    )
    assert split("cpu", [(1000, 4), (7, 4)])(indices, offsets, weights).shape == (200, 8)


def test_lengths_and_batch_sizes_vary():
    indices, offsets, _, sizes = requests(sigma_L=2, sigma_B=20, vbe_num_ranks=3, L=20)[0].unpack_4()
    assert [len(per_rank) for per_rank in sizes] == [3, 3] and len(offsets) == 1 + sum(map(sum, sizes))
    assert offsets[-1] == len(indices) and offsets.diff().float().std() == pytest.approx(2, abs=0.2)
    assert requests(Ls=[0, 3])[0].offsets.diff().tolist() == [0] * 200 + [3] * 200


@pytest.mark.parametrize(("alpha", "rows"), [(1.2, 1000), (4.0, 1000), (1.2, 5)])
def test_zipf_rows_are_skewed_and_distinct_in_a_bag(alpha, rows):
    bags = requests(alpha=alpha, E=rows)[0].indices.view(400, 5)
    assert (bags.diff() > 0).all() and bags.min() >= 0 and bags.max() < rows
    assert bags[:200].flatten().bincount().max() > 150


def test_reuse_pruning_and_determinism():
    first, second, _ = requests(reuse=0.4, E=10**6)
    assert (first.indices == second.indices).float().mean() == pytest.approx(0.4, abs=0.01)
    assert 150 < (requests(emulate_pruning=True)[0].indices == -1).sum() <= 200
    assert torch.equal(*(requests(deterministic_output=True, alpha=1.5)[0].indices for _ in range(2)))


def test_features_of_a_table_keep_within_its_rows():
    options = {"Ls": [4, 0, 4], "feature_table_map": [1, 0, 0], "Es": [900, 3], "alpha": 1.2}
    indices, offsets, _, sizes = generate_requests_for_grouped_tables(2, [50, 1, 60], 2, 4, 900, **options)[
        1
    ].unpack_4()
    assert offsets.diff().tolist() == [4] * 50 + [0] + [4] * 60 and sizes == [[50], [1], [60]]
    assert indices[:200].max() == 2 and 3 <= indices[200:].max() < 900
    with pytest.raises(ValueError, match="`feature_table_map` must name each of 2 tables"):
        generate_requests_for_grouped_tables(2, 5, 2, 4, 900, **{**options, "feature_table_map": [0, 0, 0]})


def test_a_saved_batch_is_read_whole_or_by_table(tmp_path):
    indices, offsets = torch.arange(9, dtype=torch.int32), torch.tensor([0, 1, 3, 3, 4, 8, 9])
    files = {name: str(tmp_path / name) for name in ("requests_data_file", "indices_file", "offsets_file")}
    for saved, file in zip([(indices, offsets, offsets.diff()), indices, offsets], files.values(), strict=True):
        torch.save(saved, file)
    joint = {"requests_data_file": files.pop("requests_data_file")}
    whole = requests(B=2, T=3, L=4, E=9, **files)[2]
    torch.testing.assert_close(whole.unpack_2(), (indices, offsets))
    chosen = requests(B=2, T=2, L=2, E=9, tables="2,0", **joint)[0]
    assert (chosen.indices.tolist(), chosen.offsets.tolist()) == ([4, 5, 6, 7, 8, 0, 1, 2], [0, 4, 5, 6, 8])
    for wrong, words in [({"E": 8}, "highest index, 8"), ({"B": 4}, "6 bags do not fit"), ({"L": 3}, "mean length")]:
        with pytest.raises(ValueError, match=words):
            requests(**{"B": 2, "T": 3, "L": 1, "E": 9, **wrong}, **joint)


def test_the_steps_of_a_request_fit_together():
    cpu = torch.device("cpu")
    Bs, sizes = steps.generate_batch_sizes_from_stats(20, 2, 5, 3, "normal")
    longest, offsets = steps.generate_pooling_factors_from_stats(4, Bs, 1, 6, "uniform")
    assert Bs == [sum(own) for own in sizes] and len(offsets) == 4 * sum(Bs) + 1 and longest == 6
    ragged = steps.generate_indices_zipf(4, Bs, longest, 99, 1.5, 3, True, offsets, False, cpu, [99, 8])
    assert len(ragged) == offsets[-1] and ragged.view(4, -1)[:, offsets[Bs[0]] :].max() == 7
    dense = steps.generate_indices_uniform(2, [10, 10], 5, 10**9, False, None, cpu)
    first, second = steps.update_indices_with_random_reuse(2, [10, 10], 5, 0.4, dense)
    assert (first == second).view(2, 50).sum(1).tolist() == [20, 20]
    pruned = (steps.update_indices_with_random_pruning(2, 10, 2, 5, dense.view(2, 2, 50)) == -1).sum(2)
    assert 1 <= pruned.min() and pruned.max() <= 5
    assert set(steps.generate_int_data_from_stats(2, 4, 99, "uniform").tolist()) == {2, 3, 4}


def test_b_indices_pools_rows_of_one_length():
    bag, rows = torch.nn.EmbeddingBag(9, 4), torch.randint(9, (5, 3))
    assert torch.equal(b_indices(bag, rows, use_cpu=True), bag(rows))


def test_a_fit_gives_back_the_distribution():
    ops = torch.ops.fbgemm
    indices = ops.tbe_generate_indices_from_distribution(torch.tensor([0.1, 0.05]), 2.75, 0.89, 1000, 400_000)
    tail = (torch.arange(2, 1000, dtype=torch.float64) + 2.75) ** -0.89
    shares = torch.cat([torch.tensor([0.1, 0.05]), 0.85 * tail / tail.sum()])
    expected = shares * len(indices)
    assert ((indices.bincount() - expected) / expected.sqrt()).abs().max() < 4.5  # standard deviations, for 1000 rows
    hitters, q, s, highest, count = ops.tbe_estimate_indices_distribution(indices)
    torch.testing.assert_close(hitters, shares[:20], rtol=0.06, atol=0)
    assert (q, s, highest, count) == (pytest.approx(2.75, abs=2.5), pytest.approx(0.89, abs=0.03), 999, 400_000)
    with pytest.raises(RuntimeError, match="tbe_generate_indices_from_distribution: `max_index` must be at least 1"):
        ops.tbe_generate_indices_from_distribution(hitters, q, s, 0, 5)
