"""What is fixed for a module's tables."""

import json
import operator
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

from .. import _native
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from .table_types import row_width

_FLOATS = {SparseType.FP32: "f32", SparseType.FP16: "f16", SparseType.BF16: "bf16"}
_TABLE_TYPES = {**_FLOATS, SparseType.NFP8: "f8_e4_m3", SparseType.INT8: "u8"}


def type_name(name: str, sparse_type: SparseType, names: dict[SparseType, str] = _FLOATS) -> str:
    """The type of an argument, as the library calls it."""
    if sparse_type not in names:
        known = ", ".join(own.name for own in names)
        raise NotImplementedError(f"`{name}` must be one of {known} for training, but is {sparse_type!r}")
    return names[sparse_type]


class Plan:
    """The tables' shapes and types, their features, and how those are pooled."""

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        features: Sequence[int] | None,
        weights_precision: SparseType,
        output_dtype: SparseType,
        pooling_mode: PoolingMode,
        bounds_check_mode: BoundsCheckMode,
    ) -> None:
        self.shapes = [(operator.index(rows), operator.index(dim)) for rows, dim in shapes]
        self.features = [operator.index(t) for t in (range(len(shapes)) if features is None else features)]
        for name, numbers in (
            ("embedding_specs", [n for shape in self.shapes for n in shape]),
            ("feature_table_map", self.features),
        ):
            if min(numbers, default=0) < 0:
                raise ValueError(f"`{name}` must have no negative number, but has {min(numbers)}")
            if max(numbers, default=0) >= 2**63:
                raise ValueError(f"`{name}` must have only numbers below 2^63, but has {max(numbers)}")
        self._arguments = (self.shapes, self.features, weights_precision, output_dtype, pooling_mode, bounds_check_mode)
        description = {
            "tables": [{"rows": rows, "dim": dim} for rows, dim in self.shapes],
            "features": self.features,
            "table_dtype": type_name("weights_precision", weights_precision, _TABLE_TYPES),
            "output_dtype": type_name("output_dtype", output_dtype),
            "pooling": PoolingMode(pooling_mode).name.lower(),
            "bounds_check": BoundsCheckMode(bounds_check_mode).name.lower().removeprefix("v2_"),
        }
        self.description = json.dumps(description)
        #: A hash that is the same in every process and release.
        self.fingerprint = _native.check_plan(self.description)
        self.table_dtype = weights_precision.as_dtype()
        self.output_dtype = output_dtype.as_dtype()
        self.pooled = pooling_mode != PoolingMode.NONE
        self.feature_dims = [self.shapes[t][1] for t in self.features]
        #: The shapes of the tables as they are stored, with any scales and biases.
        self.stored_shapes = [(rows, row_width(self.table_dtype, dim)) for rows, dim in self.shapes]
        #: Where each table starts among all rows and among all elements, and where the last one ends.
        self.row_starts = [0, *accumulate(rows for rows, _ in self.shapes)]
        self.element_starts = [0, *accumulate(rows * width for rows, width in self.stored_shapes)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, self._arguments

    def check_takes_gradient(self) -> None:
        """For tables that are a parameter, which one of torch's optimizers is to update."""
        if self.table_dtype.itemsize == 1:
            raise ValueError(
                f"`weights_precision` {self._arguments[2].name} needs a fused optimizer, since torch's cannot update it"
            )

    def description_with_padding(self) -> str:
        """`description`, for batches whose indices may go on after their last offset."""
        return json.dumps({**json.loads(self.description), "allows_padding": True})

    def with_table_dtype(self, precision: SparseType) -> "Plan":
        shapes, features, _, *rest = self._arguments
        return Plan(shapes, features, precision, *rest)  # type: ignore[arg-type]

    def flat_batch_sizes(self, per_feature_per_rank: Sequence[Sequence[int]] | None) -> list[int] | None:
        """The sizes as operators take them."""
        if per_feature_per_rank is None:
            return None
        lengths = set(map(len, per_feature_per_rank))
        if len(per_feature_per_rank) != len(self.features) or len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                f"`batch_size_per_feature_per_rank` must have {len(self.features)} lists of one length, "
                f"but its lists have the lengths {list(map(len, per_feature_per_rank))}"
            )
        return list(chain.from_iterable(per_feature_per_rank))
