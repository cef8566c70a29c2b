"""An older name for `fbgemm_gpu.tbe.monitoring.tbe_input_multiplexer`."""

from .tbe.monitoring.tbe_input_multiplexer import *  # noqa: F403
