"""Methods of FBGEMM's training modules that programs call, and that our own step does not need."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, MultiPassPrefetchConfig, PoolingMode
from ..split_table_batched_embeddings_ops_training_common import VBEMetadata, generate_vbe_metadata
from ..tbe.config import DoesNotHavePrefix
from . import table_types
from .buffers import find, find_all
from .plan import Plan
from .storage import Storage

#: The three buffers of the weights or of a state, and each table's location and offset in them.
States = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

_logger = logging.getLogger("fbgemm_gpu")


def log(module: Module, message: str) -> None:
    _logger.info("[TBE=%s] %s", module.uuid, message)


def _require_below(name: str, value: int, bound: int) -> None:
    if not 0 <= value < bound:
        raise ValueError(f"the elements of `{name}` must be at least 0 and below {bound}, but one is {value}")


class SplitHelpers(Module):
    bounds_check_mode_int: int
    current_device: torch.device
    embedding_table_index_type: torch.dtype
    pooling_mode: PoolingMode
    step: int
    _plan: Plan
    _storage: Storage
    split_embedding_weights: Callable[[], list[Tensor]]
    split_optimizer_states: Callable[[], list[list[Tensor]]]

    def log(self, msg: str) -> None:
        """Log a message under the module's `uuid`."""
        log(self, msg)

    def should_log(self) -> bool:
        """Whether the coming forward call is the 100th, 200th, ... 1000th, 2000th and so on."""
        digits = str(self.step + 1)
        return len(digits) > 2 and int(digits[1:]) == 0

    @staticmethod
    def get_table_name_for_logging(table_names: list[str] | None) -> str:
        if table_names is None:
            return "<Unknown>"
        distinct = sorted(set(table_names))
        return distinct[0] if len(distinct) == 1 else f"<{len(distinct)} tables>: {distinct}"

    @staticmethod
    def get_prefetch_passes(
        multipass_prefetch_config: MultiPassPrefetchConfig | None, input_tensor: Tensor, output_tensor: Tensor
    ) -> list[tuple[Tensor, Tensor, int]]:
        """Matching slices of both tensors, each pair with its first row."""
        config = multipass_prefetch_config
        rows = len(input_tensor)
        if config is None or rows <= config.num_passes:
            return [(input_tensor, output_tensor, 0)]
        size = max(-(-rows // config.num_passes), config.min_splitable_pass_size)
        return [(input_tensor[at : at + size], output_tensor[at : at + size], at) for at in range(0, rows, size)]

    def get_states(self, prefix: str) -> States:
        """The buffers `_dev`, `_host`, `_uvm`, `_placements` and `_offsets` of "weights" or of a state."""
        prefixes = [split.prefix for split in self._storage.split_tensors()]
        if prefix not in prefixes:
            raise DoesNotHavePrefix(f"`prefix` must be one of {prefixes}, but is {prefix!r}")
        dev, host, uvm = find_all(self, [f"{prefix}_{suffix}" for suffix in ("dev", "host", "uvm")])
        placements = getattr(self, f"{prefix}_physical_placements")
        offsets = getattr(self, f"{prefix}_physical_offsets")
        return dev, host, uvm, torch.tensor(placements, dtype=torch.int32), torch.tensor(offsets, dtype=torch.int64)

    def get_all_states(self) -> list[States]:
        """`get_states` of the weights, and of each state."""
        return [self.get_states(split.prefix) for split in self._storage.split_tensors()]

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        force_cast_input_types: bool = True,
        prefetch_pipeline: bool = False,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, VBEMetadata]:
        """The batch in uniform types, repaired in place by the module's bounds mode. `forward` does not need this."""
        metadata = generate_vbe_metadata(
            offsets,
            batch_size_per_feature_per_rank,
            self.pooling_mode,
            find(self, "feature_dims"),
            self.current_device,
            vbe_output,
            vbe_output_offsets,
        )
        if force_cast_input_types:
            if self.embedding_table_index_type == torch.int32:
                # An index that int32 cannot hold must stay out of bounds.
                indices = indices.clamp(-1, torch.iinfo(torch.int32).max).int()
            offsets = offsets.to(indices.dtype)
            per_sample_weights = None if per_sample_weights is None else per_sample_weights.float()
        if self.bounds_check_mode_int != BoundsCheckMode.NONE:
            rows, warning = find_all(self, ["rows_per_table", "bounds_check_warning"])
            torch.ops.fbgemm.bounds_check_indices(
                rows, indices, offsets, self.bounds_check_mode_int, warning, per_sample_weights, metadata.B_offsets
            )
        return indices, offsets, per_sample_weights, metadata

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zero some rows and all their optimizer state, as when other ids take them over. This waits for a GPU.

        `pruned_indices_offsets` cuts `pruned_indices` into lists. List `buffer_ids[i]` has rows of the table of feature
        `logical_table_ids[i]`.
        """
        bounds = pruned_indices_offsets.tolist()
        features = self._plan.features
        chosen = []
        for feature, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=False):
            _require_below("logical_table_ids", feature, len(features))
            _require_below("buffer_ids", buffer, len(bounds) - 1)
            for bound in bounds[buffer : buffer + 2]:
                _require_below("pruned_indices_offsets", bound, len(pruned_indices) + 1)
            rows = pruned_indices[bounds[buffer] : bounds[buffer + 1]].long()
            if len(rows):
                table_rows, _ = self._plan.shapes[features[feature]]
                for row in rows.aminmax():
                    _require_below("pruned_indices", int(row), table_rows)
            chosen.append((features[feature], rows))
        tables = self.split_embedding_weights()
        states = self.split_optimizer_states()
        for table, rows in chosen:
            for tensor in (tables[table], *(states[table] if states else ())):
                table_types.zero_rows(tensor, rows)
