"""The feature scores of batches, on their way to the rows' counts.

To add them waits for a GPU. So they stay on their device until many have gathered, or until counts are needed.
"""

import collections
import threading
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import _host_memory, _native
from ._linear import feature_starts

#: The most lookups whose scores wait.
_MOST_WAITING = 1 << 22


@dataclass(frozen=True)
class _Batch:
    indices: Tensor
    scores: Tensor
    starts: Tensor
    #: The table of each feature.
    tables: list[int]


def _check_scores(indices: Tensor, scores: Tensor) -> None:
    if not scores.is_floating_point() or scores.numel() != indices.numel():
        raise ValueError(
            f"`weights` must have a floating-point score for each of the {indices.numel()} indices, "
            f"but is {scores.dtype} {list(scores.shape)}"
        )
    if _host_memory.is_capturing(scores.device):
        raise NotImplementedError("a graph cannot capture a lookup with feature scores in `weights`")


class Scores:
    def __init__(self, native: _native.StoredBags, tables: int) -> None:
        self._native = native
        self._tables = tables
        self._lock = threading.RLock()
        #: Those that have had their backward pass but not their update, so that their rows may not exist yet.
        self._arrived: list[_Batch] = []
        self._waiting: collections.deque[_Batch] = collections.deque()
        #: How many more lookups may wait. With as many new rows, the store would not yet displace any by their counts.
        self._room = 0

    def follow(
        self,
        output: Tensor,
        indices: Tensor,
        offsets: Tensor,
        scores: Tensor,
        tables: list[int],
        sizes: list[list[int]] | None,
    ) -> None:
        """The scores count if the output gets a gradient."""
        _check_scores(indices, scores)
        starts = feature_starts(offsets, len(tables), sizes)
        own = scores.detach().reshape(-1).to(torch.float32, copy=True)
        batch = _Batch(indices.reshape(-1).to(torch.int64, copy=True), own, starts, tables)
        output.register_hook(lambda _: self._arrived.append(batch))

    def after_update(self) -> None:
        with self._lock:
            arrived = self._arrived
            if not arrived:
                return
            self._arrived = []
            self._waiting.extend(arrived)
            lookups = sum(len(batch.indices) for batch in arrived)
            self._room -= lookups
            # The next update may displace rows, before this is called again.
            if self._room < lookups:
                self.flush()

    def flush(self) -> None:
        """Add the scores of all updates so far."""
        with self._lock:
            if not self._waiting:
                return
            while self._waiting:
                self._add(self._waiting.popleft())
            rows = [self._native.row_count(table) for table in range(self._tables)]
            self._room = min(_MOST_WAITING, self._native.max_rows([own + 1 for own in rows]) - sum(rows))

    def drop(self) -> None:
        """The rows that they belong to are being replaced."""
        with self._lock:
            self._arrived = []
            self._waiting.clear()
            self._room = 0

    def _add(self, batch: _Batch) -> None:
        if batch.indices.is_cuda:
            # The batch may have been copied on another stream.
            torch.cuda.synchronize(batch.indices.device)
        indices = batch.indices.cpu()
        scores = batch.scores.cpu()
        starts = batch.starts.cpu().clamp(0, len(indices)).cummax(0).values.tolist()
        for feature, table in enumerate(batch.tables):
            own = slice(starts[feature], starts[feature + 1])
            torch.ops.fbgemm_rs.stored_add_scores(self._native.handle, table, indices[own], scores[own])
