"""Carries out an `EvictionPolicy` on growing tables."""

import os
import time

from ... import _native
from ...split_table_batched_embeddings_ops_common import EvictionPolicy
from ._store import Store

_NEVER, _BY_STEPS, _BY_MEMORY, _MANUAL, _BY_ROWS, _BY_FREE_MEMORY = range(6)
_AGE, _COUNT, _AGE_AND_COUNT = range(3)


def now() -> int:
    """The clock of the rows' ages, in milliseconds. It runs on between processes."""
    return time.time_ns() // 1_000_000


def _free_memory() -> int:
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:"))


def own_memory() -> int:
    """This rank's share of the RAM that its machine, or its container, allows."""
    return _native.memory_limit() // max(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class Eviction:
    def __init__(self, policy: EvictionPolicy, tables: int) -> None:
        policy.validate()
        self.policy = policy
        self.enabled = policy.eviction_trigger_mode != _NEVER
        if self.enabled and policy.eviction_strategy not in (_AGE, _COUNT, _AGE_AND_COUNT):
            raise NotImplementedError(f"`eviction_strategy` must be 0, 1 or 2, but is {policy.eviction_strategy}")
        for name in ("ttls_in_mins", "counter_thresholds", "counter_decay_rates", "training_id_eviction_trigger_count"):
            if self.enabled and len(values := getattr(policy, name) or [0] * tables) != tables:
                raise ValueError(f"`{name}` must have a value for each of the {tables} tables, but is {values}")
        self._tables = tables
        self._not_before = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return Eviction, (self.policy, self._tables)

    @property
    def by_count(self) -> bool | None:
        """The order in which rows go at the memory limit, if any may."""
        return self.policy.eviction_strategy != _AGE if self.enabled else None

    @property
    def memory(self) -> int | None:
        threshold = self.policy.eviction_mem_threshold_gb if self.policy.eviction_trigger_mode == _BY_MEMORY else None
        return int(threshold * 2**30) if threshold else None

    def run(self, store: Store) -> int:
        """A lifetime or a threshold of zero evicts nothing."""
        policy = self.policy
        evicted = 0
        store.before_change()
        store.native.set_time(now())
        for table in range(self._tables if self.enabled else 0):
            age: int | None = None
            count: float | None = None
            decay = 1.0
            if policy.eviction_strategy != _COUNT and policy.ttls_in_mins:
                age = int(policy.ttls_in_mins[table] * 60_000)
            if policy.eviction_strategy != _AGE and policy.counter_thresholds and policy.counter_decay_rates:
                count = policy.counter_thresholds[table]
                decay = policy.counter_decay_rates[table]
            if 0 not in (age, count):
                evicted += store.native.evict(table, age, count, decay)
        return evicted

    def after_update(self, store: Store) -> None:
        policy = self.policy
        mode = self.policy.eviction_trigger_mode
        if mode == _BY_STEPS and store.native.step() % (policy.eviction_step_intervals or 1) == 0:
            self.run(store)
        elif time.monotonic() >= self._not_before and self._is_over_limit(store):
            self.run(store)
            enough = policy.interval_for_sufficient_eviction_s
            too_few = policy.interval_for_insufficient_eviction_s
            self._not_before = time.monotonic() + (too_few if self._is_over_limit(store) else enough)

    def _is_over_limit(self, store: Store) -> bool:
        policy = self.policy
        mode = self.policy.eviction_trigger_mode
        if mode == _BY_FREE_MEMORY and store.native.step() % (policy.eviction_free_mem_check_interval_batch or 1) == 0:
            return _free_memory() < (policy.eviction_free_mem_threshold_gb or 0) * 2**30
        limits = policy.training_id_eviction_trigger_count if mode == _BY_ROWS else None
        return any(0 < limit < store.native.row_count(table) for table, limit in enumerate(limits or ()))
