"""Helpers of the tables in key-value stores."""
