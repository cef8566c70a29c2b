"""Makes Python enums of those that a native library describes."""

import enum
from collections.abc import Callable
from typing import Any

__all__ = ["create_enums"]


def create_enums(namespace: dict[str, Any], query_op: Callable[[], list[tuple[str, list[tuple[str, int]]]]]) -> None:
    """Puts an enum into `namespace` for each name and list of members that `query_op` returns."""
    namespace.update({name: enum.Enum(name, members) for name, members in query_op()})
