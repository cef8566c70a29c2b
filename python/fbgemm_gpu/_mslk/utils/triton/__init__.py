"""Helpers of the Triton functions."""
