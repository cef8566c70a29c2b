"""FBGEMM's feature gates."""

from .feature_list import *  # noqa: F403
