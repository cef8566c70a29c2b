"""One of two ranks on the same GPU, with whichever `fbgemm_gpu` is importable. They meet through files in a folder."""

import os
import sys
import time
from pathlib import Path

import operators
import torch

ops = torch.ops.fbgemm
SUMS = ["one_shot_car_allreduce", "two_shot_car_allreduce"]
NAMES = [
    *SUMS,
    *"car_init car_ipc_handle car_reducescatter car_tensor nccl_comm_init_rank nccl_get_unique_id nccl_init".split(),
    *"nccl_allgather nccl_allreduce nccl_alltoall nccl_alltoall_single nccl_broadcast".split(),
    *"nccl_many2one nccl_one2many nccl_reducescatter".split(),
]
#: FBGEMM takes only multiples of a few hundred elements.
SHAPES = [(2, 1024), (16, 1024), (300, 4096)]


def values(seed, shape):
    """A rank's input, or for the seed 2 the bias."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def swap(folder, rank, handle):
    torch.save(handle, folder / f"new{rank}")
    (folder / f"new{rank}").rename(folder / f"handle{rank}")
    deadline = time.monotonic() + 100
    while not (folder / f"handle{1 - rank}").exists():
        assert time.monotonic() < deadline, "the other rank has not started"
        time.sleep(0.01)
    return [torch.load(folder / f"handle{each}") for each in range(2)]


def over_peers(folder, rank):
    buffer, barrier = ops.car_tensor(), ops.car_tensor()
    barrier.zero_()
    torch.cuda.synchronize()
    handles = swap(folder, rank, [ops.car_ipc_handle(barrier), ops.car_ipc_handle(buffer)])
    ops.car_init(rank, 2, barrier, [pair[0] for pair in handles], buffer, [pair[1] for pair in handles])
    results = {"kinds": [(t.shape, t.dtype, t.device.type) for t in (buffer, handles[0][0])]}
    for shape in SHAPES:
        source, bias = values(rank, shape).cuda(), values(2, shape).cuda()
        for name in SUMS:
            apart, in_place = torch.zeros_like(source), source.clone()
            getattr(ops, name)(apart, source)
            getattr(ops, name)(in_place, in_place, bias)
            results[name, shape, False], results[name, shape, True] = apart.cpu(), in_place.cpu()
        staged, total = buffer[: source.numel()].view(shape).copy_(source), torch.zeros_like(source)
        ops.one_shot_car_allreduce(total, staged)
        assert torch.equal(total.cpu(), results[SUMS[0], shape, False]), "the buffer is no valid source"
        for last in (False, True):
            share = torch.zeros_like(source.chunk(2, int(last))[0]).contiguous()
            ops.car_reducescatter(share, source, last)
            results["car_reducescatter", shape, last] = share.cpu()
    # FBGEMM keeps no reference to them.
    return results, (buffer, barrier)


def over_nccl(folder, rank):
    """Each process is alone in its communicators, since NCCL refuses two ranks on a GPU."""
    unique = ops.nccl_get_unique_id()
    ops.nccl_comm_init_rank(1, 0, unique)
    ops.nccl_init(0, 1, str(folder / f"id{rank}"), 1)
    source = values(0, SHAPES[1]).cuda()
    calls = {
        "allreduce": lambda target: ops.nccl_allreduce(target, source, comm_idx=1),
        "bias": lambda target: ops.nccl_allreduce(target, source, values(2, 1024).cuda()),
        "allgather": lambda target: ops.nccl_allgather(target, source),
        "reducescatter": lambda target: ops.nccl_reducescatter(target, source),
        "broadcast": lambda target: ops.nccl_broadcast(source, target, 0),
        "alltoall": lambda target: ops.nccl_alltoall([target], [source]),
        "alltoall_single": lambda target: ops.nccl_alltoall_single(target, source, 1),
    }
    results = {"id": torch.zeros_like(unique)}
    for name, call in calls.items():
        call(target := torch.zeros_like(source))
        results[name] = target.cpu()
    return results


def alone():
    """What a call gives when the other rank has died."""
    from fbgemm_gpu import faults

    target = torch.ones(64, device="cuda")
    ops.one_shot_car_allreduce(target, target)
    try:
        faults.check()
    except RuntimeError as error:
        return str(error), target.cpu()


if __name__ == "__main__":
    import fbgemm_gpu.experimental.gen_ai

    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    peers, _buffers = over_peers(folder, rank)
    found = {"peers": peers, "schemas": operators.schemas(NAMES)}
    if rank == 0:
        found["nccl"] = over_nccl(folder, rank)
        found["alone"] = hasattr(fbgemm_gpu, "fbgemm_rs_version") and alone()
    torch.save(found, folder / f"results{rank}")
    os._exit(0)
