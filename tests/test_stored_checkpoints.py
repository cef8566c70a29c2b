"""How stored tables are saved, and which folder a module opens."""

import copy
import gc
import io
import os
from pathlib import Path

import process_groups
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed_checkpoint
from fbgemm_gpu import _native
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BackendType, EvictionPolicy, KVZCHParams
from fbgemm_gpu.tbe.ssd import _directories, _eviction
from test_stored import contents, existing, growing, same, stored, train
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

TABLE = [(50, 4)]
DECAYING = {
    "eviction_trigger_mode": 3,
    "eviction_strategy": 1,
    "counter_thresholds": [1],
    "counter_decay_rates": [0.75],
}


def through_torch_save(source, target, folder):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def through_a_distributed_checkpoint(source, target, folder):
    offloaded = get_model_state_dict(source, options=StateDictOptions(cpu_offload=True))
    distributed_checkpoint.async_save({"model": offloaded}, checkpoint_id=folder).result()
    distributed_checkpoint.load(state := {"model": target.state_dict()}, checkpoint_id=folder)
    with pytest.raises(RuntimeError, match="call `load_state_dict`"):
        train(target, [1])
    target.load_state_dict(state["model"])


def directly(source, target, folder):
    target.load_state_dict({name: value.detach().cpu().clone() for name, value in source.state_dict().items()})


@pytest.mark.filterwarnings("ignore:.*torch.distributed")
@pytest.mark.parametrize("transfer", [through_torch_save, through_a_distributed_checkpoint, directly])
@pytest.mark.parametrize("backend", ["DRAM", "SSD"])
def test_a_state_dict_restores_exactly_its_rows(tmp_path, backend, transfer):
    source = growing(tmp_path / "a", backend, **DECAYING)
    torch.manual_seed(1)
    target = growing(tmp_path / "b", backend, **DECAYING)
    train(source, [1, 2, 2**62]), train(source, [2, 2**62]), train(source, [2]), source.evict_rows()
    train(target, [2, 77])
    transfer(source, target, tmp_path / "saved")
    # Counts keep their fractions, and new rows their first values.
    for module in (source, target):
        assert existing(module) == [2, 2**62]
        module.evict_rows(), module.evict_rows(), train(module, [5])
    same([existing(target), contents(target)], [[2, 5], contents(source)])


def test_a_loaded_state_lasts_in_the_folder(tmp_path):
    source = stored(tmp_path / "a", TABLE)
    torch.manual_seed(1)
    target = stored(tmp_path / "b", TABLE)
    train(source, [1])
    target.load_state_dict(source.state_dict())
    target.flush()
    del target
    same(contents(stored(tmp_path / "b", TABLE)), contents(source))


def test_a_state_that_does_not_fit_changes_nothing(tmp_path):
    source, module = growing(tmp_path / "a"), stored(tmp_path / "b", TABLE)
    train(source, list(range(500))), train(module, [1])
    before = contents(module)
    with pytest.raises(ValueError, match="holds other tables"):
        module.load_state_dict(source.state_dict())
    cut = copy.deepcopy(module.state_dict())
    del cut["_extra_state"].take()["tables"][0]["momentum1"]
    with pytest.raises(ValueError, match="must have `momentum1`"):
        module.load_state_dict(cut)
    # So a `state_dict` of 0.1.0 looks.
    module.load_state_dict({"placeholder_autograd_tensor": torch.zeros(0)})
    same(contents(module), before)

    parameters = KVZCHParams([(2, 4)], [100], eviction_policy=EvictionPolicy())
    small = stored(tmp_path, [(9, 4)], backend_type=BackendType.DRAM, kv_zch_params=parameters, l2_cache_size=1e-5)
    train(small, [3])
    with pytest.raises(torch.OutOfMemoryError, match="has 500 rows"):
        small.load_state_dict(source.state_dict())
    assert existing(small) == [3]


def job(directory, ids=(), names=("t",), flush=True, **options):
    """The rows that a job ends with."""
    module = stored(directory, TABLE, table_names=list(names), **options)
    if ids:
        train(module, ids)
    if flush:
        module.flush()
    return module.debug_split_embedding_weights()[0]


