"""Defines the operators' schemas and gives them their native kernels."""

import torch

from . import _native

# A library takes its operators with it when it is collected.
_LIBRARIES = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("fbgemm", "fbgemm_rs")}

for _namespace, _schema in _native.schemas():
    _LIBRARIES[_namespace].define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
_native.register()
