"""An older name for `fbgemm_gpu.tbe.utils`."""

from .tbe.utils import *  # noqa: F403
