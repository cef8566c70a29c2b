"""How a benchmark runs."""

import enum
from dataclasses import dataclass
from typing import Any

from ._records import Command, Record, require_at_least, with_options

__all__ = ["TBEBenchmarkingConfig", "TBEBenchmarkingConfigLoader", "TBEBenchmarkingHelperText"]


@dataclass(frozen=True)
class TBEBenchmarkingConfig(Record):
    """The settings that a benchmark's script reads."""

    iterations: int
    num_requests: int
    warmup_iterations: int
    flush_gpu_cache_size_mb: int
    export_trace: bool
    trace_url: str | None
    upload_perf_data: bool

    def validate(self) -> "TBEBenchmarkingConfig":
        require_at_least(1, iterations=self.iterations, num_requests=self.num_requests)
        require_at_least(0, warmup_iterations=self.warmup_iterations)
        require_at_least(0, flush_gpu_cache_size_mb=self.flush_gpu_cache_size_mb)
        return self


class TBEBenchmarkingHelperText(enum.Enum):
    """The help of the loader's options."""

    BENCH_ITERATIONS = "The calls to time"
    BENCH_NUM_REQUESTS = "The batches that those take in turn; by default one for each"
    BENCH_WARMUP_ITERATIONS = "The calls before timing starts"
    BENCH_FLUSH_GPU_CACHE_SIZE = "The megabytes to write between calls, to empty the GPU's cache"
    BENCH_EXPORT_TRACE = "Write a trace"
    BENCH_TRACE_URL = "The trace's file"
    BENCH_UPLOAD_PERF_DATA = "Ask the script to upload the trace's figures"


class TBEBenchmarkingConfigLoader:
    """`options` adds the `--bench-*` options to a `click` command, and `load` reads them from its context."""

    @classmethod
    def options(cls, func: Command) -> Command:
        text = TBEBenchmarkingHelperText
        options = [
            ("--bench-iterations", int, 100, text.BENCH_ITERATIONS.value),
            ("--bench-num-requests", int, -1, text.BENCH_NUM_REQUESTS.value),
            ("--bench-warmup-iterations", int, 0, text.BENCH_WARMUP_ITERATIONS.value),
            ("--bench-flush-gpu-cache-size", int, 0, text.BENCH_FLUSH_GPU_CACHE_SIZE.value),
            ("--bench-export-trace", bool, False, text.BENCH_EXPORT_TRACE.value),
            ("--bench-trace-url", str, "{emb_op_type}_tbe_{phase}_trace_{ospid}.json", text.BENCH_TRACE_URL.value),
            ("--upload-perf-data", bool, False, text.BENCH_UPLOAD_PERF_DATA.value),
        ]
        return with_options(func, options)

    @classmethod
    def load(cls, context: Any) -> TBEBenchmarkingConfig:
        given = context.params
        return TBEBenchmarkingConfig(
            iterations=given["bench_iterations"],
            num_requests=given["bench_iterations" if given["bench_num_requests"] == -1 else "bench_num_requests"],
            warmup_iterations=given["bench_warmup_iterations"],
            flush_gpu_cache_size_mb=given["bench_flush_gpu_cache_size"],
            export_trace=given["bench_export_trace"],
            trace_url=given["bench_trace_url"],
            upload_perf_data=given["upload_perf_data"],
        ).validate()
