"""Whole layers of experts."""

from fbgemm_gpu.experimental.gen_ai.moe.layers import (
    BaselineMoE,
    Experts,
    MetaShufflingMoE,
    MoEArgs,
    RoutedExperts,
    ScaledParameter,
    SharedExperts,
    init_params,
)

__all__ = [
    "BaselineMoE",
    "Experts",
    "MetaShufflingMoE",
    "MoEArgs",
    "RoutedExperts",
    "ScaledParameter",
    "SharedExperts",
    "init_params",
]
