"""An older name for `fbgemm_gpu.tbe.ssd`."""

from .tbe.ssd import *  # noqa: F403
