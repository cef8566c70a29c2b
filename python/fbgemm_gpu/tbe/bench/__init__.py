"""Describes traffic, makes batches of it, and times a module on them. The loaders need `click`."""

from .bench_config import *  # noqa: F403
from .bench_runs import *  # noqa: F403
from .embedding_ops_common_config import *  # noqa: F403
from .tbe_data_config import *  # noqa: F403
from .tbe_data_config_loader import *  # noqa: F403
from .tbe_data_config_param_models import *  # noqa: F403
from .utils import *  # noqa: F403

#: The most heavy hitters that `tbe_estimate_indices_distribution` returns.
EEG_MAX_HEAVY_HITTERS = 20
