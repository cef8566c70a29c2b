"""Agreement with FBGEMM_GPU 1.6.0."""

import scenarios
from torch.testing import assert_close


def test_types_and_the_bounds_check_are_equal(on_peer):
    assert scenarios.interface() == on_peer("interface")


def test_training_agrees_and_checkpoints_move_both_ways(on_peer, device):
    def assert_agree(ours, theirs):
        for name in ours:
            tolerance = 2e-3 if "fp16" in name else 2e-5
            assert list(ours[name][1]) == list(theirs[name][1]), name
            assert_close(
                ours[name], theirs[name], rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
            )

    ours, theirs = scenarios.train(device), on_peer("train", device)
    assert_agree(ours, theirs)
    our_ends, their_ends = ({name: result[1] for name, result in results.items()} for results in (ours, theirs))
    assert_agree(scenarios.train(device, their_ends), on_peer("train", device, our_ends))


def test_dense_gradients_agree(on_peer):
    assert_close(scenarios.train_dense(), on_peer("train_dense"))


def test_checkpoint_layouts_are_equal(on_peer):
    assert scenarios.layouts() == on_peer("layouts")


def test_repairs_agree(on_peer):
    assert_close(scenarios.repairs(), on_peer("repairs"))
