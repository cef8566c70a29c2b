"""When bad data on a GPU is reported. FBGEMM_GPU has no such module.

A GPU kernel cannot raise. It reads bad indices and offsets as repaired and records them, and a later operator on
that GPU raises the error or prints the warning. So do a module's `state_dict` and `flush`, and the end of the program,
whose exit status an error makes 1. The CPU always reports at once.
"""

import atexit
import sys

import torch

from . import _host_memory, _native

__all__ = ["check", "set_strict"]


def check(device: torch.device | str | int | None = None) -> None:
    """Wait for a GPU's current stream, and report what its kernels have met. The default is the current GPU."""
    if device is None and not torch.cuda.is_initialized():
        return
    device = torch.device("cuda" if device is None else device)
    if _host_memory.is_gpu(device):
        _native.check(_host_memory.ordinal(device))


def set_strict(strict: bool) -> None:
    """Make every GPU operator wait and report its own bad data. That is slower, and cannot be captured in a graph."""
    _native.set_strict(strict)


def _report(device: torch.device) -> None:
    """As `check`, unless a graph is being captured, which cannot wait."""
    if not _host_memory.is_capturing(device):
        check(device)


@atexit.register
def _report_at_exit() -> None:
    # A forked child cannot use its parent's GPU, and torch then says that none is initialized.
    if not torch.cuda.is_initialized():
        return
    # A program that an exception ends may have left work that never finishes, such as one side of a collective.
    has_failed = hasattr(sys, "last_value")
    for ordinal in _native.open_gpus():
        try:
            if not has_failed:
                torch.cuda.synchronize(ordinal)
            if torch.cuda.current_stream(ordinal).query():
                _native.check(ordinal)
        except RuntimeError as error:
            print(f"fbgemm_gpu: error: {error}", file=sys.stderr)
            _native.fail_at_exit()
