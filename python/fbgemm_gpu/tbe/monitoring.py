"""`runtime_monitor`, where later releases of FBGEMM have it."""

from ..runtime_monitor import *  # noqa: F403
