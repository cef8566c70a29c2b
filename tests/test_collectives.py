"""The collectives: two processes on one GPU, and groups of one rank. The crate's own tests have more ranks."""

import itertools
import os
import subprocess
import sys

import collectives
import fbgemm_gpu
import pytest
import torch
from collectives import SHAPES, SUMS, values
from conftest import needs_gpu
from torch._subclasses import FakeTensorMode

ops = torch.ops.fbgemm
#: Each collective's arguments, given a target and a source.
CALLS = {
    **dict.fromkeys([*SUMS, "car_reducescatter"], lambda target, source: (target, source)),
    **dict.fromkeys(
        ["nccl_allgather", "nccl_allreduce", "nccl_reducescatter"], lambda target, source: (target, source)
    ),
    "nccl_alltoall": lambda target, source: ([target], [source]),
    "nccl_alltoall_single": lambda target, source: (target, source, 1),
    "nccl_broadcast": lambda target, source: (source, target, 0),
}
CASES = list(itertools.product([*SUMS, "car_reducescatter"], SHAPES, [False, True]))
each_call = pytest.mark.parametrize("name", CALLS)


def two_ranks(folder, **variables):
    environment = {**os.environ, "FBGEMM_RS_COLLECTIVE_SECONDS": "3", **variables}
    commands = [[sys.executable, collectives.__file__, folder, str(rank)] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"results{rank}") for rank in range(2)]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return two_ranks(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def one_rank():
    buffer = ops.car_tensor()
    handles = [ops.car_ipc_handle(buffer)]
    ops.car_init(0, 1, buffer, handles, buffer, handles)
    ops.nccl_comm_init_rank(1, 0, ops.nccl_get_unique_id())


def reference(rank, name, shape, flag):
    """The exact sums, and those of their terms' magnitudes. The flag asks for a bias, or splits the last axis."""
    terms = torch.stack([values(seed, shape).double() for seed in range(2 + (flag and name in SUMS))])
    terms = terms if name in SUMS else terms.chunk(2, 1 + flag)[rank]
    return terms.sum(0), terms.abs().sum(0)


@needs_gpu
def test_two_processes_get_the_rounded_sums(ours):
    for rank, case in itertools.product(range(2), CASES):
        torch.testing.assert_close(ours[rank]["peers"][case].double(), reference(rank, *case)[0], rtol=2**-8, atol=1e-6)


@needs_gpu
def test_a_dead_process_is_an_error(ours):
    message, target = ours[0]["alone"]
    assert "rank 0 gave up waiting for rank 1" in message and "3s" in message and target.isnan().all()


@needs_gpu
@pytest.mark.skipif("FBGEMM_RS_GENAI_PEER" not in os.environ, reason="FBGEMM_RS_GENAI_PEER names no folder")
def test_agrees_with_the_peer(ours, tmp_path):
    theirs = two_ranks(tmp_path, PYTHONPATH=os.environ["FBGEMM_RS_GENAI_PEER"])
    assert ours[0]["schemas"] == theirs[0]["schemas"] and len(theirs[0]["schemas"]) == len(collectives.NAMES)
    torch.testing.assert_close(ours[0]["nccl"], theirs[0]["nccl"], rtol=0, atol=0)
    assert ours[0]["peers"]["kinds"] == theirs[0]["peers"]["kinds"]
    compared = set()
    for rank, (name, shape, flag) in itertools.product(range(2), CASES):
        found, expected = (side[rank]["peers"][name, shape, flag].double() for side in (ours, theirs))
        exact, magnitudes = reference(rank, name, shape, flag)
        # When ranks take turns on a GPU, FBGEMM at times leaves a rank's term out of a sum.
        if ((expected - exact).abs() > 2**-6 * magnitudes).any():
            print(f"FBGEMM is wrong on rank {rank} for {name}, {shape}, {flag}")
            continue
        # With a bias it rounds twice and we once, each time by at most 2^-8 of the magnitudes.
        bound = 3 * 2**-8 * magnitudes if flag and name in SUMS else 0
        assert ((found - expected).abs() <= bound).all(), (rank, name, shape, flag)
        compared.add((name, flag))
    assert compared == {(name, flag) for name, _, flag in CASES}


@needs_gpu
@each_call
def test_a_source_may_have_strides_or_lie_in_the_target(name, one_rank, strict):
    base = torch.arange(25.0, device="cuda")
    for part in [lambda t: t[:12], lambda t: t[1:13], lambda t: t[1::2], lambda t: t.clone()[1::2]]:
        memory = base.clone()
        source = part(memory)
        if name == "nccl_alltoall":
            source = source.clone()
        getattr(ops, name)(*CALLS[name](memory[:12], source))
        assert torch.equal(memory, torch.cat([part(base), base[12:]]))


@needs_gpu
@each_call
def test_passes_opcheck(name, one_rank):
    target, source = torch.zeros(2, 8, device="cuda"), torch.randn(2, 8, device="cuda")
    torch.library.opcheck(getattr(ops, name).default, CALLS[name](target, source))


@needs_gpu
@each_call
def test_a_graph_replays(name, one_rank):
    target, source, graph = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    getattr(ops, name)(*CALLS[name](target, source))
    with torch.cuda.graph(graph):
        getattr(ops, name)(*CALLS[name](target, source))
    for _ in range(3):
        source.normal_()
        graph.replay()
        assert torch.equal(target, source)


@needs_gpu
def test_bad_arguments_get_messages(one_rank, tmp_path, monkeypatch):
    buffer, x, y = ops.car_tensor(), torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
    own, path = [ops.car_ipc_handle(buffer)], str(tmp_path / "id")
    monkeypatch.setenv("FBGEMM_RS_COLLECTIVE_SECONDS", "0.05")
    for name, arguments, message in [
        ("car_ipc_handle", (x,), "`buffer` must be a tensor from car_tensor"),
        ("car_init", (0, 1, buffer, own, x, own), "`local_buffer` must be a tensor from car_tensor"),
        ("car_init", (0, 2, buffer, own * 2, buffer, own), "`all_buffer_handles` must be 2 tensors"),
        ("car_init", (0, 1, buffer, own, buffer, [own[0][1:]]), "`all_buffer_handles` must be 64 elements"),
        ("car_init", (1, 1, buffer, own, buffer, own), "`rank` must be below 1"),
        ("one_shot_car_allreduce", (x[::2], y[:4]), "`dst` must be contiguous"),
        ("two_shot_car_allreduce", (x, y, x), "`bias` overlaps `dst` in memory"),
        ("car_reducescatter", (x, y.cpu()), "`src` must be on cuda"),
        ("nccl_init", (1, 1, path), "`rank` must be from 0 to below"),
        ("nccl_init", (1, 2, path), "rank 0 has not written an id here within 50ms"),
        ("nccl_allreduce", (x, y, None, 9), "`comm_idx` must be one for which nccl_init has run"),
        ("nccl_alltoall", ([x], [y, y]), "`src` must be 1 tensors"),
        ("nccl_alltoall_single", (x, y, 2), "`world_size` must be the communicator's 1"),
        ("nccl_one2many", ([1], [x]), "`rank` must be below 1"),
        ("nccl_many2one", ([x], [0]), "that this rank sends itself"),
    ]:
        with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
            getattr(ops, name)(*arguments)
    ops.car_init(0, 1, buffer, own, buffer, own)
    with pytest.raises(RuntimeError, match="`local_buffer` has joined a group"):
        ops.car_init(0, 1, buffer, own, buffer, own)


@each_call
def test_cpu_tensors_are_refused(name):
    with pytest.raises(RuntimeError, match=f"{name}: `(dst|recv)` must be on a GPU"):
        getattr(ops, name)(*CALLS[name](torch.zeros(8), torch.zeros(8)))


def test_an_id_of_another_length_is_refused():
    with pytest.raises(RuntimeError, match=r"`id_` must be the 128 bytes.*i8\[64\]"):
        ops.nccl_comm_init_rank(1, 0, torch.zeros(64, dtype=torch.int8))


def test_a_compiled_function_keeps_a_send():
    def send(tensor):
        ops.nccl_one2many([1], [tensor])
        return tensor + 1

    with pytest.raises(RuntimeError, match="nccl_one2many: `src` must be on a GPU"):
        torch.compile(send, backend="aot_eager", fullgraph=True)(torch.zeros(8))


def test_shapes_need_no_group():
    assert set(collectives.NAMES) <= set(fbgemm_gpu._operators.NAMES["fbgemm"])
    for name, arguments in CALLS.items():
        assert getattr(ops, name)(*arguments(torch.empty(8, device="meta"), torch.empty(8, device="meta"))) is None
    with FakeTensorMode():
        assert ops.nccl_get_unique_id().shape == (128,) and ops.car_ipc_handle(torch.empty(8)).shape == (64,)
