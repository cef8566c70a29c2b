"""The operators that the shared library has defined, and what Python adds its kernels through."""

import torch

from . import _native

# A library takes its operators with it when it is collected.
LIBRARIES = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("fbgemm", "fbgemm_rs")}
#: The operators in each namespace.
NAMES: dict[str, list[str]] = {namespace: [] for namespace in LIBRARIES}
#: Every schema, after its namespace.
SCHEMAS: list[str] = []


def define(namespace: str, schema: str, traceable: bool = True) -> None:
    SCHEMAS.append(f"{namespace}::{schema}")
    NAMES[namespace].append(
        LIBRARIES[namespace].define(schema, tags=(torch.Tag.pt2_compliant_tag,) if traceable else ())
    )


for _namespace, _schema in _native.schemas():
    SCHEMAS.append(f"{_namespace}::{_schema}")
    NAMES[_namespace].append(_schema.partition("(")[0])
