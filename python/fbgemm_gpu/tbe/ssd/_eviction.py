"""Carries out an `EvictionPolicy` on growing tables."""

import math
import os
import threading
import time

from ... import _native
from ...split_table_batched_embeddings_ops_common import EvictionPolicy
from ._store import Store

_NEVER, _BY_STEPS, _BY_MEMORY, _MANUAL, _BY_ROWS, BY_FREE_MEMORY = range(6)
_AGE, _COUNT, _AGE_AND_COUNT, _NORM, _TIME_THRESHOLD, _SCORE = range(6)
#: A policy that goes by memory runs when all but one part in this many are taken, before new rows displace others.
_SPARE_SHARE = 16
#: Counting the rows waits for a GPU, so a limit on them may be passed by one part in this many before that is noticed.
_OVERSHOOT_SHARE = 64
#: The lists of a policy, and the largest value that each may have.
_PER_TABLE = {
    "ttls_in_mins": math.inf,
    "counter_thresholds": math.inf,
    "counter_decay_rates": 1,
    "l2_weight_thresholds": math.inf,
    "feature_score_counter_decay_rates": 1,
    "training_id_eviction_trigger_count": math.inf,
    "training_id_keep_count": math.inf,
    "enable_eviction_for_feature_score_eviction_policy": 1,
}


def now() -> int:
    """The clock of the rows' ages, in milliseconds. It runs on between processes."""
    return time.time_ns() // 1_000_000


def _local_ranks() -> int:
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _kernel_figure(path: str, name: str) -> int:
    """In bytes."""
    with open(path) as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:"))


def free_memory() -> int:
    """What the machine has available or, if that is less, what ranks like this one leave of their container's limit."""
    left = _native.memory_limit() - _local_ranks() * _kernel_figure("/proc/self/status", "VmRSS")
    return max(0, min(left, _kernel_figure("/proc/meminfo", "MemAvailable")))


def own_memory() -> int:
    """This rank's share of the RAM that its machine, or its container, allows."""
    return _native.memory_limit() // _local_ranks()


