"""What newer releases of TorchRec import."""

from .embedding_config import *  # noqa: F403
