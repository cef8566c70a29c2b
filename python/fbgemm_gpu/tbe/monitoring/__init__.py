"""Ways to watch a module: its statistics, and the batches that it gets."""

from .runtime_monitor import *  # noqa: F403
from .tbe_input_multiplexer import *  # noqa: F403
