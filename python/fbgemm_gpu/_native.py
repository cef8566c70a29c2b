"""What the shared library has besides its operators. crates/torch/src/python describes each function."""

import os
from typing import Any

from ._library import Owner, as_float, call, new_hold

_build = call("process::describe")
VERSION: str = _build["version"]
HAS_EMULATOR: bool = _build["has_emulator"]
CACHE_COUNTERS: int = _build["cache_counters"]


class OptimizerFacts:
    states: list[tuple[str, bool]]
    counts: bool
    uses_step: bool
    corrects_by_step: bool
    rounds_state: bool
    warning: str | None

    def __init__(self, description: str) -> None:
        facts = call("training::optimizer_facts", description)
        self.hyper_parameters = [float(number) for number in facts.pop("hyper_parameters")]
        vars(self).update(facts)


class Step(Owner):
    """A training module's tables and optimizer, which operators find by the handle."""

    handle: int

    def __init__(self, plan: str, optimizer: str, in_second: list[bool], splits_state: bool) -> None:
        super().__init__(call("training::new_step", plan, optimizer, in_second, splits_state))


class StepShapes:
    feature_dims: list[int]
    pooled: bool
    elements: int
    table_dtype: str
    output_dtype: str
    saved_words: list[int]

    def __init__(self, handle: int) -> None:
        vars(self).update(call("training::step_shapes", handle))


class Hold(Owner):
    """Where a forward call leaves its source's hold on the rows."""

    def __init__(self) -> None:
        self.owner = self.handle = new_hold()


class InferencePlan(Owner):
    def __init__(self, description: str) -> None:
        self.owner = call("cache::new_inference_plan", description)
        self.description = description


class HostMemory(Owner):
    """Zeroed memory that a GPU and the host reach at one address."""

    address: int
    bytes: int
    managed: bool

    @classmethod
    def allocate(cls, ordinal: int, size: int, managed: bool, on_host: bool) -> "HostMemory":
        return cls(call("memory::allocate", ordinal, size, managed, on_host))

    @classmethod
    def find(cls, address: int) -> "HostMemory | None":
        found = call("memory::find", address)
        return None if found is None else cls(found)


class RowCache(Owner):
    handle: int

    def __init__(self, ordinal: int, tables: str, sizing: str) -> None:
        super().__init__(call("cache::new_row_cache", ordinal, tables, sizing))


class GrowingBags(Owner):
    handle: int

    def __init__(self, plan: InferencePlan, fallbacks: list[bytes], disk: tuple[str, int] | None = None) -> None:
        """`disk` is a directory and the bytes of its cache."""
        encoded = disk and (os.fsencode(disk[0]), disk[1])
        super().__init__(call("cache::new_growing_bags", plan.description, fallbacks, encoded))

    def checkpoint(self) -> None:
        call("cache::checkpoint", self.handle)

    def marks(self) -> list[object]:
        return list(call("cache::marks", self.handle))

    def feeds(self) -> str:
        return str(call("cache::feeds", self.handle))

    def set_feeds(self, feeds: str) -> None:
        call("cache::set_feeds", self.handle, feeds)

    def evict_before(self, time: int) -> None:
        call("cache::evict_before", self.handle, time)

    def row_count(self, table: int) -> int:
        return int(call("cache::row_count", self.handle, table))


class StoredBags(Owner):
    handle: int

    def __init__(
        self,
        step: int,
        directory: str | None,
        memory: int,
        seed: int,
        rounding_counter: int,
        first_values: tuple[float, float],
        growing: bool,
        by_count: bool | None,
        cache: dict[str, int],
    ) -> None:
        options = {
            **cache,
            "directory": None if directory is None else os.fsencode(directory),
            "memory": memory,
            "seed": seed,
            "rounding_counter": rounding_counter,
            "range": [as_float(end) for end in first_values],
            "growing": growing,
            "by_count": by_count,
        }
        super().__init__(call("stored::open", step, options))

    def _call(self, function: str, *arguments: object) -> Any:
        return call(f"stored::{function}", self.handle, *arguments)

    def checkpoint(self, attachment: bytes | None) -> None:
        self._call("checkpoint", attachment)

    def attachment(self) -> bytes:
        return bytes(self._call("attachment"))

    def current_attachment(self) -> bytes:
        return bytes(self._call("current_attachment"))

    def attach(self, attachment: bytes) -> None:
        self._call("attach", attachment)

    def layout(self) -> str:
        return str(self._call("layout"))

    def progress(self) -> str:
        return str(self._call("progress"))

    def sightings(self) -> bytes:
        return bytes(self._call("sightings"))

    def set_sightings(self, sightings: bytes) -> None:
        self._call("set_sightings", sightings)

    def set_progress(self, progress: str) -> None:
        self._call("set_progress", progress)

    def max_rows(self, rows: list[int]) -> int:
        return int(self._call("max_rows", rows))

    def set_learning_rate(self, lr: float) -> None:
        self._call("set_learning_rate", as_float(lr))

    def step(self) -> int:
        return int(self._call("step"))

    def skipped_rows(self) -> int:
        return int(self._call("skipped_rows"))

    def expected_step(self) -> int:
        """The step, unless an update has skipped all its rows or a graph has made one. It does not wait for a GPU."""
        return int(self._call("expected_step"))

    def set_step(self, step: int) -> None:
        self._call("set_step", step)

    def set_time(self, time: int) -> None:
        self._call("set_time", time)

    def row_count(self, table: int) -> int:
        return int(self._call("row_count", table))

    def evict(self, table: int, rules: dict[str, float]) -> int:
        whole = ("max_age", "kept_rows")
        encoded = {name: int(value) if name in whole else as_float(value) for name, value in rules.items()}
        return int(call("eviction::evict", self.handle, table, encoded))

    def count_updates(self, counts: bool) -> None:
        call("eviction::count_updates", self.handle, counts)

    def protect(self, table: int) -> None:
        call("eviction::protect", self.handle, table)

    def set_max_tracked_changes(self, rows: int) -> None:
        call("eviction::set_max_tracked_changes", self.handle, rows)

    def statistics(self) -> list[int]:
        return list(self._call("statistics"))


def schemas() -> list[tuple[str, str]]:
    return [(namespace, schema) for namespace, schema in call("process::schemas")]


def fakes() -> list[tuple[str, str]]:
    return [(name, source) for name, source in call("process::fakes")]


def cache_shapes(tables: str, sizing: str) -> str:
    return str(call("cache::shapes", tables, sizing))


def check_plan(description: str) -> int:
    return int(call("training::check_plan", description))


def memory_limit() -> int:
    return int(call("memory::limit"))


def prefer_huge_pages(address: int, size: int) -> None:
    call("memory::prefer_huge_pages", address, size)


def check_room(size: int) -> None:
    call("memory::check_room", size)


def open_gpus() -> list[int]:
    return list(call("process::open_gpus"))


def fail_at_exit() -> None:
    call("process::fail_at_exit")


def set_strict(strict: bool) -> None:
    call("process::set_strict", bool(strict))


def check(ordinal: int) -> None:
    call("process::check", ordinal)


def emulate(on: bool) -> None:
    call("process::emulate", on)
