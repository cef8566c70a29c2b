"""Times fbgemm-rs beside FBGEMM_GPU 1.6.0 on the cases of docs/performance.md, and prints a Markdown table.

The two cannot share an environment, so FBGEMM goes in a folder of its own:

    pip install --no-deps --target /tmp/fbgemm fbgemm-gpu-cpu==1.6.0    # or fbgemm-gpu, or fbgemm-gpu-genai
    python benches/side_by_side.py --fbgemm /tmp/fbgemm train/mlperf jagged
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import GROUPS, Call

Results = dict[str, Any]


def microseconds(call: Callable[[int], object], device: str) -> float:
    """The median of seven rounds, each about 50 ms of back-to-back calls."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: list[float] = []
    for _ in range(9):
        count = max(1, round(0.05 / times[-1])) if len(times) > 1 else 4
        wait()
        start = time.perf_counter()
        for number in range(count):
            call(number)
        wait()
        times.append((time.perf_counter() - start) / count)
    return 1e6 * statistics.median(times[2:])


def sample(result: Any) -> torch.Tensor:
    """A few thousand elements of each tensor in a result."""
    tensors = [leaf.detach() for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    picks = [tensor.reshape(-1)[:: tensor.numel() // 4099 + 1 | 1].double().cpu() for tensor in tensors]
    return torch.cat(picks)


def is_chosen(group: str, prefix: str) -> bool:
    return f"{group}/".startswith(prefix) or prefix.startswith(f"{group}/")


def measure(device: str, prefixes: list[str]) -> Results:
    """The time and a sample of each case with whichever package is importable. An error ends its group."""
    import fbgemm_gpu

    package = "fbgemm-rs" if hasattr(fbgemm_gpu, "fbgemm_rs_version") else "FBGEMM"
    results: Results = {}
    for name, calls in GROUPS.items():
        if not any(is_chosen(name, prefix) for prefix in prefixes):
            continue
        torch.manual_seed(0)
        call: Call
        try:
            for call in calls(device):
                if any(f"{name}/{call.name}".startswith(prefix) for prefix in prefixes):
                    found = sample(call.run(0) if call.result is None else call.result)
                    took = microseconds(call.run, device)
                    results[f"{name}/{call.name}"] = (took, found, call.tolerance)
                    print(f"{package}: {name}/{call.name} takes {took:.0f} µs", file=sys.stderr)
        except Exception as error:
            print(f"{package}: {name}: {type(error).__name__}: {error}", file=sys.stderr)
            results[f"{name}/..."] = None
    return results


def table(theirs: list[Results], ours: list[Results]) -> tuple[str, bool]:
    """The medians over the runs, and whether all results agree."""
    lines = ["| Case | FBGEMM, µs | fbgemm-rs, µs | Speed-up |", "|---|---|---|---|"]
    ratios: dict[str, list[float]] = {}
    agree = bool(ours[0])
    for name in {**theirs[0], **ours[0]}:
        their_time, our_time = (
            statistics.median(run[name][0] for run in side) if all(run.get(name) for run in side) else None
            for side in (theirs, ours)
        )
        verdict = ""
        if our_time is None:
            verdict = "failed" if theirs[0].get(name) or name in ours[0] else "FBGEMM failed"
            agree &= verdict != "failed"
        elif their_time is not None:
            expected = theirs[0][name][1]
            _, found, tolerance = ours[0][name]
            if expected.shape == found.shape and (found - expected).norm() <= tolerance * expected.norm():
                group, *_, last = name.split("/")
                ratios.setdefault(f"{group}/*/{last}" if group == "train" else group, []).append(their_time / our_time)
                verdict = f"{their_time / our_time:.2f}x"
            else:
                agree, verdict = False, "results differ"
        times = " | ".join("none" if value is None else f"{value:.0f}" for value in (their_time, our_time))
        lines.append(f"| `{name}` | {times} | {verdict} |")
    lines += [
        f"| geometric mean of `{group}` | | | {statistics.geometric_mean(all):.2f}x |" for group, all in ratios.items()
    ]
    return "\n".join(lines), agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    groups = dict.fromkeys(name.split("/")[0] for name in GROUPS)
    parser.add_argument("cases", nargs="+", help=f"the starts of cases' names: {', '.join(groups)}")
    parser.add_argument("--fbgemm", type=Path, required=True, help="the folder that has FBGEMM's fbgemm_gpu")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", type=int, default=1, help="take the median of this many runs of each package")
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.save:
        torch.save(measure(options.device, options.cases), options.save)
        return 0
    if not (options.fbgemm / "fbgemm_gpu").is_dir():
        parser.error(f"--fbgemm: {options.fbgemm} has no folder fbgemm_gpu")
    for prefix in options.cases:
        if not any(is_chosen(name, prefix) for name in GROUPS):
            parser.error(f"no case starts with {prefix}. The groups are {', '.join(GROUPS)}")

    def run(*path: str) -> Results:
        with tempfile.NamedTemporaryFile() as file:
            search = os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")]))
            command = [sys.executable, *sys.argv, "--save", file.name]
            subprocess.run(command, env={**os.environ, "PYTHONPATH": search}, check=True)
            results: Results = torch.load(file.name)
        return results

    runs = [(run(str(options.fbgemm)), run()) for _ in range(max(options.runs, 1))]
    text, agree = table([pair[0] for pair in runs], [pair[1] for pair in runs])
    print(text)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
