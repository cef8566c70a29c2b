"""Helpers of the tables in key-value stores."""

from ..common import ASSOC

__all__ = ["ASSOC"]
