"""Runs the table in forked workers, so that a crash or a hang is one more finding. It prints a line for each."""

import argparse
import ctypes
import functools
import gc
import itertools
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from fbgemm_gpu import _native, faults
from torch.utils._pytree import tree_map_only

from . import table
from .changes import Given, changes
from .judge import Fault, Judge

#: What a worker may allocate. With a limit, an allocation that could abort does so on any machine.
ROOM = 2**28
#: A call that takes more seconds of processor time, or of any time, hangs. A GPU's may have to compile kernels.
PATIENCE = {"cpu": (10, 120), "cuda": (20, 60)}
NATIVE = {f"{namespace}::{schema.partition('(')[0]}" for namespace, schema in _native.schemas()}


class Progress(ctypes.Structure):
    """A worker's place, in memory that its parent reads after its death."""

    _fields_ = [(name, ctypes.c_long) for name in ("entry", "change", "calls", "accepted", "findings")]
    _fields_ += [("label", ctypes.c_char * 200)]


def report(entry, progress, finding):
    progress.findings += 1
    os.write(1, f"{entry.name} | {progress.label.decode()} | {finding}\n".encode())


def valid_call(entry, schema, device):
    """Every argument in the schema's order, with defaults filled in, and what keeps its handles alive."""
    positional, keywords, owner = entry.call(device)
    rest = [keywords.get(own.name, own.default_value) for own in schema.arguments[len(positional) :]]
    arguments = [list(value) if isinstance(value, tuple) else value for value in [*positional, *rest]]
    return tree_map_only(torch.Tensor, lambda t: Given(t.detach().cpu().clone(), t.device.type), arguments), owner


def abuse(entry, options, progress):
    operator = functools.reduce(getattr, [*entry.operator.split("::"), "default"], torch.ops)
    devices = list(dict.fromkeys([options.device, "cpu", "meta"]))
    arguments, _owner = valid_call(entry, operator._schema, options.device)
    judge = Judge(entry, operator, arguments)
    # A call without a tensor on the GPU belongs to the run on the CPU.
    if options.device != "cpu" and not entry.needs_gpu and all(given.device == "cpu" for given in judge.plain):
        return
    calls = itertools.chain(
        [("valid", "unchanged", arguments)], changes(operator._schema, arguments, devices, options.pairs)
    )
    for at, (kind, label, changed) in enumerate(calls):
        # Torch's own functions, which operators in Python call, do not survive a tensor without storage.
        if at < progress.change or (kind == "storage" and entry.operator not in NATIVE):
            continue
        if at and (at % options.every.get(kind, 1) or (options.kinds and kind not in options.kinds)):
            continue
        if entry.skips and re.search(entry.skips, label):
            continue
        progress.change, progress.label = at, label.encode()[:199]
        for timer, seconds in zip((signal.ITIMER_PROF, signal.ITIMER_REAL), PATIENCE[options.device], strict=True):
            signal.setitimer(timer, seconds)
        try:
            accepted = judge.check(kind, changed)
            if kind == "valid" and not accepted and not entry.refused:
                raise Fault(f"the table's call is refused: {judge.call(changed, 0)}")
            progress.calls, progress.accepted = progress.calls + 1, progress.accepted + accepted
        except Fault as fault:
            report(entry, progress, fault)
            # After an illegal access this fails too, and a new worker takes over.
            faults.check()
    try:
        progress.label = b"afterwards"
        judge.finish()
    except Fault as fault:
        report(entry, progress, fault)


def work(entries, options, progress, taken):
    if options.device == "cuda":
        faults.set_strict(True)
        torch.cuda.set_per_process_memory_fraction(2 * ROOM / torch.cuda.get_device_properties(0).total_memory)
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + ROOM * (1 if options.device == "cpu" else 8),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Collections then look only at what this worker has made.
    gc.freeze()
    while True:
        # What an entry has kept alive lies in a cycle of frames, and would take the next one's room.
        gc.collect()
        if progress.change == 0:
            with taken.get_lock():
                progress.entry, taken.value = taken.value, taken.value + 1
        if progress.entry >= len(entries):
            return
        progress.label = b"setting up"
        abuse(entries[progress.entry], options, progress)
        progress.change = 0
        if options.verbose:
            os.write(1, f"# {entries[progress.entry].name}: {progress.calls} calls so far\n".encode())


def start(entries, options, progress, taken):
    """Forks a worker, and returns its number and the file with its standard error."""
    log = tempfile.TemporaryFile()
    if process := os.fork():
        return process, log
    os.dup2(log.fileno(), 2)
    try:
        work(entries, options, progress, taken)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(prog="python -m abuse", description=__doc__)
    parser.add_argument("device", choices=PATIENCE)
    parser.add_argument("operators", nargs="*", help="parts of their names")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--kinds", nargs="+", help="only these kinds of change, such as `data` or `sizes`")
    parser.add_argument("--every", nargs="+", default=[], metavar="KIND=N", help="only every Nth change of a kind")
    parser.add_argument("--pairs", type=int, default=0, metavar="N", help="also N times N random pairs of changes")
    parser.add_argument("--verbose", action="store_true", help="name each operator that is done")
    options = parser.parse_args()
    options.every = {kind: int(step) for kind, step in (word.split("=") for word in options.every)}
    torch.set_num_threads(1)
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    entries, taken = table.chosen(options.device, options.operators), multiprocessing.Value("l", 0)
    places, running = multiprocessing.RawArray(Progress, options.workers), {}

    def restart(progress):
        process, log = start(entries, options, progress, taken)
        running[process] = progress, log

    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for progress in places:
            restart(progress)
        while running:
            process, status = os.wait()
            (progress, log), code = running.pop(process), os.waitstatus_to_exitcode(status)
            if code:
                log.seek(max(log.seek(0, os.SEEK_END) - 300, 0))
                cause = "hangs" if -code in (signal.SIGPROF, signal.SIGALRM) else f"dies with status {code}"
                report(
                    entries[progress.entry],
                    progress,
                    f"{cause}: {' '.join(log.read().decode(errors='replace').split())}",
                )
                if not progress.label:
                    sys.exit("a worker cannot start")
                progress.change = 0 if progress.label in (b"setting up", b"afterwards") else progress.change + 1
                restart(progress)
    calls, accepted, findings = (
        sum(getattr(own, name) for own in places) for name in ("calls", "accepted", "findings")
    )
    print(f"{len(entries)} entries, {calls} sound calls, of which {accepted} were accepted, and {findings} findings")
    sys.exit(findings > 0 or calls == 0)


main()
