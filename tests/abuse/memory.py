"""Puts an argument where a stray access shows."""

import ctypes
import mmap
import os

import torch

from .changes import raw

PAGE = mmap.PAGESIZE
#: Without its cache torch gives each tensor an allocation of its own, whose bounds compute-sanitizer checks.
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
MARGIN = 0 if SANITIZED else 512
FILLS = (0x00, 0x7B)

_libc = ctypes.CDLL(None)
_protect = _libc.mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def spoil_new_memory(on):
    """Shows an unwritten result. glibc fills new memory on the host, and torch's deterministic mode on a GPU."""
    perturb = -6
    _libc.mallopt(perturb, int(on))
    torch._C._set_deterministic_algorithms(on, warn_only=True)


def between_guards(size):
    """At least this many bytes, with a page at each end that no access survives."""
    memory = mmap.mmap(-1, (size // PAGE + 3) * PAGE)
    # The guards are outside the storage, which a resized output may grow into.
    room = torch.frombuffer(memory, dtype=torch.uint8, offset=PAGE, count=len(memory) - 2 * PAGE)
    assert _protect(room.data_ptr() - PAGE, PAGE, 0) == _protect(room.data_ptr() + len(room), PAGE, 0) == 0
    return room


def strides(values, layout):
    if layout not in ("strided", "transposed", "padded"):
        return torch.empty_like(values).stride()
    found, step = [0] * values.dim(), 2 if layout == "strided" else 1
    for axis in range(values.dim()) if layout == "transposed" else reversed(range(values.dim())):
        found[axis], step = step, step * (max(values.shape[axis], 1) + (layout == "padded"))
    return found


class Placed:
    """A tensor amid known bytes. They differ between the two sides, and so does the end that touches a guard page."""

    def __init__(self, given, side):
        values, size = raw(given.values), given.values.element_size()
        self.buffer = None
        if given.device == "meta" or given.layout == "freed" or not values.numel():
            self.tensor = torch.empty_like(given.values, device=given.device)
            if given.layout == "freed":
                self.tensor.untyped_storage().resize_(0)
        else:
            steps, shift = strides(values, given.layout), size * (given.layout == "misaligned")
            span = size * (1 + sum((extent - 1) * step for extent, step in zip(values.shape, steps, strict=True)))
            if given.device == "cpu":
                room = between_guards(shift + span)
                start = shift if side or shift else len(room) - span
            else:
                room, start = torch.empty(2 * MARGIN + shift + span, dtype=torch.uint8), MARGIN + shift
            self.view = lambda of: of[start : start + span].view(values.dtype).as_strided(values.shape, steps)
            self.view(room.fill_(FILLS[side])).copy_(values)
            self.before, self.buffer = room.clone(), room.to(given.device)
            self.tensor = self.view(self.buffer).view(given.values.dtype)
        if given.expanded is not None:
            self.tensor = self.tensor.expand(given.expanded)
        self.shape = self.tensor.shape

    def is_intact(self, but_for_elements):
        # An output that was resized has grown into its storage, as torch's own do.
        if self.buffer is None or self.tensor.shape != self.shape:
            return True
        now, before = self.buffer.cpu(), self.before
        if but_for_elements:
            before = before.clone()
            self.view(before).copy_(self.view(now))
        return torch.equal(now, before)
