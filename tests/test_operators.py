"""What holds for every operator of `torch.ops.fbgemm`, on the calls in `cases/`."""

import functools
import re

import cache_scenario
import collectives
import fbgemm_gpu
import operators
import pytest
import torch
from operators import evaluate

CASES = operators.all_cases()
FIRST_CASES = list({case.operator: case for case in reversed(CASES)}.values())
NAMES = sorted(fbgemm_gpu._operators.NAMES["fbgemm"])


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def skip_if_missing(case, device):
    if case.needs_gpu and device == "cpu":
        pytest.skip("the operator needs a GPU")


def assert_same(case, found, expected):
    torch.testing.assert_close(found, expected, rtol=case.tolerance, atol=case.tolerance, equal_nan=True)


@pytest.fixture(scope="module")
def peer_results(on_peer, request):
    chosen = {
        item.callspec.params.get("case").name for item in request.session.items if "peer_results" in item.fixturenames
    }

    @functools.cache
    def on(device):
        cases = [case for case in CASES if device in case.peer and case.name in chosen]
        calls = {case.name: (*case.call(device), case.peer_gradients) for case in cases}
        return on_peer("evaluate_all", calls, script="operators.py")

    return on


def test_every_operator_has_a_case():
    assert len({case.name for case in CASES}) == len(CASES)
    elsewhere = {"bounds_check_indices", "reset_weight_momentum", "copy_to_shared", "zipf_cuda"}
    elsewhere |= {"check_feature_gate_key"}
    elsewhere |= {"tbe_estimate_indices_distribution", *cache_scenario.OPERATORS, *collectives.NAMES}
    of_memory = {name for name in NAMES if re.search("uvm(?!_caching)|^new_.*_tensor|^cuda_mem", name)}
    assert set(NAMES) - {case.operator for case in CASES} == elsewhere | of_memory


def test_schemas_equal_the_peers(on_peer):
    theirs = on_peer("schemas", NAMES, script="operators.py")
    assert theirs and operators.schemas(theirs) == theirs


@each([case for case in CASES if case.peer])
def test_agrees_with_the_peer(case, device, peer_results, strict):
    if device not in case.peer:
        pytest.skip(f"FBGEMM has no right answer on {device}")
    theirs = peer_results(device)[case.name]
    assert not isinstance(theirs, str), theirs
    assert_same(case, evaluate(*case.call(device), case.peer_gradients), theirs)


@each([case for case in CASES if case.same_on_devices and not case.needs_gpu])
def test_a_gpu_agrees_with_the_cpu(case, gpu, strict):
    assert_same(case, evaluate(*case.call(gpu)), evaluate(*case.call("cpu")))


def strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@each(CASES)
def test_the_layout_of_arguments_changes_nothing(case, device, strict):
    skip_if_missing(case, device)
    plain = evaluate(*case.call(device))
    for change in [misaligned, strided] if case.any_strides else [misaligned]:
        assert_same(case, evaluate(*case.call(device, change)), plain)


@each([case for case in FIRST_CASES if case.traceable])
def test_passes_opcheck(case, device, monkeypatch):
    skip_if_missing(case, device)

    # It looks for changed arguments with `allclose`, which torch lacks for FP8.
    def widened(tensor):
        return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor

    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(widened(a), widened(b), **options))
    operator, arguments, keywords = case.call(device)
    torch.library.opcheck(getattr(torch.ops.fbgemm, operator).default, arguments, keywords)
