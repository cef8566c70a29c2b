"""An older name for the table-batched embedding modules."""

from .split_table_batched_embeddings_ops_common import CacheState  # noqa: F401
from .split_table_batched_embeddings_ops_inference import *  # noqa: F403
from .split_table_batched_embeddings_ops_training import *  # noqa: F403
