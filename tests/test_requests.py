import pytest
import torch
from fbgemm_gpu.tbe.utils import b_indices, generate_requests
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
    with pytest.raises(NotImplementedError, match="`indices_file`"):
        requests(indices_file="indices.pt")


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
