"""The operators that the shared library has defined, and the libraries through which Python adds kernels to them."""

import torch

from . import _native

# A library takes its registrations with it when it is collected.
LIBRARIES = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("fbgemm", "fbgemm_rs")}
#: The operators in each namespace.
NAMES: dict[str, list[str]] = {namespace: [] for namespace in LIBRARIES}
#: Every schema, after its namespace.
SCHEMAS: list[str] = []


def _record(namespace: str, schema: str) -> None:
    SCHEMAS.append(f"{namespace}::{schema}")
    NAMES[namespace].append(schema.partition("(")[0])


def define(namespace: str, schema: str) -> None:
    """Defines an operator whose kernel is in Python."""
    LIBRARIES[namespace].define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _record(namespace, schema)


def define_private(schema: str) -> None:
    """Defines an operator of `fbgemm_rs` whose job is to call Python."""
    define("fbgemm_rs", schema)


def define_overload(schema: str) -> None:
    """Defines another signature of an operator of `fbgemm`, for a decomposition to implement."""
    LIBRARIES["fbgemm"].define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    SCHEMAS.append(f"fbgemm::{schema}")


for _namespace, _schema in _native.schemas():
    _record(_namespace, _schema)