def test_a_named_module_starts_anew_and_keeps_what_others_left(tmp_path):
    untrained, first = job(tmp_path, resume=True, flush=False), job(tmp_path, [1])
    same(job(tmp_path, flush=False), untrained)
    job(tmp_path, [2], flush=False)
    same(job(tmp_path, resume=True), first)
    (kept,) = tmp_path.glob("job-*/*")
    last = job(tmp_path, [3])
    same([job(tmp_path, resume=True), contents(stored(kept, TABLE))[0][0]], [last, first])
    with pytest.raises(OSError, match="another sharding plan"):
        job(tmp_path, names=["t", "u"], resume=True)


@pytest.mark.parametrize("first", [None, True])
def test_the_modules_of_one_model_are_one_job(tmp_path, first):
    for directory in (tmp_path / "run1", tmp_path / "run2"):
        expected = [job(directory, [row], [name], resume=first) for row, name in enumerate("ab")]
        same([job(directory, names=[name], resume=True) for name in "ab"], expected)


def test_a_mix_of_checkpoints_resumes_only_on_request(tmp_path):
    def jobs(ids, flushed="ab", **options):
        return [job(tmp_path, ids, [name], name in flushed, **options) for name in "ab"]

    old = jobs([1])
    new = jobs([2], "a", resume=True)
    with pytest.raises(OSError, match='at step 1, but .* at step 2.*resume="mixed"'):
        jobs([], "", resume=True)
    gc.collect()
    same(jobs([], resume="mixed"), [new[0], old[1]])
    # Their steps still differ, but they are of one checkpoint now.
    same(jobs([], "", resume=True), [new[0], old[1]])
    for file in tmp_path.glob("*/*/last.json"):
        file.write_bytes(b"")
    with pytest.raises(OSError, match="between their checkpoints"):
        jobs([], "", resume=True)


def test_the_folders_of_the_first_release_resume(tmp_path):
    for directory in (tmp_path / "plain", tmp_path / "with,comma"):
        made = stored(tmp_path / "made", TABLE)
        train(made, [1])
        made.flush()
        expected = made.debug_split_embedding_weights()[0]
        del made
        directory.mkdir()
        (tmp_path / "made").rename(directory / f"tables-{_directories.names_hash(['t']):08x}-rank-0")
        same(job(directory, resume=True), expected)


def test_commas_part_disks(tmp_path):
    disks = [tmp_path / name for name in "ab"]
    directory = ",".join(map(str, disks))
    modules = [stored(directory, TABLE, table_names=[name]) for name in "tuvwpq"]
    assert {Path(module.ssd_directory).parents[1] for module in modules} == set(disks) == set(tmp_path.iterdir())
    expected = job(directory, [1])
    same(job(",".join(map(str, disks[::-1])), resume=True), expected)


def one_rank(folder):
    rank = dist.get_rank()
    expected = job(folder, [rank])
    dist.barrier()
    same(job(folder, resume=True), expected)
    dist.barrier()
    # Only the first rank makes the next checkpoint.
    job(folder, [7], flush=rank == 0, resume=True)
    for turn in range(2):
        dist.barrier()
        if turn == rank == 0:
            job(folder, flush=False, resume=True)
        if turn == rank == 1:
            with pytest.raises(OSError, match="at step 1, but .* at step 2"):
                job(folder, resume=True)
    dist.barrier()
    # The next job ends before the second rank's checkpoint, which must not go back to the job before.
    job(folder, [5], flush=rank == 0)
    dist.barrier()
    if rank == 1:
        with pytest.raises(OSError, match="before this rank's first checkpoint"):
            job(folder, resume=True)


def test_ranks_resume_from_one_job_of_their_number(tmp_path):
    process_groups.run("cpu", tmp_path, one_rank, tmp_path, start_method="spawn")
    with pytest.raises(OSError, match="on rank 0 of 1"):
        job(tmp_path, resume=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_folder(tmp_path):
    module = stored(tmp_path, TABLE)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    list(loader)
    train(module, [1])
    module.flush()
    expected = contents(module)
    del module
    gc.collect()
    same(contents(stored(tmp_path, TABLE)), expected)


def test_the_ranks_of_a_machine_share_its_memory(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert (
        0
        < 8 * _eviction.own_memory()
        <= _native.memory_limit()
        <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
