"""Which directory a stored module opens.

TorchRec names one root directory for all its modules, ranks and runs. So each run gets a directory `job-*` there, with
one inside it for each module and rank. The root itself counts as the oldest job, since 0.1.0 has put the latter there.
"""

import collections
import contextlib
import itertools
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

#: It says which part of a model a directory holds, and when its first checkpoint was, after which it is written.
_SHARD = "shard.json"
_STORE = "store.json"
#: It has the step of the last checkpoint, and which checkpoint of which run that was.
_LAST = "last.json"
#: How many modules of this process have been alike in some way. All ranks count the same.
_ROUNDS: collections.Counter[tuple[object, ...]] = collections.Counter()
_AGREED: dict[str, str] = {}


@dataclass(frozen=True)
class Directory:
    path: Path
    #: What `_SHARD` is to say of a directory that is new. Such a one is removed unless it has had a checkpoint.
    shard: dict[str, Any] | None = None
    #: The first row and column of each shard in its table, where a framework has said so.
    origins: list[list[int]] = field(default_factory=list)
    #: In a job, a name that all ranks and modules of this run have. A job that resumes is another run.
    run: str | None = None
    #: If it resumes, a name that it shares with the directories that must be of the same checkpoint.
    group: str | None = None
    _checkpoints: Iterator[int] = field(default_factory=itertools.count)

    def place(self, origins: list[list[int]]) -> None:
        """A module is made without these, so they are checked only afterwards."""
        if (recorded := _record(self.path).get("origins")) and recorded != origins:
            raise OSError(
                f"{self.path} cannot resume under another sharding plan: its shards start at the rows and columns "
                f"{recorded}, and this rank's at {origins}"
            )
        self.origins[:] = origins

    def check_same_checkpoint(self, step: int) -> None:
        """The steps of one checkpoint can differ, as after an update that has skipped all of one rank's rows."""
        if self.group is None:
            return
        name = self._checkpoint_name(step)
        first = json.loads(_agree(self.group, json.dumps({"step": step, "name": name, "path": str(self.path)})))
        if step != first["step"] and (name is None or name != first["name"]):
            raise OSError(
                f"{self.path} is at step {step}, but {first['path']} at step {first['step']}: the job has ended "
                'between their checkpoints. Load a whole checkpoint without `resume`, or pass `resume="mixed"` '
                "to go on with each directory as it is"
            )

    def _checkpoint_name(self, step: int) -> str | None:
        """The file is written after the checkpoint and is not synced, so it may be missing, cut or out of date."""
        try:
            last = json.loads((self.path / _LAST).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return str(last["name"]) if last["step"] == step else None

    def mark_checkpoint(self, step: int) -> None:
        if self.run is not None:
            (self.path / _LAST).write_text(json.dumps({"step": step, "name": f"{self.run}/{next(self._checkpoints)}"}))
        if self.shard is not None and not (self.path / _SHARD).exists():
            temporary = self.path / f"{_SHARD}.new"
            with open(temporary, "w") as file:
                json.dump({"shard": self.shard, "origins": self.origins, "made": time.time_ns()}, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.rename(self.path / _SHARD)
            # Each of these has a new entry, which a power loss must not take back.
            for changed in (self.path, self.path.parent, self.path.parent.parent):
                descriptor = os.open(changed, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove_if_unused(self, process: int) -> None:
        if self.shard is not None and process == os.getpid() and not (self.path / _SHARD).exists():
            shutil.rmtree(self.path, ignore_errors=True)
            if self.path.parent.name.startswith("job-"):
                # It stays if another module has a directory there.
                with contextlib.suppress(OSError):
                    self.path.parent.rmdir()


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def names_hash(names: list[str] | None) -> int:
    return zlib.crc32("\n".join(names or ()).encode())


def _disks(root: str) -> list[Path]:
    """As in FBGEMM, commas separate several disks. 0.1.0 took them for a part of one path, whose stores still open."""
    whole = Path(root)
    if "," not in root or (whole / _STORE).exists() or any(whole.glob(f"tables-*/{_STORE}")):
        return [whole]
    return [Path(part.strip()) for part in root.split(",") if part.strip()]


def _unique_name(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"


def _record(directory: Path) -> dict[str, Any]:
    """What a directory with a checkpoint says of itself. One of 0.1.0 says nothing."""
    return json.loads((directory / _SHARD).read_bytes()) if (directory / _SHARD).exists() else {"made": 0}


def _newest_job(disks: list[Path]) -> tuple[str | None, dict[str, Path]]:
    """Its name, and by theirs its directories that have had a checkpoint. The root's own job has an empty name."""
    jobs: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for disk in disks:
        for file in disk.glob(f"tables-*/{_STORE}"):
            jobs[""][file.parent.name] = file.parent
        for file in disk.glob(f"job-*/tables-*/{_SHARD}"):
            jobs[file.parents[1].name][file.parent.name] = file.parent
    newest = max(
        jobs, key=lambda job: max(_record(directory)["made"] for directory in jobs[job].values()), default=None
    )
    return newest, {} if newest is None else jobs[newest]


def _next_round(*what: object) -> int:
    _ROUNDS[what] += 1
    return _ROUNDS[what]


def _agree(key: str, own: str) -> str:
    """What was first proposed, by any module of any rank. It is no collective: a rank without tables has no module."""
    if rank_and_ranks()[1] == 1:
        return _AGREED.setdefault(f"{os.getpid()}/{key}", own)
    # The ranks' store may outlast a restart.
    key = f"fbgemm_rs/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{key}"
    return dist.distributed_c10d._get_default_store().compare_set(key, "", own).decode()


def for_copy(root: str) -> Directory:
    """A directory that no job resumes from."""
    return Directory(_disks(root)[0] / _unique_name("copy"), {})


def choose(root: str, names: list[str] | None, resume: bool | None, buckets: object) -> Directory:
    """`buckets` says which ids a rank's growing tables have."""
    disks = _disks(root)
    rank, ranks = rank_and_ranks()
    disk = disks[(rank + names_hash(names)) % len(disks)]
    name = f"tables-{names_hash(names):08x}-rank-{rank}"
    newest, found = _newest_job(disks) if resume else (None, {})
    if not names and resume is not False and newest is None:
        return Directory(next((own for own in disks if (own / _STORE).exists()), disk))

    shard = {"tables": list(names or ()), "rank": rank, "ranks": ranks, "buckets": buckets}
    # The modules of one model have other names, and so are of one round and one job.
    new_job = _agree(f"new/{bool(resume)}/{_next_round(name, root, bool(resume))}", _unique_name("job"))
    job = new_job if newest is None else newest
    # Ranks on other machines have other disks, where the newest job may be another.
    own = "new" if job == new_job else f"old/{job}"
    is_agreed = not resume or ranks == 1 or _agree(f"{names_hash(names)}/{_next_round(name)}", own) == own
    if is_agreed and job == new_job and not (disk / job / name).exists():
        return Directory(disk / job / name, shard, run=new_job)

    has_as_many_ranks = all(int(other.rpartition("-")[2]) < ranks for other in found)
    if not (is_agreed and name in found and has_as_many_ranks and _record(found[name]).get("shard", shard) == shard):
        raise OSError(
            f"the tables {names} on rank {rank} of {ranks} cannot resume: the last job in {root} had another "
            f"sharding plan, or ended before this rank's first checkpoint. It has left {sorted(found)}"
        )
    # Each rank may have a root of its own.
    group = f"checkpoint/{new_job}/{job}/{root if ranks == 1 else ''}"
    return Directory(found[name], run=new_job, group=group)
