"""Prints how much more time and memory the cases of docs/performance.md take at ten times their batch.

python benches/scaling.py --device cuda train/mlperf jagged
"""

import argparse
import ctypes
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import fbgemm_gpu  # noqa: F401
import torch
from side_by_side import microseconds
from workloads import Call, operators, tables

Group = Callable[[str, int], Iterator[Call]]


def of_tables(
    calls: Callable[[tables.Shape, str], Iterator[Call]], shape: tables.Shape, device: str, times: int
) -> Iterator[Call]:
    return calls(replace(shape, times=times), device)


def copy(device: str, times: int) -> Iterator[Call]:
    """torch's own copy of 10 MB on the CPU, or 100 MB on a GPU, which shows what caches and the allocator add."""
    values = torch.ones(times * 10 ** (8 if device == "cuda" else 7), dtype=torch.uint8, device=device)
    yield Call("clone", lambda _: values.clone())


GROUPS: dict[str, Group] = {
    **{f"train/{name}": partial(of_tables, tables.training, shape) for name, shape in tables.TRAINING.items()},
    **{f"cache/{name}": partial(of_tables, tables.training, shape) for name, shape in tables.CACHED.items()},
    **{f"infer/{name}": partial(of_tables, tables.inference, shape) for name, shape in tables.INFERENCE.items()},
    "copy": copy,
    "jagged": operators.jagged,
    "sparse": operators.sparse,
    "quantize": operators.quantize,
}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Call, device: str) -> int:
    """The most memory that a call takes beyond what was in use before it, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.run(0)
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    # This sets the high-water mark back.
    Path("/proc/self/clear_refs").write_text("5")
    before, _result = resident("VmRSS"), call.run(0)
    return resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="+", choices=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    print("| Case | µs | at ten times | growth | MB | at ten times | growth |\n" + "|---" * 7 + "|")
    for group in options.groups:
        usual, large = (
            {
                call.name: (microseconds(call.run, options.device), peak_bytes(call, options.device) / 1e6)
                for call in GROUPS[group](options.device, times)
            }
            for times in (1, 10)
        )
        for name in usual:
            pairs = zip(usual[name], large[name], strict=True)
            cells = (f"{one:.1f} | {ten:.1f} | {f'{ten / one:.1f}x' if one >= 0.5 else ''}" for one, ten in pairs)
            print(f"| `{group}/{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
