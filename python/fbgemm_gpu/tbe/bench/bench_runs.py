"""Times a function on batches, in seconds: by events if the batches are on a GPU, and else by the clock."""

import functools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..utils.requests import TBERequest

__all__ = [
    "bench_warmup",
    "bench_warmup_with_spec",
    "benchmark_cpu_requests",
    "benchmark_pipelined_requests",
    "benchmark_requests",
    "benchmark_requests_with_spec",
    "benchmark_vbe",
]

_Function = Callable[..., Any]
_LOG_INTERVAL = 100


class _Timer:
    """Collects the times of `with timer.lap()` bodies, without waiting for a GPU between them."""

    def __init__(self, device: torch.device, flush_megabytes: int = 0) -> None:
        self._device = device
        self._is_gpu = device.type == "cuda"
        self._flushed = torch.empty(flush_megabytes << 20 if self._is_gpu else 0, dtype=torch.uint8, device=device)
        self._laps: list[tuple[Any, Any]] = []

    def _now(self) -> Any:
        if not self._is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    @contextmanager
    def lap(self) -> Iterator[None]:
        self._flushed.zero_()
        start = self._now()
        yield
        self._laps.append((start, self._now()))

    def times(self) -> list[float]:
        if not self._is_gpu:
            return [end - start for start, end in self._laps]
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(end) / 1000 for start, end in self._laps]

    def typical(self, is_median: bool) -> float:
        return statistics.median(self.times()) if is_median else statistics.fmean(self.times())


def _gradient(output: Tensor, grad: Tensor | None) -> Tensor:
    return torch.rand_like(output) if grad is None else grad


def _warm_up(
    batch: Sequence[Any], milliseconds: int | None, runs: int, func: _Function, backward: bool, grad: Tensor | None
) -> None:
    end = time.perf_counter() + (milliseconds or 0) / 1000
    done = 0
    while time.perf_counter() < end if milliseconds else done < runs:
        output = func(*batch)
        if backward:
            output.backward(_gradient(output, grad))
        done += 1


def bench_warmup(
    request: TBERequest,
    warmup_ms: int | None,
    warmup_runs: int,
    func: _Function,
    bwd_only: bool = False,
    grad: Tensor | None = None,
) -> None:
    """Calls `func(indices, offsets, weights)` for `warmup_ms`, or without that `warmup_runs` times."""
    _warm_up(request.unpack_3(), warmup_ms, warmup_runs, func, bwd_only, grad)


def bench_warmup_with_spec(
    request: TBERequest,
    warmup_ms: int | None,
    warmup_runs: int,
    func: _Function,
    bwd_only: bool = False,
    grad: Tensor | None = None,
) -> None:
    """As `bench_warmup`, but `func` also gets the batch sizes."""
    _warm_up(request.unpack_4(), warmup_ms, warmup_runs, func, bwd_only, grad)


def benchmark_requests_with_spec(
    requests: list[TBERequest],
    func: _Function,
    flush_gpu_cache_size_mb: int = 0,
    check_median: bool = False,
    num_warmups: int = 0,
    bwd_only: bool = False,
    grad: Tensor | None = None,
    nvtx_range: str = "",
    callback_after_warmup: Callable[[], None] | None = None,
    periodic_logs: bool = False,
    warmup_ms: int | None = None,
    iters: int = -1,
) -> float:
    """The mean or median time of `func(indices, offsets, weights, batch_sizes)`, or of its backward pass.

    The requests are taken in turn `iters` times, by default once each, after `warmup_ms` or `num_warmups + 1` calls.
    """
    runs = max(num_warmups, 0) + 1 if warmup_ms is None else num_warmups
    bench_warmup_with_spec(requests[0], warmup_ms, runs, func, bwd_only, grad)
    if callback_after_warmup is not None:
        callback_after_warmup()
    timer = _Timer(requests[0].indices.device, flush_gpu_cache_size_mb)
    for i in range(len(requests) if iters == -1 else iters):
        batch = requests[i % len(requests)].unpack_4()
        timed: _Function = func
        arguments: Sequence[Any] = batch
        if bwd_only:
            output = func(*batch)
            timed = output.backward
            arguments = [_gradient(output, grad)]
        with timer.lap(), torch.cuda.nvtx.range(f"{nvtx_range}-{i}") if nvtx_range else nullcontext():
            timed(*arguments)
    times = timer.times() if periodic_logs else []
    for end in range(_LOG_INTERVAL, len(times) + 1, _LOG_INTERVAL):
        mean = statistics.fmean(times[end - _LOG_INTERVAL : end])
        logging.getLogger(__name__).info("the %d calls up to call %d took %.2f us each", _LOG_INTERVAL, end, mean * 1e6)
    return timer.typical(check_median)


@functools.wraps(benchmark_requests_with_spec, assigned=())
def benchmark_requests(requests: list[TBERequest], func: _Function, *args: Any, **kwargs: Any) -> float:
    """As `benchmark_requests_with_spec`, with the same arguments, for `func(indices, offsets, weights)`."""
    return benchmark_requests_with_spec(requests, lambda *batch: func(*batch[:3]), *args, **kwargs)


def benchmark_cpu_requests(requests: list[TBERequest], func: _Function, num_warmups: int = 0) -> float:
    """The mean time of `func(indices, offsets, weights)`, after exactly `num_warmups` calls."""
    return benchmark_requests(requests, func, num_warmups=num_warmups, warmup_ms=0)


def benchmark_pipelined_requests(
    requests: list[TBERequest],
    func1: _Function,
    func2: _Function,
    flush_gpu_cache_size_mb: int = 0,
    check_median: bool = False,
) -> tuple[float, float]:
    """The mean or median times of two functions that get each batch in turn, such as a prefetch and a lookup."""
    device = requests[0].indices.device
    first = _Timer(device, flush_gpu_cache_size_mb)
    second = _Timer(device)
    for request in requests:
        with first.lap():
            func1(*request.unpack_3())
        with second.lap():
            func2(*request.unpack_3())
    return first.typical(check_median), second.typical(check_median)


def benchmark_vbe(
    requests: list[tuple[Tensor, Tensor, Tensor | None]], func: _Function, num_warmups: int = 0
) -> tuple[float, float]:
    """The median times of the forward and the backward pass of `func`, on tuples of its arguments."""
    _warm_up(requests[0], None, num_warmups, func, True, None)
    forward = _Timer(requests[0][0].device)
    backward = _Timer(requests[0][0].device)
    for batch in requests:
        with forward.lap():
            output = func(*batch)
        gradient = torch.rand_like(output)
        with backward.lap():
            output.backward(gradient)
    return forward.typical(is_median=True), backward.typical(is_median=True)
