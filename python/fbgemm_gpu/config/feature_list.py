"""Switches that are set in the environment: `FBGEMM_TBE_V2=1` turns `TBE_V2` on."""

import enum
import os

__all__ = ["FeatureGate", "FeatureGateName"]


class FeatureGateName(enum.Enum):
    """FBGEMM's gates. Those that choose among its kernels change nothing here."""

    TBE_V2 = 1
    TBE_ENSEMBLE_ROWWISE_ADAGRAD = 2
    TBE_ROCM_INFERENCE_PACKED_BAGS = 3
    TBE_ROCM_HIP_BACKWARD_KERNEL = 4
    BOUNDS_CHECK_INDICES_V2 = 5
    TBE_REPORT_INPUT_PARAMS = 6
    TBE_USE_TUNED_SEGMENT_LENGTHS_CTA_B200 = 7
    BUCKETIZED_PERMUTE_WARP_KERNEL = 8
    RES_HBM_STREAMING = 9
    DISABLE_OFFSETS_ADJUSTMENT = 10

    def is_enabled(self) -> bool:
        return FeatureGate.is_enabled(self)


class FeatureGate:
    """Says whether a gate is on."""

    @classmethod
    def is_enabled(cls, feature: FeatureGateName) -> bool:
        return os.environ.get(f"FBGEMM_{feature.name}") == "1"
