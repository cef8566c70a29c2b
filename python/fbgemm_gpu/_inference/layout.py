"""Where quantized rows and tables lie."""

from collections.abc import Sequence

from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    EmbeddingLocation,
    SplitState,
    round_up,
)

#: A table's name, rows, embedding dim, type and location.
Spec = tuple[str, int, int, SparseType, EmbeddingLocation]


def unpadded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES
) -> int:
    """The bytes of a row's values, and of its scale and bias if it has them."""
    return dim * weight_ty.bit_rate() // 8 + (0 if weight_ty.is_float() else scale_bias_size_in_bytes)


def rounded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    """The same with the row's padding."""
    return round_up(unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes), row_alignment)


def usual_row_alignment(location: int) -> int:
    """FBGEMM's, for an `EmbeddingLocation`."""
    return 1 if location == EmbeddingLocation.HOST.value else 16


def align_to_cacheline(a: int) -> int:
    return round_up(a, 128)


def nbit_construct_split_state(
    embedding_specs: Sequence[Spec],
    cacheable: bool,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    cacheline_alignment: bool = True,
) -> SplitState:
    """Gives each table its bytes in the buffer for its location."""
    ends = {"dev": 0, "host": 0, "uvm": 0}
    placements = []
    offsets = []
    for _, rows, dim, row_type, location in embedding_specs:
        size = rows * rounded_row_size_in_bytes(dim, row_type, row_alignment, scale_bias_size_in_bytes)
        managed = location in (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)
        buffer = "uvm" if managed else "host" if location == EmbeddingLocation.HOST else "dev"
        placements.append(EmbeddingLocation.MANAGED if managed and not cacheable else location)
        offsets.append(ends[buffer])
        ends[buffer] += align_to_cacheline(size) if cacheline_alignment else size
    return SplitState(ends["dev"], ends["host"], ends["uvm"], placements, offsets)
