"""Which folder a stored module opens.

TorchRec names one directory for all its modules, ranks and runs. So each run gets a folder `job-*` there, with a folder
for each module and rank. The directory itself counts as the oldest job, since 0.1.0 has put those folders there.
"""

import collections
import contextlib
import json
import os
import re
import shutil
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

#: It says which part of a model a folder holds. It is written after the first checkpoint.
_SHARD = "shard.json"
_STORE = "store.json"
#: How many modules of this process have had each name and directory. All ranks count alike.
_ROUNDS: collections.Counter[tuple[str, str]] = collections.Counter()


@dataclass(frozen=True)
class Folder:
    path: Path
    #: What `_SHARD` must say, for the folder of a job.
    shard: str | None = None
    #: Whether it is removed with its module, unless it has had a checkpoint.
    is_new: bool = False

    def mark_checkpoint(self) -> None:
        if self.shard is not None and not (self.path / _SHARD).exists():
            draft = self.path / f"{_SHARD}.new"
            with open(draft, "w") as file:
                file.write(self.shard)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(self.path / _SHARD)
            # Each of these has a new entry, which a power loss must not take back.
            for directory in (self.path, self.path.parent, self.path.parent.parent):
                descriptor = os.open(directory, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove_if_unused(self, process: int) -> None:
        if self.is_new and process == os.getpid() and not (self.path / _SHARD).exists():
            shutil.rmtree(self.path, ignore_errors=True)
            if self.path.parent.name.startswith("job-"):
                # It stays if another module has a folder there.
                with contextlib.suppress(OSError):
                    self.path.parent.rmdir()


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def names_hash(names: list[str] | None) -> int:
    return zlib.crc32("\n".join(names or ()).encode())


def _disks(directory: str) -> list[Path]:
    """As in FBGEMM, commas part several disks. 0.1.0 has taken them for a part of one path, whose stores still open."""
    whole = Path(directory)
    if "," not in directory or (whole / _STORE).exists() or any(whole.glob(f"tables-*/{_STORE}")):
        return [whole]
    return [Path(part.strip()) for part in directory.split(",") if part.strip()]


def _stamp() -> str:
    return f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"


def _checkpoints(disks: list[Path]) -> dict[str, dict[str, Path]]:
    """The folders that have had a checkpoint, by job and name. The directory's own job has no name."""
    jobs: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for disk in disks:
        for file in disk.glob(f"tables-*/{_STORE}"):
            jobs[""][file.parent.name] = file.parent
        for file in disk.glob(f"job-*/tables-*/{_SHARD}"):
            jobs[file.parents[1].name][file.parent.name] = file.parent
    return jobs


def _agree(key: str, own: str) -> str:
    """What the first rank has proposed. This is no collective, since a rank without tables makes no module."""
    if rank_and_ranks()[1] == 1:
        return own
    return dist.distributed_c10d._get_default_store().compare_set(f"fbgemm_rs/{key}", "", own).decode()


def for_copy(directory: str) -> Folder:
    """A folder that no job resumes from."""
    return Folder(_disks(directory)[0] / f"copy-{_stamp()}", "{}", is_new=True)


def choose(directory: str, names: list[str] | None, resume: bool | None, buckets: object) -> Folder:
    """`buckets` says which ids a rank's growing tables have."""
    disks, (rank, ranks) = _disks(directory), rank_and_ranks()
    disk = disks[(rank + names_hash(names)) % len(disks)]
    name = f"tables-{names_hash(names):08x}-rank-{rank}"
    jobs = _checkpoints(disks) if resume else {}
    if not names and resume is not False and not jobs:
        return Folder(next((own for own in disks if (own / _STORE).exists()), disk))

    # TorchRec may put each rank's number in its directory.
    pattern = re.sub(r"\d+", "", directory)
    _ROUNDS[name, pattern] += 1
    key, newest = f"{pattern}/{_ROUNDS[name, pattern]}/{bool(resume)}", max(jobs, default=None)
    kind, _, job = _agree(key, f"new/job-{_stamp()}" if newest is None else f"old/{newest}").partition("/")
    shard = json.dumps({"tables": names, "rank": rank, "ranks": ranks, "buckets": buckets})
    if kind == "new" and newest in (None, job):
        return Folder(disk / job / name, shard, is_new=True)

    found = jobs.get(job, {}) if newest == job else {}
    if name in found and (found[name] / _SHARD).exists():
        fits = (found[name] / _SHARD).read_text() == shard
    else:
        fits = name in found and all(int(other.rpartition("-")[2]) < ranks for other in found)
    if not fits:
        raise OSError(
            f"`resume=True` cannot continue the tables {names} on rank {rank} of {ranks}: the last job in {directory} "
            f"had another sharding plan, or ended before this rank's first checkpoint. It has left {sorted(found)}"
        )
    return Folder(found[name], shard)
