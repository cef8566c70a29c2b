"""Reports of how long a module's work takes, and how much memory it holds."""

import abc
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

__all__ = [
    "AsyncSeriesTimer",
    "AsyncSeriesTimerRecordedContext",
    "StdLogStatsReporter",
    "StdLogStatsReporterConfig",
    "TBEStatsReporter",
    "TBEStatsReporterConfig",
]

_LOG = logging.getLogger(__name__)
_Context = TypeVar("_Context")


class TBEStatsReporter(abc.ABC):
    """Receives a module's measurements."""

    @abc.abstractmethod
    def should_report(self, iteration_step: int) -> bool:
        """Whether this step is measured."""

    @abc.abstractmethod
    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """Announces the name of later reports."""

    @abc.abstractmethod
    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Takes the time of an event."""

    @abc.abstractmethod
    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: int,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Takes a size."""


@dataclass
class StdLogStatsReporter(TBEStatsReporter):
    """Logs the measurements of every `report_interval`-th step, at the level INFO."""

    report_interval: int

    def __post_init__(self) -> None:
        if self.report_interval <= 0:
            raise ValueError(f"`report_interval` must be above 0, but is {self.report_interval}")

    def should_report(self, iteration_step: int) -> bool:
        return iteration_step % self.report_interval == 0

    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """A log needs no announcement."""

    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        _LOG.info("step %d, %s %s: %s: %s %s", iteration_step, tbe_id, embedding_id, event_name, duration_ms, time_unit)

    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: int,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        _LOG.info("step %d, %s %s: %s: %d bytes", iteration_step, tbe_id, embedding_id, event_name, data_bytes)


@dataclass(frozen=True)
class TBEStatsReporterConfig:
    """Describes a reporter, which a subclass makes. An `interval` of 0 or less turns reports off."""

    interval: int = -1

    def create_reporter(self) -> TBEStatsReporter | None:
        if self.interval > 0:
            raise ValueError(f"an `interval` of {self.interval} needs a subclass, such as StdLogStatsReporterConfig")
        return None


@dataclass(frozen=True)
class StdLogStatsReporterConfig(TBEStatsReporterConfig):
    def create_reporter(self) -> TBEStatsReporter | None:
        return StdLogStatsReporter(self.interval) if self.interval > 0 else None


class AsyncSeriesTimer(Generic[_Context]):
    """Times stretches of a GPU stream without waiting for it.

    `report_functor` gets a stretch's context and milliseconds from the first `stop` after the GPU has finished it.
    """

    def __init__(self, report_functor: Callable[[_Context, float], None]) -> None:
        self._report = report_functor
        self._started: torch.Event | None = None
        self._stopped: deque[tuple[_Context, torch.Event, torch.Event]] = deque()

    @staticmethod
    def _mark(stream: torch.cuda.Stream | None) -> torch.Event:
        event = torch.Event("cuda", enable_timing=True)
        event.record(stream or torch.cuda.current_stream())
        return event

    def start(self, stream: torch.cuda.Stream | None = None) -> None:
        if self._started is not None:
            raise RuntimeError("the timer is running already")
        self._started = self._mark(stream)

    def stop(self, context: _Context, stream: torch.cuda.Stream | None = None) -> None:
        if self._started is None:
            raise RuntimeError("the timer is not running")
        self._stopped.append((context, self._started, self._mark(stream)))
        self._started = None
        while self._stopped and self._stopped[0][2].query():
            finished, start, end = self._stopped.popleft()
            self._report(finished, start.elapsed_time(end))

    def recording(
        self, context: _Context, stream: torch.cuda.Stream | None = None
    ) -> "AsyncSeriesTimerRecordedContext[_Context]":
        return AsyncSeriesTimerRecordedContext(self, context, stream)


@dataclass
class AsyncSeriesTimerRecordedContext(Generic[_Context]):
    """Times the body of a `with` statement."""

    timer: AsyncSeriesTimer[_Context]
    context: _Context
    stream: torch.cuda.Stream | None = None

    def __enter__(self) -> None:
        self.timer.start(self.stream)

    def __exit__(self, *exception: object) -> None:
        self.timer.stop(self.context, self.stream)
