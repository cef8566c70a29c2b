"""Temporary changes to the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["updated_env"]


@contextmanager
def updated_env(overrides: dict[str, str]) -> Iterator[None]:
    """Sets these environment variables for the body of a `with` statement."""
    before = {name: os.environ[name] for name in overrides if name in os.environ}
    try:
        os.environ.update(overrides)
        yield
    finally:
        for name in overrides.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