class Eviction:
    def __init__(self, policy: EvictionPolicy, tables: int, has_directory: bool = False) -> None:
        policy.validate()
        self.policy = policy
        # Rows that are to be written back only leave the RAM, which a directory's cache sees to.
        self.enabled = policy.eviction_trigger_mode != _NEVER and not (has_directory and policy.enable_ssd_writeback)
        self.by_score = self.enabled and policy.eviction_strategy == _SCORE
        for name, most in _PER_TABLE.items() if self.enabled else ():
            values = getattr(policy, name)
            if values is not None and len(values) != tables:
                raise ValueError(f"`{name}` must have a value for each of the {tables} tables, but is {values}")
            if not all(0 <= value <= most for value in values or ()):
                raise ValueError(f"`{name}` must have values from 0 to {most}, but is {values}")
        #: A run holds it.
        self.lock = threading.Lock()
        self._tables = tables
        self._has_directory = has_directory
        self._not_before = 0.0
        self._next_decay = 0.0
        #: No limit on rows is passed before the store's `arrivals` reach this.
        self._next_count = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Eviction, (self.policy, self._tables, self._has_directory)

    def with_policy(self, policy: EvictionPolicy) -> "Eviction":
        return Eviction(policy, self._tables, self._has_directory)

    @property
    def by_count(self) -> bool | None:
        """The order in which rows go at the memory limit, if any may."""
        return self.policy.eviction_strategy not in (_AGE, _TIME_THRESHOLD) if self.enabled else None

    @property
    def memory(self) -> int | None:
        threshold = self.policy.eviction_mem_threshold_gb if self.policy.eviction_trigger_mode == _BY_MEMORY else None
        return int(threshold * 2**30) if threshold else None

    def set_up(self, store: Store) -> None:
        """Tell a new store what its counts are, and which of its tables are never to lose a row."""
        if self.by_score:
            store.native.count_updates(False)
        for table in range(self._tables if self.enabled else 0):
            if not (self._is_scored(table) if self.by_score else self._rules(table)):
                store.native.protect(table)

    def _is_scored(self, table: int) -> bool:
        switches = self.policy.enable_eviction_for_feature_score_eviction_policy
        return switches is None or bool(switches[table])

    def _rules(self, table: int) -> dict[str, float]:
        """Those that an evicted row meets. A lifetime, a threshold or a number to keep of zero evicts nothing."""
        policy = self.policy

        def own(values: list[int] | list[float] | None) -> float:
            return values[table] if values else 0

        age = {"max_age": min(own(policy.ttls_in_mins) * 60_000, 2**63)}
        count = {"min_count": own(policy.counter_thresholds)}
        kept = {"kept_rows": min(own(policy.training_id_keep_count), 2**63)}
        rules = {
            _AGE: age,
            _COUNT: count,
            _AGE_AND_COUNT: age | count,
            _NORM: {"min_norm": own(policy.l2_weight_thresholds)},
            _TIME_THRESHOLD: age,
            _SCORE: (age if age["max_age"] else kept) if self._is_scored(table) else {},
        }[policy.eviction_strategy]
        return rules if all(rules.values()) else {}

    def run(self, store: Store) -> int:
        """Returns the number of rows that have gone."""
        if not self.enabled:
            return 0
        policy = self.policy
        decays = policy.counter_decay_rates if policy.eviction_strategy in (_COUNT, _AGE_AND_COUNT) else None
        if self.by_score and time.monotonic() >= self._next_decay:
            decays = policy.feature_score_counter_decay_rates
            self._next_decay = time.monotonic() + policy.interval_for_feature_statistics_decay_s
        evicted = 0
        with self.lock:
            store.before_change()
            store.scores.flush()
            store.native.set_time(now())
            for table in range(self._tables):
                if rules := self._rules(table):
                    evicted += store.native.evict(table, rules | ({"decay": decays[table]} if decays else {}))
        return evicted

    def after_update(self, store: Store) -> None:
        if not self.enabled:
            return
        store.scores.after_update()
        policy = self.policy
        mode = policy.eviction_trigger_mode
        if mode == _BY_STEPS:
            if store.native.expected_step() % (policy.eviction_step_intervals or 1) == 0:
                self.run(store)
        elif mode == BY_FREE_MEMORY:
            if store.native.expected_step() % (policy.eviction_free_mem_check_interval_batch or 1) == 0:
                self.run_if_due(store)
        elif mode != _MANUAL and store.arrivals >= self._next_count:
            self.run_if_due(store)

    def run_if_due(self, store: Store) -> None:
        """Run if the trigger's limit is passed, and the pause after the last run is over."""
        if self.enabled and time.monotonic() >= self._not_before and self._is_over_limit(store):
            self.run(store)
            enough = self.policy.interval_for_sufficient_eviction_s
            too_few = self.policy.interval_for_insufficient_eviction_s
            self._not_before = time.monotonic() + (too_few if self._is_over_limit(store) else enough)

    def _is_over_limit(self, store: Store) -> bool:
        policy = self.policy
        mode = policy.eviction_trigger_mode
        if mode == BY_FREE_MEMORY:
            return free_memory() < (policy.eviction_free_mem_threshold_gb or 0) * 2**30
        if mode not in (_BY_MEMORY, _BY_ROWS):
            return False
        rows = [store.native.row_count(table) for table in range(self._tables)]
        if mode == _BY_MEMORY:
            most = store.native.max_rows([own + 1 for own in rows])
            limits = [(most - most // _SPARE_SHARE - 1, sum(rows))]
        else:
            triggers = policy.training_id_eviction_trigger_count or ()
            limits = [(limit, own) for limit, own in zip(triggers, rows, strict=True) if limit]
        room = min((max(limit - own + 1, limit // _OVERSHOOT_SHARE) for limit, own in limits), default=2**63)
        self._next_count = store.arrivals + room
        return any(own > limit for limit, own in limits)
