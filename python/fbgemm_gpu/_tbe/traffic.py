"""Shows a module's batches to a multiplexer, and to the reporter that a feature gate turns on."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..config import FeatureGateName
from ..tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter
from ..tbe.monitoring.tbe_input_multiplexer import TBEInfo, TBEInputInfo, TBEInputMultiplexer, TBEInputMultiplexerConfig


def _describe(module: Any) -> TBEInfo:
    shapes = module._plan.shapes
    shards = module.embedding_shard_info or [(rows, dim, 0, 0) for rows, dim in shapes]
    full_rows, full_dims, first_rows, first_columns = map(list, zip(*shards, strict=True))
    return TBEInfo(
        table_names=module.table_names or [f"table-{t}" for t in range(len(shapes))],
        table_heights=[rows for rows, _ in shapes],
        tbe_uuid=module.uuid,
        feature_table_map=module.feature_table_map,
        table_dims=[dim for _, dim in shapes],
        full_table_heights=full_rows,
        full_table_dims=full_dims,
        row_offset=first_rows,
        col_offset=first_columns,
    )


@dataclass
class Traffic:
    multiplexer: TBEInputMultiplexer | None
    reporter: TBEBenchmarkParamsReporter | None

    @classmethod
    def of(cls, module: Any, config: TBEInputMultiplexerConfig | None) -> "Traffic | None":
        """None if nothing watches."""
        multiplexer = None if config is None else config.create_tbe_input_multiplexer(tbe_info=_describe(module))
        reports = FeatureGateName.TBE_REPORT_INPUT_PARAMS.is_enabled()
        if multiplexer is None and not reports:
            return None
        return cls(multiplexer, TBEBenchmarkParamsReporter.create() if reports else None)

    def show(
        self, module: Any, indices: Tensor, offsets: Tensor, weights: Tensor | None, sizes: list[list[int]] | None
    ) -> None:
        """`module.step` has counted this call. As in FBGEMM, reports are numbered from zero."""
        if self.multiplexer is not None and self.multiplexer.should_run(module.step):
            self.multiplexer.run(tbe_input_info=TBEInputInfo(indices, offsets, sizes))
        if self.reporter is not None:
            self.reporter.report_stats(
                feature_rows=module.rows_per_table,
                feature_dims=module.feature_dims,
                iteration=module.step - 1,
                indices=indices,
                offsets=offsets,
                op_id=module.uuid,
                per_sample_weights=weights,
                batch_size_per_feature_per_rank=sizes,
                embedding_specs=module._plan.shapes,
                feature_table_map=module.feature_table_map,
            )
