"""A newer name for `fbgemm_gpu.runtime_monitor`."""

from ...runtime_monitor import *  # noqa: F403
