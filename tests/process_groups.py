"""Process groups for tests. Given a script and its arguments, this runs it and fails if a group outlives it."""

import contextlib
import datetime
import gc
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def as_rank(rank, world, kind, folder, work, *arguments):
    """Calls `work(*arguments)` in a group, on devices of this kind."""
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world))
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/ranks", datetime.timedelta(seconds=120), world, rank)
    work(*arguments)
    dist.barrier()
    # A model that waits for the collector would keep Gloo's threads, which can abort the process as it exits.
    gc.collect()
    dist.destroy_process_group()


def run(kind, folder, work, *arguments, start_method="fork"):
    """Calls `work(*arguments)` on two CPU ranks, or on one GPU."""
    if kind == "cuda":
        as_rank(0, 1, kind, folder, work, *arguments)
    else:
        shared = (2, kind, folder, work, *arguments)
        torch.multiprocessing.start_processes(as_rank, shared, nprocs=2, start_method=start_method)


def has_workers():
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if "gloo_runloop" in Path(f"/proc/self/task/{thread}/comm").read_text():
                return True
    return False


if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    # The system still lists a thread for a moment after it has been joined.
    deadline = time.monotonic() + 30
    while has_workers():
        assert time.monotonic() < deadline, "Gloo's threads outlive the script"
        time.sleep(0.01)
