"""An optimizer for tables that get a sparse gradient, under `EmbOptimType.NONE`."""

from .split_embedding_optimizer_codegen.optimizer_args import *  # noqa: F403
from .split_embedding_optimizer_codegen.split_embedding_optimizer_rowwise_adagrad import *  # noqa: F403
