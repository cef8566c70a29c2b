"""The enums, records and constants that configure tables and their optimizers."""

from .embedding_config import *  # noqa: F403
from .optimizer_config import *  # noqa: F403
