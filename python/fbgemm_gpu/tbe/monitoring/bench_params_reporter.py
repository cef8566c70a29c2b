"""Fits a `TBEDataConfig` to real batches, so that a benchmark can imitate them."""

import io
import math
import os
import statistics
import tempfile
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ...utils import FileStore
from ..bench.tbe_data_config import BatchParams, IndicesParams, PoolingParams, TBEDataConfig

__all__ = ["TBEBenchmarkParamsReporter"]


def _mean(numbers: Sequence[int]) -> int:
    return math.ceil(statistics.fmean(numbers))


def _spread(numbers: Sequence[int]) -> int:
    return math.ceil(statistics.stdev(numbers)) if len(numbers) > 1 else 0


def _fit(indices: Tensor, offset_dtype: torch.dtype) -> IndicesParams:
    hitters, q, s, *_ = torch.ops.fbgemm.tbe_estimate_indices_distribution(indices)
    return IndicesParams(hitters, q, s, indices.dtype, offset_dtype)


class TBEBenchmarkParamsReporter:
    """Writes a JSON file for every `report_interval`-th batch, from `report_iter_start` to any `report_iter_end`.

    The files go to `path_prefix` in the directory `bucket`: by default `FBGEMM_TBE_REPORTING_BUCKET`, or the
    temporary one.
    """

    def __init__(
        self,
        report_interval: int,
        report_iter_start: int = 0,
        report_iter_end: int = -1,
        bucket: str | None = None,
        path_prefix: str | None = None,
    ) -> None:
        if report_interval < 1 or report_iter_start < 0 or -1 != report_iter_end < report_iter_start:
            raise ValueError(
                "`report_interval` must be above 0, `report_iter_start` at least 0, and `report_iter_end` -1 or at "
                f"least that, but they are {report_interval}, {report_iter_start} and {report_iter_end}"
            )
        self.report_interval = report_interval
        self.report_iter_start = report_iter_start
        self.report_iter_end = report_iter_end
        self.path_prefix = path_prefix and path_prefix.removesuffix("/")
        self.filestore = FileStore(bucket or os.environ.get("FBGEMM_TBE_REPORTING_BUCKET") or tempfile.gettempdir())
        self.filestore.create_directory(self.path_prefix or "")

    @classmethod
    def create(cls) -> "TBEBenchmarkParamsReporter":
        """Reads `FBGEMM_REPORT_INPUT_PARAMS_` and `INTERVAL`, `ITER_START`, `ITER_END`, `BUCKET` or `PATH_PREFIX`."""

        def variable(name: str, default: str = "") -> str:
            return os.environ.get(f"FBGEMM_REPORT_INPUT_PARAMS_{name}", default)

        return cls(
            report_interval=int(variable("INTERVAL", "1")),
            report_iter_start=int(variable("ITER_START", "0")),
            report_iter_end=int(variable("ITER_END", "-1")),
            bucket=variable("BUCKET"),
            path_prefix=variable("PATH_PREFIX"),
        )

    def extract_Ls(self, bag_sizes: list[int], Bs: list[int]) -> list[float]:
        """The mean length of each feature's bags."""
        return [sum(bag_sizes[start:end]) / max(end - start, 1) for start, end in pairwise(accumulate(Bs, initial=0))]

    def extract_params(
        self,
        feature_rows: Tensor,
        feature_dims: Tensor,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        Es: list[int] | None = None,
        Ds: list[int] | None = None,
        embedding_specs: list[tuple[int, int]] | None = None,
        feature_table_map: list[int] | None = None,
    ) -> TBEDataConfig:
        """The configuration of a batch with indices. As in FBGEMM, `Es` and `Ds` come from the first two arguments."""
        rows = feature_rows.tolist()
        dims = feature_dims.tolist()
        lengths = offsets.diff().tolist()
        sizes = batch_size_per_feature_per_rank
        B = len(lengths) // len(dims)
        batch = BatchParams(B, vbe_distribution=None, Bs=[B] * len(dims))
        Bs = [sum(of_feature) for of_feature in sizes] if sizes else [B] * len(dims)
        if sizes:
            spread = _spread([size for of_feature in sizes for size in of_feature])
            batch = BatchParams(B, spread, "normal", len(sizes[0]), Bs if all(Bs) else None)
        sigma_L = _spread(lengths) or None
        pooling = PoolingParams(_mean(lengths), sigma_L, "normal" if sigma_L else None, self.extract_Ls(lengths, Bs))

        on_host = indices.cpu()
        overall = _fit(on_host[on_host >= 0], offsets.dtype)
        starts = offsets.cpu()[list(accumulate(Bs, initial=0))].tolist()
        parts = [on_host[start:end] for start, end in pairwise(starts)]
        valid = [part[part >= 0] for part in parts]
        return TBEDataConfig(
            T=len(dims),
            E=_mean(rows),
            D=_mean(dims),
            mixed_dim=len(set(dims)) > 1,
            weighted=per_sample_weights is not None,
            batch_params=batch,
            indices_params=overall,
            pooling_params=pooling,
            use_cpu=not torch.cuda.is_available(),
            Es=rows,
            Ds=dims,
            embedding_specs=embedding_specs,
            feature_table_map=feature_table_map,
            indices_params_list=[_fit(part, offsets.dtype) if len(part) else overall for part in valid],
        )

    def report_stats(
        self,
        feature_rows: Tensor,
        feature_dims: Tensor,
        iteration: int,
        indices: Tensor,
        offsets: Tensor,
        op_id: str = "",
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        embedding_specs: list[tuple[int, int]] | None = None,
        feature_table_map: list[int] | None = None,
    ) -> None:
        """Writes `tbe-{op_id}-config-estimation-{iteration}.json`, if the batch is due and has indices."""
        since = iteration - self.report_iter_start
        is_due = since >= 0 and since % self.report_interval == 0 and not 0 <= self.report_iter_end < iteration
        if not is_due or not bool((indices >= 0).any()):
            return
        batch = (indices, offsets, per_sample_weights, batch_size_per_feature_per_rank)
        config = self.extract_params(feature_rows, feature_dims, *batch, None, None, embedding_specs, feature_table_map)
        file = f"{self.path_prefix or ''}/tbe-{op_id}-config-estimation-{iteration}.json"
        self.filestore.write(file, io.BytesIO(config.json(format=True).encode()))
